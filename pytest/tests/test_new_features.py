"""Completion counters, 64-bit request ids, CQs in external memory, fast ports and wide WQEs."""

import ctypes
import mmap
import os
import struct
from contextlib import closing
from ctypes import byref, c_int

import pytest

from cuda_support import Driver
from new_verbs import CQE_SIZE, Counter, SpecialCq, function, on_rdma_core_65, pointer
from srdlab.conform import uverbs
from srdlab.conform.uverbs import CompCounter, Counted
from srdlab.control.tap import Tap
from srdlab.util import installation
from srdlab.verbs import Buffer, Card, QueuePair
from support import Link, eventually, fabric, fails_with

pytestmark = pytest.mark.srdlab(nics=2, device="efa4")
LARGEST = 2**31 - 1
COUNTED = [operation for operation in Counted if operation is not Counted.REMOTE_READ]


def counted_link(new_counter=CompCounter):
    """Each end has a counter for each operation."""
    link = Link.open(ready=False)
    ends = [{operation: new_counter(qp.card) for operation in COUNTED} for qp in (link.sender, link.receiver)]
    for qp, counters in zip((link.sender, link.receiver), ends, strict=True):
        for operation, counter in counters.items():
            counter.attach(qp, operation)
        qp.bring_up(rnr_retry=0)
    return link, *ends


def counts(counters):
    return {operation.name: tuple(each.words) for operation, each in counters.items() if any(each.words)}


def do_everything(link):
    source, sink = link.source(8), link.sink(8)
    link.post_receives(3)
    link.send_numbered(range(2))
    link.sender.read(link.peer, source.local, sink.remote)
    for immediate in (None, None, None, 7):
        link.sender.write(link.peer, source.local, sink.remote, immediate)
    link.send_numbered([2])
    assert link.statuses(8) == [0] * 7 + [10]


@pytest.mark.inside
def test_each_operation_counts_once_at_each_end():
    link, sender, receiver = counted_link()
    do_everything(link)
    assert len(link.receiver.cq.wait(3)) == 3
    link.post_receives(1)
    link.receiver.modify("ERR")
    assert counts(sender) == {"SEND": (2, 1), "READ": (1, 0), "WRITE": (4, 0)}
    assert counts(receiver) == {"RECV": (2, 1), "REMOTE_WRITE": (4, 0)}


@pytest.mark.inside
def test_counters_advance_while_the_target_makes_no_call():
    link, _, receiver = counted_link()
    sink, message = link.sink(8), b"12345678"
    link.post_receives(1)
    if not (initiator := os.fork()):
        qp = QueuePair(Card(0))
        peer, source = qp.peer(link.receiver), Buffer(qp.card, message)
        for _ in range(100):
            qp.write(peer, source.local, sink.remote)
        qp.send(peer, source.local)
        os._exit(any(each.status for each in qp.cq.wait(101)))
    assert os.waitpid(initiator, 0)[1] == 0
    eventually(lambda: counts(receiver) == {"RECV": (1, 0), "REMOTE_WRITE": (100, 0)})
    assert bytes(sink) == message


@pytest.mark.inside
def test_commands_on_counters():
    card = Card()
    assert uverbs.comp_counter_limits(card) == (512, LARGEST, 0x37)
    counter, qp = CompCounter(card), QueuePair(card, ready=False)
    counter.modify(LARGEST)
    counter.modify(3, add=True)
    counter.modify(5, errors=True)
    assert tuple(counter.words) == (2, 5)
    counter.attach(qp, Counted.SEND | Counted.RECV)
    for error, command in [
        ("EINVAL", lambda: counter.modify(LARGEST + 1)),
        ("EINVAL", lambda: counter.attach(qp, 0)),
        ("EOPNOTSUPP", lambda: counter.attach(qp, Counted.REMOTE_READ)),
        ("EBUSY", lambda: CompCounter(card).attach(qp, Counted.RECV | Counted.READ)),
        ("EINVAL", lambda: counter.attach(QueuePair(card), Counted.READ)),
        ("EBUSY", counter.destroy),
    ]:
        with fails_with(error):
            command()
    qp.destroy()
    counter.destroy()
    for _ in range(511):
        CompCounter(card)
    with fails_with("ENOMEM"):
        CompCounter(card)
    card.close()
    CompCounter(Card())


@pytest.mark.inside
@pytest.mark.srdlab(device="p5")
def test_a_card_without_counters_says_so():
    card = Card()
    assert uverbs.comp_counter_limits(card).counters == 0
    with fails_with("EOPNOTSUPP"):
        CompCounter(card)


@pytest.mark.parametrize(("gbps", "lane"), [(800, "100.0"), (1600, "200.0")])
def test_fast_ports(lab, child, gbps, lane):
    lab.configure(set={"link_gbps": gbps})
    words = " ".join(lab.run("ibv_devinfo -v").output.split())
    assert f"active_width: 8X (4) active_speed: {lane} Gbps" in words
    assert f"speed: {gbps * 10**9}" in lab.run("fi_info -p srd -v").output
    assert child.call(lab, lambda: uverbs.port_speed_mbps(Card())) == 1000 * gbps


@pytest.mark.inside
@on_rdma_core_65
def test_libefa_reads_the_counters():
    link, sender, receiver = counted_link(Counter)
    do_everything(link)
    assert [receiver[operation].read() for operation in COUNTED] == [0, 2, 0, 0, 4]
    sends = sender[Counted.SEND]
    sends.call("inc", 10)
    assert (sends.read(), sends.read("read_err")) == (12, 1)


