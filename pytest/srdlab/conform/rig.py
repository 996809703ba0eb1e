"""What the probes build with. All traffic is between QPs of the probe's own, through the card's loopback."""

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
from srdlab.verbs import Buffer, Card, Completion, CompletionQueue, Peer, QueuePair, Span

# What has not happened by then is taken never to happen. A round trip is a thousand times shorter.
QUIET_SECONDS = 0.02
# For a completion that must come, but perhaps only once the transport has given up.
PATIENCE_SECONDS = 25.0
MESSAGE_SIZE = 64
DEEPEST_QUEUE = 64
ALIAS_SIZE = 256 * 2**20
MAP_FIXED, PROT_NONE = 0x10, 0


def need(present: object, what: str) -> None:
    if not present:
        raise Skip(f"needs {what}")


def second_pd(card: Card) -> Card:
    return Card(card.name)


def queue_depth(card: Card) -> int:
    return int(min(DEEPEST_QUEUE, card.attributes.max_qp_wr, card.efa.max_rq_wr // card.efa.max_rq_sge))


def completion_queue(card: Card, entries: int = 4 * DEEPEST_QUEUE, events: bool = False) -> CompletionQueue:
    return CompletionQueue(card, min(entries, card.attributes.max_cqe), events, source_gid=False)


def queue_pair(card: Card, cq: CompletionQueue | None = None, **options: Any) -> QueuePair:
    """Unless told otherwise it does not retry after RNR, so that a missing receive is an answer and not a hang."""
    if card.can_limit_rnr and not options.get("datagram"):
        options.setdefault("rnr_retry", 0)
    return QueuePair(card, cq or completion_queue(card), queue_depth(card), **options)


class Loop:
    """A sender and a receiver. Those not given are SRD QPs in the card's PD."""

    def __init__(self, card: Card, sender: QueuePair | None = None, receiver: QueuePair | None = None) -> None:
        self.sender, self.receiver = sender or queue_pair(card), receiver or queue_pair(card)
        self.peer = self.sender.peer(self.receiver)
        self.message = Buffer(self.sender.card, b"m" * MESSAGE_SIZE)
        self.inbox = Buffer(self.receiver.card, 2 * MESSAGE_SIZE)

    def post_receives(self, number: int = 1) -> None:
        for index in range(number):
            self.receiver.recv(self.inbox.local, id=index)

    def send(self, span: Span | None = None, peer: Peer | None = None) -> str:
        """Sends one message, and words how it ended."""
        self.sender.send(peer or self.peer, span or self.message.local)
        return ending(self.sender)

    def deliver(self) -> None:
        """Sends a message that must arrive, and leaves its completion in the receiver's CQ."""
        self.post_receives()
        self.sender.send(self.peer, self.message.local)
        succeed(self.sender)


def with_foreign_key(buffer: Buffer, card: Card) -> Span:
    """The buffer under the key of another region. An invented key might be some other user's."""
    return buffer.local._replace(key=Buffer(card, MESSAGE_SIZE).local.key)


def worded(status: int) -> str:
    return f"status {status}" if status else "success"


def tally(completions: Iterable[Completion]) -> str:
    counts = Counter(completion.status for completion in completions)
    words = [worded(status) + f" x{count}" * (count > 1) for status, count in sorted(counts.items())]
    return ", ".join(words) or "no CQE"


def ending(qp: QueuePair) -> str:
    try:
        return tally(qp.cq.wait(timeout=PATIENCE_SECONDS))
    except TimeoutError:
        return f"no CQE in {PATIENCE_SECONDS:g} s"


def succeed(qp: QueuePair, number: int = 1) -> list[Completion]:
    """For the steps on the way to a question."""
    completions = qp.cq.wait(number, PATIENCE_SECONDS)
    if any(completion.status for completion in completions):
        raise RuntimeError(f"a valid request ended with {tally(completions)}")
    return completions


def settle() -> None:
    time.sleep(QUIET_SECONDS)


def settled(cq: CompletionQueue) -> list[Completion]:
    settle()
    return cq.poll()


def error_name(error: OSError) -> str:
    # Python prefers the same number's other name, ENOTSUP.
    return {**errno.errorcode, errno.EOPNOTSUPP: "EOPNOTSUPP"}.get(error.errno or 0, str(error))


def verdict(command: Callable[[], object]) -> str:
    try:
        command()
    except OSError as error:
        return error_name(error)
    return "accepted"


def port_folder(card: Card) -> Path:
    return Path("/sys/class/infiniband", card.name, "ports/1")


def counted(card: Card, counter: str, action: Callable[[], object]) -> int:
    """By how much the action moves a counter, which is the whole card's and so must be still before and after."""
    folder = port_folder(card) / "hw_counters"
    need((folder / counter).exists(), f"the counter {counter}")
    # The kernel serves a cached value for this long.
    lifespan_seconds = int((folder / "lifespan").read_text()) / 1000

    def read() -> int:
        time.sleep(lifespan_seconds + QUIET_SECONDS / 2)
        return int((folder / counter).read_text())

    def read_at_rest() -> int:
        value = read()
        need(read() == value, f"an idle card: {counter} moves by itself")
        return value

    before = read_at_rest()
    action()
    return read_at_rest() - before


def vast_memory(length: int) -> int:
    """The address of a range of any length that takes 256 MiB at most: it maps the same pages over and over."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_long
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]

    def mapped(address: int, size: int, protection: int, flags: int, fd: int) -> int:
        result: int = libc.mmap(address, size, protection, flags, fd, 0)
        if result == -1:
            raise Skip(f"needs {length} bytes of address space: {os.strerror(ctypes.get_errno())}")
        return result

    pages = os.memfd_create("srdlab-conform")
    os.ftruncate(pages, ALIAS_SIZE)
    start = mapped(0, length, PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    for offset in range(0, length, ALIAS_SIZE):
        size = min(ALIAS_SIZE, length - offset)
        mapped(start + offset, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED, pages)
    os.close(pages)
    return start
