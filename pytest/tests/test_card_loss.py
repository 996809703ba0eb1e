"""card-reset and card-removed at the verbs level."""

import errno
import select
import socket

import pytest

from srdlab import verbs
from srdlab.verbs import AddressHandle, Buffer, Card, CompletionQueue, Peer, QueuePair
from support import Link, eventually, fabric, fails_with, stays_empty

pytestmark = pytest.mark.srdlab(nics=2, seed=1)
inside = pytest.mark.inside
FLUSHED, NO_SUCH_QP, UNRESPONSIVE = 1, 9, 13


def outcomes(cq, number):
    return sorted((each.op, each.id, each.status) for each in cq.wait(number))


def check_commands_of_lost_context(qp, buffer):
    for command in (lambda: qp.state), (lambda: Buffer(qp.card, 8)), (lambda: QueuePair(qp.card)):
        with fails_with("EIO"):
            command()
    buffer.deregister()
    qp.destroy()
    qp.cq.destroy()
    qp.card.close()


def check_new_link_works():
    link = Link.open()
    link.post_receives(1)
    link.send_numbered([1])
    assert (link.statuses(), link.arrivals(1)) == ([0], [1])


@inside
def test_reset_flushes_what_the_card_has_and_gets():
    link, control = Link.open(), fabric()
    link.post_receives(4)
    buffer = link.source(8)
    link.sender.recv(buffer.local, id=10)
    rules = [control.add_fault("hold:after=1,count=1"), control.add_fault("card-reset:after=1,count=1")]
    link.send_numbered(range(4))
    sends = [("send", number, FLUSHED if number else 0) for number in range(4)]
    assert outcomes(link.sender.cq, 5) == [("recv", 10, FLUSHED), *sends]
    assert link.arrivals(1) == [0]

    for rule in rules:
        control.remove_fault(rule)
    link.sender.recv(buffer.local, id=11)
    link.send_numbered([4])
    assert outcomes(link.sender.cq, 2) == [("recv", 11, FLUSHED), ("send", 4, FLUSHED)]
    link.receiver.send(link.way_back, inline=b"x")
    assert outcomes(link.receiver.cq, 1) == [("send", 0, NO_SUCH_QP)]
    check_commands_of_lost_context(link.sender, buffer)
    check_new_link_works()


@inside
def test_removed_card_falls_silent_until_the_fault_is_removed():
    link, control = Link.open(), fabric()
    link.post_receives(4)
    buffer = link.source(8)
    link.sender.recv(buffer.local)
    link.receiver.send(link.way_back, inline=b"x")
    assert [len(qp.cq.wait()) for qp in (link.sender, link.receiver)] == [1, 1]
    link.sender.recv(buffer.local)
    rule = control.add_fault("card-removed:nic=0,after=1,time=1ms")
    link.send_numbered(range(3))
    assert (link.statuses(), link.arrivals(1)) == ([0], [0])
    link.receiver.send(link.way_back, inline=b"x")
    assert outcomes(link.receiver.cq, 1) == [("send", 0, UNRESPONSIVE)]
    with pytest.raises(FileNotFoundError, match=f"libibverbs lists {link.receiver.card.name}$"):
        Card(link.sender.card.name)
    assert not verbs.lib.ibv_open_device(link.sender.card.context.device)
    assert verbs.ffi.errno == errno.ENODEV

    control.remove_fault(rule)
    link.send_numbered([3])
    assert stays_empty(link.sender.cq)
    link.receiver.send(link.way_back, inline=b"x")
    assert outcomes(link.receiver.cq, 1) == [("send", 0, NO_SUCH_QP)]
    check_commands_of_lost_context(link.sender, buffer)
    check_new_link_works()
    assert control.misuse() == []


def test_reset_of_the_target_wakes_another_process(lab, child):
    def sleep_until_flushed():
        card = Card()
        qp = QueuePair(card, CompletionQueue(card, events=True))
        qp.cq.arm()
        qp.recv(Buffer(card, 8).local, id=5)
        assert select.select([qp.cq], [], [], 30)[0]
        assert outcomes(qp.cq, 1) == [("recv", 5, FLUSHED)]

    def send(gid):
        qp = QueuePair(Card())
        qp.send(Peer(AddressHandle(qp.card, gid), 0), inline=b"x")
        return qp.cq.wait()[0].status, qp.state

    sleeper = lab.start(child.command(sleep_until_flushed), 1)
    eventually(lambda: any(qp.receives_posted for qp in lab.fabric.qps()))
    with lab.fault("card-reset", victim="target"):
        assert child.call(lab, send, socket.inet_pton(socket.AF_INET6, lab.card(1).gid)) == (NO_SUCH_QP, "RTS")
    assert sleeper.wait(30) == 0
