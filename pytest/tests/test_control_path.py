"""Control commands: what the card reports, refuses and runs out of."""

import ctypes
import mmap
import os

import pytest

from srdlab import verbs
from srdlab.verbs import AddressHandle, Buffer, Card, CompletionQueue, MemoryRegion, QueuePair
from support import Link, fabric, fails_with

pytestmark = pytest.mark.srdlab(nics=2)
inside = pytest.mark.inside


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("c5n", (0xEFA0, 4096, 262144, False, False, (2, 32))),
        ("p4d", (0xEFA0, 4096, 262144, True, False, (2, 32))),
        ("p5", (0xEFA1, 4096, 262144, True, True, (2, 32))),
        ("p5en", (0xEFA2, 4096, 262144, True, True, (2, 64))),
        ("p6", (0xEFA3, 2048, 524288, True, True, (4, 64))),
    ],
)
def test_profile_is_what_the_card_reports(lab, child, device, expected):
    def describe():
        card = Card()
        attributes, link = card.attributes, (card.port.active_width, card.port.active_speed)
        assert (attributes.vendor_id, card.port.max_msg_sz, card.efa.inline_buf_size) == (0x1D0F, 8928, 32)
        return attributes.vendor_part_id, attributes.max_qp_wr, attributes.max_mr, card.can_read, card.can_write, link

    lab.configure(device=device)
    assert child.call(lab, describe) == expected


def test_nodes_may_differ(lab, child):
    lab.configure(nodes=3, device="p5,c5n", set=["2:max_qp=7", "max_qp=9"])

    def describe():
        return Card().attributes.vendor_part_id, Card().attributes.max_qp

    assert [child.call(lab, describe, node=node) for node in range(3)] == [(0xEFA1, 9), (0xEFA0, 9), (0xEFA1, 7)]


@inside
def test_qp_state_table():
    qp = QueuePair(Card(), ready=False)
    addressing = {"pkey_index": 0, "port_num": 1, "qkey": 7}
    for error, state, attributes in [
        ("EINVAL", "RTR", {}),
        ("EINVAL", "ERR", {}),
        ("EINVAL", "INIT", {"qkey": 7}),
        ("EINVAL", "INIT", {**addressing, "sq_psn": 0}),
        ("EINVAL", "INIT", {**addressing, "port_num": 2}),
        ("EOPNOTSUPP", "INIT", {**addressing, "pkey_index": 1}),
        ("EOPNOTSUPP", "INIT", {**addressing, "timeout": 1}),
    ]:
        with fails_with(error):
            qp.modify(state, **attributes)
    qp.modify("INIT", **addressing)
    qp.modify("RTR")
    with fails_with("EINVAL"):
        qp.modify("RTS")
    with fails_with("EINVAL"):
        qp.modify("RTS", sq_psn=0, rnr_retry=8)
    assert qp.query("rnr_retry") == 7
    qp.modify("RTS", sq_psn=0, rnr_retry=2)
    with fails_with("EINVAL"):
        qp.modify("RTS", rnr_retry=3)
    assert (qp.query("qkey"), qp.query("rnr_retry")) == (7, 2)
    with fails_with("EOPNOTSUPP"):
        qp.query("timeout")


@inside
def test_datagram_qp_has_no_rnr_retry():
    with fails_with("EINVAL"):
        QueuePair(Card(), datagram=True, rnr_retry=3)


@inside
def test_qpns_are_reused():
    card = Card()
    first, second = QueuePair(card), QueuePair(card)
    first.destroy()
    assert [QueuePair(card).number, QueuePair(card).number] == [first.number, second.number + 1]


@inside
def test_objects_in_use_are_busy():
    card = Card()
    qp, buffer, ah = QueuePair(card), Buffer(card, 8), AddressHandle(card, card.gid)
    with fails_with("EBUSY"):
        qp.cq.destroy()
    for release in (qp.destroy, buffer.deregister, ah.destroy):
        with fails_with("EBUSY"):
            card.free_pd()
        release()
    qp.cq.destroy()
    card.free_pd()


@inside
def test_queue_sizes_are_bounded():
    card = Card()
    CompletionQueue(card, 32768)
    with fails_with("EINVAL"):
        CompletionQueue(card, 32769)
    with fails_with("EINVAL"):
        QueuePair(card, depth=4097)
    assert fabric().counters(0)["create_cq_err"] == 1


