"""What the resilient rules still ask of an operation that fails, or that a disruption cuts off."""

import errno
from dataclasses import replace

import pytest

from falsifying import changed, repeated, verdict
from srdlab.hunt import thoroughness
from srdlab.hunt.enums import Content, Kind
from srdlab.hunt.history import History
from srdlab.hunt.plan import Plan, Step
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.runner import play
from srdlab.libfabric.terms import Flag

SRD = ProviderChoice("srd")
SEND, RECEIVE = Step(1, 0, "send", 1, size=64, tag=1), Step(2, 1, "recv", size=2**17, tag=1)
NO_COUNTERS = repeated(Kind.COUNTER, None, 0)


def event_of(record, kind, step):
    return next(event for event in record.events if (event.kind, event.step) == (kind, step))


def as_efa(record):
    return replace(record, drivers=[replace(driver, provider="efa") for driver in record.drivers])


@pytest.mark.parametrize("one_node", [False, True])
@pytest.mark.parametrize("leaving", ["die", "reopen"])
def test_transmit_to_an_endpoint_that_is_gone_must_fail(leaving, one_node):
    steps = Step(10, 1, leaving), Step(11, 0, "sleep", us=10**5), SEND
    record = play(Plan(one_node=one_node, steps=steps), SRD)
    succeeds = changed(Kind.COMPLETED, SEND, error=0, flags=Flag.SEND | Flag.TAGGED), NO_COUNTERS
    assert (verdict(record), thoroughness.operations(record)) == (None, {thoroughness.CHECKED: 1})
    assert verdict(record, *succeeds) == "a send succeeds although its peer is gone"
    assert verdict(as_efa(record), *succeeds) is None


def test_write_and_inject_to_an_endpoint_that_is_gone_have_no_effect():
    write = Step(1, 0, "write", 1, size=64, completion=False)
    record = play(Plan(steps=(Step(10, 1, "reopen"), Step(11, 0, "sleep", us=10**5), write)), SRD)

    def counts_a_success(event):
        is_writes = (event.kind, event.node, event.flags) == (Kind.COUNTER, 0, Flag.WRITE)
        return [event._replace(length=1, data=0) if is_writes else event]

    arrives = changed(Kind.TARGET_DATA, write, content=Content.INTACT, payload_of=write)
    assert verdict(record) is None
    assert verdict(record, arrives) == "a write leaves wrong data"
    assert verdict(record, counts_a_success) == "the FI_WRITE counter is wrong"


@pytest.mark.parametrize("size", [8, 30000])
@pytest.mark.parametrize("leaving", ["die", "reopen"])
def test_message_that_the_card_has_delivered_outlasts_its_sender(leaving, size):
    send = replace(SEND, size=size)
    record = play(Plan(steps=(RECEIVE, send, Step(10, 0, "sleep", us=10**4), Step(11, 0, leaving))), SRD)
    lost = repeated(Kind.COMPLETED, RECEIVE, 0), NO_COUNTERS
    assert send not in History(record).completed
    assert (verdict(record), thoroughness.operations(record)) == (None, {thoroughness.CHECKED: 2})
    assert verdict(record, *lost) == "a message is sent and never received"
    assert verdict(as_efa(record), *lost) is None
    first = next(packet for packet in record.traced if packet.name.endswith("TAGRTM"))
    assert verdict(replace(record, traced=[each for each in record.traced if each is not first]), *lost) is None


@pytest.mark.parametrize(("size", "packet"), [(64, "EAGER_TAGRTM"), (100000, "CTSDATA")])
def test_send_whose_packet_the_card_fails_must_fail(size, packet):
    send, fault = replace(SEND, size=size), Step(10, 0, "fault", spec=f"error:status=remote-abort,pkt={packet},count=1")
    record = play(Plan(steps=(fault, RECEIVE, send)), SRD)
    assert History(record).must_fail(send)
    assert (verdict(record), thoroughness.operations(record)) == (None, {thoroughness.CHECKED: 2})
    succeeds = changed(Kind.COMPLETED, send, error=0, flags=Flag.SEND | Flag.TAGGED)
    assert verdict(record, succeeds, NO_COUNTERS) == "a send succeeds although the card has failed it"


