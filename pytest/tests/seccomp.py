"""For a worker that has this folder on its PYTHONPATH."""

import ctypes
import errno
import platform
import struct

NUMBER, SECOND_ARGUMENT = 0, 24  # offsets in the kernel's seccomp_data
PROCMAP_QUERY = 0xC0686611


def _refuse(error, conditions):
    load, jump_if_equal, give, as_errno, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(give, 0, 0, as_errno | error)]
    for offset, value in conditions.items():
        steps = [(load, 0, 0, offset), (jump_if_equal, 0, len(steps), value), *steps]
    steps.append((give, 0, 0, allow))
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, set_no_new_privs, set_seccomp, mode_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(set_no_new_privs, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, mode_filter, struct.pack("HP", len(steps), ctypes.addressof(program))) == 0


def forbid_process_vm_readv():
    """As a container's seccomp profile may."""
    _refuse(errno.EPERM, {NUMBER: {"x86_64": 310, "aarch64": 270}[platform.machine()]})


def forbid_procmap_query():
    """As a kernel before Linux 6.11 does."""
    _refuse(errno.ENOTTY, {NUMBER: {"x86_64": 16, "aarch64": 29}[platform.machine()], SECOND_ARGUMENT: PROCMAP_QUERY})
