"""Each kind of fault at the verbs level. Every program here also runs without its fault, and then behaves normally."""

import errno
import os
import signal
import socket
import time

import pytest

from srdlab.control.trace import reader
from srdlab.lab import Lab
from srdlab.spec.faults import KINDS
from srdlab.verbs import DEFAULT_QKEY, AddressHandle, Buffer, Card, CompletionQueue, Peer, QueuePair
from support import Link, eventually, fabric, stays_empty

pytestmark = pytest.mark.srdlab(nics=2, seed=1)
inside = pytest.mark.inside
TEN = list(range(10))


def errno_of(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno].replace("ENOTSUP", "EOPNOTSUPP")
    return None


def registrations():
    card = Card()
    return [errno_of(lambda size=size: Buffer(card, size)) for size in (1023, 1024, 2048, 2049, 1024)]


def commands():
    card = Card()
    actions = (lambda: CompletionQueue(card), lambda: QueuePair(card), lambda: AddressHandle(card, card.gid))
    return [errno_of(action) for action in actions]


def ten_sends(**options):
    """Returns the statuses by request, the order of arrival, and the order of completion."""
    link = Link.open(**options)
    link.post_receives(10)
    link.send_numbered(TEN)
    completions = link.sender.cq.wait(10)
    statuses = [each.status for each in sorted(completions, key=lambda each: each.id)]
    return statuses, [each.immediate for each in link.receiver.cq.poll()], [each.id for each in completions]


def statuses(**options):
    return ten_sends(**options)[0]


def statuses_and_arrivals(**options):
    return ten_sends(**options)[:2]


def orders():
    return ten_sends()[1:]


def each_operation():
    link = Link.open(rnr_retry=0)
    local, remote = link.source(8), link.post_receives(2)
    link.sender.send(link.peer, local.local, id=0)
    link.sender.read(link.peer, local.local, remote.remote, id=1)
    link.sender.write(link.peer, local.local, remote.remote, id=2)
    link.sender.write(link.peer, local.local, remote.remote, immediate=1, id=3)
    return [each.status for each in sorted(link.sender.cq.wait(4), key=lambda each: each.id)]


def payloads():
    """The offsets at which a send, a write and a read came out wrong; the sources must stay as they were."""
    link = Link.open()
    sources, sinks = (
        [link.source(100), link.source(100), link.sink(100)],
        [link.sink(100), link.sink(100), link.source(100)],
    )
    link.receiver.recv(sinks[0].local)
    link.sender.send(link.peer, sources[0].local)
    link.sender.write(link.peer, sources[1].local, sinks[1].remote)
    link.sender.read(link.peer, sinks[2].local, sources[2].remote)
    assert link.statuses(3) == [0] * 3
    link.receiver.cq.wait()
    assert all(bytes(source) == bytes(100) for source in sources)
    return [[at for at, byte in enumerate(bytes(sink)) if byte] for sink in sinks]


def packets_by_type():
    link = Link.open()
    link.post_receives(4)
    rest = b"\x00\x80" + bytes(8) + DEFAULT_QKEY.to_bytes(4, "little")  # flags, two ids and the connid
    for payload in (b"\x0b\x04" + rest, b"\x07\x04" + rest, b"\x0b\x03" + rest, b"\x0b\x04"):
        link.sender.send(link.peer, inline=payload)
    return link.statuses(4)


def at(*failing, status):
    return [status if number in failing else 0 for number in TEN]


def without(*missing):
    return [number for number in TEN if number not in missing]


FINE = [0] * 10
LATE = [0, 1, 3, 4, 5, 2, 6, 7, 8, 9]
LAST = [*without(2), 2]

