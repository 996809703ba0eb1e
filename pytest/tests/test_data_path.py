"""Sends, RDMA and completions at the verbs level, with the card's status codes."""

import ctypes
import os
import select
import stat

import pytest

from file_memory import FileMemory
from raw_ring import RawSendQueue
from srdlab import verbs
from srdlab.verbs import AddressHandle, Buffer, Card, Completion, CompletionQueue, Peer, QueuePair
from support import Link, eventually, fabric, fails_with, stays_empty

pytestmark = [pytest.mark.inside, pytest.mark.srdlab(nics=2)]
MTU = 8928


def test_send_gathers_and_scatters():
    link = Link.open()
    source, sink = link.source(b"abcdefghij"), link.sink(b"." * 16)
    link.receiver.recv(sink.part(0, 2), sink.part(4, 3), sink.part(9, 7), id=5)
    link.sender.send(link.peer, source.part(6, 4), source.part(0, 3), immediate=0x01020304, id=9)
    assert link.sender.cq.wait() == [Completion(9, 0, "send")]
    assert link.receiver.cq.wait() == [
        Completion(5, 0, "recv", 7, 0x01020304, link.sender.number, link.way_back.ah.number)
    ]
    assert bytes(sink) == b"gh..ija..bc....."


def test_inline_empty_and_full_sends():
    link = Link.open()
    sink, payload = link.post_receives(3, MTU), os.urandom(MTU)
    link.sender.send(link.peer, inline=b"i" * 32)
    link.sender.send(link.peer, inline=b"")
    link.sender.send(link.peer, link.source(payload).local)
    assert [each.length for each in link.receiver.cq.wait(3)] == [32, 0, MTU]
    assert bytes(sink) == b"i" * 32 + bytes(2 * MTU - 32) + payload
    counters = fabric().counters(0, 0), fabric().counters(0, 1)
    assert (counters[0]["send_wrs"], counters[0]["tx_bytes"], counters[0]["rx_pkts"]) == (3, MTU + 32, 0)
    assert (counters[1]["recv_wrs"], counters[1]["rx_bytes"], counters[1]["tx_pkts"]) == (3, MTU + 32, 0)


@pytest.mark.parametrize("_sub_cqs", [pytest.param(n, marks=pytest.mark.srdlab(set={"sub_cqs": n})) for n in (1, 2)])
def test_rings_and_their_16_bit_counts_wrap(_sub_cqs):
    card = Card()
    qp = QueuePair(card, CompletionQueue(card, 64), depth=32)
    peer, sink = qp.peer(qp), Buffer(card, 64)
    for lap in range(2300):
        with qp.batch():
            for index in range(29):
                qp.recv(sink.part(0, 1), sink.part(1, 1), sink.part(2, 1)) if index % 2 else qp.recv(sink.local)
                qp.send(peer, inline=b"abc", immediate=lap)
        assert (
            sorted((each.op, each.immediate, each.status) for each in qp.cq.poll())
            == [("recv", lap, 0)] * 29 + [("send", None, 0)] * 29
        )
    assert fabric().misuse() == []


def test_local_errors_leave_the_qp_working():
    link = Link.open()
    link.post_receives(1)
    good, other_pd, gone = link.source(MTU + 1), Buffer(Card(0), 8), link.source(8)
    gone.deregister()
    stale_ah = AddressHandle(link.sender.card, link.sender.card.gid)
    foreign_ah = AddressHandle(Card(0), link.receiver.card.gid)
    for status, peer, sge in [
        (6, link.peer, good.local),
        (5, link.peer, good.part(MTU, 2)),
        (5, link.peer, good.part(-1, 2)),
        (5, link.peer, good.part(0, 8)._replace(key=0)),
        (5, link.peer, other_pd.local),
        (5, link.peer, gone.local),
        (4, Peer(foreign_ah, link.receiver.number), good.part(0, 8)),
        (9, Peer(stale_ah, 77), good.part(0, 8)),
        (9, link.peer._replace(qpn=60000), good.part(0, 8)),
        (9, link.peer._replace(qkey=1), good.part(0, 8)),
        (0, link.peer, good.part(0, 8)),
    ]:
        link.sender.send(peer, sge)
        assert link.statuses() == [status], (peer, sge)
    assert len(link.receiver.cq.poll()) == 1


