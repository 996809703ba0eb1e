"""A zero-copy receiver also takes messages that come with a header, from a sender that knows no better."""

import pytest

from srd_support import K, M, wait_until_idle
from srdlab.libfabric.terms import Flag
from srdlab.scenarios.test_zcpy_fi_more import ZERO_COPY

pytestmark = [pytest.mark.srdlab(provider="srd"), pytest.mark.srdlab_needs("model")]


def pair(lab, provider="srd", node=1, **wishes):
    sender = lab.endpoint(0, provider=provider)
    receiver = lab.endpoint(node, **ZERO_COPY | {"caps": Flag.MSG | Flag.SOURCE} | wishes)
    lab.connect(sender, receiver, warm=False)
    return sender, receiver


@pytest.mark.parametrize(("provider", "node"), [("srd", 1), ("srd", 0), ("efa", 1)])
@pytest.mark.parametrize("expected", [True, False])
def test_messages_from_before_the_handshake_arrive(lab, provider, node, expected):
    sender, receiver = pair(lab, provider, node)
    messages = [sender.buffer(size, fill="random") for size in (0, 8, 4 * K)]
    inboxes = [receiver.buffer(4 * K) for _ in messages]
    receives = [receiver.recv(inbox) for inbox in inboxes if expected]
    with receiver.paused():
        lab.wait(*(sender.send(receiver, message, data=len(message)) for message in messages))
    lab.until(lambda: receiver.stats["received.EAGER_MSGRTM"] == len(messages), "the messages")
    entries = lab.wait(*(receives or [receiver.recv(inbox) for inbox in inboxes]))
    assert {(each.data - each.length, each.source) for each in entries} == {(0, receiver.address_of(sender))}
    arrived = [bytes(inbox)[: entry.length] for inbox, entry in zip(inboxes, entries, strict=True)]
    assert sorted(arrived) == sorted(map(bytes, messages))
    lab.wait(receiver.recv(inboxes[0]), sender.send(receiver, messages[1]))
    wait_until_idle(lab, receiver)


def test_delivery_complete_waits_for_the_receive_and_a_long_message_is_truncated(lab):
    sender, receiver = pair(lab)
    inbox, long_message = receiver.buffer(4 * K), sender.buffer(M // 2, fill="random")
    with receiver.paused():
        sends = (
            sender.send(receiver, sender.buffer(8), flags=Flag.DELIVERY_COMPLETE),
            sender.send(receiver, long_message),
        )
    lab.until(lambda: receiver.stats["unexpected_messages"] == 2, "the messages")
    assert not sends[0].done
    lab.wait(receiver.recv(inbox), sends[0])
    assert lab.wait(receiver.recv(inbox), sends[1], check=False)[0].error == "ETRUNC"
    assert inbox == long_message[: len(inbox)]


@pytest.mark.parametrize("delivered", [0, 1])
def test_message_arrives_although_taking_back_its_receive_fails(lab, delivered):
    sender, receiver = pair(lab)
    with lab.fault("error", status="unresponsive", delivered=delivered, node=receiver, size="0..0", count=1):
        lab.wait(sender.send(receiver, sender.buffer(8)))
        receives = [receiver.recv(receiver.buffer(8)) for _ in range(2)]
        lab.wait(receives[0])
    lab.wait(receives[1], sender.send(receiver, sender.buffer(8)))
    assert sender.stats["bare_sends"] == 1
    wait_until_idle(lab, sender, receiver)
