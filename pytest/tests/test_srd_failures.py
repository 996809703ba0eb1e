"""The srd provider under device errors and dead peers, and with things taken away from work that is in flight."""

from functools import partial
from itertools import product

import pytest

from srd_support import DEVICE_TUNABLES, KINDS, TUNABLES, Cause, Exchange, case, endpoints_on, growth, wait_until_idle
from srdlab.libfabric.terms import Flag
from srdlab.scenarios.protocols import let_arrive
from srdlab.scenarios.steps import check_delivery

pytestmark = [pytest.mark.srdlab(provider="srd"), pytest.mark.srdlab_needs("model")]

DEVICES = ("p5en", "p4d", "c5n")
INITIATOR, TARGET = 0, 1  # their nodes
OK, FAILS, TOLD = Cause.NONE, Cause.BAD_RESPONSE, Cause.PEER_GAVE_UP
UNSEEN = Cause.CANCELED  # the receive is still posted, and can be cancelled


class AnyOf(set):
    def __eq__(self, other):
        return other in self


# A sender that gives up also revokes its key, and the receiver's read may meet that before the news comes.
TOLD_OR_REVOKED = AnyOf({TOLD, Cause.ABORTED})

each_device = pytest.mark.parametrize("device", DEVICES)
older_devices_if_slow = pytest.mark.parametrize(
    "device", [DEVICES[0], *(pytest.param(each, marks=pytest.mark.slow) for each in DEVICES[1:])]
)


def step(node, what, after=0):
    """Selects one work request of a protocol: a packet type, or an RDMA operation."""
    return {"node": node, "op" if what.islower() else "pkt": what, "after": after, "count": 1}


def on(device, table):
    return [row for row in table if KINDS[row[0]].device == device]


def causes(lab, exchange):
    return [each.provider_errno for each in lab.wait(*exchange.operations, check=False)]


def forget(lab, endpoint, removed):
    """A late request makes a removed address an unknown sender. Removing it once more must leave nothing of it."""
    endpoint.insert(removed)
    endpoint.remove(removed)
    lab.until(lambda: endpoint.stats["peers"] == 0, "the peer's state to be freed")


def fresh_pair(lab, *endpoints):
    pair = [each.sibling() for each in endpoints]
    lab.connect(*pair)
    return pair


