"""Registered memory that can vanish without the model's knowledge."""

import mmap
import os

from srd_in_worker import c_call
from srdlab.verbs import MemoryRegion


class FileMemory(MemoryRegion):
    def __init__(self, card, length):
        self._file = os.memfd_create("truncated")
        os.ftruncate(self._file, length)
        address = c_call("mmap", 0, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, self._file, 0)
        super().__init__(card, address, length)

    def truncate(self):
        os.ftruncate(self._file, 0)
