"""A thin typed layer over libibverbs and libefa, for probing a card below libfabric. Failures raise OSError."""

import errno
import mmap
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from srdlab.util import rdma_core

rdma_core.load_newer_than_bundled()  # before the bindings, which would bring in srdlab's own

from srdlab._verbs import ffi, lib  # noqa: E402

__all__ = [
    "DEFAULT_QKEY",
    "LOCAL_WRITE",
    "REMOTE_READ",
    "REMOTE_WRITE",
    "AddressHandle",
    "Buffer",
    "Card",
    "Completion",
    "CompletionQueue",
    "MemoryRegion",
    "Peer",
    "QueuePair",
    "Sge",
    "allocate_pd",
    "open_context",
]

LOCAL_WRITE: int = lib.IBV_ACCESS_LOCAL_WRITE
REMOTE_READ: int = lib.IBV_ACCESS_REMOTE_READ
REMOTE_WRITE: int = lib.IBV_ACCESS_REMOTE_WRITE
DEFAULT_QKEY = 0x1234
OPCODES = {
    lib.IBV_WC_SEND: "send",
    lib.IBV_WC_RDMA_WRITE: "write",
    lib.IBV_WC_RECV: "recv",
    lib.IBV_WC_RECV_RDMA_WITH_IMM: "recv-write",
}
STATES = ("RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR")
ATTRIBUTE_BITS = {
    "qp_state": lib.IBV_QP_STATE,
    "qkey": lib.IBV_QP_QKEY,
    "sq_psn": lib.IBV_QP_SQ_PSN,
    "pkey_index": lib.IBV_QP_PKEY_INDEX,
    "port_num": lib.IBV_QP_PORT,
    "rnr_retry": lib.IBV_QP_RNR_RETRY,
    "timeout": lib.IBV_QP_TIMEOUT,
}


def _check(error: int) -> None:
    if error:
        raise OSError(abs(error), os.strerror(abs(error)))


def _check_pointer(pointer: Any) -> Any:
    _check(0 if pointer else ffi.errno)
    return pointer


def _efadv_query(query: Any, target: Any, struct: str) -> Any:
    result = ffi.new(f"struct {struct} *")
    _check(query(target, result, ffi.sizeof(result[0])))
    return result


class Sge(NamedTuple):
    """As struct ibv_sge. With an rkey as its key, it names the remote side of an RDMA read or write."""

    address: int
    length: int
    key: int


class Peer(NamedTuple):
    """The destination of a work request."""

    ah: "AddressHandle"
    qpn: int
    qkey: int = DEFAULT_QKEY


@dataclass(frozen=True)
class Completion:
    """What a CQE says."""

    id: int
    status: int  # vendor_err, and not an ibv_wc_status
    op: str
    length: int = 0
    immediate: int | None = None
    source_qp: int | None = None
    source_ah: int | None = None
    source_gid: bytes | None = None
    unsolicited: bool = False


def open_context(which: int | str) -> Any:
    """Opens a device by its name, or by its index among the sorted names."""
    found = ffi.new("int *")
    devices = _check_pointer(lib.ibv_get_device_list(found))
    try:
        by_name = dict(sorted((ffi.string(devices[i].name).decode(), devices[i]) for i in range(found[0])))
        name = which if isinstance(which, str) else dict(enumerate(by_name)).get(which)
        if name not in by_name:
            raise FileNotFoundError(f"there is no RDMA device {which}; libibverbs lists {', '.join(by_name) or 'none'}")
        return _check_pointer(lib.ibv_open_device(by_name[name]))
    finally:
        lib.ibv_free_device_list(devices)


def allocate_pd(context: Any) -> Any:
    return _check_pointer(lib.ibv_alloc_pd(context))


