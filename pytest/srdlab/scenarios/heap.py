"""Runs in a worker. In a test module it would make the worker import pytest, which takes seconds under emulation."""

import ctypes


class _Mallinfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_uint * 10),)


class _Mallinfo2(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def heap_in_use() -> int:
    libc = ctypes.CDLL(None)
    if sanitized := getattr(libc, "__sanitizer_get_current_allocated_bytes", None):
        return int(sanitized())
    # glibc has mallinfo2() since 2.33.
    ask, ask.restype = (libc.mallinfo2, _Mallinfo2) if hasattr(libc, "mallinfo2") else (libc.mallinfo, _Mallinfo)
    _, _, _, _, in_mappings, _, _, in_arenas, _, _ = ask().fields
    return int(in_mappings + in_arenas)
