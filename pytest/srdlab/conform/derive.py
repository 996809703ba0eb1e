"""Makes a profile from a card's answers. Only a value that hardware gave is written as observed.

Most values come from `ibv_query_device`, `ibv_query_port` and `efadv_query_device`. The others come from here:

- `sub_cqs`, `max_llq_size`, `max_tx_batch`, `min_sq_wr`, `inline_size_ex`, `cq_notifications`, `in_order_128`,
  `comp_counters`, `request_id_64`, `cq_external_memory`: the kernel driver's replies to the commands that open and
  query a device. libefa does not expose these, so the probe sends the commands itself.
- `link_gbps`: the driver's port speed, or with an older driver sysfs. `instance_type`: sysfs.
- `max_contexts`, `max_mr_pages`: counted until the card refuses, and only with `--disruptive`.
- `rnr_delay`: the least time that one retry adds to a refused send.
- `latency`: half the least time from a send's doorbell to its CQE, on the loopback.
- `packet_rate`: from the time that a burst of up to 1024 small sends on one QP adds to that.
- `transport_timeout` is not measured.

The base is the shipped profile of the nearest generation, and among those the one that differs from the fewest answers.
Its value stands in for one that was not measured, for one outside the model's range, and for one of the three timed
values that is within a factor of 1.5 of it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import tomlkit
from tomlkit.items import Table

from srdlab.conform.probe import Answer, Outcome, times_agree
from srdlab.conform.results import Results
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
        document = tomlkit.document().add("version", tomlkit.item(profile.FORMAT_VERSION))
        document.update({key: "".join(filter(str.isprintable, text)) for key, text in top.items()})

        assumed = tomlkit.table()
        if self.on_hardware:
            document["observed"] = self._add_entries(tomlkit.table(), measured=True)
        else:
            assumed.add(tomlkit.comment("Read from the model, and not from hardware."))
            self._add_entries(assumed, measured=True).add(tomlkit.nl())
        assumed.add(tomlkit.comment(f"Not measured: these are {self.base}'s."))
        document["assumed"] = self._add_entries(assumed, measured=False)
        return document.as_string()

    def _add_entries(self, table: Table, measured: bool) -> Table:
        for key, entry in self.entries.items():
            if entry.measured == measured:
                shown = profile.show(key, entry.value)
                item = tomlkit.string(shown) if profile.is_time(key) or key == "memlock" else tomlkit.value(shown)
                if entry.remark:
                    item.comment(" ".join(entry.remark.split())).trivia.comment_ws = "  "
                table.add(key, item)
        return table


def _nearest_shipped(results: Results) -> profile.Profile:
    """The shipped profile of the nearest generation; among those, the one that differs in the fewest values."""
    exact = {
        key: answer.value
        for key, answer in results.answers.items()
        if key in profile.KEYS and not profile.is_timed(key) and answer.outcome is Outcome.ANSWERED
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
    if not profile.is_timed(key):
        return Entry(answer.value, True)
    # Keep the base's time if it is within the noise, or two runs on one card would never give the same profile.
    if times_agree(answer.value, inherited):
        return Entry(inherited, False, "the timing does not contradict it")
    return Entry(answer.value, True, "an estimate, from timing")


def derive(results: Results, on_hardware: bool) -> Derived:
    base = _nearest_shipped(results)
    entries = {key: _entry(key, results.answers.get(key, NO_PROBE), base) for key in profile.KEYS}
    return Derived(base.name, results.identity, on_hardware, entries)