class Card:
    """An open device, with one protection domain."""

    def __init__(self, which: int | str = 0) -> None:
        self.context = open_context(which)
        self.name: str = ffi.string(self.context.device.name).decode()
        self.uverbs_name: str = ffi.string(self.context.device.dev_name).decode()
        self.attributes, self.port = ffi.new("struct ibv_device_attr *"), ffi.new("struct ibv_port_attr *")
        gid = ffi.new("union ibv_gid *")
        _check(lib.ibv_query_device(self.context, self.attributes))
        _check(lib.ibv_query_port(self.context, 1, self.port))
        _check(lib.ibv_query_gid(self.context, 1, 0, gid))
        self.gid = bytes(gid.raw)
        self.efa = _efadv_query(lib.efadv_query_device, self.context, "efadv_device_attr")
        self.can_read = bool(self.efa.device_caps & lib.EFADV_DEVICE_ATTR_CAPS_RDMA_READ)
        self.can_write = bool(self.efa.device_caps & lib.EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE)
        self.can_write_unsolicited = bool(self.efa.device_caps & lib.EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV)
        self.can_limit_rnr = bool(self.efa.device_caps & lib.EFADV_DEVICE_ATTR_CAPS_RNR_RETRY)
        self.full_access = LOCAL_WRITE | REMOTE_READ * self.can_read | REMOTE_WRITE * self.can_write
        self.pd = allocate_pd(self.context)
        self.registered_memory: list[object] = []  # must stay mapped while the card may use it

    def free_pd(self) -> None:
        _check(lib.ibv_dealloc_pd(self.pd))

    def close(self) -> None:
        _check(lib.ibv_close_device(self.context))


class AddressHandle:
    """An AH for the card with that GID."""

    def __init__(self, card: Card, gid: bytes) -> None:
        attributes = ffi.new("struct ibv_ah_attr *", {"is_global": 1, "port_num": 1})
        ffi.memmove(attributes.grh.dgid.raw, gid, len(gid))
        self.raw = _check_pointer(lib.ibv_create_ah(card.pd, attributes))
        self.number: int = _efadv_query(lib.efadv_query_ah, self.raw, "efadv_ah_attr").ahn

    def destroy(self) -> None:
        _check(lib.ibv_destroy_ah(self.raw))


class MemoryRegion:
    """An MR. If `dmabuf` gives a file descriptor and an offset, `address` is only the MR's IOVA."""

    def __init__(
        self, card: Card, address: int, length: int, access: int | None = None, dmabuf: tuple[int, int] | None = None
    ) -> None:
        access = card.full_access if access is None else access
        if dmabuf:
            self.raw = _check_pointer(lib.ibv_reg_dmabuf_mr(card.pd, dmabuf[1], length, address, dmabuf[0], access))
        else:
            self.raw = _check_pointer(
                lib.ibv_reg_mr_iova2(card.pd, ffi.cast("void *", address), length, address, access)
            )
        self.local, self.remote = Sge(address, length, self.raw.lkey), Sge(address, length, self.raw.rkey)

    def part(self, offset: int, length: int) -> Sge:
        return Sge(self.local.address + offset, length, self.local.key)

    def interconnect_validity(self) -> int:
        return int(_efadv_query(lib.efadv_query_mr, self.raw, "efadv_mr_attr").ic_id_validity)

    def deregister(self) -> None:
        _check(lib.ibv_dereg_mr(self.raw))


class Buffer(MemoryRegion):
    """An MR over new host memory. `content` is its bytes, or its size."""

    def __init__(self, card: Card, content: int | bytes, access: int | None = None) -> None:
        self.memory = mmap.mmap(-1, content if isinstance(content, int) else len(content), mmap.MAP_PRIVATE)
        if isinstance(content, bytes):
            self.memory[:] = content
        with ffi.from_buffer(self.memory) as view:
            super().__init__(card, int(ffi.cast("uintptr_t", view)), len(self.memory), access)
        card.registered_memory.append(self.memory)

    def __bytes__(self) -> bytes:
        return self.memory[:]


