"""CUDA's driver and its memory, for tests that run on a node with accelerators."""

import ctypes
import struct
from ctypes import byref, c_int

from srdlab.conform.cuda import SIZE as GRANULE
from srdlab.conform.cuda import SYNC_MEMOPS, Library


class Driver(Library):
    """Initialised, and with no context unless a device is given."""

    def __init__(self, device=None):
        super().__init__("libcuda.so.1")
        assert self.cuInit(0) == 0
        if device is not None:
            self.use(device)

    def use(self, device):
        assert self.cuCtxSetCurrent(self.get("cuDevicePrimaryCtxRetain", device)) == 0

    def mappings(self, count, device=0):
        """Adjacent mappings of cuMemCreate's memory, which only that device may access. Needs no context."""
        start = self.get("cuMemAddressReserve", count * GRANULE, 0, 0, 0)
        for index in range(count):
            handle = self.get("cuMemCreate", GRANULE, struct.pack("4i8xBB6x", 1, 0, 1, device, 0, 1), 0)
            assert self.cuMemMap(start + index * GRANULE, GRANULE, 0, handle, 0) == 0
        assert self.cuMemSetAccess(start, count * GRANULE, struct.pack("3i", 1, device, 3), 1) == 0
        return start

    def set_sync_memops(self, address):
        assert self.cuPointerSetAttribute(byref(c_int(1)), SYNC_MEMOPS, address) == 0

    def read(self, address, size):
        copy = ctypes.create_string_buffer(size)
        assert self.cuMemcpyDtoH_v2(copy, address, size) == 0
        return copy.raw
