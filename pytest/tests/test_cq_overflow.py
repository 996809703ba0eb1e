"""A reader of its own ring that keeps no doorbell, and only just falls behind."""

import platform
import re
import signal
import threading
from pathlib import Path

import pytest

from new_verbs import RingReader, on_rdma_core_65
from srdlab.verbs import Card, CompletionQueue, QueuePair
from support import build, runtime
from test_hunt_programs import WITH_ENDPOINT
from test_ring_checks import DEPTH, complete, findings, small_qp

LIBFABRIC_DEPTH = 64


@pytest.fixture
def exact_page_faults():
    is_filtered = "Seccomp:\t0" not in Path("/proc/self/status").read_text()
    if is_filtered or tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 18):
        pytest.skip("needs the userfaultfd of Linux 5.18, which containers forbid")


@pytest.mark.inside
@on_rdma_core_65
@pytest.mark.usefixtures("exact_page_faults")
@pytest.mark.parametrize("depth", [DEPTH, 256])
def test_one_lost_cqe_is_reported_at_the_next_look(depth):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    card = Card()
    qp = QueuePair(card, CompletionQueue(card, depth), depth=1024, datagram=True)
    reader = RingReader(qp.cq)
    complete(qp, 2)
    for _ in range(depth - 2):
        reader.read(1)
        complete(qp, 2)
    # The ring is full, and stays so.
    for _ in range(DEPTH):
        reader.read(1)
        complete(qp, 1)
    reader.read(1)
    assert findings() == []
    complete(qp, 2)
    assert not reader.has_entry()
    assert findings() == [("cq-overflow", qp.number, reader.count + depth + 1, 1)]


@pytest.mark.inside
@on_rdma_core_65
def test_a_reader_that_looks_ahead_is_not_blamed():
    qp = small_qp()
    reader = RingReader(qp.cq)
    for _ in range(8 * DEPTH):
        complete(qp, 1)
        reader.count += 3
        assert not reader.has_entry()
        reader.count -= 3
        reader.read(1)
    assert findings() == []


@pytest.mark.inside
@on_rdma_core_65
def test_a_reader_in_another_thread_may_keep_the_ring_full():
    qp, room = small_qp(), threading.Semaphore(DEPTH)
    reader, peer = RingReader(qp.cq), qp.peer(qp)

    def read():
        for _ in range(200):
            reader.read(1)
            room.release()

    thread = threading.Thread(target=read)
    thread.start()
    for _ in range(200):
        assert room.acquire(timeout=20)
        qp.send(peer, inline=b"x")
    thread.join()
    assert (reader.count, findings()) == (200, [])


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("release", ["2.3", "2.6"])
@pytest.mark.parametrize("lost", [0, 1])
def test_libfabric_loses_one_cqe(lab, tmp_path, release, lost):
    lab.configure(libfabric=runtime(f"libfabric-{release}"))
    lab.run([build("slow_reader", tmp_path, *WITH_ENDPOINT), LIBFABRIC_DEPTH - 1 + lost])
    assert [(each.kind, each.count) for each in lab.misuse] == [("cq-overflow", 1)] * lost
