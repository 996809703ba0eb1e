"""Completion queues: overflow, arming, and sub-CQs."""

import select

from srdlab.conform import uverbs
from srdlab.conform.probe import Skip, Topic
from srdlab.conform.rig import (
    PATIENCE_SECONDS,
    QUIET_SECONDS,
    Loop,
    completion_queue,
    need,
    queue_depth,
    queue_pair,
    settle,
    settled,
    tally,
)
from srdlab.verbs import Card, CompletionQueue

topic = Topic("Completion queues")

SMALL_CQ, EXCESS = 16, 2
ASSIGNED_QPS = 3


@topic.probe(f"{EXCESS} more receives than the CQ holds", disruptive=True)
def cq_overflow(card: Card) -> str:
    cq = completion_queue(card, SMALL_CQ)
    messages = cq.entries + EXCESS
    need(queue_depth(card) >= messages, f"a queue of {messages} requests")
    loop = Loop(card, receiver=queue_pair(card, cq))
    loop.post_receives(messages)
    endings = {loop.send() for _ in range(messages)}

    read = [arrival.id for arrival in settled(cq)]
    if read == list(range(cq.entries)):
        kept = "the oldest are kept"
    elif read == list(range(messages)):
        kept = "all are kept"
    else:
        # An entry of the next lap has the other phase, so the reader stops at it.
        kept = f"reads {read}" if read else "nothing is readable"
    return f"{', '.join(sorted(endings))}; {kept}"


def _with_channel(card: Card) -> tuple[Loop, CompletionQueue]:
    need(uverbs.Capability.CQ_NOTIFICATIONS in uverbs.Context(card).capabilities(), "completion channels")
    cq = completion_queue(card, events=True)
    return Loop(card, receiver=queue_pair(card, cq)), cq


def _has_event(cq: CompletionQueue, seconds: float = QUIET_SECONDS) -> bool:
    return bool(select.select([cq], [], [], seconds)[0])


def _deliver_and_settle(loop: Loop) -> None:
    loop.deliver()
    settle()
    # A command makes a round trip to the card, behind the completion.
    loop.receiver.query("qp_state")


@topic.probe("arming with an entry pending gives an event")
def arming_sees_pending(card: Card) -> bool:
    loop, cq = _with_channel(card)
    _deliver_and_settle(loop)
    cq.arm()
    return _has_event(cq)


@topic.probe("a doorbell without the arm bit disarms")
def polling_disarms(card: Card) -> bool:
    loop, cq = _with_channel(card)
    _deliver_and_settle(loop)
    # The end of a fruitful poll rings such a doorbell.
    if not cq.poll(before_end=cq.arm):
        raise RuntimeError("a delivered message has no completion")
    if _has_event(cq):
        raise Skip("arming gave an event with no entry pending")
    _deliver_and_settle(loop)
    return not _has_event(cq)


@topic.probe("arming with a stale event count works")
def stale_arming_works(card: Card) -> bool:
    loop, cq = _with_channel(card)
    cq.arm()
    loop.deliver()
    if not _has_event(cq, PATIENCE_SECONDS):
        raise RuntimeError("an armed CQ gave no event")
    if arrivals := [arrival for arrival in cq.wait(timeout=PATIENCE_SECONDS) if arrival.status]:
        raise RuntimeError(f"a valid receive ended with {tally(arrivals)}")
    # libefa counts an event when it is taken, so this doorbell repeats the last count.
    cq.arm()
    _deliver_and_settle(loop)
    cq.take_event()
    return _has_event(cq)


@topic.probe(f"sub-CQs of {ASSIGNED_QPS} QPs, as send/receive")
def sub_cq_assignment(card: Card) -> str:
    context = uverbs.Context(card)
    pd, cq = context.allocate_pd(), context.create_cq(completion_queue(card).entries)
    depth = 1 << (max(min(SMALL_CQ, queue_depth(card)), context.geometry.min_sq_wr) - 1).bit_length()
    return " ".join("{}/{}".format(*context.create_qp(pd, cq, depth)) for _ in range(ASSIGNED_QPS))
