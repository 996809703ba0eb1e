"""Verbs commands sent straight to the kernel driver, for what libefa does not pass on, or an older libefa lacks.

The commands and their ioctl encoding are libefa's. No ring is mapped, so a queue that is created here cannot be used.
"""

import ctypes
import fcntl
import os
import struct
from collections.abc import Mapping
from enum import Enum, IntEnum, IntFlag
from typing import NamedTuple

from srdlab.verbs import Card, QueuePair

HEADER, ATTRIBUTE = struct.Struct("=HHHHQII"), struct.Struct("=HHHH8s")
RDMA_VERBS_IOCTL = 0xC0181B01
DRIVER_EFA = 17
CORE_IN, CORE_OUT, WRITE_COMMAND, DRIVER_IN, DRIVER_OUT = 0, 1, 2, 0x1000, 0x1001
MANDATORY = 1
INLINE_BYTES = 8
COMP_TX_BATCH_AND_MIN_SQ_WR = 3
QP_TYPE_DRIVER, NO_CHANNEL = 0xFF, -1
WQE_SIZE, RX_DESCRIPTOR_SIZE, CQE_SIZE = 64, 16, 32
BUFFER, BUFFER_IS_POINTER = struct.Struct("=I12xQQ"), 1
SUCCESSES_BUFFER, ERRORS_BUFFER = 0x1000, 0x1001


class Method(Enum):
    """The number of an ioctl's object, and of its method."""

    INVOKE_WRITE = 0, 0
    QUERY_PORT_SPEED = 0, 7
    QUERY_COMP_COUNTER_LIMITS = 0, 8
    ATTACH_COMP_COUNTER = 4, 2
    CREATE_COMP_COUNTER = 19, 0
    DESTROY_COMP_COUNTER = 19, 1
    MODIFY_COMP_COUNTER = 19, 2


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


class Counted(IntFlag):
    """The operations for which a completion counter can be attached."""

    SEND = 1 << 0
    RECV = 1 << 1
    READ = 1 << 2
    REMOTE_READ = 1 << 3
    WRITE = 1 << 4
    REMOTE_WRITE = 1 << 5


class CompCounterLimits(NamedTuple):
    counters: int
    max_value: int
    operations: int


class ContextResponse(NamedTuple):
    """From the driver's struct efa_ibv_alloc_ucontext_resp."""

    sub_cqs: int
    inline_size: int
    max_llq_size: int
    max_tx_batch: int
    min_sq_wr: int
    inline_size_ex: int


def _ioctl(fd: int, method: Method, inputs: Mapping[int, bytes | int], outputs: Mapping[int, str]) -> tuple[int, ...]:
    """Inputs and outputs go by attribute id. An input that is a number is an object's handle; an output has a format
    of `struct`. Returns the fields of the outputs, and then the handles, of which the kernel fills in a new one."""
    handles = {name: data for name, data in inputs.items() if isinstance(data, int)}
    buffers = {
        name: ctypes.create_string_buffer(data, len(data))
        for name, data in inputs.items()
        if isinstance(data, bytes) and data
    }
    buffers |= {name: ctypes.create_string_buffer(struct.calcsize(f"={form}")) for name, form in outputs.items()}

    attributes = [ATTRIBUTE.pack(name, 0, MANDATORY, 0, struct.pack("=Q", handle)) for name, handle in handles.items()]
    for name, buffer in buffers.items():
        inline = name in inputs and len(buffer) <= INLINE_BYTES
        data = buffer.raw if inline else struct.pack("=Q", ctypes.addressof(buffer))
        attributes.append(ATTRIBUTE.pack(name, len(buffer), MANDATORY, 0, data))
    size = HEADER.size + len(attributes) * ATTRIBUTE.size
    message = bytearray(HEADER.pack(size, *method.value, len(attributes), 0, DRIVER_EFA, 0) + b"".join(attributes))
    fcntl.ioctl(fd, RDMA_VERBS_IOCTL, message)
    fields = [field for name, form in outputs.items() for field in struct.unpack(f"={form}", buffers[name].raw)]
    return *fields, *struct.unpack_from("=" + "8xQ" * len(handles), message, HEADER.size)


def port_speed_mbps(card: Card) -> int:
    (hundreds,) = _ioctl(card.context.cmd_fd, Method.QUERY_PORT_SPEED, {0: struct.pack("=Q", 1)}, {1: "Q"})
    return 100 * hundreds


def comp_counter_limits(card: Card) -> CompCounterLimits:
    outputs = dict(enumerate("IQI"))
    return CompCounterLimits(*_ioctl(card.context.cmd_fd, Method.QUERY_COMP_COUNTER_LIMITS, {}, outputs))


class CompCounter:
    """A completion counter in the card's own context. `words` are its successes and its errors."""

    def __init__(self, card: Card, content: int = 0) -> None:
        self._fd, self.words = card.context.cmd_fd, (ctypes.c_uint64 * 2)(content, content)
        card.registered_memory.append(self.words)
        buffers = {
            name: BUFFER.pack(BUFFER_IS_POINTER, ctypes.addressof(self.words) + 8 * index, 8)
            for index, name in enumerate((SUCCESSES_BUFFER, ERRORS_BUFFER))
        }
        (self._handle,) = _ioctl(self._fd, Method.CREATE_COMP_COUNTER, {0: 0, **buffers}, {})

    def attach(self, qp: QueuePair, operations: int) -> None:
        inputs: dict[int, bytes | int] = {0: qp.raw.handle, 1: self._handle, 2: struct.pack("=I", operations)}
        _ioctl(self._fd, Method.ATTACH_COMP_COUNTER, inputs, {})

    def modify(self, value: int, add: bool = False, errors: bool = False) -> None:
        numbers = {name: struct.pack("=Q", number) for name, number in enumerate((errors, add, value), 1)}
        _ioctl(self._fd, Method.MODIFY_COMP_COUNTER, {0: self._handle, **numbers}, {})

    def destroy(self) -> None:
        _ioctl(self._fd, Method.DESTROY_COMP_COUNTER, {0: self._handle}, {})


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
        outputs = {CORE_OUT: reply_format, DRIVER_OUT: efa_reply_format}
        return _ioctl(self._fd, Method.INVOKE_WRITE, inputs, outputs)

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
