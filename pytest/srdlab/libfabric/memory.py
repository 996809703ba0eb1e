"""Host and accelerator memory, and its registration."""

import ctypes
import hashlib
import mmap
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from srdlab._fabric import ffi, lib
from srdlab.libfabric import library
from srdlab.libfabric.domain import Domain
from srdlab.libfabric.terms import Flag
from srdlab.util.errors import SrdlabError, Unavailable

CHUNK_SIZE = 4 << 20
RMA_ACCESS = Flag.READ | Flag.WRITE | Flag.REMOTE_READ | Flag.REMOTE_WRITE
# With no 0, a byte that was never written always shows. With no 4, no payload passes for a version 4 header.
_AVOID_0_AND_4 = bytes.maketrans(b"\x00\x04", b"\xff\xfe")


class Memory(ABC):
    """Zeroed at first. It lasts as long as the process, so that a late write by the provider harms nothing else."""

    address: int
    interface: int

    def __init__(self, domain: Domain, size: int) -> None:
        self._domain, self._size, self._mr = domain, max(size, 1), None

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes: ...

    @abstractmethod
    def write(self, offset: int, data: bytes) -> None: ...

    @property
    def descriptor(self) -> Any:
        return lib.fi_mr_desc(self._mr) if self._mr else ffi.NULL

    def register(self, access: Flag | None = None) -> int:
        """Returns its key."""
        if access is None:
            access = Flag.SEND | Flag.RECV | (RMA_ACCESS if self._domain.info.caps & (Flag.RMA | Flag.ATOMIC) else 0)
        whole = ffi.new("struct iovec *", [ffi.cast("void *", self.address), self._size])
        attributes = {"mr_iov": whole, "iov_count": 1, "access": access, "iface": self.interface}
        mr = ffi.new("struct fid_mr **")
        wanted = ffi.new("struct fi_mr_attr *", {**attributes, "requested_key": self.address})
        library.call("fi_mr_regattr", self._domain.raw, wanted, 0, mr)
        self._mr = mr[0]
        self._domain.mrs.append(self._mr)
        return int(lib.fi_mr_key(self._mr))

    def deregister(self) -> None:
        library.close(self._mr)
        self._domain.mrs.remove(self._mr)
        self._mr = None


class HostMemory(Memory):
    interface = lib.FI_HMEM_SYSTEM

    def __init__(self, domain: Domain, size: int) -> None:
        super().__init__(domain, size)
        self._bytes = ffi.from_buffer(mmap.mmap(-1, self._size, mmap.MAP_PRIVATE))
        self.address = int(ffi.cast("uintptr_t", self._bytes))

    def read(self, offset: int, length: int) -> bytes:
        return bytes(ffi.unpack(self._bytes + offset, length))

    def write(self, offset: int, data: bytes) -> None:
        ffi.memmove(self._bytes + offset, data, len(data))


@cache
def _cuda_driver() -> ctypes.CDLL:
    context = ctypes.c_void_p()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Unavailable(f"there is no CUDA driver: {error}") from None
    if driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or driver.cuCtxSetCurrent(context):
        raise Unavailable("the CUDA driver finds no accelerator")
    return driver


def _cuda(name: str, *arguments: Any) -> None:
    wide = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
    if error := getattr(_cuda_driver(), name)(*wide):
        raise SrdlabError(f"{name} failed with CUDA error {error}")


class CudaMemory(Memory):
    interface = lib.FI_HMEM_CUDA

    def __init__(self, domain: Domain, size: int) -> None:
        super().__init__(domain, size)
        pointer = ctypes.c_uint64()
        _cuda("cuMemAlloc_v2", ctypes.byref(pointer), self._size)
        _cuda("cuMemsetD8_v2", pointer, 0, self._size)
        _cuda("cuCtxSynchronize")
        self.address = pointer.value

    def read(self, offset: int, length: int) -> bytes:
        copy = ctypes.create_string_buffer(length)
        _cuda("cuMemcpyDtoH_v2", copy, self.address + offset, length)
        return copy.raw

    def write(self, offset: int, data: bytes) -> None:
        _cuda("cuMemcpyHtoD_v2", self.address + offset, data, len(data))
        _cuda("cuCtxSynchronize")


class Iov(NamedTuple):
    memory: Memory
    offset: int
    length: int

    @property
    def pointer(self) -> Any:
        return ffi.cast("void *", self.memory.address + self.offset)

    def _chunks(self) -> Iterator[tuple[int, int]]:
        end = self.offset + self.length
        return ((offset, min(CHUNK_SIZE, end - offset)) for offset in range(self.offset, end, CHUNK_SIZE))

    def read(self) -> bytes:
        return self.memory.read(self.offset, self.length)

    def write(self, data: bytes) -> None:
        self.memory.write(self.offset, data)

    def fill(self, byte: int) -> None:
        for offset, length in self._chunks():
            self.memory.write(offset, bytes([byte]) * length)

    def fill_randomly(self, seed: str) -> None:
        source = random.Random(seed)
        for offset, length in self._chunks():
            self.memory.write(offset, source.randbytes(length).translate(_AVOID_0_AND_4))

    def is_zero(self) -> bool:
        return all(self.memory.read(offset, length) == bytes(length) for offset, length in self._chunks())

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for offset, length in self._chunks():
            digest.update(self.memory.read(offset, length))
        return digest.digest()
