"""A peer's process is killed for real, and another may take over its QP number."""

import pytest

from srdlab.scenarios.protocols import EAGER, LONG_CTS, LONG_READ, MEDIUM, let_arrive
from srdlab.scenarios.steps import check_delivery

NO_SUCH_QP, UNRESPONSIVE = 9, 13


def successor_of(lab, dead, **wishes):
    successor = lab.endpoint(dead.node, **wishes)
    if successor.qp != dead.qp:
        pytest.skip(f"needs a card that reuses QP numbers at once; it gave {dead.qp} and then {successor.qp}")
    assert successor.qkey != dead.qkey
    return successor


@pytest.mark.parametrize("protocol", [each.param() for each in (EAGER, MEDIUM, LONG_CTS, LONG_READ)])
def test_send_to_a_dead_peer_fails_once(lab, upstream, protocol):
    sender, dead = lab.endpoints(2)
    survivor = lab.endpoint(dead.node)
    lab.connect(sender, survivor)
    dead.kill()
    if protocol is MEDIUM:
        upstream.has_bug("error-per-packet", sender)
    (sent,) = lab.wait(sender.send(dead, protocol.message(sender)), check=False)
    assert sent.error in ("ENOTCONN", "ECONNABORTED")
    assert sent.provider_errno == (NO_SUCH_QP if lab.card().is_efa else UNRESPONSIVE)
    assert lab.packets == {}
    check_delivery(lab, sender, survivor)


@pytest.mark.parametrize("protocol", [each.param() for each in (LONG_CTS, LONG_READ)])
def test_receive_from_a_sender_that_has_died_fails(lab, protocol):
    sender, receiver = lab.endpoints(2)
    sender.send(receiver, protocol.message(sender))
    extra = let_arrive(lab, sender, receiver)
    sender.kill()
    (received,) = lab.wait(receiver.recv(receiver.buffer(protocol.typical_size)), check=False)
    assert received.error is not None
    assert lab.packets - extra == {protocol.request(): 1}


def test_message_of_a_dead_sender_is_still_received(lab):
    sender, receiver = lab.endpoints(2)
    content = bytes(message := sender.buffer(MEDIUM.typical_size, fill="random"))
    with receiver.paused():
        lab.wait(sender.send(receiver, message))
        sender.kill()
    lab.wait(receiver.recv(inbox := receiver.buffer(len(content))))
    assert inbox == content
    MEDIUM.check(lab, receiver, len(content))


@pytest.mark.parametrize("removed", [False, True], ids=["old-address-kept", "old-address-removed"])
def test_successor_with_the_same_qp_number_starts_afresh(lab, removed):
    survivor, dead = lab.endpoints(2)
    dead.kill()
    if removed:
        survivor.remove(dead)
    successor = successor_of(lab, dead)
    lab.connect(survivor, successor, warm=False)
    assert check_delivery(lab, successor, survivor).source == survivor.address_of(successor)
    check_delivery(lab, survivor, successor, LONG_CTS.typical_size)
    assert (survivor.packets["HANDSHAKE"], successor.packets["HANDSHAKE"]) == (1, 1)


def test_successor_is_not_taken_for_the_dead_peer(lab):
    """The successor's message ids start from 0, which would be stale ids if they came from the dead peer."""
    receiver, dead = lab.endpoints(2)
    dead.kill()
    successor = successor_of(lab, dead)
    successor.insert(receiver)
    assert check_delivery(lab, successor, receiver).source != receiver.address_of(dead)
    assert lab.packets[EAGER.request()] == 1


def test_successor_gets_nothing_that_was_meant_for_the_dead_peer(lab):
    sender, dead = lab.endpoints(2, path="direct")
    dead.kill()
    successor = successor_of(lab, dead, path="direct")
    received = successor.recv(inbox := successor.buffer(8))
    assert lab.wait(sender.send(dead, sender.buffer(8, fill="random")), check=False)[0].error
    assert not received.done
    assert inbox.untouched
    assert successor.counters["recv_wrs"] == 0


@pytest.mark.srdlab_needs("model")
def test_silent_host_ends_the_send_with_an_error(lab):
    sender, receiver = lab.endpoints(2)
    with lab.fault("partition", node=sender, to=receiver, time="10ms"):
        (sent,) = lab.wait(sender.send(receiver, sender.buffer(8)), check=False)
    assert sent.error == "ECONNABORTED"
    assert lab.packets[EAGER.request()] == 0