def test_receive_is_checked_before_the_sender_is_answered():
    link = Link.open()
    sink, read_only = link.sink(b"." * 8), link.sink(b"." * 8, access=0)
    link.receiver.recv(sink.part(0, 3), id=1)
    link.receiver.recv(read_only.local, id=2)
    for _ in range(2):
        link.sender.send(link.peer, inline=b"abcd")
    assert link.statuses(2) == [11, 12]
    assert [(each.id, each.status) for each in link.receiver.cq.wait(2)] == [(1, 6), (2, 5)]
    assert bytes(sink) == bytes(read_only) == b"." * 8


@pytest.mark.parametrize("retries", [0, 3])
def test_rnr_after_the_retries(retries):
    link = Link.open(rnr_retry=retries)
    link.send_numbered([1])
    assert link.statuses() == [10]
    assert fabric().counters(0)["retrans_pkts"] == retries


def test_rnr_retries_for_ever_by_default_and_holds_up_nothing_else():
    link = Link.open()
    link.send_numbered([1])
    link.sender.write(link.peer, link.source(8).local, (target := link.sink(8)).remote, id=2)
    assert [each.id for each in link.sender.cq.wait()] == [2]
    assert stays_empty(link.sender.cq)
    link.receiver.recv(target.local)
    assert (link.statuses(), link.arrivals(1)) == ([0], [1])


def test_unknown_sender_is_judged_by_the_receiving_pd():
    sender, card = QueuePair(Card(0)), Card(1)
    with_gid, without = QueuePair(card), QueuePair(card, CompletionQueue(card, source_gid=False))
    AddressHandle(Card(1), sender.card.gid)
    sink = Buffer(card, 8)

    def arrival(receiver):
        receiver.recv(sink.local)
        sender.send(sender.peer(receiver), inline=b"x")
        (completion,) = receiver.cq.wait()
        return completion.source_ah, completion.source_gid

    assert arrival(with_gid) == (0xFFFF, sender.card.gid)
    assert arrival(without) == (0xFFFF, None)
    known = AddressHandle(card, sender.card.gid)
    assert arrival(with_gid) == (known.number, None)
    known.destroy()
    assert arrival(with_gid) == (0xFFFF, sender.card.gid)


@pytest.mark.parametrize("size", [0, 1, 9 * 2**20 + 3])
def test_rdma_read_and_write(size):
    link, payload = Link.open(), os.urandom(size)
    local, remote = link.source(payload + b"!"), link.sink(size + 1)
    link.sender.write(link.peer, local.part(0, size), remote.remote, id=1)
    assert link.sender.cq.wait() == [Completion(1, 0, "write")]
    assert bytes(remote) == payload + b"\0"

    back = link.source(size + 1)
    link.sender.read(link.peer, back.part(1, size), remote.remote, id=2)
    assert link.sender.cq.wait() == [Completion(2, 0, "send")]
    assert bytes(back) == b"\0" + payload
    assert link.receiver.cq.poll() == []
    here, there = fabric().counters(0, 0), fabric().counters(0, 1)
    assert (here["rdma_read_wrs"], here["rdma_read_bytes"], here["rdma_write_wrs"], here["rdma_write_bytes"]) == (
        1,
        size,
        1,
        size,
    )
    assert (there["rdma_read_resp_bytes"], there["rdma_write_recv_bytes"]) == (size, size)


@pytest.mark.srdlab(set={"max_rdma_size": "4K"})
def test_rdma_errors():
    link = Link.open()
    local, remote = link.source(8192), link.sink(b"r" * 8192)
    no_write, no_read = link.sink(8, access=verbs.REMOTE_READ), link.sink(8, access=verbs.LOCAL_WRITE)
    other_pd, eight = Buffer(Card(1), 8), local.part(0, 8)
    read, write = link.sender.read, link.sender.write
    for status, operation, here, there in [
        (7, write, eight, no_write.remote),
        (7, read, eight, no_read.remote),
        (7, write, eight, other_pd.remote),
        (7, write, eight, remote.local),
        (7, write, eight, remote.remote._replace(address=remote.remote.address + 8185)),
        (7, read, eight, remote.remote._replace(address=2**64 - 4)),
        (5, read, link.source(8, access=0).local, remote.remote),
        (6, write, local.part(0, 4097), remote.remote),
        (5, write, eight._replace(length=0, address=8), remote.remote),
        (7, read, local.part(0, 0), no_read.remote),
    ]:
        operation(link.peer, here, there)
        assert link.statuses() == [status], (here, there)
    link.way_back.ah.destroy()
    write(link.peer, eight, remote.remote)
    assert link.statuses() == [14]
    assert bytes(remote) == b"r" * 8192
    assert (fabric().counters(0)["rdma_read_wr_err"], fabric().counters(0)["rdma_write_wr_err"]) == (4, 7)