# The request that fails, and how the initiator's operation and any receive then end.
DEVICE_ERRORS = [
    ("eager", step(INITIATOR, "EAGER_TAGRTM"), [FAILS, UNSEEN]),
    ("dc-eager", step(INITIATOR, "DC_EAGER_TAGRTM"), [FAILS, UNSEEN]),
    ("dc-eager", step(TARGET, "RECEIPT"), [TOLD, OK]),
    ("medium", step(INITIATOR, "MEDIUM_TAGRTM"), [FAILS, TOLD]),
    ("medium", step(INITIATOR, "MEDIUM_TAGRTM", after=3), [FAILS, TOLD]),
    ("medium", {"pkt": "MEDIUM_TAGRTM"}, [FAILS, UNSEEN]),
    ("dc-medium", step(INITIATOR, "DC_MEDIUM_TAGRTM", after=1), [FAILS, TOLD]),
    ("dc-medium", step(TARGET, "RECEIPT"), [TOLD, OK]),
    ("long-cts", step(INITIATOR, "LONGCTS_TAGRTM"), [FAILS, UNSEEN]),
    ("long-cts", step(TARGET, "CTS"), [TOLD, FAILS]),
    ("long-cts", step(TARGET, "CTS", after=1), [TOLD, FAILS]),
    ("long-cts", step(INITIATOR, "CTSDATA"), [FAILS, TOLD]),
    ("long-cts", {"pkt": "CTSDATA", "after": 5}, [FAILS, TOLD]),
    ("dc-long-cts", step(INITIATOR, "CTSDATA", after=9), [FAILS, TOLD]),
    ("dc-long-cts", step(TARGET, "RECEIPT"), [TOLD, OK]),
    ("long-read", step(INITIATOR, "LONGREAD_TAGRTM"), [FAILS, UNSEEN]),
    ("long-read", step(TARGET, "read"), [TOLD, FAILS]),
    ("long-read", step(TARGET, "EOR"), [TOLD, OK]),
    ("write-native", step(INITIATOR, "write"), [FAILS]),
    ("read-native", step(INITIATOR, "read"), [FAILS]),
    ("runting-read", step(INITIATOR, "RUNTREAD_TAGRTM", after=1), [FAILS, TOLD_OR_REVOKED]),
    ("runting-read", step(TARGET, "read"), [TOLD, FAILS]),
    ("runting-read", step(TARGET, "EOR"), [TOLD, OK]),
    ("write-long-read", step(INITIATOR, "LONGREAD_RTW"), [FAILS]),
    ("write-long-read", step(TARGET, "read"), [TOLD]),
    ("write-long-read", step(TARGET, "EOR"), [TOLD]),
    ("atomic", step(INITIATOR, "WRITE_RTA"), [FAILS]),
    ("dc-atomic", step(INITIATOR, "DC_WRITE_RTA"), [FAILS]),
    ("dc-atomic", step(TARGET, "RECEIPT"), [TOLD]),
    ("fetch", step(INITIATOR, "FETCH_RTA"), [FAILS]),
    ("fetch", step(TARGET, "ATOMRSP"), [TOLD]),
    ("compare", step(INITIATOR, "COMPARE_RTA"), [FAILS]),
    ("compare", {"pkt": "COMPARE_RTA"}, [FAILS]),
    ("compare", step(TARGET, "ATOMRSP", after=1), [TOLD]),
    ("write-eager", step(INITIATOR, "EAGER_RTW"), [FAILS]),
    ("dc-write-eager", step(INITIATOR, "DC_EAGER_RTW"), [FAILS]),
    ("dc-write-eager", step(TARGET, "RECEIPT"), [TOLD]),
    ("write-long-cts", step(INITIATOR, "LONGCTS_RTW"), [FAILS]),
    ("write-long-cts", step(TARGET, "CTS"), [TOLD]),
    ("write-long-cts", step(INITIATOR, "CTSDATA"), [FAILS]),
    ("dc-write-long-cts", step(TARGET, "RECEIPT"), [TOLD]),
    ("read-short", step(INITIATOR, "SHORT_RTR"), [FAILS]),
    ("read-short", step(TARGET, "READRSP"), [TOLD]),
    ("read-long", step(INITIATOR, "LONGCTS_RTR"), [FAILS]),
    ("read-long", step(TARGET, "READRSP"), [TOLD]),
    ("read-long", step(TARGET, "CTSDATA"), [TOLD]),
    ("read-long", step(INITIATOR, "CTS"), [FAILS]),
]


@each_device
def test_device_error_ends_each_side_once(lab, device):
    pair = endpoints_on(lab, device)
    for name, selector, expected in on(device, DEVICE_ERRORS):
        with case(name, selector):
            poster = pair[selector.get("node", INITIATOR)]
            before = poster.stats
            with lab.fault("error", status="bad-response", **selector) as fault:
                exchange = Exchange(name, *pair).start()
                lab.wait(exchange.started, check=False)
            Exchange(name, *pair).start().succeeds(lab)
            if UNSEEN in expected:
                exchange.received.cancel()
            assert causes(lab, exchange) == expected
            wait_until_idle(lab, *pair)
            assert growth(poster, before)["device_errors"] == fault.fired


ANSWERED_REQUESTS = [
    ("long-cts", "LONGCTS_TAGRTM"),
    ("long-read", "LONGREAD_TAGRTM"),
    ("write-long-read", "LONGREAD_RTW"),
    ("fetch", "FETCH_RTA"),
    ("write-long-cts", "LONGCTS_RTW"),
    ("read-long", "LONGCTS_RTR"),
]


@each_device
def test_request_that_arrives_and_yet_fails(lab, device):
    _, target = pair = endpoints_on(lab, device)
    for name, packet in on(device, ANSWERED_REQUESTS):
        with case(name):
            with lab.fault("error", status="unresponsive", delivered=1, **step(INITIATOR, packet)), target.paused():
                exchange = Exchange(name, *pair).start()
                assert lab.wait(exchange.started, check=False)[0].provider_errno == Cause.UNRESPONSIVE
            assert causes(lab, exchange)[1:] in ([], [TOLD_OR_REVOKED])
            Exchange(name, *pair).start().succeeds(lab)
            assert target.stats[f"received.{packet}"] == 2
            wait_until_idle(lab, *pair)


