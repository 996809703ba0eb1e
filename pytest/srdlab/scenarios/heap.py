"""Runs in a worker. In a test module it would make the worker import pytest, which takes seconds under emulation."""

import ctypes


class _Mallinfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def heap_in_use() -> int:
    libc = ctypes.CDLL(None)
    if sanitized := getattr(libc, "__sanitizer_get_current_allocated_bytes", None):
        return int(sanitized())
    libc.mallinfo2.restype = _Mallinfo
    _, _, _, _, in_mappings, _, _, in_arenas, _, _ = libc.mallinfo2().fields
    return int(in_mappings + in_arenas)
