"""Reads a trace file, up to the cut if it was cut off. sim/trace/format.h defines the frames."""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from pathlib import Path

from srdlab._control import ffi, lib
from srdlab.control.trace.capture import Capture, Damaged
from srdlab.spec import protocol
from srdlab.util.errors import UsageError

FORMAT_VERSION: int = lib.TRACE_FORMAT_VERSION
NO_QP: int = lib.TRACE_NO_QP

_UNSIGNED_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
# Name and struct code of each field in a frame's header. The dissector is generated from this too.
HEADER_FIELDS = tuple(
    (name, _UNSIGNED_CODES[ffi.sizeof(member.type)]) for name, member in ffi.typeof("struct trace_header").fields
)
HEADER = struct.Struct("<" + "".join(code for _, code in HEADER_FIELDS))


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
        text = self.data.decode(errors="replace")
        return text if text.isprintable() else "".join(char if char.isprintable() else "?" for char in text)


class Reader:
    """A file's events, one at a time and once. The attributes describe as much as has been read."""

    def __init__(self, path: Path | str, on_progress: Callable[[int], object] | None = None) -> None:
        self._capture = Capture(Path(path), on_progress)
        self._dropped_in_gaps = 0
        self.origin_ns = 0  # the first event's time
        self.cut_at: int | None = None  # the byte from which the file is missing or damaged

    @property
    def dropped(self) -> int:
        """A file that another tool has saved may lack its statistics, its gap, or both."""
        return max(self._capture.dropped, self._dropped_in_gaps)

    def _event(self, time_ns: int, frame: bytes) -> Event:
        if len(frame) < HEADER.size:
            raise Damaged
        event = Event(time_ns, frame[HEADER.size :], *HEADER.unpack_from(frame))
        if event.version > FORMAT_VERSION:
            raise UsageError(
                f"{self._capture.path} is a trace of version {event.version}, "
                f"and this srdlab reads up to {FORMAT_VERSION}"
            )
        if event.kind > Kind.GAP or event.op >= len(protocol.OPS):
            raise Damaged
        return event

    def __iter__(self) -> Iterator[Event]:
        number = 0
        try:
            for time_ns, frame in self._capture.frames():
                event = self._event(time_ns, frame)
                if not number:
                    self.origin_ns = time_ns
                if event.kind == Kind.GAP and (count := re.match(rb"[1-9]\d{0,19}", event.data)):
                    self._dropped_in_gaps += int(count[0])
                    number += int(count[0])
                else:
                    number += 1
                event.number = number
                yield event
        except Damaged:
            self.cut_at = self._capture.offset


@dataclass
class Trace:
    events: list[Event]
    dropped: int
    cut_at: int | None


def read(path: Path | str) -> Trace:
    """Holds every event in memory."""
    reader = Reader(path)
    events = list(reader)
    return Trace(events, reader.dropped, reader.cut_at)
