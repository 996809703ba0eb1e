"""A receiver that is not ready, produced for real wherever that can be done: by posting no receive."""

import time

import pytest

from srdlab.libfabric.terms import Flag, Option
from srdlab.scenarios.protocols import EAGER, each_protocol
from srdlab.scenarios.steps import check_delivery, slices, transfer

RNR = 10
RECEIVE_BUFFERS = 32
FEW_BUFFERS = {"RX_SIZE": RECEIVE_BUFFERS}


def refused(endpoint):
    return [post for post in endpoint.posts if post.status == RNR]


def send_until_refused(lab, sender, receiver, messages):
    """To a paused receiver, whose provider then replaces none of its buffers."""
    sends = []
    for message in messages:
        sends.append(sender.send(receiver, message))
        lab.until(lambda: sends[-1].done or refused(sender), "the send to complete or be refused")
        if refused(sender):
            return sends
    pytest.fail("no send was refused")


@pytest.mark.srdlab_needs("tap")
def test_refused_message_is_sent_again_and_keeps_its_place(lab):
    sender, receiver = lab.endpoints(2, tunables=FEW_BUFFERS, options={Option.EFA_RNR_RETRY: 0})
    count = 2 * RECEIVE_BUFFERS
    messages, inboxes = sender.buffer(8 * count, fill="random"), receiver.buffer(8 * count)
    with receiver.paused():
        sends = send_until_refused(lab, sender, receiver, slices(messages, 8))
        lab.until(lambda: len(refused(sender)) >= 3, "more refusals")
        assert not sends[-1].done
    sends += [sender.send(receiver, message) for message in slices(messages, 8)[len(sends) :]]
    for inbox in slices(inboxes, 8):
        lab.wait(receiver.recv(inbox))
    lab.wait(*sends)
    assert inboxes == messages
    assert lab.packets == {EAGER.request(): count}


@pytest.mark.srdlab_needs("tap")
def test_sender_backs_off(lab, upstream):
    """With a wait that doubles, even from 1 us, 30 attempts take several seconds; without, a few milliseconds."""
    sender, receiver = lab.endpoints(2, tunables=FEW_BUFFERS, options={Option.EFA_RNR_RETRY: 0})
    with receiver.paused():
        sends = send_until_refused(lab, sender, receiver, [sender.buffer(8)] * 2 * RECEIVE_BUFFERS)
        time.sleep(1)
        attempts = refused(sender)
    lab.wait(*sends)
    attempts_in_a_second = sum(post.time_ns - attempts[0].time_ns < 10**9 for post in attempts)
    upstream.has_bug("no-back-off", sender)
    assert attempts_in_a_second < 30


@pytest.mark.srdlab_needs("two-nodes")
def test_without_resource_management_the_send_fails(lab):
    options = {Option.EFA_RNR_RETRY: 0}
    sender, receiver = lab.endpoints(2, tunables=FEW_BUFFERS, options=options, manages_resources=False)
    message = sender.buffer(8)
    with receiver.paused():
        for accepted in range(2 * RECEIVE_BUFFERS):  # noqa: B007
            (sent,) = lab.wait(sender.send(receiver, message), check=False)
            if sent.error:
                break
    assert (sent.error, sent.provider_errno) == ("ENORX", RNR)
    assert lab.packets == {EAGER.request(): accepted}


@pytest.mark.srdlab(allow="unfired-fault")  # it asserts which of them fire
@pytest.mark.srdlab_needs("model")
@each_protocol
def test_every_packet_of_a_protocol_may_be_refused(lab, protocol):
    sender, receiver = lab.endpoints(2, tunables=protocol.tunables, options={Option.EFA_RNR_RETRY: 0})
    message, inbox = protocol.message(sender), receiver.buffer(protocol.typical_size)
    flags = Flag.NONE if protocol.reads else Flag.DELIVERY_COMPLETE
    types = [protocol.request(flags=flags), "CTS", "CTSDATA", "EOR", "RECEIPT"]
    faults = {name: lab.fault("rnr", pkt=name, count=2) for name in types}
    transfer(lab, sender, receiver, message, inbox, flags=flags)
    assert inbox == message
    protocol.check(lab, receiver, len(message), flags=flags)
    assert {name for name, fault in faults.items() if fault.fired} == set(lab.packets)


def test_direct_send_waits_for_a_receive(lab):
    sender, receiver = lab.endpoints(2, path="direct")
    message, inbox = sender.buffer(100, fill="random"), receiver.buffer(100)
    sent = sender.send(receiver, message)
    lab.until(lambda: sender.counters["send_wrs"] == 1, "the card to take the send")
    time.sleep(0.05)  # time for any finite number of retries to run out
    assert not sent.done
    lab.wait(receiver.recv(inbox), sent)
    assert inbox == message


def test_direct_send_fails_once_its_retries_are_spent(lab):
    sender, receiver = lab.endpoints(2, path="direct", options={Option.EFA_RNR_RETRY: 1})
    (sent,) = lab.wait(sender.send(receiver, sender.buffer(100)), check=False)
    assert (sent.error, sent.provider_errno) == ("ENORX", RNR)
    assert receiver.counters["recv_wrs"] == 0
    check_delivery(lab, sender, receiver)
