"""The reader's end of a tap (sim/tap): the posts of one node's processes, and faults on their commands."""

import errno
import os
import socket
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from srdlab._control import ffi, lib
from srdlab.control.state import FaultState
from srdlab.spec import protocol
from srdlab.spec.faults import Fault
from srdlab.util.errors import SrdlabError, Unavailable, UsageError

TAP_FILE = "tap"
REMEMBERED_POSTS: int = lib.SRDLAB_TAP_POSTS


@dataclass(frozen=True)
class Post:
    """One work request that went to the card."""

    op: str  # "recv", or one of protocol.OPS
    batch: int  # the same for all that were posted in one call
    qp: int
    address: int  # of its first SGE; 0 if inline
    length: int
    header: bytes  # the start of a send's payload
    peer_gid: str
    peer_qp: int
    status: int  # the device's, once a failure has been polled
    pid: int
    time_ns: int
    packet: str | None  # its type in protocol v4


def _post(entry: Any) -> Post:
    op = "recv" if entry.receive else protocol.OPS[entry.op]
    return Post(
        op=op,
        batch=entry.batch,
        qp=entry.qpn,
        address=entry.address,
        length=entry.length,
        header=ffi.buffer(entry.header)[: entry.length] if op == "send" else b"",
        peer_gid=socket.inet_ntop(socket.AF_INET6, ffi.buffer(entry.peer_gid)[:]),
        peer_qp=entry.peer_qpn,
        status=entry.status,
        pid=entry.pid,
        time_ns=entry.time_ns,
        packet=protocol.packet_name(entry.packet_type),
    )


class Tap:
    def __init__(self, folder: Path, node: int, seed: int) -> None:
        self.path = folder / TAP_FILE
        handle = ffi.new("struct srdlab_tap **")
        if error := lib.srdlab_tap_create(os.fsencode(self.path), node, seed, handle):
            raise SrdlabError(f"cannot create the tap's file {self.path}: {os.strerror(-error)}")
        self._mapping = ffi.gc(handle[0], lib.srdlab_tap_close)

    @property
    def _handle(self) -> Any:
        if self._mapping is None:
            raise UsageError("the tap is closed")
        return self._mapping

    def close(self) -> None:
        """Unmaps the tap's file, which takes up disk space for as long as it is mapped."""
        self._mapping = None

    def packets(self) -> Counter[str]:
        types = protocol.packet_types().values()
        return +Counter({each.name: lib.srdlab_tap_packet_count(self._handle, each.id) for each in types})

    def counters(self) -> dict[str, int]:
        """What the tap has counted, named as an EFA card's hardware counters are."""
        sends, reads, writes, writes_imm = (lib.srdlab_tap_sent(self._handle, op) for op in range(len(protocol.OPS)))
        received = lib.srdlab_tap_received(self._handle)
        counters = {"tx_pkts": sum(each.requests for each in (sends, reads, writes, writes_imm))}
        counters["rx_pkts"] = received.requests + reads.requests
        by_prefix = {"send": [sends], "recv": [received], "rdma_read": [reads], "rdma_write": [writes, writes_imm]}
        for prefix, counts in by_prefix.items():
            counters[f"{prefix}_wrs"] = sum(each.requests for each in counts)
            counters[f"{prefix}_bytes"] = sum(each.bytes for each in counts)
            if prefix.startswith("rdma"):
                counters[f"{prefix}_wr_err"] = sum(each.errors for each in counts)
        return counters

    def posts(self, start: int) -> tuple[list[Post], int]:
        """The remembered posts from index start on, and the next index. A negative start counts from the end."""
        end, entry = lib.srdlab_tap_post_count(self._handle), ffi.new("struct srdlab_post *")
        indices = range(end)[start:][-REMEMBERED_POSTS:]
        return [_post(entry) for index in indices if not lib.srdlab_tap_post_get(self._handle, index, entry)], end

    def add_card(self, gid: str, node: int) -> None:
        """Lets `to` select the card as the target of create_ah."""
        if error := lib.srdlab_tap_add_card(self._handle, socket.inet_pton(socket.AF_INET6, gid), node):
            raise SrdlabError(f"cannot tell the tap of card {gid} on node {node}: {os.strerror(-error)}")

    def add_fault(self, spec: str) -> int:
        result: int = lib.srdlab_tap_fault_add(self._handle, Fault(spec).to_c())
        if result == -errno.EOPNOTSUPP:
            raise Unavailable(
                f"the fault '{spec}' needs the model; a tap can only fail some control commands, on all cards"
            )
        if result < 0:
            raise SrdlabError(f"cannot add '{spec}': {os.strerror(-result)}")
        return result

    def remove_fault(self, fault_id: int) -> None:
        lib.srdlab_tap_fault_remove(self._handle, fault_id)

    def faults(self) -> list[FaultState]:
        return FaultState.all_of(lambda fault_id, state: lib.srdlab_tap_fault_get(self._handle, fault_id, state))
