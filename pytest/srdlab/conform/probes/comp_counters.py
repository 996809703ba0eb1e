"""Completion counters: their limits, and what they count."""

from srdlab.conform import uverbs
from srdlab.conform.probe import Topic
from srdlab.conform.resources import Loopback, attempt, expect_success, queue_pair, require, settle
from srdlab.conform.uverbs import Capability, CompCounter, Counted
from srdlab.verbs import Card, QueuePair

topic = Topic("Completion counters")


def _limits(card: Card) -> uverbs.CompCounterLimits:
    require(Capability.COMP_COUNTERS in uverbs.Context(card).capabilities(), "completion counters")
    return uverbs.comp_counter_limits(card)


def _counted_qp(card: Card, *operations: Counted) -> tuple[QueuePair, list[CompCounter]]:
    """A QP with a counter for each of the operations."""
    offered = _limits(card).operations
    qp, counters = queue_pair(card, ready=False), [CompCounter(card) for _ in operations]
    for counter, operation in zip(counters, operations, strict=True):
        require(offered & operation, f"counters for {operation.name}")
        counter.attach(qp, operation)
    qp.bring_up()
    return qp, counters


def _settled(counter: CompCounter) -> tuple[int, int]:
    settle()
    return counter.words[0], counter.words[1]


@topic.probe("limits")
def counter_limits(card: Card) -> str:
    limits = _limits(card)
    return f"{limits.counters} up to {limits.max_value}, operations {limits.operations:#x}"


@topic.probe("creating one zeroes its memory")
def new_counter_is_zeroed(card: Card) -> bool:
    _limits(card)
    return _settled(CompCounter(card, content=1)) == (0, 0)


@topic.probe("the largest value plus 1")
def counter_wraps_to(card: Card) -> int:
    largest, counter = _limits(card).max_value, CompCounter(card)
    counter.modify(largest)
    counter.modify(1, add=True)
    return _settled(counter)[0]


@topic.probe("setting it above the largest value")
def counter_above_limit(card: Card) -> str:
    largest = _limits(card).max_value
    require(largest < 2**64 - 1, "a limit below 2^64")
    return attempt(lambda: CompCounter(card).modify(largest + 1))


@topic.probe("a write with immediate, at its target")
def write_with_immediate_counts_as(card: Card) -> str:
    require(card.can_write, "RDMA write")
    target, counters = _counted_qp(card, Counted.RECV, Counted.REMOTE_WRITE)
    loopback = Loopback(card, receiver=target)
    loopback.post_receives()
    loopback.sender.write(loopback.peer, loopback.message.local, loopback.inbox.remote, immediate=0)
    expect_success(loopback.sender)
    expect_success(target)
    receives, writes = (_settled(counter)[0] for counter in counters)
    return f"receives {receives}, remote writes {writes}"


@topic.probe("a flushed receive counts as an error")
def flush_is_counted(card: Card) -> bool:
    target, (counter,) = _counted_qp(card, Counted.RECV)
    Loopback(card, receiver=target).post_receives()
    target.modify("ERR")
    return _settled(counter) == (0, 1)
