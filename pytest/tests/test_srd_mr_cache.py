"""The srd provider's own registrations: when its cache hits, and when it registers again."""

import mmap
import os
from itertools import product
from pathlib import Path

import pytest

import srd_in_worker
from srd_support import IN_WORKER, K, case, growth, wait_until_idle
from srdlab.libfabric.memory import Iov
from srdlab.scenarios.steps import slices

pytestmark = [pytest.mark.srdlab(provider="srd"), pytest.mark.srdlab_needs("model", "rdma-read")]

SIZE = 128 * K
MISS, HIT = {"misses": 1, "regions": 1, "bytes": SIZE}, {"hits": 1}
REPLACED = {"misses": 1, "invalidations": 1}


def open_pair(lab, watching=True, **tunables):
    pair = lab.endpoints(2, env=IN_WORKER, tunables={"INTER_MIN_READ_MESSAGE_SIZE": SIZE, **tunables})
    if watching and (error := pair[0].worker.call(srd_in_worker.userfaultfd_error)):
        pytest.skip(f"needs userfaultfd, which fails with {error}")
    if watching and pair[0].worker.call(srd_in_worker.hides_guard_regions):
        pytest.skip("needs a kernel whose smaps shows guard regions: without that, any page fault causes a miss")
    return pair


def move(lab, sender, receiver, message, inbox):
    """Sends new bytes, which must go by RDMA read. Returns how each side's cache has changed."""
    before, bytes_read = (sender.stats, receiver.stats), receiver.counters["rdma_read_bytes"]
    sender.worker.call(Iov.fill_randomly, message.iov, lab.pool.next_data_seed())
    lab.wait(receiver.recv(inbox), sender.send(receiver, message))
    assert inbox == message
    assert receiver.counters["rdma_read_bytes"] - bytes_read == len(message)
    wait_until_idle(lab, sender, receiver)
    return [growth(each, earlier, "mr_cache.") for each, earlier in zip((sender, receiver), before, strict=True)]


def change(buffer, how, *more):
    return buffer.worker.call(how, buffer.address, len(buffer), *more)


def test_buffer_is_registered_once(lab):
    pair = open_pair(lab)
    message, inbox = (each.buffer(2 * SIZE) for each in pair)
    assert move(lab, *pair, message, inbox) == [MISS | {"bytes": 2 * SIZE}] * 2
    refusal = lab.fault("mr-exhausted")
    assert [move(lab, *pair, message[start:], inbox[start:]) for start in (0, 1, SIZE)] == [[HIT, HIT]] * 3
    assert refusal.fired == 0
    refusal.remove()
    lab.connect(*(siblings := [each.sibling() for each in pair]))
    assert move(lab, *siblings, message, inbox) == [HIT, HIT]


def test_descriptors_need_no_cache(lab):
    pair = open_pair(lab, watching=False)
    assert move(lab, *pair, *(each.buffer(SIZE, register=True) for each in pair)) == [{}, {}]


def test_changed_memory_is_registered_again(lab):
    pair = open_pair(lab)
    for name in (
        *("unmap_and_map", "unmap_the_last_page", "map_over", "discard_a_page", "free_lazily"),
        *("move_away", "move_onto", "shrink"),
    ):
        with case(name):
            buffers, others = ([each.buffer(SIZE) for each in pair] for _ in range(2))
            assert move(lab, *pair, *buffers) == move(lab, *pair, *others) == [MISS, MISS]
            # The second round shows that the new pages are watched too.
            for _ in range(2):
                before = [each.stats for each in pair]
                for buffer in buffers:
                    change(buffer, getattr(srd_in_worker, name))
                move(lab, *pair, *buffers)
                assert [growth(*each, "mr_cache.") for each in zip(pair, before, strict=True)] == [REPLACED] * 2
                assert move(lab, *pair, *buffers) == move(lab, *pair, *others) == [HIT, HIT]
    assert lab.misuse == []


def test_mapping_with_a_cached_part_can_still_be_moved(lab):
    pair = open_pair(lab)
    whole, inbox = pair[0].buffer(3 * SIZE), pair[1].buffer(SIZE)
    move(lab, *pair, whole[SIZE : 2 * SIZE], inbox)
    change(whole, srd_in_worker.move_away)
    assert move(lab, *pair, whole[SIZE : 2 * SIZE], inbox)[0]["misses"] == 1


def test_fork_drops_the_cache_and_leaves_it_working(lab):
    pair = open_pair(lab)
    message, inbox = (each.buffer(SIZE) for each in pair)
    move(lab, *pair, message, inbox)
    for how in (srd_in_worker.fork, srd_in_worker.unmap_and_map):
        before = pair[0].stats
        change(message, how)
        move(lab, *pair, message, inbox)
        assert growth(pair[0], before, "mr_cache.") == REPLACED
        assert move(lab, *pair, message, inbox) == [HIT, HIT]


