"""Memory in a worker. It is filled and compared there, so a large buffer never crosses the link."""

import struct
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, Self

from srdlab.lab.worker import Worker
from srdlab.libfabric.endpoint import RmaIov
from srdlab.libfabric.memory import Iov, Memory
from srdlab.libfabric.terms import Flag
from srdlab.process import link
from srdlab.util.errors import UsageError

SHOWN_BYTES = 16


@dataclass
class Allocation:
    worker: Worker
    handle: link.Handle
    address: int
    key: int | None = None  # of its latest registration, which outlives deregistration as a stale key would
    registered: bool = False


class Buffer:
    """Slices are views. It equals another buffer, on any node, or bytes, with the same content."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, allocation: Allocation, offset: int, length: int) -> None:
        self._allocation, self._offset, self._length = allocation, offset, length
        self.worker = allocation.worker

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<{self._length} bytes on node {self.worker.node}>"

    def __getitem__(self, part: slice) -> "Buffer":
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise UsageError("a buffer takes only slices without a step; bytes(buffer) gives its content")
        chosen = range(self._length)[part]
        return Buffer(self._allocation, self._offset + chosen.start, len(chosen))

    @property
    def address(self) -> int:
        """Where it starts in its worker's memory."""
        return self._allocation.address + self._offset

    @property
    def iov(self) -> Any:
        """Holds a handle, which becomes the memory itself in the worker."""
        return Iov(self._allocation.handle, self._offset, self._length)  # type: ignore[arg-type]

    @property
    def rma_iov(self) -> RmaIov:
        if self._allocation.key is None:
            raise UsageError(f"{self} must be registered before a peer can reach it")
        return RmaIov(self.address, self._length, self._allocation.key)

    def register(self, access: Flag | None = None) -> Self:
        """Registers the whole allocation, of which this may be a slice. Operations then pass its descriptor."""
        if self._allocation.registered:
            raise UsageError(f"{self} is registered already")
        self._allocation.key = self.worker.call(Memory.register, self._allocation.handle, access)
        self._allocation.registered = True
        return self

    def deregister(self) -> None:
        """Closes its MR. A peer that names the buffer afterwards uses the stale key."""
        if not self._allocation.registered:
            raise UsageError(f"{self} is not registered")
        self.worker.call(Memory.deregister, self._allocation.handle)
        self._allocation.registered = False

    def write(self, data: bytes) -> None:
        """Copies the bytes to its start."""
        if len(data) > self._length:
            raise UsageError(f"{len(data)} bytes do not fit into {self}")
        self.worker.call(Iov.write, self.iov, bytes(data))

    def __bytes__(self) -> bytes:
        return bytes(self.worker.call(Iov.read, self.iov))

    def numbers(self, code: str) -> list[Any]:
        """Its content as values of that `struct` code, such as "Q" or "d"."""
        return [value for (value,) in struct.iter_unpack(code, bytes(self))]

    @property
    def untouched(self) -> bool:
        """Whether it is all zeroes, as it is at first."""
        return bool(self.worker.call(Iov.is_zero, self.iov))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Buffer | bytes | bytearray):
            return NotImplemented
        if len(other) != self._length:
            return False
        if isinstance(other, Buffer):
            return bool(self.worker.call(Iov.digest, self.iov) == other.worker.call(Iov.digest, other.iov))
        return bytes(self) == other

    def difference(self, other: "Buffer | bytes") -> list[str]:
        """For a failed comparison. It finds the first wrong byte by halving."""
        common = min(len(self), len(other))
        first = bisect_left(range(common), True, key=lambda last: self[: last + 1] != other[: last + 1])
        lines = [f"their sizes are {len(self)} and {len(other)}"] if len(self) != len(other) else []
        if first < common:
            lines.append(f"they first differ at byte {first}:")
            lines += [f"  {bytes(side[first : first + SHOWN_BYTES]).hex(' ')}" for side in (self, other)]
        return lines
