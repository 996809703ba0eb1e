"""Send-after-send order over a wire that keeps none. A card reorders when it pleases, and the model on request."""

import pytest

from srdlab.scenarios.protocols import EAGER, LONG_CTS, LONG_READ, MEDIUM, expected_or_not, let_arrive
from srdlab.scenarios.steps import slices, transfer
from srdlab.scenarios.test_atomics import packed

on_the_model = pytest.mark.srdlab_needs("model")


def send_mixture(lab, sender, receiver, expected):
    sizes = [each.typical_size for each in (LONG_READ, EAGER, MEDIUM, EAGER, LONG_CTS, EAGER, MEDIUM, EAGER)] * 3
    messages = [sender.buffer(size, fill="random") for size in sizes]
    inboxes = [receiver.buffer(max(sizes)) for _ in sizes]
    receives = [receiver.recv(inbox) for inbox in inboxes] if expected else None
    sends = [sender.send(receiver, message) for message in messages]
    let_arrive(lab, sender, receiver)
    completions = lab.wait(*(receives or [receiver.recv(inbox) for inbox in inboxes]), *sends)

    assert [each.length for each in completions[: len(sizes)]] == sizes
    assert [inbox[:size] for inbox, size in zip(inboxes, sizes, strict=True)] == messages
    assert {each.request() for each in (EAGER, MEDIUM, LONG_READ if lab.one_node else LONG_CTS)} <= set(lab.packets)


@expected_or_not
def test_protocols_do_not_overtake_each_other(lab, expected):
    send_mixture(lab, *lab.endpoints(2), expected)


@on_the_model
@expected_or_not
@pytest.mark.parametrize("what", ["packet", "completion"])
def test_nor_when_the_card_reorders(lab, what, expected):
    sender, receiver = lab.endpoints(2)
    with lab.fault("reorder", window=16, time="5ms", what=what):
        send_mixture(lab, sender, receiver, expected)


@on_the_model
@pytest.mark.parametrize("ahead", [3, 200])
def test_later_messages_wait_for_a_held_one(lab, ahead):
    """200 is beyond the reorder window that the endpoints are given."""
    sender, receiver = lab.endpoints(2, tunables={"RECVWIN_SIZE": 16})
    messages, inboxes = sender.buffer(8 * (ahead + 1), fill="random"), receiver.buffer(8 * (ahead + 1))
    receives = [receiver.recv(inbox) for inbox in slices(inboxes, 8)]
    first, *others = slices(messages, 8)
    with lab.fault("hold", node=sender, count=1) as hold:
        # The first message goes alone: under chaos a later one could overtake it and be held instead.
        held = sender.send(receiver, first)
        lab.until(lambda: hold.fired, "the first message to be held")
        later = [sender.send(receiver, message) for message in others]
        lab.wait(*later)
        assert lab.packets == {EAGER.request(): ahead}
        assert not any(each.done for each in receives)
    lab.wait(held, *receives)
    assert inboxes == messages


@on_the_model
@pytest.mark.parametrize(
    ("protocol", "packet"), [(MEDIUM, "MEDIUM_MSGRTM"), (LONG_CTS, "CTSDATA")], ids=["medium", "longcts"]
)
@expected_or_not
def test_first_piece_of_a_message_comes_late(lab, protocol, packet, expected):
    sender, receiver = lab.endpoints(2)
    message, inbox = sender.buffer(protocol.typical_size, fill="random"), receiver.buffer(protocol.typical_size)
    # The time limit ends the hold if chaos sends the last packet first, since no packet can then overtake it.
    with lab.fault("hold", pkt=packet, count=1, passed=3, time="1s"):
        _, _, extra = transfer(lab, sender, receiver, message, inbox, expected=expected)
    assert inbox == message
    protocol.check(lab, receiver, len(message), besides=extra)


@on_the_model
def test_atomics_apply_in_the_order_posted(lab):
    initiator, target = lab.endpoints(2)
    remote, operands = target.buffer(8).register(), packed(initiator, "Q", range(1, 33))
    results = initiator.buffer(len(operands))
    with lab.fault("reorder", node=initiator, window=8, time="20ms"):
        swaps = zip(slices(operands, 8), slices(results, 8), strict=True)
        lab.wait(*(initiator.atomic(target, "write", "uint64", operand, remote, result) for operand, result in swaps))
    assert results.numbers("Q") == list(range(32))
    assert lab.packets == {"FETCH_RTA": 32, "ATOMRSP": 32}