def test_failed_message_explains_one_failed_receive():
    other, fault = replace(RECEIVE, id=3), Step(10, 0, "fault", spec="error:status=remote-abort,pkt=CTSDATA,count=1")
    record = play(Plan(steps=(fault, RECEIVE, other, replace(SEND, size=100000))), SRD)
    assert [event_of(record, Kind.COMPLETED, each).error for each in (RECEIVE, other)] == [
        errno.EREMOTEIO,
        errno.ECANCELED,
    ]
    assert verdict(record) is None
    assert verdict(record, changed(Kind.COMPLETED, other, error=errno.EREMOTEIO)) == "a receive fails with EREMOTEIO"


def test_receive_without_a_message_outlasts_the_peer_that_it_names():
    receive = replace(RECEIVE, peer=0)
    record = play(Plan(steps=(receive, Step(10, 0, "die"))), SRD)
    fails = changed(Kind.COMPLETED, receive, error=errno.EIO)
    assert verdict(record) is None
    assert verdict(record, fails) == "a receive fails with EIO"
    assert verdict(as_efa(record), fails) is None


def test_operation_that_may_end_either_way_is_not_fully_checked():
    record = play(Plan(steps=(replace(SEND, size=100000), Step(10, 0, "die"))), SRD)
    assert thoroughness.operations(record) == {thoroughness.BROKEN_OFF: 1}


@pytest.mark.parametrize(
    ("what", "delivery"), [("pkt=HANDSHAKE", True), ("size=1000..,delivered=1", False)], ids=["handshake", "own packet"]
)
def test_sender_may_withdraw_a_delivered_message_after_a_device_error(what, delivery):
    """The message waits behind a late one, so the target can still skip it."""
    late, send = replace(SEND, id=3), replace(SEND, size=2000, delivery=delivery)
    faults = "delay:pkt=EAGER_TAGRTM,count=1,time=30ms", f"error:status=unresponsive,node=0,count=1,{what}"
    steps = *(Step(10 + n, 0, "fault", spec=spec) for n, spec in enumerate(faults)), late, send
    record = play(Plan(steps=steps), SRD)
    history = History(record)
    assert history.delivery(send).is_whole
    assert history.completed[send].error
    assert send not in {event.payload_of for event in record.events if event.node == 1}
    assert verdict(record) is None


def test_closing_may_withdraw_a_message_that_has_overtaken_another():
    late, send = replace(SEND, id=3), replace(SEND, delivery=True)
    fault = Step(10, 0, "fault", spec="delay:pkt=EAGER_TAGRTM,count=1,time=30ms")
    record = play(Plan(steps=(fault, late, send, Step(11, 0, "poll", us=1000), Step(12, 0, "reopen"))), SRD)
    assert History(record).delivery(send).is_whole
    assert send not in {event.payload_of for event in record.events if event.node == 1}
    assert verdict(record) is None


@pytest.mark.parametrize("one_node", [False, True])
def test_first_message_of_a_replaced_endpoint_finds_its_directed_receive(one_node):
    """The successor has the same QP number, and its address is inserted before the message is polled."""
    receive = replace(RECEIVE, peer=0)
    sender = Step(10, 0, "sleep", us=1000), SEND, Step(11, 0, "reopen")
    steps = *sender, receive, Step(12, 1, "sleep", us=10**5), Step(13, 1, "meet", 0)
    record = play(Plan(one_node=one_node, steps=steps), SRD)
    assert event_of(record, Kind.STARTED, steps[-1]).position < event_of(record, Kind.COMPLETED, receive).position
    assert (verdict(record), event_of(record, Kind.COMPLETED, receive).payload_of) == (None, SEND)