def test_change_is_not_lost_among_thousands(lab):
    sender, receiver = pair = open_pair(lab)
    message, noisy, inbox = sender.buffer(SIZE), sender.buffer(SIZE), receiver.buffer(SIZE)
    move(lab, *pair, message, inbox)
    move(lab, *pair, noisy, inbox)
    with sender.paused():
        change(message, srd_in_worker.discard_a_page)
        sender.worker.call(srd_in_worker.discard_often, noisy.address, 5000)
    assert move(lab, *pair, message, inbox)[0]["misses"] == 1
    assert sender.stats["mr_cache.invalidations"] == 2


@pytest.mark.parametrize("how", ["map_shared_file", "map_private_file"])
def test_file_whose_pages_are_replaced_is_registered_again(lab, how):
    sender, _ = pair = open_pair(lab)
    message, inbox = (each.buffer(SIZE) for each in pair)
    fd = change(message, getattr(srd_in_worker, how))
    move(lab, *pair, message, inbox)
    for size in (0, SIZE):
        sender.worker.call(os.ftruncate, fd, size)
    assert "hits" not in move(lab, *pair, message, inbox)[0]


def test_change_that_the_kernel_does_not_report_is_noticed(lab):
    sender, receiver = pair = open_pair(lab)
    inbox, names = receiver.buffer(SIZE), ["attach_a_segment", "attach_a_segment_and_map"]
    if sender.worker.call(srd_in_worker.has_guard_regions):
        names.append("guard_a_page_for_a_while")
    for name, touches in product(names, (True, False)):
        with case(name, touches):
            message = sender.buffer(SIZE)
            move(lab, *pair, message, inbox)
            before = sender.stats
            change(message, getattr(srd_in_worker, name))
            if touches:
                move(lab, *pair, message, inbox)
            else:
                lab.wait(receiver.recv(inbox), sender.send(receiver, message))
            assert "hits" not in growth(sender, before, "mr_cache.")


def test_unreported_change_is_not_hidden_by_watching_the_new_mapping(lab):
    sender, receiver = pair = open_pair(lab)
    whole, inbox = sender.buffer(2 * SIZE), receiver.buffer(SIZE)
    move(lab, *pair, whole[:SIZE], inbox)
    change(whole, srd_in_worker.attach_a_segment_and_map)
    move(lab, *pair, whole[SIZE:], inbox)
    assert [move(lab, *pair, whole[:SIZE], inbox)[0] for _ in range(2)] == [MISS, HIT]


def test_buffer_in_several_mappings_is_cached(lab):
    sender, receiver = pair = open_pair(lab)
    message, inbox = sender.buffer(SIZE, fill="random"), receiver.buffer(SIZE)
    change(message[3 * mmap.PAGESIZE : 4 * mmap.PAGESIZE], srd_in_worker.protect, mmap.PROT_READ)
    for _ in range(2):
        lab.wait(receiver.recv(inbox), sender.send(receiver, message))
    assert [each.stats["mr_cache.hits"] for each in pair] == [1, 1]


@pytest.mark.parametrize("protection", [0, mmap.PROT_READ], ids=["reserved", "read-only"])
def test_mapping_that_is_opened_up_after_a_send_can_still_grow(lab, protection):
    sender, receiver = pair = open_pair(lab)
    whole = sender.buffer(3 * SIZE)
    change(whole, srd_in_worker.keep_only_the_start, SIZE, protection)
    assert move(lab, *pair, whole[:SIZE], receiver.buffer(SIZE))[0] == MISS
    change(whole, srd_in_worker.open_up_and_grow)


def test_access_is_widened_when_a_buffer_changes_its_role(lab):
    one, other = open_pair(lab)
    local, remote = one.buffer(SIZE), other.buffer(SIZE)
    move(lab, one, other, local, remote)
    assert move(lab, other, one, remote, local) == [{"misses": 1}] * 2
    assert move(lab, one, other, local, remote) == move(lab, other, one, remote, local) == [HIT, HIT]


def test_read_only_memory_can_be_sent(lab):
    sender, receiver = open_pair(lab)
    message, inbox = sender.buffer(SIZE, fill="random"), receiver.buffer(SIZE)
    change(message, srd_in_worker.protect, mmap.PROT_READ)
    lab.wait(receiver.recv(inbox), sender.send(receiver, message))
    assert inbox == message
    assert receiver.counters["rdma_read_bytes"] == SIZE


