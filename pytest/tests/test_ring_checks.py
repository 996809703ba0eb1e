"""CQ overflow however the ring is read, and the checks on WQEs that a program writes itself."""

import time

import pytest

from new_verbs import RingReader, SpecialCq, on_rdma_core_65
from raw_ring import RawSendQueue
from seccomp import forbid_userfaultfd
from srdlab.scenarios.fabtests_cases import Case, run_case
from srdlab.verbs import Buffer, Card, CompletionQueue, QueuePair
from support import Link, eventually, fabric, runtime

pytestmark = pytest.mark.srdlab(nics=2)
DEPTH = 16
PHASE, FIRST, LAST = 0x01, 0x04, 0x08


def findings():
    return [(each.kind, each.qp, each.request, each.count) for each in fabric().misuse()]


def complete(qp, number):
    """Datagrams that find no receive, so that each gives one CQE."""
    peer = qp.peer(qp)
    for _ in range(number):
        qp.send(peer, inline=b"x")


def small_qp():
    card = Card()
    return QueuePair(card, CompletionQueue(card, DEPTH), datagram=True)


@pytest.mark.inside
@pytest.mark.parametrize("sub_cqs", [pytest.param(n, marks=pytest.mark.srdlab(set={"sub_cqs": n})) for n in (1, 2, 3)])
def test_each_sub_cq_overflows_at_its_own_depth(sub_cqs):
    card = Card()
    cq = CompletionQueue(card, DEPTH)
    first, second = (QueuePair(card, cq, datagram=True) for _ in range(2))
    shared = sub_cqs < 3
    for _ in range(5):
        complete(first, DEPTH // 2 if shared else DEPTH)
        complete(second, DEPTH // 2 if shared else DEPTH)
        assert len(cq.poll()) == (DEPTH if shared else 2 * DEPTH)
    complete(second, DEPTH)
    assert len(cq.poll(1)) == 1
    complete(second, 1)
    assert findings() == []
    complete(second, 1)
    assert findings() == [("cq-overflow", second.number, (5 * DEPTH // 2 if shared else 5 * DEPTH) + DEPTH + 2, 1)]


@pytest.mark.inside
def test_an_empty_poll_convicts_a_target_that_never_posts():
    sender, card = QueuePair(Card(0), unsolicited=True), Card(1)
    target = QueuePair(card, CompletionQueue(card, DEPTH), unsolicited=True)
    peer, source, sink = sender.peer(target), Buffer(sender.card, 8), Buffer(card, 8)
    target.peer(sender)
    assert target.cq.poll() == []
    for _ in range(DEPTH + 1):
        sender.write(peer, source.local, sink.remote, immediate=0)
    assert target.cq.poll() == []
    assert [kind for kind, *_ in findings()] == ["cq-overflow"]


@pytest.mark.inside
def test_a_wqe_needs_its_marks():
    link = Link.open(depth=DEPTH)
    ring, posted = RawSendQueue(link.sender, DEPTH), 0

    def errors_after(**wqe):
        nonlocal posted
        ring.write(link.peer, **wqe)
        ring.ring(posted := posted + 1)
        link.sender.query("qp_state")
        return fabric().qps()[0].errors, fabric().qps()[0].last_error

    for _ in range(2 * DEPTH + 1):
        link.post_receives(1)
        assert (errors_after(), len(link.receiver.cq.wait())) == ((0, 0), 1)
    assert findings() == []
    for count, wrong in enumerate([{"flipped": PHASE}, {"flipped": FIRST}, {"flipped": LAST}, {"kind": 0}], 1):
        assert errors_after(**wrong) == (count, 2)
        assert findings() == [("bad-wqe", link.sender.number, 2 * DEPTH + 2, count)]
    assert fabric().misuse()[0].detail == "its WQE has phase 1, in a lap of the ring with phase 0"


@pytest.mark.inside
def test_either_phase_may_follow_reset():
    qp = QueuePair(Card(), depth=DEPTH, datagram=True)
    # libefa goes on with phase 1 after the first RESET, and the raw ring starts with 0 after the second.
    for sends in (DEPTH + 1, 1):
        for _ in range(sends):
            complete(qp, 1)
            assert [each.status for each in qp.cq.wait()] == [0]
        qp.modify("RESET")
        qp.bring_up()
    ring = RawSendQueue(qp, DEPTH)
    ring.write(qp.peer(qp))
    ring.ring(1)
    assert qp.state == "RTS"
    assert [(each.unfetched, each.errors) for each in fabric().qps()] == [(0, 0)]
    assert findings() == []


@pytest.mark.inside
@pytest.mark.srdlab(set={"min_sq_wr": DEPTH})
def test_a_card_with_min_sq_wr_takes_no_whole_ring():
    qp = QueuePair(Card(), depth=DEPTH, datagram=True)
    ring, peer, posted = RawSendQueue(qp, DEPTH), qp.peer(qp), 0
    for batch, expected in [(DEPTH - 1, []), (DEPTH, [("oversized-batch", qp.number, DEPTH, 1)])]:
        for _ in range(batch):
            ring.write(peer)
        ring.ring(posted := posted + batch)
        qp.query("qp_state")
        assert findings() == expected


@pytest.mark.inside
@on_rdma_core_65
@pytest.mark.parametrize("past_the_hooks", [False, True])
def test_a_reader_without_doorbell(past_the_hooks):
    qp = small_qp()
    reader = RingReader(qp.cq, past_the_hooks)
    for number in (1, 5, DEPTH, 3, DEPTH, DEPTH):
        complete(qp, number)
        reader.read(number)
    complete(qp, DEPTH)
    assert findings() == []
    complete(qp, 1)
    assert findings() == [("cq-overflow", qp.number, reader.count + DEPTH + 1, 1)]


@pytest.mark.inside
@on_rdma_core_65
def test_a_doorbell_that_lags_is_no_overflow():
    qp = small_qp()
    reader = RingReader(qp.cq)
    complete(qp, DEPTH)
    for _ in range(5):
        for _ in range(DEPTH - 1):
            reader.read(1)
            complete(qp, 1)
        reader.ring_doorbell()
    reader.read(DEPTH)
    reader.ring_doorbell()
    for _ in range(3 * DEPTH):
        complete(qp, 1)
        reader.read(1)
    time.sleep(1.1)
    qp.destroy()
    assert findings() == []


@pytest.mark.parametrize("ending", ["waits", "destroys", "exits"])
@on_rdma_core_65
def test_a_slow_reader_with_doorbell_loses_a_cqe(lab, child, ending):
    def program():
        forbid_userfaultfd()
        qp = small_qp()
        reader = RingReader(qp.cq)
        complete(qp, 2)
        for _ in range(DEPTH - 1):
            reader.read(1)
            reader.ring_doorbell()
            complete(qp, 2)
        assert not reader.has_entry()
        if ending == "destroys":
            qp.destroy()
            assert findings()
        elif ending == "waits":
            eventually(findings)

    child.call(lab, program)
    assert [(each.kind, each.request) for each in lab.misuse] == [("cq-overflow", 2 * DEPTH)]


@pytest.mark.inside
@on_rdma_core_65
def test_cqs_with_and_without_a_lock_are_both_counted():
    card = Card()
    for single_threaded in (False, True):
        qp = QueuePair(card, SpecialCq(card, DEPTH, single_threaded=single_threaded), datagram=True)
        for _ in range(3):
            complete(qp, DEPTH)
            assert len(qp.cq.poll()) == DEPTH
    assert findings() == []


@pytest.mark.slow
@pytest.mark.versions
def test_libfabric_on_its_own_rings_breaks_no_rule(lab):
    lab.configure(set={"max_tx_batch": 4, "min_sq_wr": 32})
    run_case(lab, Case("fi_rdm_tagged_bw -f efa -S 8 -I 10000"), libfabric=runtime("libfabric-2.6"))
    assert lab.counters(0)["recv_wrs"] > 10000
    assert lab.misuse == []


@pytest.mark.slow
@pytest.mark.versions
def test_libfabrics_stale_doorbell_is_no_overflow(lab):
    """Injected sends give the program no completion, so every poll empties the CQ, and rings no doorbell."""
    run_case(lab, Case("fi_rdm_bw -f efa-direct -S 8 -I 20000"), libfabric=runtime("libfabric-2.6"))
    assert lab.counters(0)["recv_wrs"] > 20000
    assert lab.misuse == []
