"""srd loses nothing and waits for ever nowhere when a receive fails, an AH is unknown or refused, or a card is lost."""

import pytest

from srd_support import DEVICE_TUNABLES, KINDS, TUNABLES, Cause, Exchange, K, case, endpoints_on, wait_until_idle
from srdlab.libfabric.terms import FabricError, Flag
from srdlab.scenarios.steps import check_delivery
from srdlab.scenarios.test_lnx_peer import linked
from srdlab.scenarios.test_zcpy_fi_more import ZERO_COPY
from support import build

pytestmark = [pytest.mark.srdlab(provider="srd", set=["transport_timeout=5ms"]), pytest.mark.srdlab_needs("model")]
slow = pytest.mark.slow
each_device = pytest.mark.parametrize("device", ["p5en", *(pytest.param(each, marks=slow) for each in ("p4d", "c5n"))])
each_loss = pytest.mark.parametrize("kind", ["card-reset", "card-removed"])
FLUSHED = 1


def names_on(device):
    return [name for name, kind in KINDS.items() if kind.device == device]


def check_ends_honestly(lab, exchange):
    """The operation ends, and if either side reports success, the data is there."""
    (started,) = lab.wait(exchange.started, check=False)
    if exchange.received and started.error and not exchange.received.done:
        # The target may never have heard of the message.
        exchange.received.cancel()
    entries = lab.wait(*exchange.operations, check=False)
    if not started.error:
        assert [each.error for each in entries] == [None] * len(entries)
    if any(not each.error for each in entries):
        lab.until(lambda: exchange.sink == exchange.content, "the data")


@each_device
def test_each_packet_of_a_protocol_fails_at_its_receiver(lab, device):
    pair = endpoints_on(lab, device)
    for name in (name for name in names_on(device) if "native" not in name):
        for poster in pair:
            for after in range(3):
                with case(name, poster, after):
                    fault = lab.fault("recv-error", status="invalid-lkey", node=poster, after=after, count=1)
                    check_ends_honestly(lab, Exchange(name, *pair).start())
                    wait_until_idle(lab, *pair)
                    fault.remove()
                    assert fault.fired or after or poster is pair[1]
                    Exchange(name, *pair).start().succeeds(lab)
    assert [each.stats["malformed_packets"] for each in pair] == [0, 0]


@pytest.mark.parametrize("path", ["rdm", "direct"])
def test_write_with_data_that_fails_at_its_target_is_an_error_there(lab, path):
    initiator, target = lab.endpoints(2, path=path, caps=Flag.MSG | Flag.RMA)
    source, sink = initiator.buffer(4 * K, register=True), target.buffer(4 * K, register=True)
    with lab.fault("recv-error", status="flushed", op="write-imm", count=1):
        (entry,) = lab.wait(initiator.write(target, source, sink, data=1), check=False)
    assert entry.provider_errno == Cause.BAD_RESPONSE
    lab.wait(initiator.write(target, source, sink, data=2))
    lab.until(lambda: len(target.notices) == 2, "both writes' entries")
    assert [(each.provider_errno, each.has_context) for each in target.notices] == [(FLUSHED, False), (0, False)]
    assert all(Flag.REMOTE_WRITE in each.flags for each in target.notices)
    assert target.take_eq_errors() == []


@pytest.mark.parametrize("wishes", [{"path": "direct"}, ZERO_COPY], ids=["direct", "zero-copy"])
def test_posted_buffer_that_fails_ends_its_receive(lab, wishes):
    sender, receiver = lab.endpoints(2, **wishes)
    with lab.fault("recv-error", status="invalid-lkey", size=1000):
        operations = receiver.recv(receiver.buffer(1000)), sender.send(receiver, sender.buffer(1000))
        assert [each.provider_errno for each in lab.wait(*operations, check=False)] == [5, Cause.BAD_RESPONSE]
    check_delivery(lab, sender, receiver)


@each_device
@pytest.mark.parametrize("driver", ["new", "old"])
def test_every_protocol_works_while_no_ah_is_known(lab, tmp_path, device, driver):
    """An old driver does not report the sender's GID either."""
    refused = tmp_path / "refused"
    if driver == "old":
        lab.configure(env={"LD_PRELOAD": build("old_driver", tmp_path, "-shared", "-fPIC"), "REFUSAL_FILE": refused})
    lab.configure(device=device)
    with lab.fault("unknown-ah"):
        pair = lab.endpoints(2, tunables=DEVICE_TUNABLES[device])
        for name in names_on(device):
            with case(name):
                Exchange(name, *pair).start().succeeds(lab)
    wait_until_idle(lab, *pair)
    assert refused.exists() == (driver == "old")


@pytest.mark.parametrize("wishes", [{"path": "direct"}, ZERO_COPY], ids=["direct", "zero-copy"])
def test_source_is_found_without_its_ah(lab, wishes):
    sender, receiver = lab.endpoints(2, **wishes | {"caps": Flag.MSG | Flag.SOURCE})
    with lab.fault("unknown-ah"):
        assert check_delivery(lab, sender, receiver).source == receiver.address_of(sender)