def test_error_during_the_fallback_from_a_read(lab):
    pair = endpoints_on(lab, "p5en")
    for selector, expected in [
        (step(TARGET, "READ_NACK"), [TOLD, FAILS]),
        (step(INITIATOR, "LONGCTS_TAGRTM"), [FAILS, TOLD]),
        (step(TARGET, "CTS"), [TOLD, FAILS]),
        (step(INITIATOR, "CTSDATA"), [FAILS, TOLD]),
    ]:
        refusal = lab.fault("mr-exhausted", node=TARGET, size="256K..260K")
        with case(selector), refusal, lab.fault("error", status="bad-response", **selector):
            assert causes(lab, Exchange("long-read", *pair).start()) == expected
            wait_until_idle(lab, *pair)
    assert pair[TARGET].stats["registration_fallbacks"] == 4
    Exchange("long-read", *pair).start().succeeds(lab)


def test_unexpected_message_that_fails_ends_its_later_receive(lab):
    sender, receiver = endpoints_on(lab, "p5en")
    with lab.fault("error", status="bad-response", **step(INITIATOR, "MEDIUM_TAGRTM", after=1)):
        exchange = Exchange("medium", sender, receiver).start(expected=False)
        lab.until(lambda: receiver.stats["received.PEER_ERROR"], "the PEER_ERROR")
    exchange.receive()
    assert causes(lab, exchange) == [FAILS, TOLD]
    wait_until_idle(lab, sender, receiver)
    assert receiver.stats["unexpected_messages"] == 0


def test_error_entry_is_counted_and_explained_even_if_success_would_not_be(lab):
    sender, receiver = lab.endpoints(2, selective=True, counted=True)
    with lab.fault("error", status="unreachable", pkt="MEDIUM_MSGRTM") as fault:
        (entry,) = lab.wait(sender.send(receiver, sender.buffer("30K")), check=False)
    assert fault.fired > 1
    assert (entry.error, entry.flags) == ("EHOSTUNREACH", Flag.MSG | Flag.SEND)
    assert f"]:{receiver.qp}:{receiver.qkey}" in entry.text
    wait_until_idle(lab, sender, receiver)
    assert sender.tallies["send"] == (0, 1)


def lose_the_first_of_two(lab, sender, receiver):
    """Returns both exchanges. The second is on the wire before the first has failed."""
    first, second = (Exchange("eager", sender, receiver) for _ in range(2))
    with lab.fault("error", status="bad-response", **step(INITIATOR, "EAGER_TAGRTM")), sender.paused():
        first.start(expected=False)
        second.start()
        lab.until(lambda: receiver.counters["recv_wrs"], "the second message")
    assert causes(lab, first) == [FAILS]
    return first, second


def test_message_behind_a_lost_one_arrives(lab):
    sender, receiver = lab.endpoints(2)
    _, second = lose_the_first_of_two(lab, sender, receiver)
    second.succeeds(lab)
    assert (receiver.stats["early_packets"], receiver.stats["received.PEER_ERROR"]) == (1, 1)
    wait_until_idle(lab, sender, receiver)


def test_message_behind_a_lost_one_arrives_although_the_news_was_lost(lab):
    sender, receiver = endpoints_on(lab, "p5en")
    with lab.fault("error", status="unresponsive", **step(INITIATOR, "PEER_ERROR")):
        _, second = lose_the_first_of_two(lab, sender, receiver)
        second.succeeds(lab)
    wait_until_idle(lab, sender, receiver)


def test_lost_peer_error_is_sent_again(lab):
    pair = endpoints_on(lab, "p5en")
    with (
        lab.fault("error", status="bad-response", **step(TARGET, "read")),
        lab.fault("error", status="unresponsive", **step(TARGET, "PEER_ERROR")),
    ):
        assert causes(lab, Exchange("long-read", *pair).start()) == [TOLD, FAILS]
    wait_until_idle(lab, *pair)


def test_lost_handshake_is_asked_for_again(lab):
    pair = endpoints_on(lab, "p5en", warm=False)
    with lab.fault("error", status="bad-response", **step(TARGET, "HANDSHAKE")):
        Exchange("long-read", *pair).start().succeeds(lab)
    assert pair[TARGET].stats["rdma_reads"] == 1
    wait_until_idle(lab, *pair)


