"""Which receive gets which message: tags, sources, peek, claim, discard, cancel, multi-receive and truncation."""

import pytest

from srdlab.libfabric.terms import Flag, Option
from srdlab.scenarios.protocols import (
    EAGER,
    LONG_CTS,
    MEDIUM,
    each_protocol,
    expected_or_not,
    let_arrive,
    tagged_or_not,
)
from srdlab.scenarios.steps import check_delivery, guarded, slices, transfer


@expected_or_not
def test_tags_match_under_the_ignore_mask_in_order(lab, expected):
    sender, receiver = lab.endpoints(2)
    tags = (0x11, 0x21, 0x12, 0x21)
    messages, inboxes = slices(sender.buffer(32, fill="random"), 8), slices(receiver.buffer(32), 8)

    def post_receives():
        wanted = ((0x12, 0), (0x20, 0x0F), (0x01, 0xF0), (0x21, 0))
        return [receiver.recv(inbox, tag=tag, ignore=mask) for inbox, (tag, mask) in zip(inboxes, wanted, strict=True)]

    receives = post_receives() if expected else None
    lab.wait(*(sender.send(receiver, message, tag=tag) for message, tag in zip(messages, tags, strict=True)))
    extra = let_arrive(lab, sender, receiver)
    completions = lab.wait(*(receives or post_receives()))

    assert [each.tag for each in completions] == [0x12, 0x21, 0x11, 0x21]
    assert inboxes == [messages[index] for index in (2, 1, 0, 3)]
    assert lab.packets - extra == {"EAGER_TAGRTM": 4}


@expected_or_not
@tagged_or_not
def test_directed_receive_takes_only_its_source(lab, tag, expected):
    first, receiver = lab.endpoints(2)
    second = first.sibling()
    lab.connect(second, receiver)
    messages, inboxes = slices(first.buffer(16, fill="random"), 8), slices(receiver.buffer(16), 8)

    directed = receiver.recv(inboxes[1], source=second, tag=tag) if expected else None
    lab.wait(first.send(receiver, messages[0], tag=tag))
    extra = let_arrive(lab, first, receiver)
    directed = directed or receiver.recv(inboxes[1], source=second, tag=tag)
    assert not directed.done

    lab.wait(second.send(receiver, messages[1], tag=tag), directed)
    (wildcard,) = lab.wait(receiver.recv(inboxes[0], tag=tag))
    assert (wildcard.source, directed.completion.source) == (receiver.address_of(first), receiver.address_of(second))
    assert inboxes == messages
    assert lab.packets - extra == {EAGER.request(tag): 2}


def test_tagged_and_untagged_never_meet(lab):
    sender, receiver = lab.endpoints(2)
    untagged = receiver.recv(receiver.buffer(8))
    message, inbox = sender.buffer(8, fill="random"), receiver.buffer(8)
    _, _, extra = transfer(lab, sender, receiver, message, inbox, tag=0, expected=False)
    assert inbox == message
    assert not untagged.done
    EAGER.check(lab, receiver, 8, tag=0, besides=extra)


@each_protocol
def test_peek_leaves_the_message_and_claim_reserves_it(lab, protocol):
    sender, receiver = lab.endpoints(2, tunables=protocol.tunables)
    size = protocol.typical_size
    message, inbox = protocol.message(sender), receiver.buffer(size)
    assert lab.wait(receiver.peek(7), check=False)[0].error == "ENOMSG"
    sent = sender.send(receiver, message, tag=7, data=99)
    extra = let_arrive(lab, sender, receiver)

    (seen,) = lab.wait(receiver.peek(0, ignore=0xF))
    assert (seen.length, seen.tag, seen.data) == (size, 7, 99)
    lab.wait(claimed := receiver.peek(7, flags=Flag.CLAIM))
    assert lab.wait(receiver.peek(7), check=False)[0].error == "ENOMSG"
    rival = receiver.recv(receiver.buffer(size), tag=7)

    received, _ = lab.wait(receiver.claim(claimed, inbox), sent)
    assert (received.length, received.tag) == (size, 7)
    assert inbox == message
    assert not rival.done
    protocol.check(lab, receiver, size, tag=7, besides=extra)