class CompletionQueue:
    """A CQ of a card, with a completion channel if `events` is true."""

    def __init__(self, card: Card, entries: int = 1024, events: bool = False, source_gid: bool = True) -> None:
        self._channel = _check_pointer(lib.ibv_create_comp_channel(card.context)) if events else ffi.NULL
        self._source_gid, self._unsolicited = source_gid, card.can_write_unsolicited
        attributes = {"cqe": entries, "channel": self._channel, "wc_flags": lib.IBV_WC_STANDARD_FLAGS}
        efa = ffi.new("struct efadv_cq_init_attr *")
        efa.wc_flags = lib.EFADV_WC_EX_WITH_SGID * source_gid | lib.EFADV_WC_EX_WITH_IS_UNSOLICITED * self._unsolicited
        self._ex = _check_pointer(
            lib.efadv_create_cq(
                card.context, ffi.new("struct ibv_cq_init_attr_ex *", attributes), efa, ffi.sizeof(efa[0])
            )
        )
        self.raw = lib.ibv_cq_ex_to_cq(self._ex)
        self.entries: int = self._ex.cqe

    def _current(self) -> Completion:
        cq, efa, gid = self._ex, lib.efadv_cq_from_ibv_cq_ex(self._ex), ffi.new("union ibv_gid *")
        status, op = lib.ibv_wc_read_vendor_err(cq), OPCODES[lib.ibv_wc_read_opcode(cq)]
        if status or not op.startswith("recv"):
            return Completion(cq.wr_id, status, op)
        has_immediate = lib.ibv_wc_read_wc_flags(cq) & lib.IBV_WC_WITH_IMM
        return Completion(
            cq.wr_id,
            status,
            op,
            length=lib.ibv_wc_read_byte_len(cq),
            immediate=socket.ntohl(lib.ibv_wc_read_imm_data(cq)) if has_immediate else None,
            source_qp=lib.ibv_wc_read_src_qp(cq),
            source_ah=lib.ibv_wc_read_slid(cq),
            source_gid=bytes(gid.raw) if self._source_gid and not lib.efadv_wc_read_sgid(efa, gid) else None,
            unsolicited=self._unsolicited and lib.efadv_wc_is_unsolicited(efa),
        )

    def poll(self, limit: int | None = None, before_end: Callable[[], None] | None = None) -> list[Completion]:
        """Does not block. `before_end` is called after the CQEs are read, and before ibv_end_poll()."""
        result = lib.ibv_start_poll(self._ex, ffi.new("struct ibv_poll_cq_attr *"))
        if result:
            _check(0 if result == errno.ENOENT else result)
            return []
        found = [self._current()]
        while len(found) != limit and not lib.ibv_next_poll(self._ex):
            found.append(self._current())
        if before_end:
            before_end()
        lib.ibv_end_poll(self._ex)
        return found

    def wait(self, number: int = 1, timeout: float = 10) -> list[Completion]:
        """Polls until there are that many completions."""
        found: list[Completion] = []
        deadline = time.monotonic() + timeout
        while len(found) < number:
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {len(found)} of {number} completions came: {found}")
            found += self.poll(number - len(found))
        return found

    def arm(self) -> None:
        _check(lib.ibv_req_notify_cq(self.raw, 0))

    def fileno(self) -> int:
        return int(self._channel.fd)

    def take_event(self) -> None:
        _check(ffi.errno if lib.ibv_get_cq_event(self._channel, ffi.new("struct ibv_cq **"), ffi.new("void **")) else 0)
        lib.ibv_ack_cq_events(self.raw, 1)

    def destroy(self) -> None:
        _check(lib.ibv_destroy_cq(self.raw))