@pytest.mark.inside
@on_rdma_core_65
def test_request_ids_have_64_bits():
    link, ids = Link.open(), [0, 0xFEDCBA9876543210, 2**64 - 1]
    queues = [ctypes.create_string_buffer(48) for _ in range(2)]
    assert function("efadv_query_qp_wqs")(pointer(link.sender.raw), *queues, 48) == 0
    assert struct.unpack_from("=H", queues[0], 36) == (1,), "libefa should have chosen the card's 64-bit ids"
    link.post_receives(len(ids))
    for number in ids:
        link.sender.send(link.peer, inline=b"x", id=number)
    assert [each.id for each in link.sender.cq.wait(len(ids))] == ids


def accelerator_page():
    """The driver, 64 KiB of zeroed accelerator memory, and its dmabuf."""
    cuda, size, fd = Driver(0), 2**16, c_int()
    address = cuda.get("cuMemAlloc_v2", size)
    assert (cuda.cuMemcpyHtoD_v2(address, bytes(size), size), cuda.cuCtxSynchronize()) == (0, 0)
    assert cuda.cuMemGetHandleForAddressRange(byref(fd), address, size, 1, 0) == 0
    return cuda, address, fd.value


@pytest.mark.inside
@pytest.mark.srdlab(accel=1)
@on_rdma_core_65
def test_a_cq_and_a_counter_in_accelerator_memory():
    (cuda, address, fd), card = accelerator_page(), Card()
    for error, length, offset, descriptor in [
        ("EINVAL", 15 * CQE_SIZE, 0, fd),
        ("EINVAL", 4096, 2**16, fd),
        ("EINVAL", 4096, 1, fd),
        ("EBADF", 4096, 0, 999),
    ]:
        with fails_with(error):
            SpecialCq(card, 16, (0, length, offset, descriptor))
    with fails_with("EINVAL"):
        Counter(card, (4, fd))

    qp = QueuePair(card, SpecialCq(card, 16, (0, 16 * CQE_SIZE, 4096 + CQE_SIZE, fd)), datagram=True, ready=False)
    Counter(card, (8, fd)).attach(qp, Counted.SEND)
    qp.bring_up()
    for number in range(20):
        qp.send(qp.peer(qp), inline=b"x", id=number)
    ring = cuda.read(address + 4096 + CQE_SIZE, 16 * CQE_SIZE)
    ids_and_phases = [(number, flags % 2) for number, flags in struct.iter_unpack("=HxB28x", ring)]
    assert ids_and_phases == [(number, 0) for number in range(16, 20)] + [(number, 1) for number in range(4, 16)]
    assert struct.unpack("=3Q", cuda.read(address, 24)) == (0, 20, 0)
    assert fabric().misuse() == []


@pytest.mark.inside
@pytest.mark.srdlab(accel=1)
@on_rdma_core_65
def test_an_external_cq_that_libefa_polls_can_overflow():
    (_, _, fd), card = accelerator_page(), Card()
    view = mmap.mmap(fd, 4096)
    cq = SpecialCq(card, 16, (ctypes.addressof(ctypes.c_char.from_buffer(view)), 4096, 0, fd))
    qp = QueuePair(card, cq, datagram=True)
    for posted, polled, kinds in [(16, 16, []), (16, 16, []), (17, 0, ["cq-overflow"])]:
        for _ in range(posted):
            qp.send(qp.peer(qp), inline=b"x")
        assert (len(cq.poll()), [each.kind for each in fabric().misuse()]) == (polled, kinds)


@pytest.mark.inside
@pytest.mark.srdlab(accel=1, set={"cq_external_memory": False})
@on_rdma_core_65
def test_a_card_without_external_cqs_says_so():
    with fails_with("EOPNOTSUPP"):
        SpecialCq(Card(), 16, (0, 4096, 0, accelerator_page()[2]))


@on_rdma_core_65
def test_the_tap_fails_commands_on_counters_and_sees_wqes_of_both_sizes(lab, child, tmp_path):
    def program():
        narrow, card = Link.open(), Card()
        card.efa.inline_buf_size = 80
        wide = QueuePair(card)
        narrow.post_receives(2, 80)
        for qp, payload in ((narrow.sender, b"x"), (wide, bytes(80))):
            qp.send(qp.peer(narrow.receiver), inline=payload)
            assert [each.status for each in qp.cq.wait()] == [0]

        with fails_with("EIO"):
            Counter(card)
        counter, qp = Counter(card), QueuePair(card, ready=False)
        for command in (lambda: counter.call("set", 1), lambda: counter.call("destroy"), lambda: counter.attach(qp, 1)):
            with fails_with("EIO"):
                command()
        counter.call("inc", 2)
        assert counter.read() == 2

    with closing(Tap(tmp_path, 0, 0)) as tap:
        for verb in ("create", "modify", "attach", "destroy"):
            tap.add_fault(f"fail:verb={verb}_comp_cntr,errno=EIO,count=1")
        in_front = ["sh", "-c", 'LD_PRELOAD="$0:$LD_PRELOAD" exec "$@"', installation.TAP]
        lab.run([*in_front, *child.command(program)], env={"SRDLAB_TAP": tap.path})
        assert [post.length for post in tap.posts(0)[0] if post.op == "send"] == [1, 80]
        assert [fault.fired for fault in tap.faults()] == [1] * 4
