"""What a probe is, and what running one returns."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from srdlab.verbs import Card

Value = bool | int | str
Ask = Callable[[Card], Value]

TIMEOUT_SECONDS = 60.0
DISRUPTIVE_TIMEOUT_SECONDS = 300.0
# Two times that are within this factor cannot be told apart by a Python loop on a busy host.
TIMING_TOLERANCE = 1.5


class Outcome(StrEnum):
    ANSWERED = "answered"
    SKIPPED = "skipped"  # the question could not be asked
    FAILED = "failed"  # the probe crashed, hung, or met an unexpected error


@dataclass(frozen=True)
class Answer:
    outcome: Outcome
    value: Value  # the answer, or the reason that there is none


class Skip(Exception):
    """The probe cannot run on this card, or not now. The message says what is missing."""


@dataclass(frozen=True)
class Probe:
    name: str  # the profile key, for a probe that measures one
    question: str
    ask: Ask
    disruptive: bool = False  # could disturb other users of the card or its host
    timing: bool = False  # the answer is an estimate: in nanoseconds, or in the unit of its profile key

    @property
    def timeout(self) -> float:
        return DISRUPTIVE_TIMEOUT_SECONDS if self.disruptive else TIMEOUT_SECONDS


class Topic:
    """The probes of one file, in the order of their definition."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.probes: list[Probe] = []

    def add(self, name: str, question: str, ask: Ask, disruptive: bool = False, timing: bool = False) -> None:
        self.probes.append(Probe(name, question, ask, disruptive, timing))

    def probe(self, question: str, disruptive: bool = False, timing: bool = False) -> Callable[[Ask], Ask]:
        def register(ask: Ask) -> Ask:
            self.add(ask.__name__, question, ask, disruptive, timing)
            return ask

        return register


def times_agree(one_ns: int, other_ns: int) -> bool:
    return max(one_ns, other_ns) <= TIMING_TOLERANCE * min(one_ns, other_ns)
