"""What the tests of the srd provider run inside a worker. Every worker that uses it waits for its imports."""

import contextlib
import ctypes
import errno
import mmap
import os
import platform
import struct
from pathlib import Path

from srdlab._fabric import ffi, lib

from srdlab.libfabric import library
from srdlab.libfabric.terms import Flag

libc = ctypes.CDLL(None, use_errno=True)

MAP_FIXED, MREMAP_MAYMOVE, MREMAP_FIXED, UFFD_USER_MODE_ONLY, CAP_SYS_PTRACE = 0x10, 1, 2, 1, 19
MADV_GUARD_INSTALL, MADV_GUARD_REMOVE = 102, 103
SYS_USERFAULTFD = {"x86_64": 323, "aarch64": 282}[platform.machine()]


def c_call(name, *arguments):
    function = getattr(libc, name)
    function.restype = ctypes.c_long if name in ("mmap", "mremap", "shmat") else ctypes.c_int
    result = function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


# Ways to put other pages behind an address


def map_over(address, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, fd=-1):
    c_call("mmap", address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags | MAP_FIXED, fd, 0)


def unmap_and_map(address, size):
    c_call("munmap", address, size)
    map_over(address, size)


def unmap_the_last_page(address, size):
    unmap_and_map(address + size - mmap.PAGESIZE, mmap.PAGESIZE)