def test_lost_request_for_a_handshake_fails_what_waits_for_it(lab):
    pair = lab.endpoints(2, warm=False)
    with lab.fault("error", status="bad-response", **step(INITIATOR, "EAGER_RTW")):
        assert causes(lab, Exchange("read-native", *pair).start()) == [FAILS]
    Exchange("read-native", *pair).start().succeeds(lab)
    wait_until_idle(lab, *pair)


def test_partition_ends_both_sides_and_spares_other_peers(lab):
    sender, receiver, bystander = endpoints_on(lab, "p5en", 3)
    with lab.fault("hold", **step(TARGET, "CTS")) as hold:
        exchange = Exchange("long-cts", sender, receiver).start()
        lab.until(lambda: hold.fired, "the CTS")
        with lab.fault("partition", node=sender, to=receiver, both=1, time="5ms"):
            Exchange("long-read", sender, bystander).start().succeeds(lab)
            hold.remove()
            assert causes(lab, exchange) == [Cause.UNRESPONSIVE] * 2
            Exchange("long-cts", bystander, receiver).start().succeeds(lab)
    Exchange("long-cts", sender, receiver).start().succeeds(lab)
    wait_until_idle(lab, sender, receiver, bystander)


@each_device
def test_stale_key_fails_the_initiator(lab, device):
    initiator, target = endpoints_on(lab, device)
    # A plain eager write or atomic is complete once it is sent, so only the target's EQ can tell of those.
    unanswered = ("write-eager", "atomic")
    for name in [name for name, kind in KINDS.items() if kind.device == device and kind.call != "send"]:
        with case(name):
            exchange = Exchange(name, initiator, target)
            exchange.remote.deregister()
            native = name.endswith("native")
            expected = OK if name in unanswered else Cause.BAD_REMOTE_KEY if native else Cause.BAD_KEY
            assert causes(lab, exchange.start()) == [expected]
            let_arrive(lab, initiator, target)
            assert {each.error for each in target.take_eq_errors()} == (set() if native else {"EACCES"})
            assert exchange.sink.untouched
            wait_until_idle(lab, initiator, target)


# Dead peers

# The request at which its own process dies. The other side has nothing to post, so only a probe can tell it.
SILENT_DEATHS = [
    ("dc-eager", step(TARGET, "RECEIPT")),
    ("medium", step(INITIATOR, "MEDIUM_TAGRTM", after=2)),
    ("long-cts", step(TARGET, "CTS")),
    ("long-cts", step(INITIATOR, "CTSDATA", after=1)),
    ("long-read", step(TARGET, "EOR")),
    ("runting-read", step(INITIATOR, "RUNTREAD_TAGRTM", after=2)),
    ("write-long-read", step(TARGET, "read")),
    ("compare", step(TARGET, "ATOMRSP", after=1)),
    ("write-long-cts", step(INITIATOR, "CTSDATA", after=1)),
    ("read-long", step(TARGET, "CTSDATA", after=1)),
    ("read-long", step(INITIATOR, "CTS")),
]


@older_devices_if_slow
def test_peer_that_dies_in_the_middle_is_found_by_a_probe(lab, device):
    survivors = endpoints_on(lab, device)
    for name, selector in on(device, SILENT_DEATHS):
        with case(name, selector):
            dead = lab.endpoint(selector["node"], tunables=DEVICE_TUNABLES[device])
            survivor = survivors[1 - dead.node]
            lab.connect(survivor, dead)
            exchange = Exchange(name, *sorted([survivor, dead], key=lambda each: each.node))
            with lab.fault("hold", **selector) as hold:
                exchange.start()
                lab.until(lambda hold=hold: hold.fired, "the last request")
                probes = survivor.stats["probes"]
                lab.until(lambda: survivor.stats["probes"] > probes, "a probe of the live peer")  # noqa: B023
                own = [each for each in exchange.operations if each.endpoint is survivor]
                assert not any(each.done for each in own)
                assert survivor.stats["operations"] > 0
                dead.kill()
                wait_until_idle(lab, survivor)
            assert [each.provider_errno for each in lab.wait(*own, check=False)] == [Cause.NO_SUCH_QUEUE] * len(own)
            Exchange(name, *survivors).start().succeeds(lab)


