"""Files in memory. conda's Python has no os.memfd_create(), since it is built for an older glibc than it runs on."""

import ctypes
import os

MFD_CLOEXEC = 1


def create(name: str) -> int:
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
