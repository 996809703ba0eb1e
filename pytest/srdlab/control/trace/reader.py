"""Reads a trace file, up to the cut if it was cut off. docs/tracing.md describes the format."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from pathlib import Path

from srdlab.spec import protocol
from srdlab.util import inputs
from srdlab.util.errors import UsageError

FORMAT_VERSION = 1
MAX_BYTES = 2**30
LINKTYPE_USER0 = 147
NO_QP = 0xFFFF
SECTION_START = bytes.fromhex("0a0d0d0a")
LITTLE_ENDIAN = bytes.fromhex("4d3c2b1a")
BLOCK_INTERFACE, BLOCK_STATISTICS, BLOCK_PACKET = 1, 5, 6
OPTION_DROPPED = 5

# Name and struct code of each field in a frame's header. The dissector is generated from this too.
HEADER_FIELDS = (
    ("version", "B"),
    ("kind", "B"),
    ("op", "B"),
    ("status", "B"),
    ("flags", "B"),
    ("nic", "B"),
    ("to_nic", "B"),
    ("reserved", "B"),
    ("node", "H"),
    ("qp", "H"),
    ("to_node", "H"),
    ("to_qp", "H"),
    ("pid", "I"),
    ("request", "I"),
    ("length", "I"),
    ("immediate", "I"),
)
HEADER = struct.Struct("<" + "".join(code for _, code in HEADER_FIELDS))
_BLOCK = struct.Struct("<II")
_PACKET = struct.Struct("<IIIII")


class Kind(IntEnum):
    PACKET = 0
    COMMAND = 1
    FAULT = 2
    MISUSE = 3
    GAP = 4


class Flag(IntFlag):
    DATAGRAM = 1
    HAS_IMMEDIATE = 2
    WILL_RETRY = 4
    LOST = 8


@dataclass(slots=True)
class Event:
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

    @property
    def packet_type(self) -> protocol.PacketType | None:
        is_srd_send = self.kind == Kind.PACKET and not self.op and not self.flags & Flag.DATAGRAM.value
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
    return trace