@older_devices_if_slow
def test_every_operation_for_a_dead_peer_fails_once(lab, device):
    initiator, dead, bystander = endpoints_on(lab, device, 3)
    names = [name for name, kind in KINDS.items() if kind.device == device]
    doomed = [Exchange(name, initiator, dead) for name in names]
    dead.kill()
    with initiator.paused():
        spared = []
        for name, exchange in zip(names, doomed, strict=True):
            exchange.start(expected=False)
            spared.append(Exchange(name, initiator, bystander).start())
    assert [causes(lab, each) for each in doomed] == [[Cause.NO_SUCH_QUEUE]] * len(names)
    for exchange in spared:
        exchange.succeeds(lab)
    wait_until_idle(lab, initiator, bystander)
    initiator.remove(dead)
    lab.until(lambda: initiator.stats["peers"] == 1, "the dead peer's state to be freed")


def test_peer_that_dies_during_a_back_off(lab):
    sender, dead = endpoints_on(lab, "p5en")
    exchanges = [Exchange(name, sender, dead) for name in ("eager", "medium", "long-cts", "long-read")]
    with lab.fault("rnr", to=dead):
        for exchange in exchanges:
            exchange.start(expected=False)
            lab.until(lambda: sender.stats["rnr_retries"], "a refusal")
        dead.kill()
    assert [causes(lab, each) for each in exchanges] == [[Cause.NO_SUCH_QUEUE]] * 4
    wait_until_idle(lab, sender)


# Taking things away

# Where an operation is held, with both sides under way.
MIDPOINTS = [
    ("dc-medium", step(INITIATOR, "DC_MEDIUM_TAGRTM", after=1)),
    ("long-cts", step(TARGET, "CTS")),
    ("dc-long-cts", step(INITIATOR, "CTSDATA", after=1)),
    ("long-read", step(TARGET, "read")),
    ("write-native", step(INITIATOR, "write")),
    ("read-native", step(INITIATOR, "read")),
    ("runting-read", step(INITIATOR, "RUNTREAD_TAGRTM", after=1)),
    ("write-long-read", step(TARGET, "read")),
    ("compare", step(TARGET, "ATOMRSP")),
    ("write-long-cts", step(TARGET, "CTS")),
    ("dc-write-long-cts", step(INITIATOR, "CTSDATA", after=1)),
    ("read-long", step(TARGET, "READRSP")),
    ("read-long", step(INITIATOR, "CTS")),
]


def interrupt(lab, name, selector, pair, action, register=False):
    """Calls action with the exchange while that is held. Returns it once it has ended, with its data if it says so."""
    with lab.fault("hold", **selector) as hold:
        exchange = Exchange(name, *pair, register=register).start()
        lab.until(lambda: hold.fired, "the request to be held")
        assert not any(each.done for each in exchange.operations)
        action(exchange)
    remaining = [each for each in exchange.operations if each.endpoint.is_open]
    entries = lab.wait(*remaining, check=False)
    wait_until_idle(lab, *(each for each in pair if each.is_open))
    for operation, entry in zip(remaining, entries, strict=True):
        promises_data = exchange.sink.worker is operation.endpoint.worker or exchange.kind.flags
        if promises_data and not entry.error:
            assert exchange.sink == exchange.content
    return exchange


@each_device
def test_removing_an_address_with_work_in_flight(lab, device):
    originals = endpoints_on(lab, device)
    for (name, selector), side in product(on(device, MIDPOINTS), (INITIATOR, TARGET)):
        with case(name, selector, side):
            pair = fresh_pair(lab, *originals)
            remover, removed = pair[side], pair[1 - side]
            exchange = interrupt(lab, name, selector, pair, lambda _: remover.remove(removed))  # noqa: B023
            for operation in exchange.operations:
                # What is with the card already may end as it would have.
                if operation.endpoint is remover and not (selector["node"] == side and "op" in selector):
                    assert operation.completion.provider_errno == Cause.ADDRESS_REMOVED
            forget(lab, remover, removed)
            for endpoint in pair:
                endpoint.close()


@each_device
def test_closing_an_mr_with_work_in_flight(lab, device):
    pair = endpoints_on(lab, device)
    at_closing = []

    def close(side, exchange):
        buffer = (exchange.local, exchange.remote)[side]
        buffer.deregister()
        at_closing[:] = buffer, bytes(buffer)

    for (name, selector), side in product(on(device, MIDPOINTS), (INITIATOR, TARGET)):
        with case(name, selector, side):
            exchange = interrupt(lab, name, selector, pair, partial(close, side), register=True)
            buffer, content = at_closing
            assert buffer == content
            # An atomic's target has no more use for its memory once it has answered.
            if (name, side) != ("compare", TARGET):
                assert any(causes(lab, exchange))
            Exchange(name, *pair).start().succeeds(lab)


