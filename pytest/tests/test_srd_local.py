"""srd's own transport within a node, under default settings. prov/test/local_test.c tests its links alone."""

import os
import resource
from contextlib import suppress
from ipaddress import IPv6Address
from pathlib import Path

import pytest

from seccomp import forbid_process_vm_readv
from srdlab.libfabric.terms import FabricError, Flag
from srdlab.scenarios.protocols import K, M, let_arrive
from srdlab.scenarios.steps import check_delivery, slices
from support import ROOT, TESTS, build, runtime, with_small_disk

pytestmark = pytest.mark.srdlab(provider="srd", nodes=1)

RING_SIZE = 128 * K


def on_one_node(lab, count=2, **wishes):
    """The first is connected with each of the others."""
    first, *others = (lab.endpoint(0, **wishes) for _ in range(count))
    for other in others:
        lab.connect(first, other)
    return first, *others


def card_packets(lab):
    return lab.counters(0)["rx_pkts"]


def shm_files(lab):
    return list(Path("/dev/shm").glob(f"{IPv6Address(lab.card().gid)}_*"))


def holdings(endpoint):
    """The sockets and the shared memory of its process."""
    folder = Path(f"/proc/{endpoint.worker.call(os.getpid)}")
    return len(list((folder / "fd").iterdir())), (folder / "maps").read_text().count("srd-local")


@pytest.mark.parametrize("where", ["processes", "one-process", "itself"])
def test_messages_avoid_the_card_and_libfabrics_shm(lab, where):
    sender = lab.endpoint(0)
    receiver = sender if where == "itself" else sender.sibling() if where == "one-process" else lab.endpoint(0)
    sender.insert(receiver)
    for size in (1, 8 * K, 64 * K, 64 * K + 1, 3 * M):
        check_delivery(lab, sender, receiver, size)
    assert sender.stats["local.sent"] > 5
    assert receiver.stats["local.received"] > 5
    assert (receiver.stats["local.copies"], sender.stats["mr_cache.misses"]) == (2, 0)
    assert (card_packets(lab), receiver.counters["rdma_read_wrs"], shm_files(lab)) == (0, 0, [])


@pytest.mark.parametrize("ending", ["close", "kill", "deregister", "remove"])
def test_buffer_that_its_sender_has_taken_back_is_not_read(lab, ending):
    sender, receiver = on_one_node(lab)
    message, inbox = sender.buffer(M, fill="random", register=True), receiver.buffer(M)
    sender.send(receiver, message, tag=1)
    let_arrive(lab, sender, receiver)
    # The receiver learns nothing until it has tried to read.
    with receiver.paused():
        if ending == "deregister":
            message.deregister()
        elif ending == "remove":
            sender.remove(receiver)
        else:
            getattr(sender, ending)()
        received = receiver.recv(inbox, tag=1)
    assert lab.wait(received, check=False)[0].error
    assert (inbox.untouched, receiver.stats["local.copies"]) == (True, 0)


def test_large_messages_go_in_packets_where_the_kernel_forbids_the_copy(lab):
    sender, receiver = on_one_node(lab, env={"PYTHONPATH": str(TESTS)})
    receiver.worker.call(forbid_process_vm_readv)
    for _ in range(2):
        check_delivery(lab, sender, receiver, 2 * M)
    stats = receiver.stats
    assert (stats["local.copies"], stats["sent.READ_NACK"], stats["received.LONGCTS_MSGRTM"]) == (0, 1, 2)
    assert stats["rdma_reads"] == 0


def test_peer_that_never_polls_holds_up_no_other(lab):
    sender, absent, healthy = on_one_node(lab, 3, tx_size=16)
    with absent.paused():
        large = sender.send(absent, sender.buffer(M), tag=1)
        lab.wait(*(sender.send(absent, piece) for piece in slices(sender.buffer(2 * RING_SIZE), 8 * K)))
        for size in (8, 8 * K, M):
            check_delivery(lab, sender, healthy, size)
        assert not large.done


def test_death_fails_sends_without_a_timer_and_holds_up_no_other_peer(lab):
    sender, victim, healthy = on_one_node(lab, 3, tunables={"PEER_PROBE_INTERVAL": 0})
    large = sender.send(victim, sender.buffer(M), tag=1)
    let_arrive(lab, sender, victim)
    with sender.paused():
        victim.kill()
        small = sender.send(victim, sender.buffer(8), flags=Flag.TRANSMIT_COMPLETE)
    assert [each.error for each in lab.wait(large, small, check=False)] == ["ENOTCONN"] * 2
    check_delivery(lab, sender, healthy, M)


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_completed_sends_arrive_although_the_sender_left_before_the_receiver_polled(lab, ending):
    """They are more than the ring holds, so the card takes the rest."""
    sender, receiver = lab.endpoint(0), lab.endpoint(0)
    sender.insert(receiver)
    message, inbox = sender.buffer(2 * RING_SIZE, fill="random"), receiver.buffer(2 * RING_SIZE)
    content = bytes(message)
    with receiver.paused():
        lab.wait(*(sender.send(receiver, piece) for piece in slices(message, 8 * K)))
        assert sender.stats["local.sent"] > 0 < card_packets(lab)
        getattr(sender, ending)()
    lab.wait(*(receiver.recv(piece) for piece in slices(inbox, 8 * K)))
    assert bytes(inbox) == content
    lab.until(lambda: receiver.stats["peers"] == 0, "the end of the peer")