def test_write_with_immediate_takes_a_receive():
    link = Link.open(rnr_retry=0)
    local, remote = link.source(b"w" * 70000), link.sink(70000)
    link.sender.write(link.peer, local.local, remote.remote, immediate=3)
    assert link.statuses() == [10]
    link.post_receives(1)
    link.sender.write(link.peer, local.local, remote.remote, immediate=4)
    (arrival,) = link.receiver.cq.wait()
    assert (arrival.op, arrival.length, arrival.immediate, arrival.unsolicited) == ("recv-write", 70000, 4, False)
    assert bytes(remote) == bytes(local)


def test_unsolicited_write_takes_none_and_needs_both_sides():
    link = Link.open(unsolicited=True, rnr_retry=0)
    local, remote = link.source(b"u" * 8), link.sink(8)
    link.sender.write(link.peer, local.local, remote.remote, immediate=4)
    (arrival,) = link.receiver.cq.wait()
    assert (arrival.immediate, arrival.unsolicited, link.statuses()) == (4, True, [0])
    plain = QueuePair(link.receiver.card)
    link.sender.write(link.peer._replace(qpn=plain.number), local.local, remote.remote, immediate=5)
    assert link.statuses() == [18]


def test_datagrams_land_behind_a_prefix_and_vanish_silently():
    link = Link.open(datagram=True)
    link.send_numbered([1])
    assert link.statuses() == [0]
    assert fabric().counters(0, 1)["rx_drops"] == 1
    sink = link.sink(b"." * 44)
    link.receiver.recv(sink.part(0, 30), sink.part(30, 14))
    link.sender.send(link.peer, inline=b"data")
    assert [each.length for each in link.receiver.cq.wait()] == [44]
    assert bytes(sink) == b"." * 40 + b"data"


def test_error_state_flushes_and_reset_starts_afresh():
    link = Link.open()
    link.send_numbered([1, 2])
    link.sender.recv(link.source(8).local, id=3)
    link.sender.modify("ERR")
    assert sorted((each.id, each.status) for each in link.sender.cq.wait(3)) == [(1, 1), (2, 1), (3, 1)]
    link.receiver.send(link.way_back, inline=b"x")
    assert [each.status for each in link.receiver.cq.wait()] == [9]

    link.sender.modify("RESET")
    link.sender.bring_up()
    link.post_receives(1)
    link.send_numbered([4])
    assert (link.statuses(), link.arrivals(1)) == ([0], [4])


def test_drained_send_queue_waits_for_rts():
    link = Link.open()
    link.post_receives(1)
    link.sender.modify("SQD")
    link.send_numbered([1])
    assert stays_empty(link.receiver.cq)
    link.sender.modify("RTS")
    assert link.arrivals(1) == [1]


def test_completion_of_a_destroyed_qp_surfaces_as_einval():
    link = Link.open()
    link.post_receives(1)
    QueuePair(link.sender.card, link.sender.cq)
    link.send_numbered([1])
    link.sender.destroy()
    with fails_with("EINVAL"):
        link.sender.cq.poll()


def test_staged_data_is_placed_before_deregistration_returns():
    link = Link.open()
    sink = link.post_receives(1, 4)
    link.sender.send(link.peer, inline=b"data")
    sink.deregister()
    assert bytes(sink) == b"data"


def test_full_staging_is_back_pressure_and_keeps_order():
    link = Link.open(depth=1024, rnr_retry=0)
    source, sink = link.source(os.urandom(MTU)), link.post_receives(1000, MTU)
    with link.sender.batch():
        for number in range(1000):
            link.sender.send(link.peer, source.local, immediate=number)
    assert link.arrivals(1000) == list(range(1000))
    assert set(link.statuses(1000)) == {0}
    assert bytes(sink) == bytes(source) * 1000


def test_the_card_works_while_the_program_sleeps():
    link = Link.open()
    sink = link.post_receives(1, 4)
    link.sender.send(link.peer, inline=b"data")
    assert eventually(lambda: bytes(sink) == b"data")