# Closing waits half a second for the endpoint's own requests, if those are the ones that are held.
@pytest.mark.parametrize("held", ["peers", pytest.param("own", marks=pytest.mark.slow)])
@older_devices_if_slow
def test_closing_an_endpoint_with_work_in_flight(lab, device, held):
    originals = endpoints_on(lab, device)
    for name, selector in on(device, MIDPOINTS):
        with case(name, selector):
            pair = fresh_pair(lab, *originals)
            closed, other = pair if (selector["node"] == INITIATOR) == (held == "own") else reversed(pair)
            exchange = interrupt(lab, name, selector, pair, lambda _: closed.close())  # noqa: B023
            for operation in exchange.operations:
                if operation.endpoint is other and ("pkt" in selector or held == "peers"):
                    assert operation.error
            other.close()
            Exchange(name, *originals).start().succeeds(lab)


@pytest.mark.slow
def test_closing_an_endpoint_with_a_backlog_and_unexpected_messages(lab):
    closed, other = endpoints_on(lab, "p5en")
    incoming = [Exchange(name, other, closed).start(expected=False) for name in ("dc-eager", "long-cts", "long-read")]
    let_arrive(lab, other, closed)
    lab.wait(closed.peek(incoming[1].tag, flags=Flag.CLAIM))
    assert closed.stats["unexpected_messages"] == 2
    with lab.fault("rnr", to=other):
        for name in ("eager", "medium", "long-read"):
            Exchange(name, closed, other).start(expected=False)
            lab.until(lambda: closed.stats["rnr_retries"], "a refusal")
        closed.close()
    assert all(each.error for each in lab.wait(*(each.started for each in incoming), check=False))
    wait_until_idle(lab, other)


def test_removing_the_sender_of_an_unexpected_message_tells_it(lab):
    sender, receiver = endpoints_on(lab, "p5en")
    exchanges = [Exchange(name, sender, receiver).start(expected=False) for name in ("long-cts", "long-read")]
    let_arrive(lab, sender, receiver)
    receiver.remove(sender)
    assert [causes(lab, each) for each in exchanges] == [[TOLD]] * 2
    wait_until_idle(lab, sender)


def test_cancelled_long_read_is_not_received_from_a_reused_buffer(lab):
    sender, receiver = endpoints_on(lab, "p5en")
    with lab.fault("hold", **step(TARGET, "read")) as hold:
        exchange = Exchange("long-read", sender, receiver).start()
        lab.until(lambda: hold.fired, "the read")
        sender.remove(receiver)
        assert lab.wait(exchange.started, check=False)[0].error == "ECANCELED"
        exchange.local.write(b"the next message")
        lab.until(lambda: receiver.stats["received.PEER_ERROR"], "the PEER_ERROR")
    assert lab.wait(exchange.received, check=False)[0].error
    wait_until_idle(lab, sender, receiver)


def test_traffic_resumes_both_ways_after_reinsertion(lab):
    originals = endpoints_on(lab, "p5en")
    for remover_sends_first, in_flight in product((True, False), repeat=2):
        with case(remover_sends_first, in_flight):
            remover, removed = pair = fresh_pair(lab, *originals)
            if in_flight:
                exchange = interrupt(lab, "long-cts", step(TARGET, "CTS"), pair, lambda _: remover.remove(removed))  # noqa: B023
                assert causes(lab, exchange) == [Cause.ADDRESS_REMOVED, TOLD]
            forget(lab, remover, removed)
            remover.insert(removed)
            one, other = pair if remover_sends_first else reversed(pair)
            for name in ("eager", "long-cts", "long-read"):
                Exchange(name, one, other).start().succeeds(lab)
                Exchange(name, other, one).start().succeeds(lab)
            wait_until_idle(lab, *pair)


