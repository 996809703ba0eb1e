"""What becomes of pending requests when their QP is stopped."""

import errno
from collections.abc import Callable
from functools import partial

from srdlab.conform.probe import Topic
from srdlab.conform.rig import Loop, completion_queue, queue_pair, settle, settled, tally
from srdlab.verbs import Card, CompletionQueue, QueuePair

topic = Topic("Pending requests")

PENDING = 2
# libefa passes over a sub-CQ that no queue uses. Two QPs have four queues.
BYSTANDERS = 2


def _with_receives(card: Card, cq: CompletionQueue) -> QueuePair:
    loop = Loop(card, receiver=queue_pair(card, cq))
    loop.post_receives(PENDING)
    return loop.receiver


def _with_sends(card: Card, cq: CompletionQueue) -> QueuePair:
    """They stay pending since the target has no receive, and a QP that was told no RNR limit retries for ever."""
    loop = Loop(card, sender=queue_pair(card, cq, rnr_retry=None))
    for _ in range(PENDING):
        loop.sender.send(loop.peer, loop.message.local)
    if early := settled(cq):
        raise RuntimeError(f"the sends did not stay pending: {tally(early)}")
    return loop.sender


def _move_to_error(prepare: Callable[[Card, CompletionQueue], QueuePair], card: Card) -> str:
    cq = completion_queue(card)
    prepare(card, cq).modify("ERR")
    return tally(settled(cq))


def _destroy(prepare: Callable[[Card, CompletionQueue], QueuePair], card: Card) -> str:
    cq = completion_queue(card)
    for _ in range(BYSTANDERS):
        queue_pair(card, cq)
    prepare(card, cq).destroy()
    settle()
    try:
        return tally(cq.poll())
    except OSError as error:
        # That is all that libefa shows of an entry whose QP is gone.
        if error.errno != errno.EINVAL:
            raise
        return "CQEs are written"


for kind, prepare in (("sends", _with_sends), ("receives", _with_receives)):
    topic.add(f"error_with_{kind}", f"move to ERR with {PENDING} {kind}", partial(_move_to_error, prepare))
    topic.add(f"destroy_with_{kind}", f"destroy with {PENDING} {kind}", partial(_destroy, prepare))