class QueuePair:
    """By default an SRD QP in RTS, with a CQ of its own. `datagram` makes it UD; `ready=False` leaves it in RESET."""

    def __init__(
        self,
        card: Card,
        cq: CompletionQueue | None = None,
        depth: int = 256,
        datagram: bool = False,
        unsolicited: bool = False,
        rnr_retry: int | None = None,
        ready: bool = True,
        service_level: int = 0,
    ) -> None:
        self.card, self.cq, self._in_batch = card, cq or CompletionQueue(card), False
        operations = lib.IBV_QP_EX_WITH_SEND | lib.IBV_QP_EX_WITH_SEND_WITH_IMM
        if not datagram:
            operations |= lib.IBV_QP_EX_WITH_RDMA_READ * card.can_read
            operations |= (lib.IBV_QP_EX_WITH_RDMA_WRITE | lib.IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM) * card.can_write
        attributes = ffi.new("struct ibv_qp_init_attr_ex *")
        attributes.send_cq = attributes.recv_cq = self.cq.raw
        attributes.cap = [depth, depth, card.efa.max_sq_sge, card.efa.max_rq_sge, card.efa.inline_buf_size]
        attributes.qp_type = lib.IBV_QPT_UD if datagram else lib.IBV_QPT_DRIVER
        attributes.comp_mask = lib.IBV_QP_INIT_ATTR_PD | lib.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS
        attributes.pd, attributes.send_ops_flags = card.pd, operations
        if datagram:
            self.raw = _check_pointer(lib.ibv_create_qp_ex(card.context, attributes))
        else:
            efa = ffi.new("struct efadv_qp_init_attr *")
            efa.flags, efa.sl = lib.EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV * unsolicited, service_level
            self.raw = _check_pointer(lib.efadv_create_qp_ex(card.context, attributes, efa, ffi.sizeof(efa[0])))
        self._ex = lib.ibv_qp_to_qp_ex(self.raw)
        self.number: int = self.raw.qp_num
        if ready:
            self.bring_up(rnr_retry)

    def bring_up(self, rnr_retry: int | None = None) -> None:
        self.modify("INIT", pkey_index=0, port_num=1, qkey=DEFAULT_QKEY)
        self.modify("RTR")
        self.modify("RTS", sq_psn=0, **({} if rnr_retry is None else {"rnr_retry": rnr_retry}))

    def modify(self, state: str, **attributes: int) -> None:
        change = ffi.new("struct ibv_qp_attr *", {"qp_state": getattr(lib, f"IBV_QPS_{state}"), **attributes})
        _check(lib.ibv_modify_qp(self.raw, change, lib.IBV_QP_STATE + sum(ATTRIBUTE_BITS[name] for name in attributes)))

    def query(self, name: str) -> int:
        attributes = ffi.new("struct ibv_qp_attr *")
        _check(lib.ibv_query_qp(self.raw, attributes, ATTRIBUTE_BITS[name], ffi.new("struct ibv_qp_init_attr *")))
        return int(getattr(attributes, name))

    @property
    def state(self) -> str:
        """Queried from the card, which can change a QP's state without modify()."""
        number = self.query("qp_state")
        return next((name for name in STATES if getattr(lib, f"IBV_QPS_{name}") == number), str(number))

    def peer(self, other: "QueuePair") -> Peer:
        """The destination for work requests to another QP."""
        return Peer(AddressHandle(self.card, other.card.gid), other.number)

    def recv(self, *sges: Sge, id: int = 0) -> None:
        """Posts a receive."""
        sg_list = ffi.new("struct ibv_sge[]", sges)
        wr = ffi.new("struct ibv_recv_wr *", {"wr_id": id, "sg_list": sg_list, "num_sge": len(sges)})
        _check(lib.ibv_post_recv(self.raw, wr, ffi.new("struct ibv_recv_wr **")))

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Work requests posted inside the block share one doorbell, which is rung at its end."""
        if self._in_batch:
            yield
            return
        lib.ibv_wr_start(self._ex)
        self._in_batch = True
        try:
            yield
        finally:
            self._in_batch = False
            error = lib.ibv_wr_complete(self._ex)
        _check(error)

    def _post(self, peer: Peer, data: bytes | tuple[Sge, ...], id: int, begin: Any, *arguments: int) -> None:
        with self.batch():
            self._ex.wr_id, self._ex.wr_flags = id, lib.IBV_SEND_SIGNALED
            begin(self._ex, *arguments)
            if isinstance(data, bytes):
                lib.ibv_wr_set_inline_data(self._ex, ffi.from_buffer(data), len(data))
            else:
                lib.ibv_wr_set_sge_list(self._ex, len(data), ffi.new("struct ibv_sge[]", data))
            lib.ibv_wr_set_ud_addr(self._ex, peer.ah.raw, peer.qpn, peer.qkey)

    def send(
        self, peer: Peer, *sges: Sge, inline: bytes | None = None, immediate: int | None = None, id: int = 0
    ) -> None:
        """Posts a send."""
        operation = (lib.ibv_wr_send,) if immediate is None else (lib.ibv_wr_send_imm, socket.htonl(immediate))
        self._post(peer, sges if inline is None else inline, id, *operation)

    def read(self, peer: Peer, local: Sge, remote: Sge, id: int = 0) -> None:
        """Posts an RDMA read."""
        self._post(peer, (local,), id, lib.ibv_wr_rdma_read, remote.key, remote.address)

    def write(self, peer: Peer, local: Sge, remote: Sge, immediate: int | None = None, id: int = 0) -> None:
        """Posts an RDMA write."""
        if immediate is None:
            self._post(peer, (local,), id, lib.ibv_wr_rdma_write, remote.key, remote.address)
        else:
            self._post(
                peer, (local,), id, lib.ibv_wr_rdma_write_imm, remote.key, remote.address, socket.htonl(immediate)
            )

    def destroy(self) -> None:
        _check(lib.ibv_destroy_qp(self.raw))
