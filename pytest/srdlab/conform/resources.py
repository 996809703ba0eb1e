"""Verbs resources and helpers for the probes. All traffic is between a probe's own QPs, on the card's loopback."""

import ctypes
import errno
import mmap
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from srdlab.conform.probe import Skip
from srdlab.util import memfd
from srdlab.verbs import Buffer, Card, Completion, CompletionQueue, Peer, QueuePair, Sge

# How long to wait before concluding that no CQE or event will come: about a thousand round trips.
QUIET_SECONDS = 0.02
# How long to wait for a CQE that must come, perhaps only after the transport has timed out.
CQE_TIMEOUT_SECONDS = 25.0
MESSAGE_SIZE = 64
MAX_QUEUE_DEPTH = 64
ALIAS_SIZE = 256 * 2**20
MAP_FIXED, PROT_NONE = 0x10, 0


def require(present: object, what: str) -> None:
    if not present:
        raise Skip(f"needs {what}")


def second_pd(card: Card) -> Card:
    return Card(card.name)


def queue_depth(card: Card) -> int:
    return int(min(MAX_QUEUE_DEPTH, card.attributes.max_qp_wr, card.efa.max_rq_wr // card.efa.max_rq_sge))


def completion_queue(card: Card, entries: int = 4 * MAX_QUEUE_DEPTH, events: bool = False) -> CompletionQueue:
    return CompletionQueue(card, min(entries, card.attributes.max_cqe), events, source_gid=False)


def queue_pair(card: Card, cq: CompletionQueue | None = None, **options: Any) -> QueuePair:
    """By default the QP has rnr_retry 0, so that a missing receive gives a CQE and not a hang."""
    if card.can_limit_rnr and not options.get("datagram"):
        options.setdefault("rnr_retry", 0)
    return QueuePair(card, cq or completion_queue(card), queue_depth(card), **options)


class Loopback:
    """A sender and a receiver. By default each is a new SRD QP in the card's PD."""

    def __init__(self, card: Card, sender: QueuePair | None = None, receiver: QueuePair | None = None) -> None:
        self.sender, self.receiver = sender or queue_pair(card), receiver or queue_pair(card)
        self.peer = self.sender.peer(self.receiver)
        self.message = Buffer(self.sender.card, b"m" * MESSAGE_SIZE)
        self.inbox = Buffer(self.receiver.card, 2 * MESSAGE_SIZE)

    def post_receives(self, number: int = 1) -> None:
        for index in range(number):
            self.receiver.recv(self.inbox.local, id=index)

    def send(self, sge: Sge | None = None, peer: Peer | None = None) -> str:
        """Sends one message, and describes the status of its CQE."""
        self.sender.send(peer or self.peer, sge or self.message.local)
        return wait_for_status(self.sender)

    def receiver_statuses(self) -> str:
        return describe_statuses(settle_and_poll(self.receiver.cq))

    def deliver(self) -> None:
        """Sends a message that must arrive, and leaves its completion in the receiver's CQ."""
        self.post_receives()
        self.sender.send(self.peer, self.message.local)
        expect_success(self.sender)


def with_foreign_key(buffer: Buffer, card: Card) -> Sge:
    """An SGE for the buffer with the lkey of another MR of ours. A made-up key might belong to another user."""
    return buffer.local._replace(key=Buffer(card, MESSAGE_SIZE).local.key)


def _describe_status(status: int) -> str:
    return f"status {status}" if status else "success"


def describe_statuses(completions: Iterable[Completion]) -> str:
    """Such as "success, status 1 x2"."""
    counts = Counter(completion.status for completion in completions)
    words = [_describe_status(status) + f" x{count}" * (count > 1) for status, count in sorted(counts.items())]
    return ", ".join(words) or "no CQE"


def wait_for_status(qp: QueuePair) -> str:
    try:
        return describe_statuses(qp.cq.wait(timeout=CQE_TIMEOUT_SECONDS))
    except TimeoutError:
        return f"no CQE in {CQE_TIMEOUT_SECONDS:g} s"


def expect_success(qp: QueuePair, number: int = 1) -> list[Completion]:
    """Waits for the CQEs of a probe's preparatory requests, and fails the probe if one has an error."""
    completions = qp.cq.wait(number, CQE_TIMEOUT_SECONDS)
    if any(completion.status for completion in completions):
        raise RuntimeError(f"a valid request ended with {describe_statuses(completions)}")
    return completions


def settle() -> None:
    time.sleep(QUIET_SECONDS)


def settle_and_poll(cq: CompletionQueue) -> list[Completion]:
    settle()
    return cq.poll()


def error_name(error: OSError) -> str:
    # Python prefers the same number's other name, ENOTSUP.
    return {**errno.errorcode, errno.EOPNOTSUPP: "EOPNOTSUPP"}.get(error.errno or 0, str(error))


def attempt(command: Callable[[], object]) -> str:
    """Returns "accepted", or the name of the errno with which the command fails."""
    try:
        command()
    except OSError as error:
        return error_name(error)
    return "accepted"


def port_folder(card: Card) -> Path:
    return Path("/sys/class/infiniband", card.name, "ports/1")


def counter_delta(card: Card, counter: str, action: Callable[[], object]) -> int:
    """How much the action adds to a counter. Counters are shared, so the probe is skipped unless the card is idle."""
    folder = port_folder(card) / "hw_counters"
    require((folder / counter).exists(), f"the counter {counter}")
    # The kernel serves a cached value for this long.
    lifespan_seconds = int((folder / "lifespan").read_text()) / 1000

    def read() -> int:
        time.sleep(lifespan_seconds + QUIET_SECONDS / 2)
        return int((folder / counter).read_text())

    def read_at_rest() -> int:
        value = read()
        require(read() == value, f"an idle card: {counter} moves by itself")
        return value

    before = read_at_rest()
    action()
    return read_at_rest() - before


def aliased_memory(length: int) -> int:
    """Maps the same 256 MiB over and over into a range of any length, and returns its address."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_long
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]

    def mapped(address: int, size: int, protection: int, flags: int, fd: int) -> int:
        result: int = libc.mmap(address, size, protection, flags, fd, 0)
        if result == -1:
            raise Skip(f"needs {length} bytes of address space: {os.strerror(ctypes.get_errno())}")
        return result

    pages = memfd.create("srdlab-conform")
    os.ftruncate(pages, ALIAS_SIZE)
    start = mapped(0, length, PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    for offset in range(0, length, ALIAS_SIZE):
        size = min(ALIAS_SIZE, length - offset)
        mapped(start + offset, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED, pages)
    os.close(pages)
    return start
