"""Ways to put new pages behind an address. They run in a worker, which should not have to import pytest."""

import ctypes
import mmap
import os

MAP_FIXED, MREMAP_MAYMOVE, MREMAP_FIXED = 0x10, 1, 2


def _call(name: str, *arguments: int) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    function.restype = ctypes.c_long if name in ("mmap", "mremap") else ctypes.c_int
    result: int = function(*map(ctypes.c_long, arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _map(address: int, size: int, flags: int) -> int:
    return _call(
        "mmap", address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON | flags, -1, 0
    )


def map_over(address: int, size: int) -> None:
    _map(address, size, MAP_FIXED)


def unmap(address: int, size: int) -> None:
    _call("munmap", address, size)
    map_over(address, size)


def discard_last_page(address: int, size: int) -> None:
    _call("madvise", address + size - mmap.PAGESIZE, mmap.PAGESIZE, mmap.MADV_DONTNEED)


def move_away(address: int, size: int) -> None:
    _call("mremap", address, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, _map(0, size, 0))
    map_over(address, size)
