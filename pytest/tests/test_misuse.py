"""Each misuse has a faulty program that the checker names, and a corrected one about which it says nothing."""

import os

import pytest

from file_memory import FileMemory
from raw_ring import RawSendQueue
from srdlab.verbs import Card, CompletionQueue, QueuePair
from support import Link, eventually, fabric

pytestmark = pytest.mark.srdlab(nics=2)


def overflow_cq(faulty):
    link = Link.open()
    link.post_receives(5)
    qp = QueuePair(link.sender.card, CompletionQueue(link.sender.card, 4))
    qp.cq.poll()
    for _ in range(5 if faulty else 4):
        qp.send(link.peer, inline=b"x")
    assert len(qp.cq.poll()) == (0 if faulty else 4)
    return qp.number, 5


def overflow_cq_before_any_poll(faulty):
    card = Card()
    qp = QueuePair(card, CompletionQueue(card, 4), datagram=True)
    for _ in range(5 if faulty else 4):
        qp.send(qp.peer(qp), inline=b"x")
    return qp.number, 5


def held_send(change, status, what="packet", in_file=False):
    def program(faulty):
        link, control = Link.open(), fabric()
        source = FileMemory(link.sender.card, 4096) if in_file else link.source(4096)
        link.post_receives(2, 4096)
        link.send_numbered([0])
        link.statuses()
        control.add_fault(f"hold:what={what}")
        link.sender.send(link.peer, source.local)
        if faulty:
            change(link, source)
        control.release()
        assert link.statuses() == [status if faulty else 0]
        if not faulty:
            change(link, source)
        return link.sender.number, 2

    return program


def scribble(_, source):
    source.memory[4095] = 1


def deregister_under_receive(faulty):
    link = Link.open()
    sink = link.post_receives(1)
    if faulty:
        sink.deregister()
    link.send_numbered([0])
    assert link.statuses() == [12 if faulty else 0]
    return link.receiver.number, 1


def wrong_key(remote):
    def program(faulty):
        link = Link.open()
        here, there = link.source(8).local, link.sink(8).remote
        if faulty and remote:
            there = there._replace(key=there.key + 1)
        elif faulty:
            here = here._replace(length=9)
        link.sender.write(link.peer, here, there)
        assert link.statuses() == [(7 if remote else 5) if faulty else 0]
        return link.sender.number, 1

    return program


PROGRAMS = {
    "cq-overflow": overflow_cq,
    "cq-overflow unpolled": overflow_cq_before_any_poll,
    "mr-destroyed send": held_send(lambda _, source: source.deregister(), 5),
    "mr-destroyed completion": held_send(lambda _, source: source.deregister(), 0, "completion"),
    "mr-destroyed receive": deregister_under_receive,
    "ah-destroyed": held_send(lambda link, _: link.peer.ah.destroy(), 1),
    "buffer-changed": held_send(scribble, 0),
    "buffer-changed completion": held_send(scribble, 0, "completion"),
    "buffer-unmapped": held_send(lambda _, source: source.truncate(), 5, in_file=True),
    "bad-key local": wrong_key(remote=False),
    "bad-key remote": wrong_key(remote=True),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_misuse_is_named(lab, child, name):
    program = PROGRAMS[name]
    child.call(lab, program, False)
    assert lab.misuse == []
    for fault in lab.fabric.faults():
        lab.fabric.remove_fault(fault.id)

    pid, (qp, request) = child.call(lab, lambda: (os.getpid(), program(True)), node=1)
    (finding,) = lab.misuse
    assert (finding.kind, finding.node, finding.pid, finding.qp, finding.request) == (
        name.split()[0],
        1,
        pid,
        qp,
        request,
    )
    assert finding.queue == ("receive" if name.endswith("receive") else "send")


@pytest.mark.inside
@pytest.mark.srdlab(set={"max_tx_batch": 4})
@pytest.mark.parametrize(("batch", "findings"), [(4, []), (5, ["takes 4 at once"]), (17, ["on a ring of 16"])])
def test_oversized_batch_on_a_ring_driven_directly(batch, findings):
    link = Link.open(depth=16)
    link.post_receives(16)
    ring = RawSendQueue(link.sender, 16)
    for _ in range(min(batch, 16)):
        ring.write(link.peer)
    ring.ring(batch)
    eventually(lambda: not any(qp.unfetched for qp in fabric().qps()))
    assert [(each.kind, each.detail[-len(text) :]) for each, text in zip(fabric().misuse(), findings, strict=True)] == [
        ("oversized-batch", text) for text in findings
    ]
    if batch <= 16:
        assert len(link.receiver.cq.wait(batch)) == batch


@pytest.mark.inside
@pytest.mark.srdlab(set={"max_tx_batch": 4})
def test_libefa_splits_its_batches():
    link = Link.open()
    link.post_receives(20)
    link.send_numbered(range(20))
    assert link.arrivals(20) == list(range(20))
    assert fabric().misuse() == []