@pytest.mark.srdlab(nodes=3)
def test_peer_whose_ah_is_refused_harms_no_other_and_is_still_heard(lab):
    """The refusal ends long before the first round of probes."""
    server, refused, other = (
        lab.endpoint(node, tunables=TUNABLES | {"PEER_PROBE_INTERVAL": 5000}) for node in range(3)
    )
    with lab.fault("fail", verb="create_ah", node=server, to=refused):
        with pytest.raises(FabricError):
            server.insert(refused)
        lab.connect(server, other)
        refused.insert(server)
        Exchange("eager", refused, server).start().succeeds(lab)
        assert [each.provider_errno for each in server.take_eq_errors()] == [Cause.NO_AH]
        waiting = Exchange("long-cts", refused, server).start()
        Exchange("long-cts", other, server).start().succeeds(lab)
        assert not waiting.started.done
    waiting.succeeds(lab)


def test_message_that_cannot_be_answered_fails_at_both_ends(lab):
    server, refused = (lab.endpoint(node, tunables=TUNABLES) for node in range(2))
    refused.insert(server)
    with lab.fault("fail", verb="create_ah", node=server, to=refused):
        exchange = Exchange("long-cts", refused, server).start()
        assert lab.wait(exchange.received, check=False)[0].provider_errno == Cause.NO_AH
    assert lab.wait(exchange.started, check=False)[0].provider_errno == Cause.PEER_GAVE_UP
    Exchange("long-cts", refused, server).start().succeeds(lab)


def await_loss(lab, endpoint):
    errors = []
    lab.until(lambda: errors.extend(endpoint.take_eq_errors()) or errors, "an error on the EQ")
    assert [(each.error, each.provider_errno) for each in errors] == [("ENODEV", Cause.CARD_LOST)]


def lose_card_in(lab, kind, name, poster, after, victim):
    """False if the protocol has no such request."""
    pair = lab.endpoints(2, tunables=DEVICE_TUNABLES[KINDS[name].device] | {"RX_SIZE": 64})
    lost = pair[poster if victim == "self" else 1 - poster]
    exchange, waiting = Exchange(name, *pair), lost.recv(lost.buffer(8))
    fault = lab.fault(kind, node=poster, after=after, count=1, victim=victim)
    check_ends_honestly(lab, exchange.start())
    wait_until_idle(lab, *pair)
    fault.remove()
    if fault.fired:
        assert lab.wait(waiting, check=False)[0].provider_errno == Cause.CARD_LOST
    for endpoint in pair:
        endpoint.close()
    return fault.fired


@each_loss
@pytest.mark.parametrize("victim", ["self", "target"])
def test_card_is_lost_in_a_long_message(lab, kind, victim):
    assert lose_card_in(lab, kind, "long-cts", poster=0, after=6, victim=victim)


@slow
@each_loss
@pytest.mark.parametrize("name", KINDS)
def test_card_is_lost_at_each_step_of_a_protocol(lab, kind, name):
    lab.configure(device=KINDS[name].device)
    for victim in "self", "target":
        for poster, steps in (0, (0, 1, 6)), (1, (0, 1)):
            for after in steps:
                with case(victim, poster, after):
                    if not lose_card_in(lab, kind, name, poster, after, victim):
                        assert poster or after
                        break


@each_loss
def test_messages_that_came_before_the_loss_can_be_received(lab, kind):
    """The second has overtaken one that never comes."""
    sender, receiver = lab.endpoints(2, tunables=TUNABLES)
    messages = [sender.buffer(size, fill="random") for size in (100, 2000, 100)]
    with lab.fault("hold", size="2000..2100"):
        first, missing, third = (sender.send(receiver, each, tag=1) for each in messages)
        lab.wait(first, third)
        with lab.fault(kind, size="3000..", victim="target"):
            assert lab.wait(sender.send(receiver, sender.buffer(3000), tag=1), check=False)[0].error
            await_loss(lab, receiver)
    assert lab.wait(missing, check=False)[0].error
    for message in messages[0], messages[2]:
        lab.wait(receiver.recv(inbox := receiver.buffer(100), tag=1))
        assert inbox == message
    later = receiver.recv(inbox, tag=1), receiver.peek(1)
    assert [each.error for each in lab.wait(*later, check=False)] == ["ENODEV"] * 2
    with pytest.raises(FabricError, match="ENODEV"):
        receiver.send(sender, inbox)
    check_delivery(lab, *lab.endpoints(2))


@each_loss
@pytest.mark.srdlab(env={"FI_SRD_PEER_PROBE_INTERVAL": 50})
def test_loss_reaches_the_cq_of_an_owner_that_keeps_the_receives(lab, kind):
    receiver, sender = linked(lab, 0), linked(lab, 1)
    lab.connect(sender, receiver)
    with lab.fault(kind, node=sender, count=1, victim="target"):
        lab.wait(sender.send(receiver, sender.buffer(8), tag=1), check=False)
        lab.until(lambda: receiver.notices, "an entry on the receiver's CQ")
    assert [(each.error, each.has_context) for each in receiver.notices] == [("ENODEV", False)]


@each_loss
@pytest.mark.parametrize("wishes", [{"path": "direct"}, {"path": "dgram"}, ZERO_COPY], ids=["direct", "dgram", "zcpy"])
def test_buffers_that_a_lost_card_has_come_back(lab, kind, wishes):
    endpoint, peer = lab.endpoints(2, tunables=TUNABLES, **wishes)
    message, inbox = endpoint.buffer(1000), endpoint.buffer(1000)
    with lab.fault(kind, node=endpoint, count=1):
        entries = lab.wait(endpoint.recv(inbox), endpoint.send(peer, message), check=False)
        assert {each.provider_errno for each in entries} == {FLUSHED if kind == "card-reset" else Cause.CARD_LOST}
        await_loss(lab, endpoint)
    assert lab.wait(endpoint.recv(inbox), check=False)[0].provider_errno == Cause.CARD_LOST
