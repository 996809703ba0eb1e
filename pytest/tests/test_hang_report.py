"""Each cause of a hang has a small program that the report names."""

import os
import pickle
import re
import shutil
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from raw_ring import RawSendQueue
from srdlab.control import backtrace, hang
from srdlab.libfabric.domain import Domain
from srdlab.verbs import Buffer, Card, CompletionQueue, QueuePair
from support import Link, build, eventually, fabric, reported, srdlab

pytestmark = pytest.mark.srdlab(nics=2)
needs_debugger = pytest.mark.skipif(not any(map(shutil.which, backtrace.UNWINDERS)), reason="needs elfutils or gdb")


def open_batch(link):
    link.open_batch = link.sender.batch()
    link.open_batch.__enter__()
    link.send_numbered(range(3))


def unrung_ring(link):
    ring = RawSendQueue(link.sender, 256)
    ring.write(link.peer)
    ring.write(link.peer)


def no_receive(link):
    link.send_numbered(range(2))


def no_receive_on_the_other_card(link):
    link.sender.recv(link.source(8).local)  # the sender's QP has the same number as the receiver's
    link.send_numbered([1])


def unread_unsolicited_writes(_):
    link = Link.open(unsolicited=True)
    local, remote = link.source(8), link.sink(8)
    for number in range(3):
        link.sender.write(link.peer, local.local, remote.remote, immediate=number)
        link.statuses()
        if number == 0:
            link.arrivals(1)
    return link


def with_fault(spec):
    def program(link):
        link.post_receives(2)
        fabric().add_fault(spec)
        link.send_numbered(range(2))

    return program


def unread(link):
    link.post_receives(2)
    link.send_numbered(range(2))
    link.statuses(2)


def overflow(link):
    link.post_receives(3)
    qp = QueuePair(link.sender.card, CompletionQueue(link.sender.card, 2))
    for _ in range(3):
        qp.send(link.peer, inline=b"x")


def ignored_error(link):
    link.sender.send(link.peer._replace(qpn=9), inline=b"x")
    link.statuses()


def drained(link):
    link.sender.modify("SQD")
    link.send_numbered([1])


def forever(action):
    def loop():
        while True:
            action()
            time.sleep(0.001)

    threading.Thread(target=loop, daemon=True).start()


def registration_loop(link):
    def attempt():
        with pytest.raises(OSError, match="Cannot allocate"):
            link.source(8)

    fabric().add_fault("mr-exhausted")
    forever(attempt)


def busy(link):
    local, remote = link.source(8), link.sink(8)
    forever(lambda: (link.sender.write(link.peer, local.local, remote.remote), link.statuses()))


