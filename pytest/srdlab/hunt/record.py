"""What a run leaves behind, for the checker to judge."""

from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

from srdlab._control import ffi
from srdlab._fabric import lib as libfabric
from srdlab.control.state import Misuse
from srdlab.hunt.plan import Plan, Step
from srdlab.spec.faults import Fault

ETRUNC: int = libfabric.FI_ETRUNC


def _members(enum: str) -> SimpleNamespace:
    elements = ffi.typeof(f"enum {enum}").elements
    return SimpleNamespace(**{name.removeprefix("HUNT_"): value for value, name in elements.items()})


# pytest/hunt_driver/shared_state.h explains each member.
Kind, Phase, Content = map(_members, ("hunt_event_kind", "hunt_phase", "hunt_content"))


class Event(NamedTuple):
    position: int
    kind: int
    phase: int
    node: int
    step: Step | None
    source: int | None
    error: int
    provider_error: int
    flags: int
    length: int
    tag: int
    data: int
    content: int
    payload_of: Step | None
    wrong_offset: int
    call: str


@dataclass(frozen=True)
class Fate:
    """Of one node's process."""

    provider: str
    version: tuple[int, int]
    status: int | None  # None if it had to be ended
    signal: int | None
    call: str  # that it was in
    frames: list[tuple[int, str]]  # of a crash: offsets, and their libraries
    output: str


@dataclass(frozen=True)
class Record:
    plan: Plan
    steps: list[Step]  # the plan's, the farewells, and the receives that actors added
    farewells: frozenset[Step]
    events: list[Event]
    fates: list[Fate]
    fired: list[Fault]
    misuse: list[Misuse]
    packets: Counter[str]
    statuses: Counter[str]
    retries: int  # after -FI_EAGAIN