def discard_a_page(address, size):
    c_call("madvise", address + size // 2, mmap.PAGESIZE, mmap.MADV_DONTNEED)


def free_lazily(address, size):
    c_call("madvise", address, size, mmap.MADV_FREE)


def _reserve(size):
    return c_call("mmap", 0, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)


def move_away(address, size):
    c_call("mremap", address, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, _reserve(size))
    map_over(address, size)


def move_onto(address, size):
    c_call("mremap", _reserve(size), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, address)


def shrink(address, size):
    c_call("mremap", address, size, size // 2, 0)
    map_over(address + size // 2, size // 2)


def fork(address, size):
    """The child changes its own copy, which must not wait for a memory monitor that it does not have."""
    if not (pid := os.fork()):
        libc.alarm(10)
        os._exit(libc.munmap(ctypes.c_long(address), ctypes.c_long(size)))
    if status := os.waitpid(pid, 0)[1]:
        raise ChildProcessError(f"wait status {status}")


def discard_often(address, times):
    for _ in range(times):
        c_call("madvise", address, mmap.PAGESIZE, mmap.MADV_DONTNEED)


def map_shared_file(address, size):
    fd = os.memfd_create("shared")
    os.ftruncate(fd, size)
    map_over(address, size, mmap.MAP_SHARED, fd)
    return fd


def map_private_file(address, size):
    fd = os.memfd_create("private")
    os.ftruncate(fd, size)
    map_over(address, size, mmap.MAP_PRIVATE, fd)
    return fd


def guard_a_page_for_a_while(address, size):
    for advice in (MADV_GUARD_INSTALL, MADV_GUARD_REMOVE):
        c_call("madvise", address + size // 2, mmap.PAGESIZE, advice)


def attach_a_segment(address, size):
    private, remove, remap = 0, 0, 0o40000
    segment = c_call("shmget", private, size, 0o600)
    c_call("shmat", segment, address, remap)
    c_call("shmctl", segment, remove, 0)


def attach_a_segment_and_map(address, size):
    attach_a_segment(address, size)
    c_call("shmdt", address)
    map_over(address, size)


def keep_only_the_start(address, size, kept, protection):
    """Makes the memory one fresh mapping with that protection, except for its first bytes."""
    c_call("mmap", address, size, protection, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED, -1, 0)
    protect(address, kept, mmap.PROT_READ | mmap.PROT_WRITE)


def open_up_and_grow(address, size):
    """Only a single mapping can grow."""
    protect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)
    c_call("mremap", address, size, 2 * size, MREMAP_MAYMOVE | MREMAP_FIXED, _reserve(2 * size))
    map_over(address, size)


def protect(address, size, protection):
    c_call("mprotect", address, size, protection)


# What the process may do


def userfaultfd_error(flags=UFFD_USER_MODE_ONLY):
    try:
        os.close(c_call("syscall", SYS_USERFAULTFD, flags))
    except OSError as error:
        return errno.errorcode[error.errno]
    return None


def has_guard_regions():
    return libc.madvise(None, ctypes.c_long(0), MADV_GUARD_INSTALL) == 0


def hides_guard_regions():
    """Whether the kernel has them, and smaps does not show where they have been."""
    with mmap.mmap(-1, mmap.PAGESIZE) as page, contextlib.suppress(OSError):
        page.madvise(MADV_GUARD_INSTALL)
        return " gu " not in Path("/proc/self/smaps").read_text()
    return has_guard_regions()


def deny_userfaultfd():
    """As the default seccomp profiles of container run-times do."""
    load_number, jump_if_equal, give, allow, refuse = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000 | errno.EPERM
    rules = [(load_number, 0, 0, 0), (jump_if_equal, 1, 0, SYS_USERFAULTFD), (give, 0, 0, allow), (give, 0, 0, refuse)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    set_no_new_privs, set_seccomp, mode_filter = 38, 22, 2
    c_call("prctl", set_no_new_privs, 1, 0, 0, 0)
    c_call("prctl", set_seccomp, mode_filter, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0)


def drop_privilege():
    """The capability that lets root use userfaultfd without limits."""
    version_3 = 0x20080522
    header, sets = (ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)()
    c_call("capget", header, sets)
    sets[0] &= ~(1 << CAP_SYS_PTRACE)
    c_call("capset", header, sets)


# Calls that the harness would refuse to make, or cannot express


def error_of(result):
    """Its name without FI_, or None for success."""
    return library.failure("", -result).error if result < 0 else None


def bad_transfers(endpoint, peer, iov, target):
    """Returns the error of each call."""
    pointer, huge, raw = iov.pointer, 1 << 63, endpoint.raw

    def message(iovecs, kind="fi_msg", **fields):
        iov = ffi.NULL if iovecs is None else ffi.new("struct iovec[]", iovecs)
        fields = {"msg_iov": iov, "iov_count": 1 if iovecs is None else len(iovecs), "addr": peer, **fields}
        kept.append(fields)
        return ffi.new(f"struct {kind} *", fields)

    def rma(remote, count=None):
        iov = ffi.NULL if remote is None else ffi.new("struct fi_rma_iov[]", remote)
        return message([(pointer, 8)], "fi_msg_rma", rma_iov=iov, rma_iov_count=count or len(remote))

    def atomic(datatype=lib.FI_UINT64, op=lib.FI_SUM, count=1):
        fields = {
            "msg_iov": ffi.new("struct fi_ioc[]", [(pointer, count)]),
            "rma_iov": ffi.new("struct fi_rma_ioc[]", [(target.address, count, target.key)]),
        }
        kept.append(fields)
        counts = {"iov_count": 1, "rma_iov_count": 1}
        return ffi.new("struct fi_msg_atomic *", {**fields, **counts, "addr": peer, "datatype": datatype, "op": op})

    kept, one, rma_iov = [], [(pointer, 8)], (target.address, huge, target.key)
    results = {
        "send to no address": lib.fi_sendmsg(raw, message(one, addr=peer + 1), 0),
        "send to any address": lib.fi_sendmsg(raw, message(one, addr=lib.FI_ADDR_UNSPEC), 0),
        "inject to no address": lib.fi_inject(raw, pointer, 8, 1 << 40),
        "receive from no address": lib.fi_recvmsg(raw, message(one, addr=peer + 1), 0),
        "send no message": lib.fi_sendmsg(raw, ffi.NULL, 0),
        "receive no message": lib.fi_recvmsg(raw, ffi.NULL, 0),
        "send no tagged message": lib.fi_tsendmsg(raw, ffi.NULL, 0),
        "receive no tagged message": lib.fi_trecvmsg(raw, ffi.NULL, 0),
        "read no message": lib.fi_readmsg(raw, ffi.NULL, 0),
        "atomic of no message": lib.fi_atomicmsg(raw, ffi.NULL, 0),
        "send without a vector": lib.fi_sendmsg(raw, message(None), 0),
        "send from null": lib.fi_sendmsg(raw, message([(ffi.NULL, 8)]), 0),
        "receive into null": lib.fi_recvmsg(raw, message([(ffi.NULL, 8)]), 0),
        "send whose length overflows": lib.fi_sendmsg(raw, message([(pointer, huge)] * 2), 0),
        "claim without a peek": lib.fi_trecvmsg(raw, message(one, "fi_msg_tagged", context=pointer), Flag.CLAIM),
        "claiming peek without a context": lib.fi_trecvmsg(raw, message([], "fi_msg_tagged"), Flag.PEEK | Flag.CLAIM),
        "write without a remote vector": lib.fi_writemsg(raw, rma(None, 1), 0),
        "read whose remote length overflows": lib.fi_readmsg(
            raw, rma([rma_iov, rma_iov, (target.address, 8, target.key)]), 0
        ),
        "atomic of no type": lib.fi_atomicmsg(raw, atomic(datatype=99), 0),
        "atomic of no operation": lib.fi_atomicmsg(raw, atomic(op=99), 0),
        "atomic whose length overflows": lib.fi_atomicmsg(raw, atomic(count=(1 << 61) + 1), 0),
    }
    return {name: error_of(result) for name, result in results.items()}


def bad_controls(endpoint, domain, av, iov):
    """Returns the error of each call."""
    fid, size, number = library.fid(endpoint.raw), ffi.new("size_t *", 1), ffi.new("size_t *", 1)
    room, level = ffi.new("char[]", 64), lib.FI_OPT_ENDPOINT

    def register(length=8, flags=0, **fields):
        iovecs = ffi.new("struct iovec[]", [(iov.pointer, length)] * 2)
        attributes = ffi.new("struct fi_mr_attr *", {"mr_iov": iovecs, "iov_count": 1, "access": Flag.SEND, **fields})
        return lib.fi_mr_regattr(domain.raw, attributes, flags, ffi.new("struct fid_mr **"))

    results = {
        "register two iovecs": register(iov_count=2),
        "register with no such access": register(access=Flag.PEEK),
        "register with a wrong flag": register(flags=Flag.PEEK),
        "register past the end of memory": register(length=(1 << 64) - 1),
        "remove a known and an unknown address": lib.fi_av_remove(av.raw, ffi.new("fi_addr_t[]", [0, 7]), 2, 0),
        "remove with a flag": lib.fi_av_remove(av.raw, ffi.new("fi_addr_t[]", [0]), 1, Flag.MORE),
        "insert null": lib.fi_av_insert(av.raw, ffi.NULL, 1, ffi.NULL, 0, ffi.NULL),
        "insert with a wrong flag": lib.fi_av_insert(av.raw, room, 1, ffi.NULL, Flag.PEEK, ffi.NULL),
        "look up an unknown address": lib.fi_av_lookup(av.raw, 7, room, ffi.new("size_t *", 64)),
        "name into one byte": lib.fi_getname(fid, room, ffi.new("size_t *", 1)),
        "name without a size": lib.fi_getname(fid, room, ffi.NULL),
        "read an error into null": lib.fi_cq_readerr(endpoint._cq, ffi.NULL, 0),
        "get an unknown option": lib.fi_getopt(fid, level, 12345, room, size),
        "get an option into one byte": lib.fi_getopt(fid, level, lib.FI_OPT_MIN_MULTI_RECV, room, size),
        "set an option from one byte": lib.fi_setopt(fid, level, lib.FI_OPT_MIN_MULTI_RECV, number, 1),
        "set an option of another level": lib.fi_setopt(fid, level + 1, lib.FI_OPT_MIN_MULTI_RECV, number, 8),
        "set the RNR retries once enabled": lib.fi_setopt(fid, level, lib.FI_OPT_EFA_RNR_RETRY, number, 8),
        "bind once enabled": lib.fi_ep_bind(endpoint.raw, library.fid(av.raw), 0),
        "read the CQ into null": lib.fi_cq_readfrom(endpoint._cq, ffi.NULL, 1, ffi.NULL),
        "close a bound AV": lib.fi_close(library.fid(av.raw)),
        "close a bound CQ": lib.fi_close(library.fid(endpoint._cq)),
        "close a bound EQ": lib.fi_close(library.fid(endpoint._eqs[0])),
        "close a domain in use": lib.fi_close(library.fid(domain.raw)),
        "close a fabric in use": lib.fi_close(library.fid(domain.fabric)),
    }
    return {name: error_of(result) for name, result in results.items()}


def calls_too_early(domain, av, iov):
    """On an endpoint that is not enabled. Returns the error of each call."""
    raw = library.opened("fi_endpoint", "ep", domain.raw, domain.info)
    results = {
        "inject": lib.fi_inject(raw, iov.pointer, 8, 0),
        "receive": lib.fi_recvmsg(raw, ffi.new("struct fi_msg *"), 0),
        "name": lib.fi_getname(library.fid(raw), ffi.new("char[]", 64), ffi.new("size_t *", 64)),
        "enable without an AV": lib.fi_enable(raw),
        "bind a domain": lib.fi_ep_bind(raw, library.fid(domain.raw), 0),
        "bind an AV": lib.fi_ep_bind(raw, library.fid(av.raw), 0),
        "bind a second AV": lib.fi_ep_bind(raw, library.fid(av.raw), 0),
        "enable without a CQ": lib.fi_enable(raw),
    }
    library.close(raw)
    return {name: error_of(result) for name, result in results.items()}


def query_stats_into(endpoint, capacity):
    """Returns the count, and which of two more entries than that capacity were written."""
    place, entries = ffi.new("void **"), ffi.new("struct fi_srd_stat[]", capacity + 2)
    library.call("fi_open_ops", library.fid(endpoint.raw), lib.FI_SRD_STATS_OPS, 0, place, ffi.NULL)
    count = ffi.cast("struct fi_srd_stats_ops *", place[0]).query(endpoint.raw, entries, capacity)
    return count, [bool(entry.name) for entry in entries]
