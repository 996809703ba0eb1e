"""Reads a trace file, up to the cut if it was cut off. sim/trace/format.h defines the frames."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from pathlib import Path

from srdlab._control import ffi, lib
from srdlab.spec import protocol
from srdlab.util import inputs
from srdlab.util.errors import UsageError

FORMAT_VERSION: int = lib.TRACE_FORMAT_VERSION
MAX_BYTES = 2**30
LINKTYPE_USER0: int = lib.TRACE_LINKTYPE
NO_QP: int = lib.TRACE_NO_QP
SECTION_START = bytes.fromhex("0a0d0d0a")
LITTLE_ENDIAN = bytes.fromhex("4d3c2b1a")
BLOCK_INTERFACE, BLOCK_STATISTICS, BLOCK_PACKET = 1, 5, 6
OPTION_DROPPED = 5

_UNSIGNED_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
# Name and struct code of each field in a frame's header. The dissector is generated from this too.
HEADER_FIELDS = tuple(
    (name, _UNSIGNED_CODES[ffi.sizeof(member.type)]) for name, member in ffi.typeof("struct trace_header").fields
)
HEADER = struct.Struct("<" + "".join(code for _, code in HEADER_FIELDS))
_BLOCK = struct.Struct("<II")
_PACKET = struct.Struct("<IIIII")


class Kind(IntEnum):
    PACKET = lib.TRACE_PACKET
    COMMAND = lib.TRACE_COMMAND
    FAULT = lib.TRACE_FAULT
    MISUSE = lib.TRACE_MISUSE
    GAP = lib.TRACE_GAP


class Flag(IntFlag):
    DATAGRAM = lib.TRACE_DATAGRAM
    HAS_IMMEDIATE = lib.TRACE_HAS_IMMEDIATE
    WILL_RETRY = lib.TRACE_WILL_RETRY
    LOST = lib.TRACE_LOST
    USER_DATA = lib.TRACE_USER_DATA


HEADERLESS = (Flag.DATAGRAM | Flag.USER_DATA).value


@dataclass(slots=True)
class Event:
    """One frame. From version on, the fields are those of its header, in order, up to number."""

    time_ns: int
    data: bytes  # the start of a send's payload, or a note's text
    version: int
    kind: int
    op: int
    status: int
    flags: int
    nic: int
    to_nic: int
    reserved: int
    node: int
    qp: int
    to_node: int
    to_qp: int
    pid: int
    request: int
    length: int
    immediate: int
    number: int = 0  # among all the run's records, from 1

    @property
    def packet_type(self) -> protocol.PacketType | None:
        is_srd_send = self.kind == Kind.PACKET and not self.op and not self.flags & HEADERLESS
        return protocol.packet_type_of(self.data) if is_srd_send else None

    @property
    def name(self) -> str:
        """A packet's protocol type, or else its operation."""
        packet_type = self.packet_type
        return packet_type.name if packet_type else protocol.OPS[self.op]

    @property
    def text(self) -> str:
        return "".join(char if char.isprintable() else "?" for char in self.data.decode(errors="replace"))


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    dropped: int = 0
    cut_at: int | None = None  # the byte from which the file is missing or damaged


class _Damaged(Exception):
    pass


def _blocks(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        block_type, size = _BLOCK.unpack_from(data, offset)
        if size < 12 or size % 4 or data[offset + size - 4 : offset + size] != data[offset + 4 : offset + 8]:
            raise _Damaged
        yield block_type, data[offset + 8 : offset + size - 4]
        offset += size


def _event(body: bytes, path: Path) -> Event:
    _, high, low, captured, _ = _PACKET.unpack_from(body)
    frame = body[_PACKET.size : _PACKET.size + captured]
    event = Event(high << 32 | low, frame[HEADER.size :], *HEADER.unpack_from(frame))
    if event.version > FORMAT_VERSION:
        raise UsageError(f"{path} is a trace of version {event.version}, and this srdlab reads up to {FORMAT_VERSION}")
    if event.kind > Kind.GAP or event.op >= len(protocol.OPS):
        raise _Damaged
    return event


def _dropped(body: bytes) -> int:
    offset = 12
    while offset < len(body):
        code, size = struct.unpack_from("<HH", body, offset)
        if code == OPTION_DROPPED:
            return int(struct.unpack_from("<Q", body, offset + 4)[0])
        offset += 4 + size + -size % 4
    return 0


def read(path: Path | str) -> Trace:
    path = Path(path)
    data = inputs.read(path, "trace", MAX_BYTES, "; Wireshark reads larger ones")
    if not data.startswith(SECTION_START) or not LITTLE_ENDIAN.startswith(data[8:12]):
        raise UsageError(f"{path} is {'not a pcapng file as --trace writes it' if data else 'empty'}")

    trace, offset, complete = Trace(), 0, False
    try:
        for block_type, body in _blocks(data):
            if block_type == BLOCK_INTERFACE and struct.unpack_from("<H", body)[0] != LINKTYPE_USER0:
                raise UsageError(f"{path} is a capture of some other network, not a trace of srdlab")
            if block_type == BLOCK_PACKET:
                trace.events.append(_event(body, path))
            elif block_type == BLOCK_STATISTICS:
                trace.dropped += _dropped(body)
            complete = block_type == BLOCK_STATISTICS
            offset += len(body) + 12
    except (_Damaged, struct.error):
        complete = False
    trace.cut_at = None if complete else offset
    number = 0
    for event in trace.events:
        event.number = number = number + (trace.dropped if event.kind == Kind.GAP else 1)
    return trace
