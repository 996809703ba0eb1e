"""--wire in real time. A busy machine can only add to a time, so sim/test/wire_test.c has the exact ones."""

import os
import signal
import sys
import time

import pytest

from srdlab.conform.probes import speed
from srdlab.control import hang
from srdlab.spec import profile
from srdlab.verbs import Card
from support import Link, eventually, fabric, reported, srdlab, stays_empty

pytestmark = pytest.mark.srdlab(nics=2, wire=True)
STATUS_INVALID_LKEY, STATUS_BAD_ADDRESS = 5, 7
NEVER_ARRIVES = pytest.mark.srdlab(set={"latency": "1000s"})


@pytest.mark.inside
@pytest.mark.srdlab(set={"latency": "16ms"})
def test_a_send_takes_the_latency_each_way_while_its_sender_does_not_poll():
    link = Link.open()
    link.post_receives(1)
    start = time.monotonic()
    link.send_numbered([7])
    eventually(lambda: fabric().total("rx_pkts"))
    assert time.monotonic() - start >= 0.014
    assert (link.arrivals(1), link.statuses()) == ([7], [0])
    assert time.monotonic() - start >= 0.028


@pytest.mark.inside
def test_a_full_send_queue_arrives_once_each_and_out_of_order():
    link, numbers = Link.open(depth=1024), list(range(1024))
    link.post_receives(len(numbers))
    link.send_numbered(numbers)
    arrivals = link.arrivals(len(numbers))
    assert sorted(arrivals) == numbers != arrivals
    assert set(link.statuses(len(numbers))) == {0}


@pytest.mark.inside
@pytest.mark.parametrize("operation", ["read", "write"])
@pytest.mark.parametrize("fault", [None, "corrupt:bytes=1,offset=999999"], ids=["direct", "bounced"])
def test_pieces_add_up_to_the_transfer(operation, fault):
    link, data = Link.open(), os.urandom(1_000_000)
    if fault:
        fabric().add_fault(fault)
    local, remote = link.source(len(data)), link.sink(len(data))
    origin, copy = (remote, local) if operation == "read" else (local, remote)
    origin.memory[:] = data
    getattr(link.sender, operation)(link.peer, local.local, remote.remote)
    assert link.statuses() == [0]
    assert bytes(copy) == data[:-1] + bytes([data[-1] ^ 0xFF * bool(fault)])


@pytest.mark.inside
@NEVER_ARRIVES
def test_packets_that_have_left_arrive_although_their_qp_is_destroyed():
    link = Link.open()
    link.post_receives(3)
    link.send_numbered([1, 2, 3])
    assert not fabric().total("rx_pkts")
    link.sender.destroy()
    assert link.arrivals(3) == [1, 2, 3]


@pytest.mark.inside
@NEVER_ARRIVES
@pytest.mark.srdlab(allow="mr-destroyed")
def test_closing_an_mr_aborts_only_its_requests():
    link = Link.open()
    closed, kept, sink = link.source(64), link.source(64), link.sink(64)
    for number, source in enumerate([closed, kept, closed]):
        link.sender.write(link.peer, source.local, sink.remote, id=number)
    closed.deregister()
    assert [(each.id, each.status) for each in link.sender.cq.poll()] == [(n, STATUS_INVALID_LKEY) for n in (0, 2)]
    assert stays_empty(link.sender.cq)


@pytest.mark.inside
@pytest.mark.srdlab(set={"packet_rate": 100}, allow="bad-key")
def test_the_target_can_close_its_mr_between_two_pieces():
    link, size = Link.open(), 2**20
    source, sink = link.source(b"x" * size), link.sink(size)
    link.sender.write(link.peer, source.local, sink.remote)
    eventually(lambda: b"x" in bytes(sink))
    sink.deregister()
    landed = bytes(sink)
    assert link.statuses() == [STATUS_BAD_ADDRESS]
    assert b"\0" in landed == bytes(sink)


@pytest.mark.inside
@NEVER_ARRIVES
@pytest.mark.srdlab(allow="no-traffic")
def test_requests_on_the_wire_are_no_hang_and_hide_none():
    link = Link.open()
    link.send_numbered(range(3))
    report = hang.diagnose(fabric())
    assert report.kind == "progressing"
    assert "has 3 requests on the wire" in report.cause
    fabric().add_fault("hold")
    link.send_numbered([3])
    report = hang.diagnose(fabric())
    assert report.kind == "held"
    assert "is keeping back 1 request of" in report.cause


@pytest.mark.inside
@pytest.mark.srdlab(set={"latency": "5ms", "rnr_delay": "1ns"})
def test_endless_rnr_retry_is_a_hang_although_it_is_always_on_the_wire():
    Link.open().send_numbered([0])
    eventually(lambda: fabric().total("retrans_pkts"))
    assert hang.diagnose(fabric()).kind == "rnr"


@pytest.mark.srdlab(set={"latency": "100ms"})
def test_a_stopped_process_with_requests_on_the_wire_is_named(lab):
    stop = f"os.kill(os.getpid(), {int(signal.SIGSTOP)})"
    code = f"import os; from srdlab.verbs import *; qp = QueuePair(Card()); qp.send(qp.peer(qp), inline=b'x'); {stop}"
    process = lab.start([sys.executable, "-c", code])
    eventually(lambda: any(qp.blocked for qp in lab.fabric.qps()))
    report = hang.diagnose(lab.fabric)
    process.send_signal(signal.SIGCONT)
    assert report.kind == "not-sending"
    assert "1 request overdue on the wire" in report.cause


@pytest.mark.inside
@pytest.mark.srdlab(set={"latency": "2ms", "packet_rate": 20_000, "max_sq_wr": 256, "link_gbps": 1})
def test_conform_finds_the_wire_no_faster_than_its_profile():
    card = Card()
    assert speed.latency(card) >= 1_700_000
    assert speed.packet_rate(card) < 30_000
    assert speed.time_for_large_read(card) >= speed.RDMA_SIZE * 8


def test_the_option_reaches_the_card_and_shows_its_seed(tmp_path):
    words = "--wire", "--set", "latency=1000s", "--timeout", 2, "--", "srdlab-transfer"
    done, report = reported(tmp_path, "pair", *words)
    assert (done.returncode, report["hang"]["kind"]) == (124, "progressing")
    assert f"seed {report['seed']}" in done.stderr


def test_only_the_model_has_the_option():
    done = srdlab("test", "--wire", "--target", "rxe")
    assert (done.returncode, "--wire does not go with the target 'rxe'" in done.stderr) == (2, True)


def test_a_profile_from_before_the_wire_takes_its_bases_values(tmp_path):
    (path := tmp_path / "old.toml").write_text('version = 1\nbase = "c5n"\n[observed]\nlink_gbps = 25\n')
    old, base = profile.load(path), profile.load("c5n")
    assert old.values == base.values | {"link_gbps": 25}
    assert old.observed == {"link_gbps"}