@pytest.mark.parametrize("limit", [{"MR_MAX_CACHED_COUNT": 2}, {"MR_MAX_CACHED_SIZE": 2 * SIZE}], ids=["count", "size"])
def test_least_recently_used_is_evicted(lab, limit):
    sender, receiver = pair = open_pair(lab, **limit)
    first, second, third = (sender.buffer(SIZE) for _ in range(3))
    inbox, evicts = receiver.buffer(SIZE), {"misses": 1, "evictions": 1}
    results = [move(lab, *pair, each, inbox)[0] for each in (first, second, first, third, first, second)]
    assert results == [MISS, MISS, HIT, evicts, HIT, evicts]


def test_overlapping_buffers_do_not_grow_past_the_size_limit(lab):
    sender, receiver = pair = open_pair(lab, MR_MAX_CACHED_SIZE=2 * SIZE)
    whole, inbox = sender.buffer(4 * SIZE), receiver.buffer(SIZE)
    for start in range(0, 3 * SIZE, SIZE // 2):
        move(lab, *pair, whole[start : start + SIZE], inbox)
        assert SIZE <= sender.stats["mr_cache.bytes"] <= 2 * SIZE


def test_registration_in_use_outlives_eviction_and_invalidation(lab):
    sender, receiver = pair = open_pair(lab, MR_MAX_CACHED_COUNT=1)
    whole = sender.buffer(2 * SIZE, fill="random")
    sent, inbox = sender.send(receiver, whole[:SIZE], tag=1), receiver.buffer(SIZE)
    for message in (sender.buffer(SIZE), whole[SIZE // 2 :][:SIZE], sender.buffer(SIZE)):
        lab.wait(receiver.recv(inbox), sender.send(receiver, message))
    change(whole[SIZE:], srd_in_worker.discard_a_page)
    lab.wait(receiver.recv(inbox), sender.send(receiver, whole[SIZE:]))
    assert sender.stats["mr_cache.evictions"] > 0
    lab.wait(receiver.recv(inbox, tag=1), sent)
    assert inbox == whole[:SIZE]
    assert receiver.stats["rdma_reads"] == 5
    wait_until_idle(lab, *pair)


@pytest.mark.srdlab(provider="srd", set={"max_mr": 8})
def test_cache_gives_way_when_the_card_runs_out(lab):
    sender, _ = pair = open_pair(lab)
    for message, inbox in zip(*(slices(each.buffer(12 * SIZE), SIZE) for each in pair), strict=True):
        move(lab, *pair, message, inbox)
    for endpoint in pair:
        assert endpoint.counters["reg_mr_err"] > 0
        assert endpoint.stats["mr_cache.evictions"] > 0
        assert endpoint.stats["registration_fallbacks"] == 0
    assert sender.stats["mr_cache.regions"] > 0
    for _ in range(6):
        sender.buffer(8, register=True)
    assert sender.stats["mr_cache.regions"] == 0


def test_cache_works_without_privilege(lab):
    pair = open_pair(lab)
    for endpoint in pair:
        endpoint.worker.call(srd_in_worker.drop_privilege)
        if Path("/proc/sys/vm/unprivileged_userfaultfd").read_text().strip() == "0":
            assert endpoint.worker.call(srd_in_worker.userfaultfd_error, 0) == "EPERM"
    message, inbox = (each.buffer(SIZE) for each in pair)
    assert move(lab, *pair, message, inbox) == [MISS, MISS]
    change(message, srd_in_worker.unmap_and_map)
    assert [set(each) & {"hits", "misses"} for each in move(lab, *pair, message, inbox)] == [{"misses"}, {"hits"}]


# So few that registrations which outlived their operations would use them up.
@pytest.mark.srdlab(provider="srd", set={"max_mr": 8})
@pytest.mark.parametrize(
    "why",
    [
        "seccomp",
        "MR_CACHE_ENABLE",
        *(pytest.param(f"MR_MAX_CACHED_{limit}", marks=pytest.mark.slow) for limit in ("COUNT", "SIZE")),
    ],
)
def test_without_a_cache_each_operation_registers(lab, why):
    pair = open_pair(lab, watching=False, **({} if why == "seccomp" else {why: 0}))
    for endpoint in pair if why == "seccomp" else ():
        endpoint.worker.call(srd_in_worker.deny_userfaultfd)
        assert endpoint.worker.call(srd_in_worker.userfaultfd_error) == "EPERM"
    message, inbox = (each.buffer(SIZE) for each in pair)
    for _ in range(10):
        assert move(lab, *pair, message, inbox) == [{"uncached": 1}] * 2
        change(message, srd_in_worker.unmap_and_map)
    assert [each.counters["reg_mr_err"] for each in pair] == [0, 0]
    assert lab.misuse == []
