"""What the control API tells of faults, misuse, failed commands and QPs, as plain values."""

import errno
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from srdlab._control import ffi, lib
from srdlab.spec import protocol

WAITS = protocol.names_from(lib.srdlab_wait_name)
QP_STATES = ("RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR")
ERRNO_NAMES = {**errno.errorcode, errno.EOPNOTSUPP: "EOPNOTSUPP"}  # Python prefers its other name, ENOTSUP


def text_of(chars: Any) -> str:
    return os.fsdecode(ffi.string(chars))


@dataclass(frozen=True)
class FaultState:
    id: int
    spec: str
    active: bool
    matched: int
    fired: int

    @classmethod
    def all_of(cls, get: Callable[[int, Any], int]) -> list["FaultState"]:
        states: list[FaultState] = []
        state = ffi.new("struct srdlab_fault_state *")
        while get(len(states) + 1, state) == 0:
            states.append(cls(len(states) + 1, text_of(state.spec), state.active, state.matched, state.fired))
        return states


@dataclass(frozen=True)
class Misuse:
    kind: str
    node: int
    nic: int
    pid: int
    qp: int
    queue: str
    request: int
    count: int
    detail: str

    def __str__(self) -> str:
        times = f" ({self.count} times; this was the first)" if self.count > 1 else ""
        place = f"node {self.node}, pid {self.pid}, QP {self.qp}" + (f" of card {self.nic}" if self.nic else "")
        return f"{self.kind}: {place}, {self.queue} request {self.request}: {self.detail}{times}"


@dataclass(frozen=True)
class FailedCommand:
    """A node's control commands that failed with one errno, for one reason."""

    node: int
    verb: str
    error: str  # the errno's name; this and the next two are empty if unknown
    request: str  # what the first of them asked for, such as "4096 bytes"
    reason: str
    count: int

    def __str__(self) -> str:
        first = self.request and (f", the first for {self.request}" if self.count > 1 else f" for {self.request}")
        return (
            f"{self.verb} x{self.count}{first}"
            + (self.error and f": {self.error}")
            + (self.reason and f", as {self.reason}")
        )


@dataclass(frozen=True)
class RecentPacket:
    received: bool
    what: str
    length: int
    peer_node: int
    peer_nic: int
    peer_qp: int
    status: int


@dataclass(frozen=True)
class Blocked:
    """The oldest of a QP's waiting work requests, leaving out those that are on time on the wire."""

    reason: str
    fault: int | None
    node: int
    nic: int
    qp: int


@dataclass(frozen=True)
class QpState:
    node: int
    nic: int
    qp: int
    pid: int
    state: str
    datagram: bool
    receives_posted: int
    unrung: int
    unfetched: int
    waiting: dict[str, int]
    blocked: Blocked | None
    unread_completions: int | None  # None if the program reads the CQ ring itself
    overflowed: bool
    errors: int
    last_error: int
    recent: list[RecentPacket]


def misuse_of(entry: Any) -> Misuse:
    return Misuse(
        kind=text_of(entry.kind),
        node=entry.node,
        nic=entry.nic,
        pid=entry.pid,
        qp=entry.qpn,
        queue="receive" if entry.receive else "send",
        request=entry.request,
        count=entry.count,
        detail=text_of(entry.detail),
    )


def failed_command_of(entry: Any) -> FailedCommand:
    return FailedCommand(
        node=entry.node,
        verb=text_of(lib.srdlab_verb_name(entry.verb)),
        error=ERRNO_NAMES.get(entry.error, f"errno {entry.error}"),
        request=text_of(entry.request),
        reason=text_of(entry.reason),
        count=entry.count,
    )


def _recent_packet(entry: Any, nic: int) -> RecentPacket:
    what = protocol.packet_types()[entry.type].name if entry.type else protocol.OPS[entry.op]
    return RecentPacket(entry.received, what, entry.length, entry.peer_node, nic, entry.peer_qpn, entry.status)


def qp_state_of(entry: Any) -> QpState:
    blocked = Blocked(
        WAITS[entry.oldest_wait], entry.oldest_fault or None, entry.oldest_node, entry.oldest_nic, entry.oldest_qpn
    )
    return QpState(
        node=entry.node,
        nic=entry.nic,
        qp=entry.qpn,
        pid=entry.pid,
        state=QP_STATES[entry.state],
        datagram=entry.datagram,
        receives_posted=entry.receives_posted,
        unrung=entry.unrung,
        unfetched=entry.unfetched,
        waiting={reason: number for reason, number in zip(WAITS, entry.waiting, strict=False) if number},
        blocked=None if entry.oldest_wait == lib.SRDLAB_WAIT_NONE else blocked,
        unread_completions=None if entry.unread_unknown else entry.unread,
        overflowed=entry.overflowed,
        errors=entry.errors,
        last_error=entry.last_error,
        recent=[_recent_packet(entry.recent[index], entry.recent_nics[index]) for index in range(entry.recent_count)],
    )
