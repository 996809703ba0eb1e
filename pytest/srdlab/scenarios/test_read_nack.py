"""A receiver that cannot read into its buffer says READ_NACK, and the sender goes on with long CTS."""

import pytest

from srdlab.libfabric.terms import Flag
from srdlab.scenarios.protocols import (
    LONG_CTS,
    LONG_READ,
    RUNT,
    RUNTING_READ,
    M,
    expected_or_not,
    let_arrive,
    skip_without_mr_cache,
    tagged_or_not,
)
from srdlab.scenarios.steps import check_delivery, transfer

pytestmark = pytest.mark.srdlab_needs("rdma-read")
SENDER, RECEIVER = 0, 1
each_cause = pytest.mark.parametrize(
    "cause", ["mr-exhausted", pytest.param("no-p2p", marks=pytest.mark.srdlab_needs("accelerator"))]
)
each_read = pytest.mark.parametrize("protocol", [LONG_READ.param(), RUNTING_READ.param()])


def host_and_accelerator(lab, **options):
    endpoints = lab.endpoint(SENDER, **options), lab.endpoint(RECEIVER, accelerator=True, **options)
    lab.connect(*endpoints)
    return endpoints


def unable_to_read(lab, cause, size, **options):
    """Returns two endpoints, a buffer of the second that its card cannot reach, and the fault that sees to that."""
    if cause == "no-p2p":  # a provider may probe for P2P once, as it starts
        fault = lab.fault(cause, node=RECEIVER)
        sender, receiver = host_and_accelerator(lab, **options)
        return sender, receiver, receiver.buffer(size, memory="cuda"), fault
    sender, receiver = lab.endpoints(2, **options)
    return sender, receiver, receiver.buffer(size), lab.fault(cause, node=receiver, size=f"{size // 2}..{2 * size}")


@expected_or_not
@tagged_or_not
@each_read
@each_cause
def test_message_falls_back_to_long_cts(lab, cause, protocol, tag, expected):
    sender, receiver, inbox, fault = unable_to_read(lab, cause, 2 * M, tunables=protocol.tunables)
    message = LONG_READ.message(sender, 2 * M)
    with fault:
        _, received, extra = transfer(lab, sender, receiver, message, inbox, tag, expected=expected)

    assert received.length == 2 * M
    assert inbox == message
    packets = lab.packets - extra
    assert set(packets) == {protocol.request(tag), "READ_NACK", LONG_CTS.request(tag), "CTS", "CTSDATA"}
    assert (packets["READ_NACK"], packets[LONG_CTS.request(tag)]) == (1, 1)
    assert receiver.counters["rdma_read_wrs"] == 0
    check_delivery(lab, sender, receiver)


@each_cause
def test_delivery_complete_survives_the_switch(lab, cause):
    sender, receiver, inbox, fault = unable_to_read(lab, cause, 2 * M)
    message = LONG_READ.message(sender, 2 * M)
    with fault:
        received = receiver.recv(inbox)
        lab.wait(sender.send(receiver, message, flags=Flag.DELIVERY_COMPLETE))
    assert inbox == message
    lab.wait(received)
    assert set(lab.packets) == {"LONGREAD_MSGRTM", "READ_NACK", "DC_LONGCTS_MSGRTM", "CTS", "CTSDATA", "RECEIPT"}


@each_read
@each_cause
def test_next_message_keeps_its_place(lab, cause, protocol):
    sender, receiver, inbox, fault = unable_to_read(lab, cause, 2 * M, tunables=protocol.tunables)
    messages, inboxes = [protocol.message(sender, size) for size in (2 * M, 8)], [inbox, receiver.buffer(8)]
    with fault:
        sends = [sender.send(receiver, message) for message in messages]
        let_arrive(lab, sender, receiver)
        lab.wait(*map(receiver.recv, inboxes), *sends)
    assert inboxes == messages
    assert lab.packets["READ_NACK"] == 1


@pytest.mark.srdlab_needs("model")
@each_cause
def test_nack_comes_only_after_the_last_runt_packet(lab, cause):
    sender, receiver, inbox, fault = unable_to_read(lab, cause, 2 * M, tunables=RUNTING_READ.tunables)
    message = LONG_READ.message(sender, 2 * M)
    with fault:
        with lab.fault("hold", pkt="RUNTREAD_*", after=3, count=1):
            operations = receiver.recv(inbox), sender.send(receiver, message)
            let_arrive(lab, sender, receiver)
            lab.until(lambda: lab.packets["RUNTREAD_MSGRTM"] >= RUNT // lab.card().mtu, "the other runt packets")
            assert lab.packets["READ_NACK"] == 0
        lab.wait(*operations)
    assert inbox == message
    assert lab.packets["READ_NACK"] == 1


@pytest.mark.srdlab_needs("accelerator")
@pytest.mark.usefixtures("card_that_only_reads")
@pytest.mark.parametrize("cause", ["mr-exhausted", "no-p2p"])
def test_write_falls_back_to_long_cts(lab, upstream, cause):
    """A write's target has been registered, so only accelerator memory can be out of the card's reach."""
    fault = lab.fault(cause, node=RECEIVER, **({"size": 2 * M} if cause == "mr-exhausted" else {}))
    initiator, target = host_and_accelerator(lab)
    if cause == "mr-exhausted":
        upstream.lacks("unregistered-mr", target)
    remote = target.buffer(2 * M, memory="cuda")
    source = LONG_READ.message(initiator, 2 * M)
    with fault:
        lab.wait(initiator.write(target, source, remote, data=7, flags=Flag.DELIVERY_COMPLETE))
    assert remote == source
    lab.until(lambda: target.notices, "the target's completion")
    assert [notice.data for notice in target.notices] == [7]
    assert set(lab.packets) == {"LONGREAD_RTW", "READ_NACK", "DC_LONGCTS_RTW", "CTS", "CTSDATA", "RECEIPT"}
    assert target.counters["rdma_read_wrs"] == 0


def test_sender_that_cannot_register_chooses_long_cts_itself(lab):
    sender, receiver = lab.endpoints(2)
    check_delivery(lab, sender, receiver, 2 * M)
    skip_without_mr_cache(lab, sender)
    LONG_READ.check(lab, receiver, 2 * M)
    lab.reset_counts()
    with lab.fault("mr-exhausted", node=sender, size="1M..4M"):
        check_delivery(lab, sender, receiver, 2 * M)
    LONG_CTS.check(lab, receiver, 2 * M)
