"""The card's answers beside the model's."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import groupby

from srdlab.conform.probe import Answer, Outcome, Probe, times_agree
from srdlab.conform.probes import TOPICS
from srdlab.conform.results import Results
from srdlab.spec import profile, protocol
from srdlab.util import tables

WIDEST_CELL = 36


class Verdict(StrEnum):
    SAME = "same"
    DIFFERS = "differs"
    TIMING = "timing"  # two times are far apart, for which a busy host may be to blame
    OPEN = "open"  # there is nothing to compare


MARKS = {Verdict.SAME: " ", Verdict.DIFFERS: "!", Verdict.TIMING: "~", Verdict.OPEN: "?"}
SUMMARIES = {
    Verdict.SAME: "the same",
    Verdict.DIFFERS: "different (!)",
    Verdict.TIMING: "apart in timing (~)",
    Verdict.OPEN: "open (?)",
}


@dataclass(frozen=True)
class Row:
    topic: str
    probe: Probe
    card: Answer
    model: Answer

    @property
    def verdict(self) -> Verdict:
        outcomes = {self.card.outcome, self.model.outcome}
        if Outcome.SKIPPED in outcomes or Outcome.ANSWERED not in outcomes:
            return Verdict.OPEN
        if Outcome.FAILED in outcomes:
            return Verdict.DIFFERS
        if self.probe.timing:
            return Verdict.SAME if times_agree(int(self.card.value), int(self.model.value)) else Verdict.TIMING
        return Verdict.SAME if self.card.value == self.model.value else Verdict.DIFFERS

    def shown(self, answer: Answer) -> str:
        if answer.outcome is not Outcome.ANSWERED:
            return f"no answer: {answer.value}" if answer.outcome is Outcome.FAILED else str(answer.value)
        if isinstance(answer.value, str):
            return answer.value
        if isinstance(answer.value, bool):
            return "yes" if answer.value else "no"
        if self.probe.name in profile.KEYS:
            return "about " * self.probe.timing + profile.show(self.probe.name, answer.value)
        return f"about {profile.show_time(answer.value)}" if self.probe.timing else str(answer.value)


def rows(card: Results, model: Results) -> list[Row]:
    return [
        Row(topic.title, probe, card.answers[probe.name], model.answers[probe.name])
        for topic in TOPICS
        for probe in topic.probes
    ]


def _status_legend(text: str) -> Iterator[str]:
    seen = sorted({int(number) for number in re.findall(r"status (\d+)", text)} & protocol.STATUSES.keys())
    if seen:
        names = ", ".join(f"{status}={protocol.STATUSES[status]}" for status in seen)
        yield textwrap.fill(f"Statuses: {names}", 3 * WIDEST_CELL, subsequent_indent="  ", break_on_hyphens=False)


def table(all_rows: list[Row]) -> str:
    lines = [["  question", "card", "model"]]
    for title, topic_rows in groupby(all_rows, lambda row: row.topic):
        lines += [[""], [title]]
        for row in topic_rows:
            answers = (textwrap.fill(row.shown(answer), WIDEST_CELL) for answer in (row.card, row.model))
            lines.append([f"{MARKS[row.verdict]} {row.probe.question}", *answers])

    counts = Counter(row.verdict for row in all_rows)
    summary = ", ".join(
        f"{counts[verdict]} {words}"
        for verdict, words in SUMMARIES.items()
        if counts[verdict] or verdict is Verdict.DIFFERS
    )
    legend = _status_legend(" ".join(row.shown(answer) for row in all_rows for answer in (row.card, row.model)))
    return "\n".join([tables.aligned(lines), "", *legend, f"{len(all_rows)} questions: {summary}"])
