"""What becomes of pending requests when their QP is stopped."""

import errno
from collections.abc import Callable
from functools import partial

from srdlab.conform.probe import Topic
from srdlab.conform.resources import Loopback, completion_queue, describe_statuses, queue_pair, settle, settle_and_poll
from srdlab.verbs import Card, CompletionQueue, QueuePair

topic = Topic("Pending requests")

PENDING = 2
# libefa does not poll a sub-CQ that no queue uses. Two more QPs keep up to four sub-CQs in use.
OTHER_QPS = 2


def _with_receives(card: Card, cq: CompletionQueue) -> QueuePair:
    loopback = Loopback(card, receiver=queue_pair(card, cq))
    loopback.post_receives(PENDING)
    return loopback.receiver


def _with_sends(card: Card, cq: CompletionQueue) -> QueuePair:
    """The sends stay pending: the target has no receive, and a QP whose rnr_retry was never set retries for ever."""
    loopback = Loopback(card, sender=queue_pair(card, cq, rnr_retry=None))
    for _ in range(PENDING):
        loopback.sender.send(loopback.peer, loopback.message.local)
    if early := settle_and_poll(cq):
        raise RuntimeError(f"the sends did not stay pending: {describe_statuses(early)}")
    return loopback.sender


def _move_to_error(prepare: Callable[[Card, CompletionQueue], QueuePair], card: Card) -> str:
    cq = completion_queue(card)
    prepare(card, cq).modify("ERR")
    return describe_statuses(settle_and_poll(cq))


def _destroy(prepare: Callable[[Card, CompletionQueue], QueuePair], card: Card) -> str:
    cq = completion_queue(card)
    for _ in range(OTHER_QPS):
        queue_pair(card, cq)
    prepare(card, cq).destroy()
    settle()
    try:
        return describe_statuses(cq.poll())
    except OSError as error:
        # libefa reports a CQE of a destroyed QP only as EINVAL.
        if error.errno != errno.EINVAL:
            raise
        return "CQEs are written"


for kind, prepare in (("sends", _with_sends), ("receives", _with_receives)):
    topic.add(f"error_with_{kind}", f"move to ERR with {PENDING} {kind}", partial(_move_to_error, prepare))
    topic.add(f"destroy_with_{kind}", f"destroy with {PENDING} {kind}", partial(_destroy, prepare))
