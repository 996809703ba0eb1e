"""For a worker that has this folder on its PYTHONPATH."""

import ctypes
import errno
import platform
import struct


def forbid_process_vm_readv():
    """As a container's seccomp profile may."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    load_number, jump_if_equal, give, as_errno, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, number),
        (give, 0, 0, as_errno | errno.EPERM),
        (give, 0, 0, allow),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, set_no_new_privs, set_seccomp, mode_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(set_no_new_privs, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, mode_filter, struct.pack("HP", len(steps), ctypes.addressof(program))) == 0
