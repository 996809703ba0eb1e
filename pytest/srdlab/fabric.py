"""A live fabric, through the model's control API."""

import errno
import os
import socket
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import count, product, takewhile
from pathlib import Path
from typing import Any

from srdlab import protocol
from srdlab._control import ffi, lib
from srdlab.config import Config, check_node
from srdlab.errors import SrdlabError, UsageError
from srdlab.faults import Fault

WAITS = ("", "room", "copy", "rnr", "held", "shuffled", "stalled", "partitioned")
QP_STATES = ("RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR")


@dataclass(frozen=True)
class CardInfo:
    gid: str
    guid: int

    @property
    def bus(self) -> int:
        return self.guid >> 8 & 0xFF

    @property
    def name(self) -> str:
        return f"rdmap{self.bus}s0"


@dataclass(frozen=True)
class NodeInfo:
    processes: int
    lost_processes: int
    last_error: int
    libfabric: str | None
    first_missed_by: int | None  # the node whose request was the run's first to meet a dead process, if that was here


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
            states.append(cls(len(states) + 1, _text(state.spec), state.active, state.matched, state.fired))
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
    """The oldest of a QP's waiting requests."""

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


@cache
def counter_paths() -> list[str]:
    """Each counter's file, below the card's folder in sysfs."""
    return [ffi.string(path).decode() for path in takewhile(bool, map(lib.srdlab_counter_path, count()))]


def _text(chars: Any) -> str:
    return os.fsdecode(ffi.string(chars))


def _check(result: int, doing: str) -> int:
    if result < 0:
        raise SrdlabError(f"cannot {doing}: {os.strerror(-result)}")
    return result


def _recent_packet(entry: Any, nic: int) -> RecentPacket:
    what = protocol.packet_types()[entry.type].name if entry.type else protocol.OPS[entry.op]
    return RecentPacket(entry.received, what, entry.length, entry.peer_node, nic, entry.peer_qpn, entry.status)


def _qp_state(entry: Any) -> QpState:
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
        blocked=blocked if blocked.reason else None,
        unread_completions=None if entry.unread_unknown else entry.unread,
        overflowed=entry.overflowed,
        errors=entry.errors,
        last_error=entry.last_error,
        recent=[_recent_packet(entry.recent[index], entry.recent_nics[index]) for index in range(entry.recent_count)],
    )