@inside
def test_address_handles():
    card, other = Card(0), Card(1)
    first, again = AddressHandle(card, other.gid), AddressHandle(card, other.gid)
    assert first.number == again.number != AddressHandle(card, card.gid).number
    assert AddressHandle(Card(0), other.gid).number != first.number
    with fails_with("EINVAL"):
        AddressHandle(card, other.gid[:-1] + b"\x77")


@inside
@pytest.mark.parametrize("pages", [3, 3000])
def test_registration_needs_pinnable_memory(pages):
    card, libc, size = Card(), ctypes.CDLL(None), pages * mmap.PAGESIZE
    buffer = Buffer(card, size)
    start, middle = buffer.local.address, ctypes.c_void_p(buffer.local.address + mmap.PAGESIZE)
    libc.mprotect(middle, mmap.PAGESIZE, mmap.PROT_READ)
    MemoryRegion(card, start, size, verbs.REMOTE_READ)
    with fails_with("EFAULT"):
        MemoryRegion(card, start, size, verbs.LOCAL_WRITE)
    libc.munmap(middle, mmap.PAGESIZE)
    with fails_with("EFAULT"):
        MemoryRegion(card, start, size, 0)


@inside
@pytest.mark.srdlab(device="p4d", set={"max_mr_size": "1M"})
def test_registration_checks_access_and_size():
    card = Card()
    buffer = Buffer(card, 2**20, verbs.REMOTE_READ | verbs.lib.IBV_ACCESS_RELAXED_ORDERING)
    assert buffer.local.key < 2**24
    assert buffer.interconnect_validity() == 0
    for error, size, access in [
        ("EINVAL", 8, verbs.REMOTE_WRITE),
        ("EOPNOTSUPP", 8, verbs.REMOTE_WRITE | verbs.LOCAL_WRITE),
        ("EOPNOTSUPP", 8, verbs.lib.IBV_ACCESS_REMOTE_ATOMIC | verbs.LOCAL_WRITE),
        ("EINVAL", 2**20 + 1, 0),
    ]:
        with fails_with(error):
            Buffer(card, size, access)


def take_all(kind):
    """Takes objects until the card has no more, and says how many that was."""
    taken = []
    with fails_with("ENOMEM"):
        card = Card()
        cq = CompletionQueue(card) if kind == "max_qp" else None
        make = {
            "max_mr": lambda: Buffer(card, 8),
            "max_mr_pages": lambda: Buffer(card, 4096),
            "max_qp": lambda: QueuePair(card, cq),
            "max_cq": lambda: CompletionQueue(card),
            "max_ah": lambda: AddressHandle(Card(), card.gid),
            "max_pd": Card,
            "max_contexts": Card,
        }[kind]
        while len(taken) < 100:
            taken.append(make())
    return len(taken) + (kind in ("max_pd", "max_contexts") and "card" in locals())


@pytest.mark.parametrize("kind", ["max_mr", "max_mr_pages", "max_qp", "max_cq", "max_ah", "max_pd", "max_contexts"])
def test_limits_are_shared_by_a_nodes_processes_and_freed_by_death(lab, child, kind, tmp_path):
    def hoard():
        os.write(1, b"%d\n" % take_all(kind))
        os.read(0, 1)

    lab.configure(set={kind: 5})
    (their_input, _keep_open), (output, their_output) = os.pipe(), os.pipe()
    hoarder = lab.start(child.command(hoard), stdin=their_input, stdout=their_output)
    assert os.read(output, 8) == b"5\n"
    assert child.call(lab, take_all, kind) == 0
    assert child.call(lab, take_all, kind, node=1) == 5
    hoarder.send_signal(9)
    assert hoarder.wait() == 137
    assert child.call(lab, take_all, kind) == 5


@inside
@pytest.mark.srdlab(set={"max_qp": 1, "max_mr": 1})
def test_closing_a_context_frees_what_it_had():
    for _ in range(3):
        link = Link.open()
        link.source(8)
        link.sender.card.close()
        link.receiver.card.close()
    assert fabric().qps() == []
