"""Real processes on the model: asleep, stopped, killed, sandboxed, threaded, or under a tool."""

import ctypes
import os
import pickle
import random
import shutil
import signal
import socket
import sys
import time

import pytest

from srdlab.verbs import AddressHandle, Buffer, Card, Peer, QueuePair
from support import build, eventually, fabric, without_randomisation

MEGABYTE = 2**20


def sleep_with_memory(address_file):
    """Offers a buffer and eight receives to node 0, and then never calls verbs again."""
    qp = QueuePair(Card())
    AddressHandle(qp.card, socket.inet_pton(socket.AF_INET6, fabric().card(0).gid))
    memory = Buffer(qp.card, b"t" * MEGABYTE)
    for _ in range(8):
        qp.recv(memory.part(0, 8))
    address_file.with_suffix(".new").write_bytes(pickle.dumps((qp.card.gid, qp.number, memory.remote)))
    address_file.with_suffix(".new").rename(address_file)
    time.sleep(120)


def use_memory(address_file):
    """A read, a write, a read of that, and a send; returns their statuses."""
    gid, qpn, remote = pickle.loads(address_file.read_bytes())
    qp, payload = QueuePair(Card()), os.urandom(MEGABYTE)
    peer, first, source, second = (
        Peer(AddressHandle(qp.card, gid), qpn),
        *(Buffer(qp.card, each) for each in (MEGABYTE, payload, MEGABYTE)),
    )
    statuses = []
    for post in (
        lambda: qp.read(peer, first.local, remote),
        lambda: qp.write(peer, source.local, remote),
        lambda: qp.read(peer, second.local, remote),
        lambda: qp.send(peer, inline=b"x"),
    ):
        post()
        statuses.append(qp.cq.wait()[0].status)
    if not any(statuses):
        assert (bytes(first), bytes(second)) == (b"t" * MEGABYTE, payload)
    return statuses


def start_sleeper(lab, child, address_file, wrapper=()):
    sleeper = lab.start([*wrapper, *child.command(sleep_with_memory, address_file)], node=1)
    eventually(address_file.exists)
    return sleeper


@pytest.mark.parametrize("stopped", [False, True], ids=["asleep", "stopped"])
def test_target_need_not_help(lab, child, tmp_path, stopped):
    sleeper = start_sleeper(lab, child, tmp_path / "address")
    if stopped:
        sleeper.send_signal(signal.SIGSTOP)
    assert child.call(lab, use_memory, tmp_path / "address") == [0] * 4


def test_rdma_where_process_vm_readv_is_denied(lab, child, tmp_path):
    def denied_and_working(address_file):
        assert ctypes.CDLL(None).process_vm_readv(os.getpid(), None, 0, None, 0, 0) == -1
        assert use_memory(address_file) == [0] * 4

    deny = build("deny_remote_copy", tmp_path)
    start_sleeper(lab, child, tmp_path / "address", [deny])
    lab.run([deny, *child.command(denied_and_working, tmp_path / "address")])
    assert "intact" in lab.pair([deny, "srdlab-transfer"]).output
    assert lab.counters(0)["rdma_read_bytes"] == 6 * MEGABYTE


def test_dead_peer_gives_the_cards_status(lab, child, tmp_path):
    sleeper = start_sleeper(lab, child, tmp_path / "address")
    sleeper.send_signal(signal.SIGKILL)
    sleeper.wait()
    assert child.call(lab, use_memory, tmp_path / "address") == [9] * 4
    assert lab.fabric.qps() == []


@pytest.mark.inside
@pytest.mark.srdlab(set={"max_qp": 1})
def test_exec_frees_what_the_old_program_had():
    QueuePair(Card())
    code = "from srdlab.verbs import *; QueuePair(Card())"
    os.execv(sys.executable, [sys.executable, "-c", code])


def test_process_ends_with_its_last_thread(lab, child):
    def leave_by_pthread_exit():
        QueuePair(Card())
        ctypes.CDLL(None).pthread_exit(None)

    assert lab.run(child.command(leave_by_pthread_exit), timeout=20).status == 0


def test_unmapped_receive_buffer_is_survived_where_careful_copies_are_denied(lab, child, tmp_path):
    def receive_into_nothing():
        qp = QueuePair(Card())
        sink = Buffer(qp.card, 8)
        qp.recv(sink.local)
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(sink.local.address), 4096, 0)
        qp.send(qp.peer(qp), inline=b"x")
        eventually(lambda: fabric().qps()[0].unread_completions == 2)

    assert lab.run([build("deny_remote_copy", tmp_path), *child.command(receive_into_nothing)]).status == 0


@pytest.mark.parametrize("denied", [False, True], ids=["direct", "denied"])
def test_processes_killed_at_any_moment_wedge_nobody(lab, child, tmp_path, denied):
    """Short-lived senders flood one receiver and are killed; it must see each message whole, and once."""

    def flood(target, remote):
        qp = QueuePair(Card(), rnr_retry=7)
        peer, number = qp.peer(target), 0
        source = Buffer(qp.card, bytes([os.getpid() % 251 + 1]) * 8192)
        while True:
            with qp.batch():
                for _ in range(100):
                    qp.send(peer, source.local, immediate=(os.getpid() & 0xFFF) << 20 | (number := number + 1))
                qp.write(peer, source.local, remote)
            qp.cq.wait(101)
            Buffer(qp.card, 4096).deregister()

    def receive_through_the_killing():
        qp, chance = QueuePair(Card(), depth=256), random.Random(1)
        sink, scratch = Buffer(qp.card, 256 * 8192), Buffer(qp.card, 8192)
        AddressHandle(qp.card, qp.card.gid)
        for slot in range(256):
            qp.recv(sink.part(slot * 8192, 8192), id=slot)
        senders, seen = [], set()

        def take_arrivals():
            for each in qp.cq.poll():
                data = sink.memory[each.id * 8192 :][:8192]
                assert (each.status, data) == (0, data[:1] * 8192)
                assert each.immediate not in seen
                seen.add(each.immediate)
                qp.recv(sink.part(each.id * 8192, 8192), id=each.id)

        for _ in range(60):
            if not (pid := os.fork()):
                flood(qp, scratch.remote)
            senders.append(pid)
            enough = len(seen) + chance.randrange(1, 300)
            while len(seen) < enough:
                take_arrivals()
            if len(senders) > 2:
                victim = senders.pop(chance.randrange(3))
                os.kill(victim, signal.SIGKILL)
                assert os.waitpid(victim, 0)[1] == signal.SIGKILL
        for pid in senders:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        take_arrivals()
        assert [each.receives_posted for each in fabric().qps()] == [256]

    lab.configure(set={"max_qp": 4, "max_mr": 12, "max_contexts": 4})
    lab.run(
        [*([build("deny_remote_copy", tmp_path)] if denied else []), *child.command(receive_through_the_killing)],
        timeout=150,
    )


@pytest.mark.parametrize("how", ["plain", "address", "thread", "gdb"])
def test_threaded_program(lab, tmp_path, how):
    program = build(
        "loopback", tmp_path, "-libverbs", "-pthread", *[f"-fsanitize={how}"] * (how in ("address", "thread"))
    )
    wrappers = {"gdb": ["gdb", "-batch", "-return-child-result", "-ex", "run"], "plain": []}
    wrapper = wrappers[how] if how in wrappers else without_randomisation()
    if wrapper and not shutil.which(wrapper[0]):
        pytest.skip(f"needs {wrapper[0]}")
    lab.run([*wrapper, program])
    assert lab.counters(0)["recv_wrs"] == 8000