# A fault, a program, what the program sees with the fault, and what it sees without.
CASES = [
    ("mr-exhausted:size=1K..2K", registrations, [None, "ENOMEM", "ENOMEM", None, "ENOMEM"], [None] * 5),
    ("mr-exhausted:size=..1K,after=1,count=1", registrations, [None, "ENOMEM", None, None, None], [None] * 5),
    ("fail:verb=create_qp,errno=EBUSY", commands, [None, "EBUSY", None], [None] * 3),
    ("fail:verb=create_ah", commands, [None, None, "EINVAL"], [None] * 3),
    ("fail:verb=create_cq,errno=ENOMEM,count=1", commands, ["ENOMEM", None, None], [None] * 3),
    ("rnr:every=5", lambda: statuses(rnr_retry=0), at(4, 9, status=10), FINE),
    ("rnr", lambda: statuses(rnr_retry=3), [10] * 10, FINE),
    ("rnr:after=2,count=1", orders, (LAST, LAST), (TEN, TEN)),
    ("rnr", each_operation, [10, 0, 0, 10], [0] * 4),
    ("hold:after=2,count=1,passed=3", orders, (LATE, LATE), (TEN, TEN)),
    ("hold:after=2,count=1,passed=3,what=completion", orders, (TEN, LATE), (TEN, TEN)),
    ("hold:after=2,count=1,time=20ms", orders, (LAST, LAST), (TEN, TEN)),
    ("delay:after=2,count=1,time=20ms", orders, (LAST, LAST), (TEN, TEN)),
    ("delay:after=2,count=1,time=20ms,what=completion", orders, (TEN, LAST), (TEN, TEN)),
    ("error:status=8,every=4", statuses_and_arrivals, (at(3, 7, status=8), without(3, 7)), (FINE, TEN)),
    ("error:status=unresponsive,count=1,delivered=1", statuses_and_arrivals, (at(0, status=13), TEN), (FINE, TEN)),
    ("error:status=7,op=write", each_operation, [0, 0, 7, 7], [0] * 4),
    ("error:status=7,op=read+write-imm", each_operation, [0, 7, 0, 7], [0] * 4),
    ("error:status=12,pkt=READ_NACK", packets_by_type, [12, 0, 0, 0], [0] * 4),
    ("partition:time=5ms", statuses_and_arrivals, ([15] * 10, []), (FINE, TEN)),
    ("partition:after=8", statuses_and_arrivals, (at(8, 9, status=13), without(8, 9)), (FINE, TEN)),
    ("partition:after=8", lambda: statuses_and_arrivals(datagram=True), (FINE, without(8, 9)), (FINE, TEN)),
    ("drop:every=3", lambda: statuses_and_arrivals(datagram=True), (FINE, without(2, 5, 8)), (FINE, TEN)),
    ("corrupt:offset=97,bytes=3", payloads, [[97, 98, 99]] * 3, [[]] * 3),
]


@pytest.mark.parametrize(("spec", "program", "faulty", "normal"), CASES, ids=[case[0] for case in CASES])
def test_effect(lab, child, spec, program, faulty, normal):
    assert child.call(lab, program) == normal
    # A fresh fabric, on which no card has answered another yet.
    with_fault = Lab(nics=2, faults=[spec])
    try:
        assert child.call(with_fault, program) == faulty
        assert with_fault.fabric.faults()[0].fired
        assert with_fault.misuse == []
    finally:
        with_fault.close()


def test_every_kind_is_tested():
    elsewhere = {
        "no-p2p",
        "reorder",
        "stall",
        "kill",
        "chaos",
        "recv-error",
        "unknown-ah",
        "card-reset",
        "card-removed",
    }
    assert {spec.partition(":")[0] for spec, *_ in CASES} | elsewhere == set(KINDS)


def test_selectors_that_do_not_match_leave_traffic_alone(lab, child):
    rules = [
        lab.fault(spec) for spec in ("error:status=8,node=1", "error:status=8,to=1", "error:status=8,size=2..", "drop")
    ]
    assert child.call(lab, statuses) == FINE
    assert [rule.fired for rule in rules] == [0] * 4


@pytest.mark.parametrize("what", ["packet", "completion"])
def test_reorder_stays_within_its_window(lab, child, what):
    def two_hundred():
        link = Link.open()
        link.post_receives(200)
        link.send_numbered(range(200))
        return link.arrivals(200), [each.id for each in link.sender.cq.wait(200)]

    assert child.call(lab, two_hundred) == (list(range(200)),) * 2
    with lab.fault("reorder", window=4, what=what):
        arrivals, completions = child.call(lab, two_hundred)
    assert sorted(completions) == list(range(200))
    assert max(sum(other > number for other in completions[:index]) for index, number in enumerate(completions)) == 3
    assert arrivals == (completions if what == "packet" else list(range(200)))


