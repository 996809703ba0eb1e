"""Verbs commands sent straight to the kernel driver, for what libefa learns from it and does not pass on.

The commands and their ioctl encoding are libefa's. No ring is mapped, so a queue that is created here cannot be used.
"""

import ctypes
import fcntl
import os
import struct
from enum import IntEnum, IntFlag
from typing import NamedTuple

from srdlab.verbs import Card

HEADER, ATTRIBUTE = struct.Struct("=HHHHQII"), struct.Struct("=HHHH8s")
RDMA_VERBS_IOCTL = 0xC0181B01
OBJECT_DEVICE, METHOD_INVOKE_WRITE, DRIVER_EFA = 0, 0, 17
CORE_IN, CORE_OUT, WRITE_COMMAND, DRIVER_IN, DRIVER_OUT = 0, 1, 2, 0x1000, 0x1001
MANDATORY = 1
INLINE_BYTES = 8
COMP_TX_BATCH_AND_MIN_SQ_WR = 3
QP_TYPE_DRIVER, NO_CHANNEL = 0xFF, -1
WQE_SIZE, RX_DESCRIPTOR_SIZE, CQE_SIZE = 64, 16, 32


class Command(IntEnum):
    GET_CONTEXT = 0
    ALLOC_PD = 3
    CREATE_CQ = 18
    CREATE_QP = 24
    QUERY_DEVICE_EX = 0x80000001


class Capability(IntFlag):
    """The kernel's EFA_QUERY_DEVICE_CAPS_* bits, which differ from efadv's."""

    CQ_NOTIFICATIONS = 1 << 2
    IN_ORDER_128 = 1 << 4
    CQ_EXTERNAL_MEMORY = 1 << 7
    COMP_COUNTERS = 1 << 8
    REQUEST_ID_64 = 1 << 9


class ContextResponse(NamedTuple):
    """From the driver's struct efa_ibv_alloc_ucontext_resp."""

    sub_cqs: int
    inline_size: int
    max_llq_size: int
    max_tx_batch: int
    min_sq_wr: int
    inline_size_ex: int


class Context:
    """A device context. Neither it nor its objects are freed before the process exits."""

    def __init__(self, card: Card) -> None:
        self._fd = os.open(f"/dev/infiniband/{card.uverbs_name}", os.O_RDWR)
        efa_request = struct.pack("=I4x", COMP_TX_BATCH_AND_MIN_SQ_WR)
        self.response = ContextResponse(*self._call(Command.GET_CONTEXT, bytes(8), "8x", efa_request, "8xHHIHHH2x"))

    def _call(
        self, command: Command, request: bytes, reply_format: str, efa_request: bytes, efa_reply_format: str
    ) -> tuple[int, ...]:
        """Returns the fields of the core's reply, and then those of the driver's."""
        inputs = {WRITE_COMMAND: struct.pack("=Q", command), CORE_IN: request, DRIVER_IN: efa_request}
        outputs = {CORE_OUT: f"={reply_format}", DRIVER_OUT: f"={efa_reply_format}"}
        buffers = {name: ctypes.create_string_buffer(data, len(data)) for name, data in inputs.items() if data}
        buffers |= {name: ctypes.create_string_buffer(struct.calcsize(form)) for name, form in outputs.items()}

        size = HEADER.size + len(buffers) * ATTRIBUTE.size
        message = bytearray(HEADER.pack(size, OBJECT_DEVICE, METHOD_INVOKE_WRITE, len(buffers), 0, DRIVER_EFA, 0))
        for name, buffer in buffers.items():
            inline = name in inputs and len(buffer) <= INLINE_BYTES
            data = buffer.raw if inline else struct.pack("=Q", ctypes.addressof(buffer))
            message += ATTRIBUTE.pack(name, len(buffer), MANDATORY, 0, data)
        fcntl.ioctl(self._fd, RDMA_VERBS_IOCTL, message)
        return tuple(field for name, form in outputs.items() for field in struct.unpack(form, buffers[name].raw))

    def capabilities(self) -> Capability:
        (mask,) = self._call(Command.QUERY_DEVICE_EX, bytes(8), "184x", b"", "20xI")
        return Capability(mask)

    def allocate_pd(self) -> int:
        (handle,) = self._call(Command.ALLOC_PD, bytes(8), "I", b"", "8x")
        return handle

    def create_cq(self, entries: int) -> int:
        request = struct.pack("=16xIIi4x", entries, 0, NO_CHANNEL)
        efa_request = struct.pack("=4xIH6x", CQE_SIZE, self.response.sub_cqs)
        (handle,) = self._call(Command.CREATE_CQ, request, "I4x", efa_request, "40x")
        return handle

    def create_qp(self, pd: int, cq: int, depth: int) -> tuple[int, ...]:
        """An SRD QP. Returns the sub-CQs of its send and receive queues."""
        request = struct.pack("=16xIII4xIIII4xxBxx", pd, cq, cq, depth, depth, 1, 1, QP_TYPE_DRIVER)
        efa_request = struct.pack("=4xII12x", depth * RX_DESCRIPTOR_SIZE, depth * WQE_SIZE)
        return self._call(Command.CREATE_QP, request, "32x", efa_request, "56xHH4x")
