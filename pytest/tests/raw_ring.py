"""Writing a send ring and its doorbell directly, as libfabric 2.6 does."""

import ctypes
import mmap
import struct
from pathlib import Path

INLINE_SEND, WHOLE_AND_SIGNALLED = 0xA0, 0x1C


def _write_only_mappings():
    """(offset in the device's file, address, size) of what libefa has mapped that way, by offset."""
    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    mappings = [(row[2], *row[0].split("-")) for row in rows if row[1] == "-w-s"]
    return sorted((int(offset, 16), int(low, 16), int(high, 16) - int(low, 16)) for offset, low, high in mappings)


class RawSendQueue:
    """For the first QP of the first card, whose doorbell page comes first and whose ring follows it."""

    def __init__(self, qp, depth):
        assert qp.number == 0
        mappings = _write_only_mappings()
        first, self._doorbell, _ = mappings[0]
        self._ring = next(
            address + first + mmap.PAGESIZE - offset
            for offset, address, size in mappings
            if offset <= first + mmap.PAGESIZE < offset + size
        )
        self._depth, self._written = depth, 0

    def write(self, peer, kind=INLINE_SEND, count=1, flipped=0):
        """`flipped` gives the bits to get wrong in the byte that has the phase."""
        control = (WHOLE_AND_SIGNALLED | self._written // self._depth % 2) ^ flipped
        wqe = struct.pack("<HBBHHIHHI", 0, kind, control, peer.qpn, count, 0, peer.ah.number, 0, peer.qkey)
        ctypes.memmove(self._ring + self._written % self._depth * 64, wqe.ljust(64, b"\0"), 64)
        self._written += 1

    def ring(self, count):
        ctypes.c_uint32.from_address(self._doorbell).value = count