def test_one_event_for_each_arming():
    card = Card()
    qp = QueuePair(card, CompletionQueue(card, events=True))
    sender, sink = QueuePair(card), Buffer(card, 8)
    peer = sender.peer(qp)

    def arrival_raises_event(timeout):
        qp.recv(sink.local)
        sender.send(peer, inline=b"x")
        raised = bool(select.select([qp.cq], [], [], timeout)[0])
        if raised:
            qp.cq.take_event()
        qp.cq.wait()
        return raised

    for _ in range(6):
        assert not arrival_raises_event(0.02)
        qp.cq.arm()
        assert not select.select([qp.cq], [], [], 0.01)[0]
        assert arrival_raises_event(10)

    # An event that nobody read goes away with its CQ, and is not waited for.
    qp.cq.arm()
    qp.recv(sink.local)
    sender.send(peer, inline=b"x")
    assert select.select([qp.cq], [], [], 10)[0]
    qp.destroy()
    qp.cq.destroy()
    assert not select.select([qp.cq], [], [], 0)[0]


def test_forked_child_may_use_the_inherited_context():
    link = Link.open()
    sink = link.post_receives(1, 5)
    if not (pid := os.fork()):
        qp = QueuePair(link.sender.card)
        qp.send(qp.peer(link.receiver), Buffer(qp.card, b"child").local)
        status = qp.cq.wait()[0].status
        link.sender.card.close()
        os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0
    assert (len(link.receiver.cq.wait()), bytes(sink)) == (1, b"child")
    link.post_receives(1)
    link.send_numbered([1])
    assert link.statuses() == [0]


@pytest.mark.parametrize("polling", [True, False])
def test_memory_unmapped_while_registered_is_a_finding_and_no_crash(polling):
    link, control = Link.open(), fabric()
    source, sink = FileMemory(link.sender.card, 8), link.post_receives(2)
    source.truncate()
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(sink.local.address), 4096, 0)
    link.sender.send(link.peer, source.local)
    link.sender.send(link.peer, inline=b"late")
    if not polling:
        eventually(lambda: control.qps()[1].recent)
    assert (link.statuses(2), len(link.receiver.cq.wait())) == ([5, 0], 1)
    assert [(each.kind, each.queue) for each in control.misuse()] == [("buffer-unmapped", "send")]


@pytest.mark.parametrize(
    ("kind", "count", "status"), [(0xA0, 1, 0), (0xA0, 33, 6), (0xA5, 1, 3), (0xA1, 1, 3), (0x80, 3, 2), (0x20, 1, 2)]
)
def test_ring_driven_directly(kind, count, status):
    link = Link.open(depth=16)
    link.post_receives(1)
    ring = RawSendQueue(link.sender, 16)
    ring.write(link.peer, kind, count)
    ring.ring(1)
    (sent,) = eventually(lambda: fabric().qps()[0].recent)
    assert sent.status == status


def test_rdma_comes_after_a_send_that_has_completed():
    link = Link.open()
    sink, copy, newer = link.sink(4), link.source(4), link.source(b"late")
    for number in range(100):
        link.receiver.recv(sink.local)
        with link.sender.batch():
            link.sender.send(link.peer, inline=b"%04d" % number)
            link.sender.read(link.peer, copy.local, sink.remote)
            link.sender.write(link.peer, newer.local, sink.remote)
        assert (link.statuses(3), len(link.receiver.cq.wait())) == ([0] * 3, 1)
        assert (bytes(copy), bytes(sink)) == (b"%04d" % number, b"late")


def test_a_forked_childs_ah_leaves_the_parents_alone():
    link = Link.open()
    if not (pid := os.fork()):
        AddressHandle(link.receiver.card, link.sender.card.gid).destroy()
        os._exit(0)
    os.waitpid(pid, 0)
    link.sender.write(link.peer, link.source(8).local, link.sink(8).remote)
    assert link.statuses() == [0]


def test_descriptors_closed_behind_the_hooks_are_ordinary_files_again():
    CompletionQueue(Card(), events=True)
    os.closerange(3, 64)
    reopened = [os.open(__file__, os.O_RDONLY) for _ in range(16)]
    for fd in reopened:
        assert stat.S_ISREG(os.fstat(fd).st_mode)
        os.close(fd)
