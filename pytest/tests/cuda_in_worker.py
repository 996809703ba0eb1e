"""What the tests of srd on accelerator memory run inside a worker, whose CUDA context they choose."""

from contextlib import contextmanager
from functools import cache

from srdlab._fabric import lib

from cuda_support import GRANULE, Driver
from srdlab.conform.cuda import CONTEXT_SYNC_MEMOPS, SYNC_MEMOPS
from srdlab.libfabric.memory import Memory

driver = cache(Driver)


def bind(which):
    """Gives the thread no context, device 1's primary one, or a new one on device 0."""
    cu = driver()
    contexts = {
        "none": lambda: 0,
        "other-device": lambda: cu.get("cuDevicePrimaryCtxRetain", 1),
        "own": lambda: cu.get("cuCtxCreate_v2", 0, 0),
    }
    assert cu.cuCtxSetCurrent(contexts[which]()) == 0
    return current()


def current():
    return driver().get("cuCtxGetCurrent")


@contextmanager
def in_primary_context():
    cu = driver()
    assert cu.cuCtxPushCurrent_v2(cu.get("cuDevicePrimaryCtxRetain", 0)) == 0
    yield cu
    assert cu.get("cuCtxPopCurrent_v2") > 0


class Allocated(Memory):
    """From cuMemAlloc on device 0. Writing does not wait for the copy to land."""

    interface = lib.FI_HMEM_CUDA

    def __init__(self, domain, size):
        super().__init__(domain, size)
        self.address = self.allocate(size)

    def allocate(self, size):
        with in_primary_context() as cu:
            return cu.get("cuMemAlloc_v2", size)

    def read(self, offset, length):
        with in_primary_context() as cu:
            return cu.read(self.address + offset, length)

    def write(self, offset, data):
        with in_primary_context() as cu:
            assert cu.cuMemcpyHtoD_v2(self.address + offset, data, len(data)) == 0


class Mapped(Allocated):
    """From cuMemCreate, with its middle at the border between two mappings. No context exists for it."""

    def allocate(self, size):
        return driver().mappings(2) + GRANULE - size // 2


def copies_wait(address):
    with in_primary_context() as cu:
        return bool(
            cu.get("cuPointerGetAttribute", SYNC_MEMOPS, address) or cu.get("cuCtxGetFlags") & CONTEXT_SYNC_MEMOPS
        )
