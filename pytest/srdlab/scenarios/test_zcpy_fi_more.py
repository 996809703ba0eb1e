"""Receives whose buffers go straight to the card, and FI_MORE, which gathers several into one post."""

import pytest

from srdlab.libfabric.terms import FabricError, Flag, Option
from srdlab.scenarios.steps import slices

pytestmark = pytest.mark.srdlab_needs("tap")
SIZE, FLAGGED = 256, 5
# An rdm endpoint receives without a copy only if it needs no header: no tags, no order, no shm, one packet a message.
ZERO_COPY = {
    "caps": Flag.MSG,
    "ordered": False,
    "registers": True,
    "options": {Option.SHARED_MEMORY_PERMITTED: False, Option.MAX_MSG_SIZE: 4096},
}
each_path = pytest.mark.parametrize("path", ["rdm", "direct"])


def zero_copy_endpoints(lab, upstream, path, **more):
    sender, receiver = lab.endpoints(2, path=path, connect=False, **(ZERO_COPY if path == "rdm" else {}), **more)
    if path == "rdm":
        upstream.lacks("zero-copy", receiver)
    lab.connect(sender, receiver)
    return sender, receiver


def posts_of(receiver, buffer):
    return [post for post in receiver.posts if buffer.address <= post.address < buffer.address + len(buffer)]


def deliver(lab, sender, receiver, receives, inboxes):
    """One at a time, since nothing else keeps these messages in order."""
    messages = sender.buffer(len(receives) * SIZE, fill="random")
    for received, message in zip(receives, slices(messages, SIZE), strict=True):
        assert lab.wait(received, sender.send(receiver, message))[0].length == SIZE
    assert inboxes[: len(messages)] == messages


@each_path
def test_buffer_goes_to_the_card_and_the_payload_is_bare(lab, upstream, path):
    sender, receiver = zero_copy_endpoints(lab, upstream, path)
    inbox = receiver.buffer(SIZE)
    deliver(lab, sender, receiver, [receiver.recv(inbox)], inbox)
    (post,) = posts_of(receiver, inbox)
    assert (post.op, post.address, post.length) == ("recv", inbox.address, SIZE)
    (send,) = (each for each in sender.posts if each.op == "send")
    assert send.length == SIZE
    if lab.card().is_efa:  # elsewhere, receives belong to no one QP
        assert (post.qp == receiver.qp, send.peer_qp) == (path == "direct", post.qp)
    assert lab.packets == {}


@each_path
def test_flagged_receives_reach_the_card_as_one_post(lab, upstream, path):
    sender, receiver = zero_copy_endpoints(lab, upstream, path)
    *flagged, last = slices(inboxes := receiver.buffer((FLAGGED + 1) * SIZE), SIZE)
    receives = [receiver.recv(inbox, flags=Flag.MORE) for inbox in flagged]
    assert posts_of(receiver, inboxes) == []
    receives.append(receiver.recv(last))

    posts = posts_of(receiver, inboxes)
    assert [post.address for post in posts] == [inbox.address for inbox in (*flagged, last)]
    assert len({post.batch for post in posts}) == 1
    deliver(lab, sender, receiver, receives, inboxes)


def test_internal_refill_leaves_flagged_receives_alone(lab, upstream):
    sender, receiver = zero_copy_endpoints(lab, upstream, "rdm", tunables={"INTERNAL_RX_REFILL_THRESHOLD": 1})
    *flagged, last = slices(inboxes := receiver.buffer((FLAGGED + 1) * SIZE), SIZE)
    receives = [receiver.recv(inbox, flags=Flag.MORE) for inbox in flagged]

    # A new peer's handshake arrives in an internal buffer, which is then replaced.
    new_peer = sender.sibling()
    lab.connect(new_peer, receiver, warm=False)
    lab.wait(new_peer.recv(new_peer.buffer(1)), receiver.send(new_peer, receiver.buffer(1)))
    lab.until(lambda: any(post.op == "recv" for post in receiver.posts), "a refill")
    refill = next(post for post in receiver.posts if post.op == "recv")
    assert posts_of(receiver, inboxes) == []

    receives.append(receiver.recv(last))
    posts = posts_of(receiver, inboxes)
    assert [post.address for post in posts] == [inbox.address for inbox in (*flagged, last)]
    assert len({post.batch for post in posts}) == 1
    assert posts[0].qp != refill.qp
    deliver(lab, sender, receiver, receives, inboxes)


@each_path
def test_full_queue_loses_no_flagged_receive(lab, upstream, path):
    # A provider may size its queues by the card's limits, whatever is asked for.
    lab.prefer(set={"max_rq_wr": 64})
    sender, receiver = zero_copy_endpoints(lab, upstream, path, rx_size=16, tunables={"RX_SIZE": 16})
    receives, inboxes = [], receiver.buffer(2**16 * SIZE)
    with pytest.raises(FabricError, match="EAGAIN"):  # noqa: PT012
        for inbox in slices(inboxes, SIZE):
            receives.append(receiver.recv(inbox, flags=Flag.MORE, retry=False))
    assert len(receives) >= 16
    posted = [post.address - inboxes.address for post in posts_of(receiver, inboxes)]
    accepted = list(range(0, len(receives) * SIZE, SIZE))
    if path == "rdm":
        upstream.has_bug("unflushed-batch", receiver)
    assert posted == accepted
    deliver(lab, sender, receiver, receives, inboxes)


@each_path
def test_flagged_sends_share_one_doorbell(lab, path):
    sender, receiver = lab.endpoints(2, path=path)
    messages, inboxes = sender.buffer((FLAGGED + 1) * 8, fill="random"), receiver.buffer((FLAGGED + 1) * 8)
    receives = [receiver.recv(inbox) for inbox in slices(inboxes, 8)]
    *flagged, last = slices(messages, 8)
    with sender.paused():
        sends = [*(sender.send(receiver, each, flags=Flag.MORE) for each in flagged), sender.send(receiver, last)]
    lab.wait(*sends, *receives)
    assert sorted(inboxes.numbers("Q")) == sorted(messages.numbers("Q"))
    batches = [post.batch for post in sender.posts if post.op == "send"]
    assert batches == batches[:1] * (FLAGGED + 1)
