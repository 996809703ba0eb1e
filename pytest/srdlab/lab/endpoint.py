"""An endpoint in a worker, as a scenario drives it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from srdlab.control.tap import Post
from srdlab.lab.buffer import Allocation, Buffer
from srdlab.lab.operation import Operation
from srdlab.lab.worker import Worker
from srdlab.libfabric.domain import AddressVector, Domain
from srdlab.libfabric.endpoint import Endpoint as WorkerEndpoint
from srdlab.libfabric.endpoint import PostArguments
from srdlab.libfabric.memory import CudaMemory, HostMemory, Iov
from srdlab.libfabric.terms import (
    ATOMIC_OPS,
    DATATYPE_SIZES,
    Completion,
    FabricError,
    Flag,
    Granted,
    Option,
    Tally,
    Wishes,
)
from srdlab.process import link
from srdlab.process.in_worker import open_endpoint, shared_memory_of
from srdlab.util import values
from srdlab.util.errors import Unavailable, UsageError

if TYPE_CHECKING:
    from srdlab.lab.pool import WorkerPool

Buffers = Buffer | Sequence[Buffer]
MEMORIES = {"host": HostMemory, "cuda": CudaMemory}


def _listed(buffers: Buffers) -> list[Buffer]:
    return [buffers] if isinstance(buffers, Buffer) else list(buffers)


class Endpoint:
    """Made by `lab.endpoints`. Operations return at once, and `lab.wait` waits for them.

    An operation takes one buffer or a list. After -FI_EAGAIN the worker makes progress and tries again, unless `retry`
    is false. Any other error raises `FabricError`.

    `granted` is what `fi_getinfo` gave, and `notices` are the completions of peers' writes with CQ data.
    """

    def __init__(
        self, pool: "WorkerPool", worker: Worker, wishes: Wishes, domain: link.Handle, av: link.Handle
    ) -> None:
        """Only begins to open the endpoint, so that several can open at once; `finish_opening` does the rest."""
        self._pool, self.worker, self.wishes, self.domain, self._av = pool, worker, wishes, domain, av
        self.node, self.pid, self.is_open = worker.node, worker.process.pid, False
        self.notices: list[Completion] = []  # completions of no operation of ours: a peer's writes with CQ data
        self._operations: list[Operation] = []
        self._addresses: dict[bytes, int] = {}
        self._tallies_before: dict[str, Tally] = {}
        worker.submit(link.keep, open_endpoint, domain, av)

    def finish_opening(self) -> None:
        self._handle, self.is_open = link.Handle(self.worker.result()), True
        self.name: bytes = self._call(WorkerEndpoint.name)  # its raw address
        self.granted: Granted = self.worker.call(Domain.granted, self.domain)
        self._pool.testbed.remove_afterwards(self.node, self.worker.call(shared_memory_of, self.qkey))
        self._pool.evidence.sample(self)

    def __repr__(self) -> str:
        return f"<{self.wishes.path} endpoint on node {self.node}>"

    def _call(self, method: Callable[..., object], *arguments: object) -> Any:
        __tracebackhide__ = True
        if not self.is_open:
            raise UsageError(f"{self} is closed")
        return self.worker.call(method, self._handle, *arguments)

    @property
    def qp(self) -> int:
        return int.from_bytes(self.name[16:20], "little")

    @property
    def qkey(self) -> int:
        return int.from_bytes(self.name[20:24], "little")

    # Memory

    def buffer(
        self,
        content: int | str | bytes,
        fill: int | Literal["random"] = 0,
        memory: Literal["host", "cuda"] = "host",
        register: bool | None = None,
    ) -> Buffer:
        """A buffer of a size such as "4M", or with these bytes; registered only where libfabric demands it.

        It is zeroed unless there is a `fill`. Random bytes follow the seed, and are never 0.
        """
        size = len(content) if isinstance(content, bytes) else values.size(content)
        if memory == "cuda" and not self.wishes.accelerator:
            raise UsageError("CUDA memory needs an endpoint that was opened with accelerator=True")
        handle = self.worker.make(values.choice("memory", memory, MEMORIES), self.domain, size)
        buffer = Buffer(Allocation(self.worker, handle, self.worker.call(getattr, handle, "address")), 0, size)
        if isinstance(content, bytes):
            buffer.write(content)
        elif fill == "random":
            self.worker.call(Iov.fill_randomly, buffer.iov, self._pool.next_data_seed())
        elif fill:
            self.worker.call(Iov.fill, buffer.iov, values.integer(fill, high=255))
        if (self.granted.needs_registration or memory == "cuda") if register is None else register:
            buffer.register()
        return buffer

    def _iovs(self, buffers: Buffers) -> list[Iov]:
        for buffer in _listed(buffers):
            if buffer.worker is not self.worker:
                raise UsageError(f"{buffer} belongs to another process than {self}")
        return [buffer.iov for buffer in _listed(buffers)]

    # Peers

    def insert(self, *peers: "Endpoint | bytes") -> list[int]:
        """Inserts the peers into its AV; a peer may be given by its raw address."""
        names = [peer if isinstance(peer, bytes) else peer.name for peer in peers]
        addresses: list[int] = self.worker.call(AddressVector.insert, self._av, names)
        self._addresses.update(zip(names, addresses, strict=True))
        return addresses

    def knows(self, peer: "Endpoint") -> bool:
        return peer.name in self._addresses

    def address_of(self, peer: "Endpoint | bytes") -> int:
        """The peer's `fi_addr_t` in this endpoint's AV."""
        name = peer if isinstance(peer, bytes) else peer.name
        if name not in self._addresses:
            raise UsageError(f"{self} does not know {peer!r}; insert it first")
        return self._addresses[name]

    def remove(self, peer: "Endpoint | bytes") -> None:
        """Removes the peer from its AV."""
        self.worker.call(AddressVector.remove, self._av, self.address_of(peer))
        del self._addresses[peer if isinstance(peer, bytes) else peer.name]

    def lookup(self, address: int) -> bytes:
        """The raw address behind an `fi_addr_t`."""
        return bytes(self.worker.call(AddressVector.lookup, self._av, address))

    # Operations. With retry, the worker makes progress and tries again after -FI_EAGAIN.

    def _post(
        self,
        what: str,
        method: Callable[..., None],
        peer: "Endpoint | bytes | None",
        buffers: Buffers,
        *more: object,
        flags: Flag,
        data: int | None = None,
        retry: bool,
    ) -> Operation:
        __tracebackhide__ = True
        iovs, number = self._iovs(buffers), len(self._operations)
        address = None if peer is None else self.address_of(peer)
        description = f"{what} of {values.show_size(sum(iov.length for iov in iovs))}"
        self._operations.append(Operation(self, number, description, Flag.MULTI_RECV in Flag(flags)))
        retry_seconds = self.worker.timeout * 0.8 if retry else 0
        with self._explaining_eagain(retry_seconds):
            self._call(method, PostArguments(number, address, iovs, flags, data, retry_seconds), *more)
        return self._operations[number]

    @contextmanager
    def _explaining_eagain(self, retry_seconds: float) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except FabricError as error:
            if error.error == "EAGAIN" and retry_seconds and not self.worker.call(getattr, self._handle, "paused"):
                self._pool.fail(f"on {self}, {error} for {retry_seconds:g} s")
            raise

    def send(
        self,
        to: "Endpoint | bytes",
        buffers: Buffers,
        tag: int | None = None,
        data: int | None = None,
        flags: Flag = Flag.NONE,
        retry: bool = True,
    ) -> Operation:
        """Sends a message, which is tagged if there is a tag. `data` is remote CQ data."""
        __tracebackhide__ = True
        return self._post("send", WorkerEndpoint.send, to, buffers, tag, flags=flags, data=data, retry=retry)

    def inject(self, to: "Endpoint", buffer: Buffer, tag: int | None = None) -> None:
        """Calls `fi_inject` or `fi_tinject`, which has no completion."""
        __tracebackhide__ = True
        with self._explaining_eagain(retry_seconds := self.worker.timeout * 0.8):
            self._call(WorkerEndpoint.inject, self.address_of(to), *self._iovs(buffer), tag, retry_seconds)

    def recv(
        self,
        buffers: Buffers,
        source: "Endpoint | None" = None,
        tag: int | None = None,
        ignore: int = 0,
        flags: Flag = Flag.NONE,
        retry: bool = True,
    ) -> Operation:
        """Posts a receive, which is tagged if there is a tag, and directed if there is a source."""
        __tracebackhide__ = True
        return self._post("receive", WorkerEndpoint.recv, source, buffers, tag, ignore, flags=flags, retry=retry)

    def peek(self, tag: int, source: "Endpoint | None" = None, ignore: int = 0, flags: Flag = Flag.NONE) -> Operation:
        """Ends with the error ENOMSG if nothing matches. Flag.CLAIM keeps the message for `claim`."""
        return self._post("peek", WorkerEndpoint.recv, source, [], tag, ignore, flags=flags | Flag.PEEK, retry=True)

    def claim(self, peeked: Operation, buffers: Buffers = (), flags: Flag = Flag.NONE) -> Operation:
        """Receives the message that a peek has claimed, or with Flag.DISCARD drops it."""
        more = peeked.completion.tag, 0, peeked.number
        return self._post("claim", WorkerEndpoint.recv, None, buffers, *more, flags=flags | Flag.CLAIM, retry=True)

    def read(
        self, peer: "Endpoint", into: Buffers, source: Buffers, flags: Flag = Flag.NONE, retry: bool = True
    ) -> Operation:
        """Reads the peer's registered `source` into our own buffers."""
        __tracebackhide__ = True
        rma_iovs = [each.rma_iov for each in _listed(source)]
        return self._post("read", WorkerEndpoint.rma, peer, into, False, rma_iovs, flags=flags, retry=retry)

    def write(
        self,
        peer: "Endpoint",
        source: Buffers,
        into: Buffers,
        data: int | None = None,
        flags: Flag = Flag.NONE,
        retry: bool = True,
    ) -> Operation:
        """Writes our own `source` into the peer's registered buffers. `data` is remote CQ data."""
        __tracebackhide__ = True
        rma_iovs = [each.rma_iov for each in _listed(into)]
        return self._post(
            "write", WorkerEndpoint.rma, peer, source, True, rma_iovs, flags=flags, data=data, retry=retry
        )

    def atomic(
        self,
        peer: "Endpoint",
        op: str,
        datatype: str,
        operand: Buffers,
        target: Buffers,
        result: Buffers = (),
        compare: Buffers = (),
        flags: Flag = Flag.NONE,
        retry: bool = True,
    ) -> Operation:
        """Such as "sum" of "uint64". With `result` it fetches; "cswap" and its like need `compare` as well."""
        __tracebackhide__ = True
        op = values.choice("atomic operation", op, {name: name for name in ATOMIC_OPS})
        datatype = values.choice("datatype", datatype, {name: name for name in DATATYPE_SIZES})
        more = op, datatype, [each.rma_iov for each in _listed(target)], self._iovs(result), self._iovs(compare)
        return self._post(f"atomic {op}", WorkerEndpoint.atomic, peer, operand, *more, flags=flags, retry=retry)

    def cancel(self, operation: Operation) -> None:
        self._call(WorkerEndpoint.cancel, operation.number)

    def collect(self) -> None:
        """Brings completions from the worker to their operations, and to `notices`."""
        __tracebackhide__ = True
        for number, completion in self._call(WorkerEndpoint.take_completions):
            if number is None:
                self.notices.append(completion)
            elif self._operations[number].has_ended:
                self._pool.fail(f"{self._operations[number]} completed a second time: {completion}")
            else:
                self._operations[number].completions.append(completion)

    # Options and evidence

    def get_option(self, option: Option) -> int:
        """Calls `fi_getopt`."""
        return int(self._call(WorkerEndpoint.get_option, option))

    def set_option(self, option: Option, value: int) -> None:
        """Calls `fi_setopt`."""
        self._call(WorkerEndpoint.set_option, option, value)

    def take_eq_errors(self) -> list[Completion]:
        """The error entries that its EQ has had since the last call."""
        return list(self._call(WorkerEndpoint.take_eq_errors))

    @property
    def tallies(self) -> dict[str, Tally]:
        """libfabric's counters, for counted=True: "send", "recv", "read", "write", "remote_read", "remote_write"."""
        before = self._tallies_before
        return {
            kind: Tally(*(now - then for now, then in zip(tally, before.get(kind, (0, 0)), strict=True)))
            for kind, tally in self._call(WorkerEndpoint.tallies).items()
        }

    @property
    def stats(self) -> dict[str, int]:
        """The provider's own statistics, since the endpoint was opened."""
        stats: dict[str, int] | None = self._call(WorkerEndpoint.stats)
        if stats is None:
            raise Unavailable(f"needs the provider's statistics, which {self.granted.provider} does not keep")
        return stats

    def reset_tallies(self) -> None:
        self._tallies_before = self._call(WorkerEndpoint.tallies)

    @property
    def counters(self) -> dict[str, int]:
        """The hardware counters of its card."""
        return self._pool.evidence.counters_of(self)

    @property
    def packets(self) -> Counter[str]:
        """The packets that its node sent, by type."""
        return self._pool.evidence.packets_of(self)

    @property
    def posts(self) -> list[Post]:
        """The work requests of its process, as the tap saw them."""
        return [post for post in self._pool.evidence.posts(self.node) if post.pid == self.pid]

    # The process

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Its CQ is not read meanwhile, so the provider makes no progress. It can still post."""
        self._call(setattr, "paused", True)
        try:
            yield
        finally:
            if self.is_open and self.worker.alive:
                self._call(setattr, "paused", False)

    def sibling(self, share_av: bool = False) -> "Endpoint":
        """Another endpoint of the same process and domain."""
        av = self._av if share_av else self.worker.make(AddressVector, self.domain)
        other = Endpoint(self._pool, self.worker, self.wishes, self.domain, av)
        other.finish_opening()
        if share_av:
            other._addresses = self._addresses
        self._pool.endpoints.append(other)
        return other

    def close(self) -> None:
        """Closes the endpoint, with its CQ, EQ and counters. Its worker and buffers stay."""
        __tracebackhide__ = True
        self._pool.evidence.sample(self)
        self._call(WorkerEndpoint.close)
        self.is_open = False

    def kill(self) -> None:
        """Sends its process SIGKILL, and waits until that is gone."""
        self._pool.evidence.sample(self)
        self.worker.kill()

    def expect_death(self) -> None:
        """Call this before a fault kills the endpoint's process, so that the death does not fail the test."""
        self.worker.may_die = True
