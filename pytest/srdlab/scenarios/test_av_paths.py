"""The three paths and their address vectors. Only the rdm path keeps state for a peer, and talks to it."""

import pytest

from srdlab.libfabric.terms import PATHS, FabricError, Flag
from srdlab.scenarios.heap import heap_in_use
from srdlab.scenarios.steps import check_delivery

each_path = pytest.mark.parametrize("path", PATHS)


def addresses_near(peer, count):
    """Addresses of other QPs on that peer's card. Nothing is sent to them."""
    return [peer.name[:16] + (1000 + index).to_bytes(2, "little") + peer.name[18:] for index in range(count)]


@each_path
def test_only_rdm_shakes_hands(lab, path):
    sender, receiver = lab.endpoints(2, path=path, warm=False)
    assert check_delivery(lab, sender, receiver).source == receiver.address_of(sender)
    if path == "rdm":
        lab.until(lambda: lab.packets["HANDSHAKE"] == 2, "a handshake each way")
    else:
        assert lab.packets == {}
        assert (sender.counters["send_bytes"], receiver.counters["send_wrs"]) == (100, 0)


@pytest.mark.srdlab(allow="no-traffic")
@each_path
def test_address_has_a_generated_qkey_except_for_datagrams(lab, path):
    first = lab.endpoint(path=path)
    second = first.sibling()
    assert len(first.name) == 32
    assert first.qp != second.qp
    assert max(first.qkey, second.qkey) < 2**31  # higher ones need privileges
    # Datagram endpoints may all share one Q_Key; elsewhere it tells an endpoint from a successor with its QP number.
    if path != "dgram":
        assert 0 not in (first.qkey, second.qkey)
        assert first.qkey != second.qkey


@pytest.mark.parametrize("path", ["direct", "dgram"])
def test_insert_creates_no_peer_state(lab, path):
    """An address costs its table entries. Upstream's state for an rdm peer is several times this bound."""
    endpoint, peer = lab.endpoints(2, path=path)
    before = endpoint.worker.call(heap_in_use)
    endpoint.insert(*addresses_near(peer, 8000))
    assert 0 <= (endpoint.worker.call(heap_in_use) - before) / 8000 < 700
    assert endpoint.counters["tx_pkts"] == 0
    check_delivery(lab, endpoint, peer)


@each_path
def test_address_that_is_never_talked_to_is_cheap(lab, upstream, path):
    endpoint, peer = lab.endpoints(2, path=path)
    upstream.lacks("small-addresses", endpoint)
    names = [*addresses_near(peer, 50_000), *addresses_near(endpoint, 50_000)]
    before = endpoint.worker.call(heap_in_use)
    endpoint.insert(*names)
    assert 16 <= (endpoint.worker.call(heap_in_use) - before) / len(names) <= 128
    assert endpoint.counters["tx_pkts"] == 0
    check_delivery(lab, endpoint, peer)


@pytest.mark.srdlab(allow="no-traffic")
@each_path
def test_table_gives_out_its_lowest_free_index(lab, upstream, path):
    endpoint, peer = lab.endpoints(2, path=path, connect=False)
    names = addresses_near(peer, 30)
    endpoint.insert(*names[:20])
    freed = [7, 19, 0, 12, 3, 11, 5, 16]
    for index in freed:
        endpoint.remove(names[index])
    assert endpoint.insert(*names[20:]) == [*sorted(freed), 20, 21]


@pytest.mark.parametrize("av_type", ["table", "map"])
@each_path
def test_insert_look_up_and_remove(lab, path, av_type):
    endpoint, peer = lab.endpoints(2, path=path, av_type=av_type, connect=False)
    names = [*addresses_near(peer, 3), peer.name]
    addresses = endpoint.insert(*names)
    assert len(set(addresses)) == 4
    assert av_type == "map" or addresses == [0, 1, 2, 3]
    assert [endpoint.lookup(address)[:24] for address in addresses] == [name[:24] for name in names]

    endpoint.remove(peer)
    with pytest.raises(FabricError):
        endpoint.lookup(addresses[-1])
    lab.connect(endpoint, peer, warm=False)
    check_delivery(lab, endpoint, peer)


def test_rdm_answers_a_sender_that_it_does_not_know(lab):
    sender, receiver = lab.endpoints(2, connect=False)
    sender.insert(receiver)
    check_delivery(lab, sender, receiver, 300_000)
    assert receiver.packets["EOR" if lab.one_node else "CTS"] >= 1
    receiver.insert(sender)
    assert check_delivery(lab, sender, receiver).source == receiver.address_of(sender)
    check_delivery(lab, receiver, sender)


@pytest.mark.parametrize("path", ["direct", "dgram"])
def test_bare_paths_receive_from_an_unknown_source(lab, path):
    sender, receiver = lab.endpoints(2, path=path, connect=False)
    sender.insert(receiver)
    assert check_delivery(lab, sender, receiver).source is None
    assert receiver.counters["recv_wrs"] == 1


@pytest.mark.parametrize("path", ["direct", "dgram"])
def test_bare_paths_carry_up_to_one_mtu(lab, path):
    sender, receiver = lab.endpoints(2, path=path)
    assert sender.granted.prefix_size == (40 if path == "dgram" else 0)
    largest = lab.card().mtu if lab.card().is_efa else sender.granted.max_msg_size
    check_delivery(lab, sender, receiver, largest)
    assert (sender.counters["send_wrs"], sender.counters["send_bytes"]) == (1, largest)


@pytest.mark.srdlab_needs("rdma-read", "rdma-write", "unsolicited-write-recv")
def test_direct_rma_is_the_cards_own(lab):
    initiator, target = lab.endpoints(2, path="direct", caps=Flag.MSG | Flag.RMA)
    source, copy, remote = initiator.buffer("1M", fill="random"), initiator.buffer("1M"), target.buffer("1M")
    lab.wait(initiator.write(target, source, remote, data=7))
    lab.wait(initiator.read(target, copy, remote))
    lab.until(lambda: target.notices, "the target's completion")
    assert copy == source
    assert [each.data for each in target.notices] == [7]
    assert (initiator.counters["rdma_write_wrs"], initiator.counters["rdma_read_wrs"]) == (1, 1)