def test_receive_directed_at_a_removed_address_is_not_given_to_its_successor(lab):
    receiver, removed = lab.endpoints(2, connect=False)
    successor = removed.sibling()
    (address,) = receiver.insert(removed)
    directed = receiver.recv(inbox := receiver.buffer(100), source=removed)
    receiver.remove(removed)
    lab.connect(receiver, successor, warm=False)
    assert receiver.address_of(successor) == address
    lab.wait(successor.send(receiver, successor.buffer(100, fill="random")))
    assert lab.wait(directed, check=False)[0].error == "ECANCELED"
    assert inbox.untouched
    lab.wait(receiver.recv(inbox, source=successor))
    wait_until_idle(lab, receiver)


def test_message_of_a_removed_peer_is_not_taken_for_its_successors(lab):
    receiver, removed = lab.endpoints(2)
    address, successor = receiver.address_of(removed), removed.sibling()
    lab.wait(removed.send(receiver, removed.buffer(1)))
    lab.until(lambda: receiver.stats["unexpected_messages"], "the message")
    receiver.remove(removed)
    receiver.insert(removed)
    receiver.remove(removed)
    lab.connect(receiver, successor, warm=False)
    assert receiver.address_of(successor) == address
    received = receiver.recv(receiver.buffer(2), source=successor)
    assert lab.wait(received, successor.send(receiver, successor.buffer(2)))[0].length == 2
    (left,) = lab.wait(receiver.recv(receiver.buffer(2)))
    assert (left.length, left.source) == (1, None)
    wait_until_idle(lab, receiver)


@pytest.mark.parametrize("path", ["direct", "dgram"])
def test_bare_paths_survive_errors_and_removal(lab, path):
    sender, receiver = lab.endpoints(2, path=path)
    message = sender.buffer(200, fill="random")
    with lab.fault("error", status="bad-response", count=1):
        assert lab.wait(sender.send(receiver, message), check=False)[0].provider_errno == FAILS
    check_delivery(lab, sender, receiver)
    with lab.fault("hold", count=1):
        operations = receiver.recv(receiver.buffer(200)), sender.send(receiver, message)
        sender.remove(receiver)
        assert sender.stats["operations"] == 1
    lab.wait(*operations)
    wait_until_idle(lab, sender, receiver)
    assert lab.misuse == []


# With libfabric's efa provider, which knows no PEER_ERROR


def with_efa(lab):
    lab.configure(provider="srd,efa")
    ours, theirs = lab.endpoint(0, tunables=TUNABLES), lab.endpoint(1)
    lab.connect(ours, theirs)
    return ours, theirs


def test_efa_peer_gets_the_next_message_in_place_of_one_that_never_left(lab):
    ours, theirs = with_efa(lab)
    for name, packet in [("eager", "EAGER_TAGRTM"), ("medium", "MEDIUM_TAGRTM"), ("long-read", "LONGREAD_TAGRTM")]:
        with case(name):
            with lab.fault("error", status="unreachable", node=ours, pkt=packet):
                (entry,) = lab.wait(Exchange(name, ours, theirs).start(expected=False).started, check=False)
            assert entry.error == "EHOSTUNREACH"
            Exchange(name, ours, theirs).start().succeeds(lab)
    wait_until_idle(lab, ours)
    assert lab.packets["PEER_ERROR"] == 0


def test_messages_that_an_efa_peer_would_never_deliver_fail(lab):
    ours, theirs = with_efa(lab)
    lose_the_first_of_two(lab, ours, theirs)
    before = ours.stats
    for name in ("eager", "long-read", "fetch"):
        assert causes(lab, Exchange(name, ours, theirs).start(expected=False)) == [Cause.ORDER_LOST]
    assert growth(ours, before, "sent.") == {}
    Exchange("read-native", ours, theirs).start().succeeds(lab)
    Exchange("medium", theirs, ours).start().succeeds(lab)
    wait_until_idle(lab, ours)
    assert lab.packets["PEER_ERROR"] == 0


def test_efa_peer_ignores_probes_while_it_lives_and_is_found_dead(lab):
    ours, theirs = with_efa(lab)
    slow, doomed = (Exchange("long-cts", ours, theirs).start(expected=False) for _ in range(2))
    lab.until(lambda: ours.stats["sent.EAGER_RTW"] >= 2, "two probes")
    slow.receive()
    slow.succeeds(lab)
    assert theirs.take_eq_errors() == theirs.notices == []
    theirs.kill()
    assert causes(lab, doomed) == [Cause.NO_SUCH_QUEUE]
    wait_until_idle(lab, ours)