@inside
def test_delay_lasts_its_time():
    link = Link.open()
    link.post_receives(1)
    fabric().add_fault("delay:time=80ms")
    start = time.monotonic()
    link.send_numbered([1])
    link.arrivals(1)
    assert time.monotonic() - start >= 0.08


@inside
@pytest.mark.parametrize("how", ["release", "remove"])
@pytest.mark.parametrize(("kind", "meanwhile", "afterwards"), [("hold", [0, 2, 3], [1]), ("stall", [0], [1, 2, 3])])
def test_hold_and_stall_last_until_let_go(kind, meanwhile, afterwards, how):
    link, control = Link.open(), fabric()
    link.post_receives(4)
    rule = control.add_fault(f"{kind}:after=1,count=1")
    link.send_numbered(range(4))
    assert link.arrivals(len(meanwhile)) == meanwhile
    assert stays_empty(link.receiver.cq)
    assert control.counters(0)["send_wrs"] == (4 if kind == "hold" else 1)
    control.release() if how == "release" else control.remove_fault(rule)
    assert link.arrivals(len(afterwards)) == afterwards


@inside
def test_partition_that_heals_in_time_loses_nothing():
    link, control = Link.open(), fabric()
    link.post_receives(1)
    rule = control.add_fault("partition:time=1min")
    link.send_numbered([1])
    control.release()
    assert stays_empty(link.receiver.cq)
    control.remove_fault(rule)
    assert (link.statuses(), link.arrivals(1)) == ([0], [1])


@inside
def test_partition_catches_a_request_in_rnr_retry():
    link = Link.open()
    link.send_numbered([1])
    fabric().add_fault("partition:time=1ms")
    assert link.statuses() == [13]


@inside
def test_queue_goes_on_when_its_stalled_request_is_aborted():
    link, control = Link.open(), fabric()
    link.post_receives(2)
    source = link.source(8)
    control.add_fault("stall:size=8")
    control.add_fault("stall:size=1,time=5ms")
    link.sender.send(link.peer, source.local)
    link.send_numbered([1])
    source.deregister()
    link.send_numbered([2])
    assert (link.statuses(3), link.arrivals(2)) == ([5, 0, 0], [1, 2])


def test_a_failed_request_goes_by_once(lab, child):
    lab.fault("hold:what=completion,passed=4,count=1")
    lab.fault("error:status=9,after=1")
    assert child.call(lab, orders)[1] == [1, 2, 3, 4, 0, 5, 6, 7, 8, 9]


@inside
def test_corrupt_waits_for_a_packet_that_arrives():
    link = Link.open(rnr_retry=0)
    fabric().add_fault("corrupt:count=1")
    link.sender.send(link.peer, inline=b"\0")
    sink = link.post_receives(1, 1)
    link.sender.send(link.peer, inline=b"\0")
    assert (link.statuses(2), len(link.receiver.cq.wait()), bytes(sink)) == ([10, 0], 1, b"\xff")


@inside
def test_rules_on_one_request_apply_in_turn():
    link, control = Link.open(), fabric()
    control.add_fault("hold")
    control.add_fault("error:status=8")
    link.send_numbered([1])
    assert stays_empty(link.sender.cq)
    control.release()
    assert link.statuses() == [8]


@inside
@pytest.mark.parametrize("spec", ["hold", "delay:time=1min", "reorder:window=65536,time=1min"])
def test_waiting_send_buffer_is_read_late(spec):
    link, control = Link.open(), fabric()
    source, sink = link.source(b"before"), link.post_receives(1, 6)
    control.add_fault(spec)
    link.sender.send(link.peer, source.local)
    source.memory[:] = b"after!"
    control.release()
    link.receiver.cq.wait()
    assert bytes(sink) == b"after!"


def serve():
    qp = QueuePair(Card())
    sink = Buffer(qp.card, 64)
    for _ in range(8):
        qp.recv(sink.local)
    time.sleep(60)


def send_three(gid):
    qp = QueuePair(Card())
    peer, results = Peer(AddressHandle(qp.card, gid), 0), []
    for _ in range(3):
        qp.send(peer, inline=b"x")
        results.append(qp.cq.wait()[0].status)
    return results


