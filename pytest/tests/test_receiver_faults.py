"""recv-error and unknown-ah at the verbs level: faults that change the receiver's completion."""

import pytest

from srdlab.verbs import Buffer, Card, CompletionQueue, QueuePair
from support import Link, fabric

pytestmark = [pytest.mark.srdlab(nics=2, seed=1), pytest.mark.inside]
UNKNOWN_AH = 0xFFFF


def fired():
    return [(each.matched, each.fired) for each in fabric().faults()]


def test_recv_error_fails_a_send_on_both_sides():
    for datagram, status, senders_status in (False, 5, 12), (False, 6, 11), (True, 5, 0):
        link = Link.open(datagram=datagram)
        sink = link.post_receives(2)
        fabric().add_fault(f"recv-error:status={status},count=1")
        link.sender.send(link.peer, inline=b"lost")
        link.sender.send(link.peer, inline=b"kept")
        assert link.statuses(2) == [senders_status, 0]
        assert [(each.id, each.status) for each in link.receiver.cq.wait(2)] == [(0, status), (1, 0)]
        assert bytes(sink).replace(b"\0", b"") == b"kept"
    assert fabric().misuse() == []


def test_recv_error_fails_only_the_rdma_that_has_a_receive_completion():
    fabric().add_fault("recv-error:status=flushed")
    for unsolicited in False, True:
        link = Link.open(unsolicited=unsolicited)
        source, sink = link.source(b"ab"), link.sink(2)
        link.post_receives(1)
        link.sender.write(link.peer, source.part(0, 1), sink.remote._replace(length=1))
        link.sender.read(link.peer, link.source(2).local, sink.remote)
        link.sender.write(link.peer, source.local, sink.remote, immediate=7)
        assert link.statuses(3) == [0, 0, 12]
        assert [(each.op, each.status) for each in link.receiver.cq.wait()] == [("recv-write", 1)]
        assert bytes(sink) == b"ab"
    assert fired() == [(2, 2)]


def test_recv_error_waits_for_a_request_that_arrives():
    link = Link.open(rnr_retry=1)
    fabric().add_fault("recv-error:status=flushed,count=1")
    link.send_numbered([0])
    assert (link.statuses(), fired()) == ([10], [(0, 0)])
    link.post_receives(1)
    link.send_numbered([1])
    assert (link.statuses(), link.receiver.cq.wait()[0].status) == ([12], 1)


def test_unknown_ah_shows_the_gid_of_a_known_sender():
    sender, card = QueuePair(Card(0)), Card(1)
    receiver = QueuePair(card, CompletionQueue(card, source_gid=True))
    peer, sink = sender.peer(receiver), Buffer(card, 1)

    def source_of(post):
        receiver.recv(sink.local)
        post()
        assert sender.cq.wait()[0].status == 0
        (entry,) = receiver.cq.wait()
        return entry.source_ah, entry.source_gid

    def send():
        sender.send(peer, inline=b"x")

    def write():
        sender.write(peer, Buffer(sender.card, b"w").local, sink.remote, immediate=1)

    fabric().add_fault("unknown-ah:count=2")
    assert (source_of(send), fired()) == ((UNKNOWN_AH, sender.card.gid), [(0, 0)])
    known = receiver.peer(sender).ah.number
    assert source_of(send) == (UNKNOWN_AH, sender.card.gid)
    assert (source_of(write)[0], bytes(sink)) == (UNKNOWN_AH, b"w")
    assert (source_of(send), fired()) == ((known, None), [(3, 2)])
