"""What a run leaves behind for the checker to judge."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from srdlab._fabric import lib as libfabric
from srdlab.control.state import Misuse
from srdlab.control.trace import reader
from srdlab.hunt.plan import Plan, Step
from srdlab.spec.faults import Fault

ETRUNC: int = libfabric.FI_ETRUNC


class Event(NamedTuple):
    """A struct hunt_event, with steps in place of their indices."""

    position: int  # in the log, which orders the events of all nodes
    kind: int
    phase: int
    node: int
    step: Step | None
    source: int | None  # the node that fi_cq_readfrom() named
    error: int
    prov_errno: int
    flags: int
    length: int
    tag: int
    data: int
    buffer_offset: int  # of a message in its multi-receive
    since: int  # the position before a counter was read
    peer_is_gone: bool  # at an operation's start: the peer has died, or has closed the endpoint that is addressed
    generations: bytes  # by node: which of its endpoints this node has inserted, or has open; 0 for none
    polled_by: list[int]  # by node: the position by which it had polled what had been delivered now; 0 for never
    content: int
    payload_of: Step | None  # the step whose payload the buffer held
    wrong_offset: int
    value: int  # of a shared target
    call: str


@dataclass(frozen=True)
class DriverResult:
    """What one node's workload driver ran, and how the process ended."""

    provider: str
    version: tuple[int, int]  # of libfabric
    status: int | None  # None if the process was still running when the run ended
    signal: int | None
    call: str  # the libfabric call in progress, or ""
    frames: list[tuple[int, str]]  # a crash's backtrace, as (offset, library)
    output: str
    own_rings: bool = False  # the provider has read a CQ's ring itself


@dataclass(frozen=True)
class Record:
    plan: Plan
    steps: list[Step]  # the plan's steps, then the pings, then the receives that the drivers have added
    events: list[Event]
    drivers: list[DriverResult]  # by node
    fired: list[Fault]
    misuse: list[Misuse]
    packets: Counter[str]  # that a card carried
    statuses: Counter[str]
    retries: int  # posts that were repeated after -FI_EAGAIN
    stats: Counter[str]  # srd's, if the plan has one_node
    traced: list[reader.Event]  # the packets between nodes, if the plan can fail any
    resilient: bool = False  # every provider is held to the rules that srd always is
