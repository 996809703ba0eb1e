"""What rdma-core 65 has and srdlab.verbs lacks, for a test that runs on it."""

import ctypes
import errno
import os
import struct
from ctypes import byref, c_uint32, c_uint64, c_void_p

import pytest
from srdlab._verbs import ffi, lib

from srdlab.verbs import CompletionQueue
from support import ROOT, eventually

CQE_SIZE, WITH_DMABUF, WITH_FLAGS, SINGLE_THREADED = 32, 1, 1, 1


def on_rdma_core_65(test):
    prefix = ROOT / ".deps/libfabric-2.6"
    missing = pytest.mark.skipif(
        not prefix.exists(), reason="needs .deps/libfabric-2.6, which `make test-all` installs"
    )
    return pytest.mark.slow(pytest.mark.versions(missing(pytest.mark.srdlab(libfabric=prefix)(test))))


def function(name, returns=ctypes.c_int):
    """As a program that is linked with rdma-core would find it."""
    ctypes.CDLL("libefa.so.1", os.RTLD_GLOBAL)
    found = getattr(ctypes.CDLL(None, use_errno=True), name)
    found.restype = returns
    return found


def pointer(cdata):
    return c_void_p(int(ffi.cast("uintptr_t", cdata)))


def check(error):
    if error:
        raise OSError(error, os.strerror(error))


class SpecialCq(CompletionQueue):
    """`dmabuf` is the ring's address for the CPU or 0, its length, its offset and the descriptor."""

    def __init__(self, card, entries, dmabuf=None, single_threaded=False):
        self._source_gid = self._unsolicited = False
        attributes = ffi.new("struct ibv_cq_init_attr_ex *", {"cqe": entries, "wc_flags": lib.IBV_WC_STANDARD_FLAGS})
        if single_threaded:
            struct.pack_into("=II", ffi.buffer(attributes), 40, WITH_FLAGS, SINGLE_THREADED)
        efa = struct.pack("=16xQQQQi4x", WITH_DMABUF if dmabuf else 0, *(dmabuf or [0] * 4))
        efa_pointer = ffi.cast("struct efadv_cq_init_attr *", ffi.from_buffer(efa))
        self._ex = lib.efadv_create_cq(card.context, attributes, efa_pointer, len(efa))
        check(0 if self._ex else ffi.errno)
        self.raw, self.entries = lib.ibv_cq_ex_to_cq(self._ex), self._ex.cqe


class RingReader:
    """Reads a CQ's ring itself, as libfabric's efa provider and GPU kernels do."""

    def __init__(self, cq, past_the_hooks=False):
        query = ctypes.CDLL("libefa.so.1").efadv_query_cq if past_the_hooks else function("efadv_query_cq")
        attributes = ctypes.create_string_buffer(32)
        check(query(pointer(cq.raw), attributes, len(attributes)))
        self._ring, self._depth, self._doorbell = struct.unpack("=8xQ4xIQ", attributes)
        self.count = 0

    def has_entry(self):
        flags = ctypes.c_uint8.from_address(self._ring + self.count % self._depth * CQE_SIZE + 3).value
        return flags % 2 != self.count // self._depth % 2

    def read(self, number):
        for _ in range(number):
            eventually(self.has_entry)
            self.count += 1

    def ring_doorbell(self):
        c_uint32.from_address(self._doorbell).value = self.count % 2**16


class Counter:
    """`dmabuf` is the offset and the descriptor of the memory for its successes, if that is not libefa's."""

    def __init__(self, card, dmabuf=None):
        context, attributes = pointer(card.context), bytes(12)
        if dmabuf:
            efa = struct.pack("=8xI4x8xQi4xB7x32x", 1, *dmabuf, 1)
            self._raw = function("efadv_create_comp_cntr", c_void_p)(context, attributes, efa, len(efa))
        else:
            self._raw = function("ibv_create_comp_cntr", c_void_p)(context, attributes)
        check(0 if self._raw else ctypes.get_errno() or errno.EIO)

    def attach(self, qp, operations):
        attributes = struct.pack("=4xI", operations)
        check(function("ibv_qp_attach_comp_cntr")(pointer(qp.raw), c_void_p(self._raw), attributes))

    def call(self, verb, *values):
        check(function(f"ibv_{verb}_comp_cntr")(c_void_p(self._raw), *map(c_uint64, values)))

    def read(self, verb="read"):
        value = c_uint64()
        check(function(f"ibv_{verb}_comp_cntr")(c_void_p(self._raw), byref(value)))
        return value.value