def start_server(lab, child, node):
    server = lab.start(child.command(serve), node)
    eventually(lambda: any(qp.node == node and qp.receives_posted == 8 for qp in lab.fabric.qps()))
    return server, socket.inet_pton(socket.AF_INET6, lab.fabric.card(node).gid)


def test_kill(lab, child):
    server, gid = start_server(lab, child, 1)
    assert child.call(lab, send_three, gid) == [0, 0, 0]
    with lab.fault("kill", after=1, count=1):
        assert lab.run(child.command(send_three, gid), check=False).status == 128 + signal.SIGKILL
    assert (server.status, lab.counters(1)["recv_wrs"]) == (None, 4)
    with lab.fault("kill", victim="target", after=1):
        assert child.call(lab, send_three, gid) == [0, 9, 9]
    assert server.wait(10) == 128 + signal.SIGKILL


@pytest.mark.parametrize(("both", "expected"), [(False, [0] * 3), (True, [15] * 3)])
def test_partition_cuts_one_way_or_both(lab, child, both, expected):
    _, gid = start_server(lab, child, 1)
    lab.fault("partition", node=1, to=0, both=both, time="1ms")
    assert child.call(lab, send_three, gid) == expected


def test_chaos_disturbs_order_and_nothing_else(lab, child):
    def traffic():
        link = Link.open(rnr_retry=1)
        payload = os.urandom(250 * 16)
        source, sink = link.source(payload), link.post_receives(250, 16)
        for number in range(250):
            link.sender.send(link.peer, source.part(number * 16, 16), immediate=number)
        assert link.statuses(250) == [0] * 250
        order = link.arrivals(250)
        assert bytes(sink) == b"".join(payload[number * 16 :][:16] for number in order)
        return order

    assert child.call(lab, traffic) == list(range(250))
    with lab.fault("chaos"):
        order = child.call(lab, traffic)
    assert order != sorted(order) == list(range(250))
    assert lab.counters(0)["retrans_pkts"] > 0
    assert lab.misuse == []


def test_one_seed_gives_the_same_decisions_and_another_others(child, tmp_path):
    def program():
        link = Link.open()
        link.post_receives(200)
        link.send_numbered(range(200))
        return [(each.id, each.status) for each in link.sender.cq.wait(200)]

    def run(seed):
        lab = Lab(
            nics=2, seed=seed, trace_size="1M", faults=["error:status=8,p=0.3", "reorder:window=5,p=0.5,time=50ms"]
        )
        try:
            completions = child.call(lab, program)
            lab.write_trace(tmp_path / "trace")
        finally:
            lab.close()
        return completions, [
            each.text for each in reader.read(tmp_path / "trace").events if each.kind == reader.Kind.FAULT
        ]

    first, again, other = run(7), run(7), run(8)
    assert first == again
    assert first[0] != other[0]
    assert first[1] != other[1]
    assert 35 < sum(status == 8 for _, status in first[0]) < 85


@inside
@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("error:status=8,nic=0", [8, 0]),
        ("error:status=8,nic=1", [0, 8]),
        ("error:status=8,nic=0+1", [8, 8]),
        ("partition:time=1ms,nic=1", [0, 15]),
        ("partition:time=1ms,nic=1,both=1", [15, 15]),
    ],
)
def test_nic_selects_the_card_on_which_a_request_starts(spec, expected):
    link = Link.open()
    link.post_receives(1)
    link.sender.recv(link.source(8).local)
    fabric().add_fault(spec)
    link.send_numbered([0])
    there = link.statuses()
    link.receiver.cq.wait(there.count(0))
    link.receiver.send(link.way_back, inline=b"x")
    assert there + [each.status for each in link.receiver.cq.wait(1)] == expected


@inside
def test_nic_selects_the_card_of_a_command():
    fabric().add_fault("mr-exhausted:nic=1")
    assert [errno_of(lambda nic=nic: Buffer(Card(nic), 8)) for nic in (0, 1)] == [None, "ENOMEM"]
    with pytest.raises(ValueError, match="there is no card 2; a node has 2 cards"):
        fabric().add_fault("rnr:nic=0+2")