def peer_process(link, then):
    """Returns its QP, and the buffer of its one receive."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        qp = QueuePair(Card(1))
        qp.peer(link.sender)
        sink = Buffer(qp.card, 8)
        qp.recv(sink.local)
        os.write(writer, pickle.dumps(sink.remote))
        os.kill(os.getpid(), then)
    os.waitpid(pid, os.WUNTRACED)
    return link.peer._replace(qpn=1), pickle.loads(os.read(reader, 4096))


def stopped_peer(link):
    """The write must land after the message, which only the peer can place."""
    (peer, sink), source = peer_process(link, signal.SIGSTOP), link.source(8)
    link.sender.send(peer, source.local)
    link.sender.write(peer, source.local, sink)


def lost_datagram(_):
    link = Link.open(datagram=True)
    link.send_numbered([1])
    link.statuses()


def seldom(link):
    local, remote = link.source(8), link.sink(8)
    forever(lambda: (link.sender.write(link.peer, local.local, remote.remote), link.statuses(), time.sleep(0.3)))


def clean_exchange(link):
    unread(link)
    link.arrivals(2)


CAUSES = [
    ("open-batch", open_batch, "3 requests built but never rung"),
    ("open-batch", open_batch, "node 0 QP 0 of card 0 (rdmap79s0, pid"),
    ("open-batch", unrung_ring, "2 requests built but never rung"),
    ("rnr", no_receive, "has no receive posted"),
    (
        "rnr",
        no_receive_on_the_other_card,
        "of card 0 keeps retrying 1 request to node 0 QP 0 of card 1 (RNR), and it has no",
    ),
    ("rnr", with_fault("rnr"), "an rnr fault keeps refusing"),
    ("held", with_fault("hold:count=1"), "fault 1 (hold:count=1) is keeping back 1 request"),
    ("stalled", with_fault("stall"), "2 requests behind a stall"),
    ("partitioned", with_fault("partition:time=1min"), "2 requests timing out"),
    ("not-polling", unread, "2 unread completions"),
    ("not-polling", unread_unsolicited_writes, "node 0 QP 1 of card 1 has 2 completions"),
    ("cq-overflow", overflow, "completions were lost"),
    ("device-error", ignored_error, "status 9 (bad-dest-qp)"),
    ("not-sending", drained, "in state SQD"),
    ("registration", registration_loop, "registration that fails"),
    ("peer-died", lambda link: peer_process(link, signal.SIGKILL), "ended with its QP still open"),
    ("peer-stopped", stopped_peer, "seems to be stopped"),
    ("datagram-lost", lost_datagram, "a datagram was lost"),
    ("progressing", busy, "still flowing"),
    ("slow", seldom, "may only be slow"),
    ("idle", clean_exchange, "last: send, 1 B, to node 0 QP 0 of card 1"),
]


@pytest.mark.parametrize(
    ("kind", "program", "words"), CAUSES, ids=[f"{kind}-{each.__name__}" for kind, each, _ in CAUSES]
)
def test_cause_is_named(lab, child, tmp_path, kind, program, words):
    def hang_after(ready):
        link = Link.open()
        _kept = program(link)
        ready.touch()
        time.sleep(60)

    lab.start(child.command(hang_after, tmp_path / "ready"))
    eventually((tmp_path / "ready").exists)
    # What moves shows only if its process gets a turn between the report's two looks.
    report = eventually(lambda: (now := hang.diagnose(lab.fabric)).kind == kind and now)
    assert words in str(report)


def test_timeout_prints_the_report_and_exits_124():
    # srd reaches the fault in a tenth of upstream's time, which on a loaded machine can exceed the timeout.
    done = srdlab("pair", "--timeout", 3, "--fault", "hold:node=1,pkt=LONGREAD_*", "--", "srdlab-transfer", "-p", "srd")
    assert done.returncode == 124
    assert "1 request held by a fault" in done.stderr
    assert "EAGER_TAGRTM" in done.stderr
    assert 0 <= float(re.search(r"The last packet arrived about ([\d.]+) s ago", done.stderr)[1]) < 60
    assert (
        "Likeliest cause: fault 1 (hold:node=1,pkt=LONGREAD_*) is keeping back 1 request of node 1 QP 0." in done.stderr
    )


def test_a_scenario_that_hangs_is_told_how_long_the_wire_has_been_quiet(lab, monkeypatch):
    monkeypatch.setattr(hang, "MAX_GAP_SECONDS", float("inf"))  # a loaded machine may poll seldom
    lab.configure(nics=1)
    _, receiver = lab.endpoints(2)
    time.sleep(hang.WATCH_SECONDS)
    with pytest.raises(AssertionError, match="The last packet arrived about") as failure:
        lab.wait(receiver.recv(receiver.buffer(8)), timeout=0.5)
    assert float(re.search(r"about ([\d.]+) s ago", str(failure.value))[1]) > 0


def test_packets_that_arrived_while_nobody_looked_are_not_dated(monkeypatch):
    seen = SimpleNamespace(time=0, packets=0)
    monkeypatch.setattr(hang, "time", SimpleNamespace(monotonic=lambda: seen.time))
    watch = hang.TrafficWatch(SimpleNamespace(total=lambda _: seen.packets))
    for seen.time, seen.packets, quiet in [(60, 5, None), (61, 5, None), (62, 6, 0), (120, 6, 58)]:
        assert watch.quiet_seconds() == quiet


def test_a_silence_is_judged_by_the_pace_so_far(monkeypatch):
    seen = SimpleNamespace(time=0, packets=0)
    monkeypatch.setattr(hang, "time", SimpleNamespace(monotonic=lambda: seen.time))
    watch = hang.TrafficWatch(SimpleNamespace(total=lambda _: seen.packets))
    slow_at = []
    for seen.time in range(40):
        seen.packets += seen.time in (10, 16)  # the wait for the first packet is no pause
        slow_at += [seen.time] * bool(watch.slowness())
    assert slow_at == [10, *range(16, 26)]


@pytest.mark.slow
def test_a_slow_run_is_not_called_idle(lab, child):
    def write_seldom():
        seldom(Link.open())
        time.sleep(60)

    process = lab.start(child.command(write_seldom))
    lab.until(lambda: lab.fabric.total("rx_pkts") >= 4, "four writes")
    assert {lab.testbed.diagnose().kind for _ in range(4)} <= {"slow", "progressing"}
    assert process.status is None


@pytest.mark.parametrize(
    ("closes", "exits", "told"),
    [
        (False, True, "a process on node 1 ended with its QP still open: it exited or was killed"),
        (True, True, "node 1 closed its QPs and exited"),
        (True, False, "node 1 closed its QPs but is still running"),
    ],
)
def test_an_exit_is_told_from_a_closed_qp(lab, closes, exits, told):
    """With upstream's provider, whose destructor closes the card."""
    lab.configure(nics=1, provider="efa")
    _, leaver = lab.endpoints(2)
    leaver.worker.may_die = True
    if closes:
        leaver.close()
        leaver.worker.call(Domain.close, leaver.domain)
    if exits:
        leaver.worker.submit(exec, "import ctypes; ctypes.CDLL(None).exit(0)")
        assert leaver.worker.process.wait(20) == 0
    assert told in hang.diagnose(lab.fabric).cause