def test_accepted_injects_survive_a_kill(lab):
    """The sender makes no progress, so none may wait in its backlog for the ring."""
    sender, receiver = on_one_node(lab)
    message, inbox = sender.buffer(2 * RING_SIZE, fill="random"), receiver.buffer(2 * RING_SIZE)
    content, accepted = bytes(message), 0
    with receiver.paused(), sender.paused():
        with suppress(FabricError):
            for piece in slices(message, 4 * K):
                sender.inject(receiver, piece)
                accepted += len(piece)
        sender.kill()
    lab.wait(*(receiver.recv(piece) for piece in slices(inbox[:accepted], 4 * K)))
    assert bytes(inbox[:accepted]) == content[:accepted] != b""


def test_final_ack_counts_although_its_sender_is_gone(lab):
    sender, receiver = on_one_node(lab)
    with sender.paused():
        sent = sender.send(receiver, sender.buffer(M))
        lab.wait(receiver.recv(receiver.buffer(M)))
        receiver.kill()
        late = sender.write(receiver, sender.buffer(8), sender.buffer(8, register=True))
    assert [each.error for each in lab.wait(sent, late, check=False)] == [None, "ENOTCONN"]


def test_clients_that_have_gone_cost_nothing(lab):
    server, friend = on_one_node(lab, tunables={"RX_SIZE": 16})
    before = holdings(server)
    for _ in range(40):
        client = friend.sibling()
        client.insert(server)
        check_delivery(lab, client, server)
        client.close()
    lab.until(lambda: (server.stats["peers"], holdings(server)) == (1, before), "the end of the clients' links")
    assert server.stats["local.received"] > 40
    check_delivery(lab, server, friend)


def test_process_without_descriptors_uses_the_card(lab):
    short, other = lab.endpoint(0), lab.endpoint(0)
    lab.connect(short, other, warm=False)
    short.worker.call(os.close, lowest_free := short.worker.call(os.dup, 0))
    short.worker.call(resource.setrlimit, resource.RLIMIT_NOFILE, (lowest_free, lowest_free))
    # This send completes before its link is accepted, so the link must be emptied although it cannot be kept.
    with short.paused():
        lab.wait(other.send(short, message := other.buffer(100, fill="random")))
    lab.wait(short.recv(inbox := short.buffer(100)))
    assert inbox == message
    for size in (100, M):
        check_delivery(lab, other, short, size)
        check_delivery(lab, short, other, size)
    assert (short.stats["local.received"], short.stats["local.sent"]) == (1, 0)


@pytest.mark.parametrize("libfabric", [None, pytest.param("libfabric-2.6", marks=pytest.mark.versions)])
@pytest.mark.parametrize("inserted", [True, False], ids=["inserted", "unknown"])
def test_upstream_sends_through_shm_and_is_answered_through_the_card(lab, inserted, libfabric):
    lab.configure(libfabric=libfabric and runtime(libfabric))
    ours = lab.endpoint(0)
    assert shm_files(lab) == []
    upstream = lab.endpoint(0, provider="efa")
    upstream.insert(ours)
    if inserted:
        ours.insert(upstream)
    for size in (100, M):
        assert check_delivery(lab, upstream, ours, size).source == (0 if inserted else None)
    assert (ours.stats["shm.received"], card_packets(lab)) == (2, 0)
    ours.insert(upstream)
    check_delivery(lab, ours, upstream)
    assert (ours.stats["shm.sent"], ours.stats["local.sent"], lab.packets["EAGER_MSGRTM"]) == (0, 0, 1)


@pytest.mark.slow
def test_64_ranks_fit_in_a_small_dev_shm_and_leave_nothing_when_killed(tmp_path):
    program = build("all_to_all", tmp_path, f"-I{ROOT}/prov/include", "-lfabric")
    ranks = ["sh", "-c", '"$0" 64 && echo files: $(ls /dev/shm | grep fe80)', program]
    done = with_small_disk("/dev/shm", "64m", "srdlab", "run", "--env", "FI_SRD_RX_SIZE=16", "--", *ranks)
    assert done.stdout.splitlines() == ["64 ranks heard all others locally", "files:"], done.stderr
