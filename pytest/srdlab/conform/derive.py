"""From a card's answers to a profile, in which no value claims to be measured that was not."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from srdlab.conform.probe import Answer, Outcome, times_agree
from srdlab.conform.survey import Survey
from srdlab.spec import profile
from srdlab.util.errors import UsageError

NO_PROBE = Answer(Outcome.SKIPPED, "no probe reaches it")


class Entry(NamedTuple):
    value: int
    measured: bool
    remark: str = ""


@dataclass(frozen=True)
class Derived:
    base: str
    identity: dict[str, str]
    on_hardware: bool
    entries: dict[str, Entry]

    @property
    def text(self) -> str:
        subject = "card" if self.on_hardware else "the model's card"
        driver = f", driver {self.identity['driver']}" if self.identity.get("driver") else ""
        top = {"description": f"srdlab conform on {subject} {self.identity['name']}{driver}", "base": self.base}
        if self.identity.get("instance_type"):
            top["instance_type"] = self.identity["instance_type"]
        head = [f"version = {profile.FORMAT_VERSION}", *(f"{key} = {_quoted(text)}" for key, text in top.items())]

        measured = [_line(key, entry) for key, entry in self.entries.items() if entry.measured]
        others = [_line(key, entry) for key, entry in self.entries.items() if not entry.measured]
        not_measured = f"# Not measured: these are {self.base}'s."
        if self.on_hardware:
            tables = [["[observed]", *measured], ["[assumed]", not_measured, *others]]
        else:
            tables = [
                ["[assumed]", "# Read from the model, and not from hardware.", *measured],
                [not_measured, *others],
            ]
        return "\n\n".join("\n".join(lines) for lines in (head, *tables)) + "\n"


def _quoted(text: str) -> str:
    return json.dumps("".join(filter(str.isprintable, text)), ensure_ascii=False)


def _line(key: str, entry: Entry) -> str:
    shown = profile.show(key, entry.value)
    remark = f"  # {' '.join(entry.remark.split())}" if entry.remark else ""
    return f"{key} = {_quoted(shown) if profile.is_time(key) else shown}{remark}"


def _nearest_shipped(survey: Survey) -> profile.Profile:
    """Of the same generation if there is one, and then with the fewest other values that differ."""
    exact = {
        key: answer.value
        for key, answer in survey.answers.items()
        if key in profile.KEYS and not profile.is_time(key) and answer.outcome is Outcome.ANSWERED
    }

    def distance(shipped: profile.Profile) -> tuple[int, int]:
        generations = abs(int(exact.get("device_id", shipped.values["device_id"])) - shipped.values["device_id"])
        return generations, sum(shipped.values[key] != value for key, value in exact.items())

    return min(map(profile.load, profile.shipped_names()), key=distance)


def _entry(key: str, answer: Answer, base: profile.Profile) -> Entry:
    inherited = base.values[key]
    if answer.outcome is not Outcome.ANSWERED:
        return Entry(inherited, False, str(answer.value))
    assert isinstance(answer.value, int)
    shown = profile.show(key, answer.value)
    try:
        base.with_value(key, shown)
    except UsageError:
        return Entry(inherited, False, f"the card has {shown}, which the model cannot take")
    if not profile.is_time(key):
        return Entry(answer.value, True)
    # Otherwise two runs on one card would never give the same profile.
    if times_agree(answer.value, inherited):
        return Entry(inherited, False, "the timing does not contradict it")
    return Entry(answer.value, True, "an estimate, from timing")


def derive(survey: Survey, on_hardware: bool) -> Derived:
    base = _nearest_shipped(survey)
    entries = {key: _entry(key, survey.answers.get(key, NO_PROBE), base) for key in profile.KEYS}
    return Derived(base.name, survey.identity, on_hardware, entries)
