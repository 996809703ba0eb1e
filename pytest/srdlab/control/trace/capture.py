"""The frames of a capture file, one at a time: pcapng, as --trace writes it, or pcap, and either one gzipped."""

import gzip
import struct
import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path

from srdlab._control import lib
from srdlab.util.errors import UsageError

LINKTYPE_USER0: int = lib.TRACE_LINKTYPE
BLOCK_SECTION, BLOCK_INTERFACE, BLOCK_STATISTICS, BLOCK_PACKET = 0x0A0D0D0A, 1, 5, 6
OPTION_DROPPED, OPTION_TIME_RESOLUTION = 5, 9
SECTION_START, LITTLE_ENDIAN, GZIP_START = map(bytes.fromhex, ("0a0d0d0a", "4d3c2b1a", "1f8b"))
PCAP_TICK_NS = {bytes.fromhex("d4c3b2a1"): 1000, bytes.fromhex("4d3cb2a1"): 1}  # by a pcap file's first bytes
NS_PER_S = 10**9
CHUNK = 2**16
# A larger size or count than these is damage, and would take any amount of memory.
MAX_BLOCK, MAX_INTERFACES = 2**24, 2**16

_BLOCK = struct.Struct("<II")
_PACKET = struct.Struct("<IIIII")
_PCAP_HEADER = struct.Struct("<4s16xI")
_PCAP_RECORD = struct.Struct("<IIII")

Frame = tuple[int, bytes]  # its time in nanoseconds, and its bytes


class Damaged(Exception):
    pass


def _option(body: bytes, offset: int, wanted: int) -> bytes:
    while offset < len(body):
        code, size = struct.unpack_from("<HH", body, offset)
        if code == wanted:
            return body[offset + 4 : offset + 4 + size]
        offset += 4 + size + -size % 4
    return b""


def _ticks_per_second(interface: bytes) -> int:
    exponent = (_option(interface, 8, OPTION_TIME_RESOLUTION) or b"\6")[0]
    return int(2 ** (exponent & 0x7F) if exponent & 0x80 else 10**exponent)


class Capture:
    """Frames of other networks, which mergecap may have mixed in, are left out."""

    def __init__(self, path: Path, on_progress: Callable[[int], object] | None = None) -> None:
        """on_progress is told how many bytes of the file have been read, unless the file is a pipe."""
        self.path = path
        self.offset = 0  # of the block being read, in the uncompressed file
        self.dropped = 0  # by the statistics blocks, which Wireshark's tools do not keep
        self._on_progress = on_progress
        self._link_types: set[int] = set()
        self._chunks: Iterator[bytes] = iter(())
        self._buffer, self._at = b"", 0

    def frames(self) -> Iterator[Frame]:
        """Raises Damaged at the first block that is not whole."""
        try:
            with self.path.open("rb") as file:
                self._chunks = self._chunks_of(file)
                yield from self._frames_of_either_format()
        except (EOFError, gzip.BadGzipFile, zlib.error, struct.error):
            raise Damaged from None
        except OSError as error:
            raise UsageError(f"cannot read the trace {self.path}: {error.strerror}") from None
        if not self._link_types:
            raise Damaged
        if LINKTYPE_USER0 not in self._link_types:
            raise UsageError(f"{self.path} is a capture of some other network, not a trace of srdlab")

    def _chunks_of(self, file: BufferedReader) -> Iterator[bytes]:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP_START) else file
        # Unlike read(), read1() gives all that comes before a cut in a gzipped file.
        while chunk := stream.read1(CHUNK):
            if self._on_progress and file.seekable():
                self._on_progress(file.tell())
            yield chunk

    def _has(self, size: int) -> bool:
        """Buffers that many bytes, or else the rest of the file."""
        pieces = [self._buffer[self._at :]]
        missing = size - len(pieces[0])
        while missing > 0 and (chunk := next(self._chunks, b"")):
            pieces.append(chunk)
            missing -= len(chunk)
        self._buffer, self._at = b"".join(pieces), 0
        return missing <= 0

    def _take(self, size: int) -> bytes:
        if self._at + size > len(self._buffer) and (size > MAX_BLOCK or not self._has(size)):
            raise Damaged
        self._at += size
        return self._buffer[self._at - size : self._at]

    def _has_more(self) -> bool:
        return self._at < len(self._buffer) or self._has(1)

    def _frames_of_either_format(self) -> Iterator[Frame]:
        self._has(12)
        start = self._buffer[:12]
        if start[:4] in PCAP_TICK_NS:
            return self._pcap_frames()
        if start[:4] == SECTION_START and LITTLE_ENDIAN.startswith(start[8:]):
            return self._pcapng_frames()
        raise UsageError(f"{self.path} is {'not a pcapng file as --trace writes it' if start else 'empty'}")

    def _pcap_frames(self) -> Iterator[Frame]:
        magic, link_type = _PCAP_HEADER.unpack(self._take(_PCAP_HEADER.size))
        self._link_types.add(link_type)
        self.offset += _PCAP_HEADER.size
        while link_type == LINKTYPE_USER0 and self._has_more():
            seconds, ticks, captured, _ = _PCAP_RECORD.unpack(self._take(_PCAP_RECORD.size))
            yield seconds * NS_PER_S + ticks * PCAP_TICK_NS[magic], self._take(captured)
            self.offset += _PCAP_RECORD.size + captured

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        while self._has_more():
            head = self._take(_BLOCK.size)
            block_type, size = _BLOCK.unpack(head)
            if size < 12 or size % 4 or (rest := self._take(size - _BLOCK.size))[-4:] != head[4:]:
                raise Damaged
            yield block_type, rest[:-4]
            self.offset += size

    def _pcapng_frames(self) -> Iterator[Frame]:
        ticks_per_second: list[int] = []  # by interface; 0 for one of another network
        for block_type, body in self._blocks():
            if block_type in (BLOCK_PACKET, BLOCK_STATISTICS):
                interface, high, low, captured, _ = _PACKET.unpack_from(body.ljust(_PACKET.size))
                if interface >= len(ticks_per_second):
                    raise Damaged
                if not (ticks := ticks_per_second[interface]):
                    continue
                if block_type == BLOCK_PACKET:
                    yield (high << 32 | low) * NS_PER_S // ticks, body[_PACKET.size : _PACKET.size + captured]
                else:
                    self.dropped += int.from_bytes(_option(body, 12, OPTION_DROPPED)[:8], "little")
            elif block_type == BLOCK_INTERFACE:
                if len(ticks_per_second) == MAX_INTERFACES:
                    raise Damaged
                (link_type,) = struct.unpack_from("<H", body)
                self._link_types.add(link_type)
                ticks_per_second.append(_ticks_per_second(body) if link_type == LINKTYPE_USER0 else 0)
            elif block_type == BLOCK_SECTION:
                ticks_per_second.clear()