@pytest.mark.parametrize("claim_first", [False, True], ids=["peeked", "claimed"])
@pytest.mark.parametrize("protocol", [each.param() for each in (EAGER, MEDIUM, LONG_CTS)])
def test_discard_drops_one_message(lab, upstream, protocol, claim_first):
    sender, receiver = lab.endpoints(2)
    unwanted, wanted = (sender.buffer(protocol.typical_size, fill="random") for _ in range(2))
    sends = [sender.send(receiver, message, tag=7) for message in (unwanted, wanted)]
    let_arrive(lab, sender, receiver)

    lab.wait(peeked := receiver.peek(7, flags=Flag.CLAIM if claim_first else Flag.DISCARD))
    if claim_first:
        lab.wait(receiver.claim(peeked, flags=Flag.DISCARD))
    inbox = receiver.buffer(len(wanted))
    lab.wait(receiver.recv(inbox, tag=7))
    assert inbox == wanted
    assert lab.packets[protocol.request(7)] >= 2
    if protocol is LONG_CTS:
        upstream.has_bug("discard", receiver)
    lab.wait(*sends)


@tagged_or_not
def test_cancelled_receive_gives_way_to_the_next(lab, tag):
    sender, receiver = lab.endpoints(2)
    message, (cancelled_inbox, inbox) = sender.buffer(8, fill="random"), slices(receiver.buffer(16), 8)
    cancelled, received = receiver.recv(cancelled_inbox, tag=tag), receiver.recv(inbox, tag=tag)
    cancelled.cancel()
    assert lab.wait(cancelled, check=False)[0].error == "ECANCELED"

    lab.wait(sender.send(receiver, message, tag=tag), received)
    assert inbox == message
    assert cancelled_inbox.untouched
    EAGER.check(lab, receiver, 8, tag)


@expected_or_not
@pytest.mark.parametrize("protocol", [each.param() for each in (EAGER, MEDIUM, LONG_CTS)])
def test_multi_receive_packs_messages_until_too_little_is_left(lab, protocol, expected):
    size = protocol.typical_size
    sender, receiver = lab.endpoints(2, options={Option.MIN_MULTI_RECV: size})
    messages, pool = sender.buffer(4 * size, fill="random"), receiver.buffer(4 * size - 1)

    multi = receiver.recv(pool, flags=Flag.MULTI_RECV) if expected else None
    sends = [sender.send(receiver, message) for message in slices(messages, size)]
    let_arrive(lab, sender, receiver)
    lab.wait(multi := multi or receiver.recv(pool, flags=Flag.MULTI_RECV))

    placed = sorted((each.address - pool.address, each.length) for each in multi.completions if each.length)
    assert placed == [(0, size), (size, size), (2 * size, size)]
    assert pool[: 3 * size] == messages[: 3 * size]
    assert pool[3 * size :].untouched
    lab.wait(receiver.recv(inbox := receiver.buffer(size)), *sends)
    assert inbox == messages[3 * size :]
    assert lab.packets[protocol.request()] >= 4


@expected_or_not
@each_protocol
def test_truncation_is_reported_and_stays_in_the_buffer(lab, upstream, protocol, expected):
    sender, receiver = lab.endpoints(2, tunables=protocol.tunables)
    size, room = protocol.typical_size, protocol.typical_size // 2 + 3
    message, (inbox, beyond) = protocol.message(sender), guarded(receiver, room)
    if protocol.reads:
        upstream.has_bug("truncated-read", receiver)
    sent, received, _ = transfer(lab, sender, receiver, message, inbox, tag=3, expected=expected, check=False)

    assert (sent.error, received.error) == (None, "ETRUNC")
    assert (received.overflow, received.tag) == (size - room, 3)
    assert received.length in (room, size)  # fi_cq(3) leaves it open
    assert inbox == message[:room]
    assert beyond.untouched
    assert lab.packets[protocol.request(3)] >= 1
    check_delivery(lab, sender, receiver)