@needs_debugger
def test_report_says_where_each_process_is(lab):
    lab.configure(nics=1, faults=["hold:node=1,pkt=LONGREAD_*"])
    port = str(lab.testbed.server_address()[1])
    server = lab.start(["srdlab-transfer", "-p", "srd", port], node=0)
    eventually(lambda: server.listens(int(port)))
    lab.start(["srdlab-transfer", "-p", "srd", port, "127.0.0.1"], node=1)
    eventually(lambda: lab.fabric.faults()[0].fired)
    report = lab.testbed.diagnose()
    assert [(each.node, each.name) for each in report.processes] == [(0, "srdlab-transfer"), (1, "srdlab-transfer")]
    assert f"pid {server.pid} on node 0" in str(report)
    assert re.search(r"\n    transfer  transfer.c:\d+.*\n    main  transfer.c:\d+\n", str(report), re.DOTALL)
    assert "progress_loop" not in str(report), "the model's own thread is left out"


@needs_debugger
@pytest.mark.slow
def test_processes_without_a_card_are_shown_once_and_their_shell_not_at_all(tmp_path):
    stuck = build("stuck", tmp_path)
    done, report = reported(tmp_path, "run", "--timeout", 3, "--", "sh", "-c", f"{stuck} & {stuck}")
    assert [each["name"] for each in report["hang"]["processes"]] == ["stuck", "stuck"]
    assert re.search(r"\npid \d+, pid \d+ \(stuck\):\n.*\n    inlined_wait  stuck.c", done.stderr)
    assert re.search(r"and another thread:\n.*\n    second_thread  stuck.c", done.stderr)
    assert re.search(r"and 1 other are in \w*pause, called by inlined_wait at stuck.c:\d+\.\n", done.stderr)


def test_a_look_at_a_run_that_goes_on_interrupts_no_system_call(lab, tmp_path):
    process = lab.start([build("stuck", tmp_path), "epoll"])
    eventually(lambda: any("poll" in path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/wchan")))
    assert "no backtrace: it sleeps in epoll_wait()" in str(lab.testbed.diagnose_live())
    assert process.wait(0.1) is None


def test_side_that_gave_up_is_named_with_its_error():
    done = srdlab("pair", "--fault", "partition:node=1,time=1ms", "--", "srdlab-transfer")
    assert done.returncode == 1
    assert "the client exited with 1" in done.stderr
    assert "Likeliest cause: a process on node 1 ended after a request failed with status 15" in done.stderr


def test_the_first_death_that_a_request_met_is_named(lab):
    lab.configure(nodes=4, nics=1)
    bystander, survivor, later, first = lab.endpoints(4)
    for victim in (bystander, first, later):
        victim.kill()
    for victim in (first, later):
        assert lab.wait(survivor.send(victim, survivor.buffer(8)), check=False)[0].error
    told = "a process on node 3 ended with its QP open, and a request of node 1 was the first to fail for it"
    with pytest.raises(AssertionError, match=f"{told}.*; 2 others also ended"):
        lab.run("false")
    assert "a process on node 3 ended" in hang.diagnose(lab.fabric).cause


def test_a_peer_that_closed_its_qp_is_not_taken_for_dead(lab):
    lab.configure(nics=1, faults=["delay:time=1us,count=1"])
    sender, leaver = lab.endpoints(2)
    leaver.close()
    assert lab.wait(sender.send(leaver, sender.buffer(8)), check=False)[0].error
    with pytest.raises(AssertionError, match=r"\(exit status 1\)\nfaults that fired: delay:time=1us,count=1 x2\n$"):
        lab.run("false")


def test_program_without_a_qp():
    assert "no QP is open" in srdlab("run", "--timeout", 0.2, "--", "sleep", 30).stderr