class Fabric:
    def __init__(self, handle: Any) -> None:
        self._open_handle = ffi.gc(handle, lib.srdlab_close)
        config = ffi.new("struct srdlab_config *")
        lib.srdlab_get_config(handle, config)
        self.nodes: int = config.nodes
        self.nics: int = config.nics
        self.seed: int = config.seed

    @classmethod
    def create(cls, config: Config) -> "Fabric":
        profiles = ffi.new("struct srdlab_profile[]", config.nodes)
        for target, node in zip(profiles, config.by_node, strict=True):
            for key, value in node.profile.values.items():
                setattr(target, key if hasattr(target, key) else f"{key}_ns", int(value))
        settings = {
            "nodes": config.nodes,
            "nics": config.nics,
            "accels": config.accel,
            "run_id": 0 if config.lockstep else int.from_bytes(os.urandom(4)),
            "virtual_clock": config.lockstep,
            "seed": config.seed,
            "trace_bytes": config.trace_bytes,
            "profiles": profiles,
        }
        if config.shape:
            settings["nic_buses"] = ffi.new("uint8_t[]", config.shape.nic_buses)
            settings["accel_buses"] = ffi.new("uint8_t[]", config.shape.accel_buses)
        handle = ffi.new("struct srdlab_fabric **")
        result = lib.srdlab_create(ffi.new("struct srdlab_config *", settings), handle)
        if result in (-errno.ENOMEM, -errno.EFBIG):
            raise SrdlabError(
                "cannot map the fabric: it needs about 1 GiB of address space a card; see ulimit -v and -f"
            )
        _check(result, "create the fabric")
        return cls(handle[0])

    @classmethod
    def open(cls, path: Path) -> "Fabric":
        handle = ffi.new("struct srdlab_fabric **")
        result = lib.srdlab_open(os.fsencode(path), handle)
        if result == -errno.EPROTO:
            raise SrdlabError("cannot open the fabric: another version of srdlab made it")
        _check(result, "open the fabric")
        return cls(handle[0])

    def close(self) -> None:
        if self._open_handle is not None:
            ffi.release(self._open_handle)
            self._open_handle = None

    @property
    def _handle(self) -> Any:
        if self._open_handle is None:
            raise SrdlabError("the fabric is closed")
        return self._open_handle

    @property
    def path(self) -> Path:
        """By which other processes of this user can open it."""
        return Path(f"/proc/{os.getpid()}/fd/{lib.srdlab_fd(self._handle)}")

    def card(self, node: int, nic: int = 0) -> CardInfo:
        info = ffi.new("struct srdlab_card_info *")
        _check(lib.srdlab_get_card(self._handle, node, nic, info), f"find card {nic} of node {node}")
        return CardInfo(socket.inet_ntop(socket.AF_INET6, bytes(info.gid)), info.guid)

    def node(self, node: int) -> NodeInfo:
        info = ffi.new("struct srdlab_node_info *")
        _check(lib.srdlab_get_node(self._handle, node, info), f"find node {node}")
        missed_by = info.first_missed_by - 1 if info.first_missed_by else None
        return NodeInfo(info.processes, info.lost_processes, info.last_error, _text(info.libfabric) or None, missed_by)

    def counters(self, node: int, nic: int | None = None) -> dict[str, int]:
        """By the real card's names; summed over the node's cards unless one is given."""
        self.card(check_node(node, self.nodes), nic or 0)
        nics = range(self.nics) if nic is None else [nic]
        return {
            os.path.basename(path): sum(lib.srdlab_counter(self._handle, node, each, index) for each in nics)
            for index, path in enumerate(counter_paths())
        }

    def total(self, counter: str) -> int:
        """Over all cards."""
        index = [os.path.basename(path) for path in counter_paths()].index(counter)
        cards = product(range(self.nodes), range(self.nics))
        return sum(lib.srdlab_counter(self._handle, node, nic, index) for node, nic in cards)

    def packets(self, node: int | None = None) -> Counter[str]:
        """Protocol v4 packets that arrived, by type; those that one node sent, if it is given."""
        nodes = range(self.nodes) if node is None else [check_node(node, self.nodes)]
        return +Counter(
            {
                each.name: sum(lib.srdlab_packet_count(self._handle, sender, each.id) for sender in nodes)
                for each in protocol.packet_types().values()
            }
        )

    def statuses(self) -> Counter[str]:
        """The cards' completions with an error, by its name."""
        return +Counter(
            {
                name: sum(lib.srdlab_status_count(self._handle, node, status) for node in range(self.nodes))
                for status, name in protocol.STATUSES.items()
            }
        )

    def add_fault(self, fault: Fault | str) -> int:
        rule = Fault(fault) if isinstance(fault, str) else fault
        rule.check_nodes(self.nodes, self.nics)
        result = lib.srdlab_fault_add(self._handle, rule.to_c())
        if result == -errno.ENOSPC:
            raise SrdlabError(f"cannot add '{rule.spec}': a run has room for {lib.SRDLAB_MAX_FAULTS} faults in all")
        return _check(result, f"add '{rule.spec}'")

    def remove_fault(self, fault_id: int) -> None:
        if lib.srdlab_fault_remove(self._handle, fault_id):
            active = ", ".join(f"{state.id} ({state.spec})" for state in self.faults() if state.active)
            raise UsageError(f"no active fault has the id {fault_id}; active are: {active or 'none'}")

    def release(self) -> None:
        """Lets go of everything that is held, delayed or stalled now."""
        lib.srdlab_fault_release(self._handle)

    def faults(self) -> list[FaultState]:
        """Every rule that was ever added; rule N is at index N - 1."""
        return FaultState.all_of(lambda fault_id, state: lib.srdlab_fault_get(self._handle, fault_id, state))

    def _list(self, fill: Callable[[Any, Any, int], int], struct: str) -> tuple[Any, range]:
        capacity = fill(self._handle, ffi.NULL, 0) + 16
        entries = ffi.new(f"struct {struct}[]", capacity)
        return entries, range(min(capacity, fill(self._handle, entries, capacity)))

    def misuse(self) -> list[Misuse]:
        entries, used = self._list(lib.srdlab_list_misuse, "srdlab_misuse")
        return [
            Misuse(
                kind=_text(entry.kind),
                node=entry.node,
                nic=entry.nic,
                pid=entry.pid,
                qp=entry.qpn,
                queue="receive" if entry.receive else "send",
                request=entry.request,
                count=entry.count,
                detail=_text(entry.detail),
            )
            for entry in (entries[index] for index in used)
        ]

    def qps(self) -> list[QpState]:
        entries, used = self._list(lib.srdlab_list_qps, "srdlab_qp_state")
        return [_qp_state(entries[index]) for index in used]

    def write_trace(self, path: Path) -> int:
        """Returns how many records the size bound left out."""
        dropped = ffi.new("uint64_t *")
        result = lib.srdlab_write_trace(self._handle, os.fsencode(path), dropped)
        if result == -errno.ENODATA:
            raise UsageError("this run records no trace; give it a trace_size")
        _check(result, f"write the trace to {path}")
        return int(dropped[0])
