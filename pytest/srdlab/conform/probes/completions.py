"""Completion queues: overflow, arming, and sub-CQs."""

import select

from srdlab.conform import uverbs
from srdlab.conform.probe import Skip, Topic
from srdlab.conform.resources import (
    CQE_TIMEOUT_SECONDS,
    QUIET_SECONDS,
    Loopback,
    completion_queue,
    describe_statuses,
    queue_depth,
    queue_pair,
    require,
    settle,
    settle_and_poll,
)
from srdlab.verbs import Card, CompletionQueue

topic = Topic("Completion queues")

SMALL_CQ, EXCESS = 16, 2
ASSIGNED_QPS = 3


@topic.probe(f"{EXCESS} more receives than the CQ holds", disruptive=True)
def cq_overflow(card: Card) -> str:
    cq = completion_queue(card, SMALL_CQ)
    messages = cq.entries + EXCESS
    require(queue_depth(card) >= messages, f"a queue of {messages} requests")
    loopback = Loopback(card, receiver=queue_pair(card, cq))
    loopback.post_receives(messages)
    statuses = {loopback.send() for _ in range(messages)}

    read = [arrival.id for arrival in settle_and_poll(cq)]
    if read == list(range(cq.entries)):
        kept = "the oldest are kept"
    elif read == list(range(messages)):
        kept = "all are kept"
    else:
        # A CQE that was written after the ring wrapped has the other phase bit, so polling stops there.
        kept = f"reads {read}" if read else "nothing is readable"
    return f"{', '.join(sorted(statuses))}; {kept}"


def _with_channel(card: Card) -> tuple[Loopback, CompletionQueue]:
    require(uverbs.Capability.CQ_NOTIFICATIONS in uverbs.Context(card).capabilities(), "completion channels")
    cq = completion_queue(card, events=True)
    return Loopback(card, receiver=queue_pair(card, cq)), cq


def _has_event(cq: CompletionQueue, seconds: float = QUIET_SECONDS) -> bool:
    return bool(select.select([cq], [], [], seconds)[0])


def _deliver_and_settle(loopback: Loopback) -> None:
    loopback.deliver()
    settle()
    # A control command is a round trip to the card, which gives the CQE time to be written.
    loopback.receiver.query("qp_state")


@topic.probe("arming with an entry pending gives an event")
def arming_sees_pending(card: Card) -> bool:
    loopback, cq = _with_channel(card)
    _deliver_and_settle(loopback)
    cq.arm()
    return _has_event(cq)


@topic.probe("a doorbell without the arm bit disarms")
def polling_disarms(card: Card) -> bool:
    loopback, cq = _with_channel(card)
    _deliver_and_settle(loopback)
    # After a poll that read a CQE, ibv_end_poll() rings the doorbell without the arm bit.
    if not cq.poll(before_end=cq.arm):
        raise RuntimeError("a delivered message has no completion")
    if _has_event(cq):
        raise Skip("arming gave an event with no entry pending")
    _deliver_and_settle(loopback)
    return not _has_event(cq)


@topic.probe("arming with a stale event count works")
def stale_arming_works(card: Card) -> bool:
    loopback, cq = _with_channel(card)
    cq.arm()
    loopback.deliver()
    if not _has_event(cq, CQE_TIMEOUT_SECONDS):
        raise RuntimeError("an armed CQ gave no event")
    if arrivals := [arrival for arrival in cq.wait(timeout=CQE_TIMEOUT_SECONDS) if arrival.status]:
        raise RuntimeError(f"a valid receive ended with {describe_statuses(arrivals)}")
    # libefa counts an event only in ibv_get_cq_event(), so this doorbell carries the previous count.
    cq.arm()
    _deliver_and_settle(loopback)
    cq.take_event()
    return _has_event(cq)


@topic.probe(f"sub-CQs of {ASSIGNED_QPS} QPs, as send/receive")
def sub_cq_assignment(card: Card) -> str:
    context = uverbs.Context(card)
    pd, cq = context.allocate_pd(), context.create_cq(completion_queue(card).entries)
    depth = 1 << (max(min(SMALL_CQ, queue_depth(card)), context.response.min_sq_wr) - 1).bit_length()
    return " ".join("{}/{}".format(*context.create_qp(pd, cq, depth)) for _ in range(ASSIGNED_QPS))
