"""For a worker that has this folder on its PYTHONPATH."""

import ctypes
import errno
import platform
import struct

NUMBER, FIRST_ARGUMENT, SECOND_ARGUMENT = 0, 16, 24  # offsets in the kernel's seccomp_data
PROCMAP_QUERY = 0xC0686611
ADDR_NO_RANDOMIZE = 0x40000
# On x86-64: what Docker's default profile refuses to a process without capabilities, and a run might want.
REFUSED_IN_A_CONTAINER = {
    **{"mount": 165, "umount2": 166, "sethostname": 170, "unshare": 272, "setns": 308, "pidfd_getfd": 438},
    **{"mbind": 237, "set_mempolicy": 238, "get_mempolicy": 239, "migrate_pages": 256, "move_pages": 279},
    **{"perf_event_open": 298, "kcmp": 312, "bpf": 321, "userfaultfd": 323, "process_madvise": 440},
    **{"io_uring_setup": 425, "the supervisor's requests": 0x5D1AB, "a call that it skips": 0xFFFFFFFF},
}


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


def forbid_userfaultfd():
    _refuse(errno.EPERM, {NUMBER: {"x86_64": 323, "aarch64": 282}[platform.machine()]})


def forbid_as_a_container_does():
    personality, clone3 = 135, 435
    for number in REFUSED_IN_A_CONTAINER.values():
        _refuse(errno.EPERM, {NUMBER: number})
    _refuse(errno.EPERM, {NUMBER: personality, FIRST_ARGUMENT: ADDR_NO_RANDOMIZE})
    _refuse(errno.ENOSYS, {NUMBER: clone3})
