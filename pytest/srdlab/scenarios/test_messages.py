"""Each message protocol, at the edges of its sizes."""

from itertools import pairwise

import pytest

from srdlab.libfabric.terms import Flag
from srdlab.scenarios.protocols import (
    EAGER,
    LONG_CTS,
    LONG_READ,
    MEDIUM,
    RUNT,
    RUNTING_READ,
    M,
    each_protocol,
    either_completion,
    expected_or_not,
    let_arrive,
    tagged_or_not,
)
from srdlab.scenarios.steps import guarded, transfer


@either_completion
@expected_or_not
@tagged_or_not
@each_protocol
def test_smallest_and_largest_message(lab, protocol, tag, expected, flags):
    sender, receiver = lab.endpoints(2, tunables=protocol.tunables)
    # A runt may not be sent for delivery-complete, which needs all of the data in place.
    taken = LONG_READ if protocol is RUNTING_READ and flags else protocol
    for size in protocol.edge_sizes(lab, tag, flags):
        message, (inbox, beyond) = protocol.message(sender, size), guarded(receiver, size)
        lab.reset_counts()
        sent, received, extra = transfer(lab, sender, receiver, message, inbox, tag, flags, expected)

        kind = Flag.MSG if tag is None else Flag.TAGGED
        assert Flag.SEND | kind in sent.flags
        assert Flag.RECV | kind in received.flags
        assert (received.length, received.source) == (size, receiver.address_of(sender))
        assert tag in (None, received.tag)
        assert inbox == message
        assert beyond.untouched
        taken.check(lab, receiver, size, tag, flags, besides=extra)


@pytest.mark.parametrize("protocol", [each.param() for each in (EAGER, MEDIUM, LONG_CTS, LONG_READ)])
def test_delivery_complete_waits_for_the_receive(lab, protocol):
    sender, receiver = lab.endpoints(2)
    message, inbox = protocol.message(sender), receiver.buffer(protocol.typical_size)
    sent = sender.send(receiver, message, flags=Flag.DELIVERY_COMPLETE)
    extra = let_arrive(lab, sender, receiver)
    assert not sent.done

    received = receiver.recv(inbox)
    lab.wait(sent)
    assert inbox == message
    lab.wait(received)
    protocol.check(lab, receiver, len(message), flags=Flag.DELIVERY_COMPLETE, besides=extra)


@each_protocol
def test_buffers_in_several_pieces(lab, protocol):
    sender, receiver = lab.endpoints(2, tunables=protocol.tunables)
    size = protocol.typical_size
    message, inbox = protocol.message(sender, size), receiver.buffer(size)
    gathered = [message[start:end] for start, end in pairwise((0, 7, size // 3, size - 1, size))]
    scattered = [inbox[size // 2 :], inbox[:13], inbox[13 : size // 2]]
    _, received, _ = transfer(lab, sender, receiver, gathered, scattered)

    assert received.length == size
    assert b"".join(map(bytes, scattered)) == bytes(message)
    protocol.check(lab, receiver, size)


@each_protocol
def test_remote_cq_data_arrives_with_the_message(lab, protocol):
    sender, receiver = lab.endpoints(2, tunables=protocol.tunables)
    message, inbox = protocol.message(sender), receiver.buffer(protocol.typical_size)
    received, _ = lab.wait(receiver.recv(inbox, tag=5), sender.send(receiver, message, tag=5, data=0xFEEDF00D))
    assert received.data == 0xFEEDF00D
    assert inbox == message
    protocol.check(lab, receiver, len(message), tag=5)


@each_protocol
def test_first_message_needs_no_warm_up(lab, protocol):
    sender, receiver = lab.endpoints(2, warm=False, tunables=protocol.tunables)
    message, inbox = protocol.message(sender), receiver.buffer(protocol.typical_size)
    transfer(lab, sender, receiver, message, inbox)
    assert inbox == message
    # Until the handshake says whether the receiver can read, a sender may wait for it or use long CTS.
    assert lab.packets[protocol.request()] or (protocol.reads and lab.packets[LONG_CTS.request()])
    lab.until(lambda: receiver.packets["HANDSHAKE"] == 1, "the receiver's handshake")


@pytest.mark.srdlab_needs("two-nodes")
def test_large_message_goes_by_long_cts_without_rdma(lab):
    sender, receiver = lab.endpoints(2, tunables={"USE_DEVICE_RDMA": 0})
    message, inbox = sender.buffer("8M", fill="random"), receiver.buffer("8M")
    transfer(lab, sender, receiver, message, inbox)
    assert inbox == message
    assert lab.packets["CTS"] > 1
    LONG_CTS.check(lab, receiver, 8 * M)


@pytest.mark.srdlab_needs("rdma-read", "two-nodes")
def test_message_that_fits_in_the_runt_is_not_read(lab):
    sender, receiver = lab.endpoints(2, tunables={"RUNT_SIZE": RUNT, "INTER_MIN_READ_MESSAGE_SIZE": RUNT})
    message, inbox = RUNTING_READ.message(sender, RUNT), receiver.buffer(RUNT)
    transfer(lab, sender, receiver, message, inbox)
    assert inbox == message
    assert set(lab.packets) == {"RUNTREAD_MSGRTM"}
    assert receiver.counters["rdma_read_wrs"] == 0


@pytest.mark.srdlab_needs("rdma-read", "two-nodes")
def test_long_read_is_split_into_segments(lab):
    sender, receiver = lab.endpoints(2, tunables={"INTER_READ_SEGMENT_SIZE": M})
    message, inbox = LONG_READ.message(sender, 3 * M + 1), receiver.buffer(3 * M + 1)
    transfer(lab, sender, receiver, message, inbox)
    assert inbox == message
    assert receiver.counters["rdma_read_wrs"] == 4
    LONG_READ.check(lab, receiver, len(message))


@tagged_or_not
def test_injected_buffer_is_free_at_once(lab, tag):
    sender, receiver = lab.endpoints(2)
    size = sender.granted.inject_size
    message, inbox = sender.buffer(size, fill="random"), receiver.buffer(size)
    content = bytes(message)
    with sender.paused():
        sender.inject(receiver, message, tag)
        message.write(bytes(size))
    lab.wait(receiver.recv(inbox, tag=tag))
    assert inbox == content
    assert sender.notices == []
    EAGER.check(lab, receiver, size, tag)
