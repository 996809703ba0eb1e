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

from srdlab._control import ffi, lib
from srdlab.control.state import (
    FailedCommand,
    FaultState,
    Misuse,
    QpState,
    failed_command_of,
    misuse_of,
    qp_state_of,
    text_of,
)
from srdlab.spec import protocol
from srdlab.spec.config import Config, check_node
from srdlab.spec.faults import Fault
from srdlab.util.errors import SrdlabError, UsageError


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
    uses_efa_provider: bool


@cache
def counter_paths() -> list[str]:
    """Each counter's file, below the card's folder in sysfs."""
    return [ffi.string(path).decode() for path in takewhile(bool, map(lib.srdlab_counter_path, count()))]


def _check(result: int, doing: str) -> int:
    if result < 0:
        raise SrdlabError(f"cannot {doing}: {os.strerror(-result)}")
    return result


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
                if key == "copy_on_fork":
                    target.no_copy_on_fork = not value
                else:
                    setattr(target, key if hasattr(target, key) else f"{key}_ns", int(value))
        settings = {
            "nodes": config.nodes,
            "nics": config.nics,
            "accels": config.accel,
            "run_id": 0 if config.virtual_clock else int.from_bytes(os.urandom(4)),
            "virtual_clock": config.virtual_clock,
            "wire": config.wire,
            "seed": config.seed,
            "trace_bytes": config.trace_bytes,
            "profiles": profiles,
        }
        if config.topology:
            settings["nic_buses"] = ffi.new("uint8_t[]", config.topology.nic_buses)
            settings["accel_buses"] = ffi.new("uint8_t[]", config.topology.accel_buses)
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
        libfabric = text_of(info.libfabric) or None
        return NodeInfo(
            info.processes, info.lost_processes, info.last_error, libfabric, missed_by, info.uses_efa_provider
        )

    def libefas(self, node: int) -> list[str]:
        """The path of each libefa that the node's processes have loaded."""
        paths: list[str] = []
        while path := lib.srdlab_get_libefa(self._handle, node, len(paths)):
            paths.append(text_of(path))
        return paths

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
        return [misuse_of(entries[index]) for index in used]

    def failed_commands(self) -> list[FailedCommand]:
        entries, used = self._list(lib.srdlab_list_failed_commands, "srdlab_failed_command")
        return [failed_command_of(entries[index]) for index in used]

    def processes(self) -> list[tuple[int, int | None]]:
        """(node, pid) of each live process that has opened a card. A pid of another PID namespace is None."""
        entries, used = self._list(lib.srdlab_list_processes, "srdlab_process")
        return [(entries[index].node, entries[index].pid or None) for index in used]

    def qps(self) -> list[QpState]:
        entries, used = self._list(lib.srdlab_list_qps, "srdlab_qp_state")
        return [qp_state_of(entries[index]) for index in used]

    def write_trace(self, path: Path) -> int:
        """Returns how many records the size bound left out."""
        dropped = ffi.new("uint64_t *")
        result = lib.srdlab_write_trace(self._handle, os.fsencode(path), dropped)
        if result == -errno.ENODATA:
            raise UsageError("this run records no trace; give it a trace_size")
        _check(result, f"write the trace to {path}")
        return int(dropped[0])
