"""The limits on registered memory that users meet: memlock, the card's page budget, and fork() on an old kernel."""

import ctypes
import mmap
import os
import resource
import subprocess
from pathlib import Path

import pytest

from seccomp import forbid_procmap_query
from srd_in_worker import c_call
from srdlab.spec import profile
from srdlab.util.errors import UsageError
from srdlab.verbs import Buffer, Card, MemoryRegion
from support import Link, fabric, fails_with

pytestmark = [pytest.mark.srdlab(nics=2), pytest.mark.srdlab_needs("model")]

PAGE, HUGE_PAGE = mmap.PAGESIZE, 2 << 20
MAP_HUGETLB, MAP_NORESERVE = 0x40000, 0x4000
FORK_DISABLED, FORK_ENABLED, FORK_UNNEEDED = range(3)


def limit_locked_memory(size):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (size, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]))


def check_memlock_of_four_pages():
    one, other = Card(0), Card(1)
    buffer = Buffer(one, 2 * PAGE)
    straddling = MemoryRegion(other, buffer.local.address + PAGE - 1, 2)
    with fails_with("ENOMEM"):
        MemoryRegion(one, buffer.local.address, 1)
    straddling.deregister()
    MemoryRegion(one, buffer.local.address, 2 * PAGE)
    one.close()
    Buffer(other, 4 * PAGE)


@pytest.mark.inside
def test_memlock_is_unlimited_by_default():
    limit_locked_memory(0)
    Buffer(Card(), 64 << 20)


@pytest.mark.inside
@pytest.mark.srdlab(set={"memlock": 4 * PAGE})
def test_memlock_counts_the_pages_of_each_mr_of_a_process():
    check_memlock_of_four_pages()
    if not (pid := os.fork()):
        Buffer(Card(), 4 * PAGE)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.inside
@pytest.mark.srdlab(set={"memlock": "inherit"})
def test_memlock_can_be_the_process_s_own():
    limit_locked_memory(4 * PAGE)
    check_memlock_of_four_pages()
    limit_locked_memory(0)
    with fails_with("EPERM"):
        Buffer(Card(), 1)


def test_memlock_is_written_as_it_is_read():
    default = profile.load(profile.DEFAULT)
    for written, shown in (("Unlimited", "unlimited"), ("inherit", "inherit"), ("8M", "8388608")):
        assert default.with_value("memlock", written).shown("memlock") == shown
    for wrong in ("none", 0, True):
        with pytest.raises(UsageError, match="memlock"):
            default.with_value("memlock", wrong)


def map_huge_pages(count, flags=0):
    flags |= mmap.MAP_PRIVATE | mmap.MAP_ANON
    address = c_call("mmap", 0, (count + 1) * HUGE_PAGE, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    return address + -address % HUGE_PAGE


def check_budget_of_four_huge_pages(address):
    card = Card()
    MemoryRegion(card, address + 1, 3 * HUGE_PAGE).deregister()
    MemoryRegion(card, address, 4 * HUGE_PAGE)
    with fails_with("ENOMEM"):
        Buffer(card, 1)


@pytest.mark.srdlab(set={"max_mr_pages": 4})
@pytest.mark.parametrize("old_kernel", [False, True])
def test_page_of_hugetlbfs_counts_once(lab, child, old_kernel):
    """A large registration touches no page, so the machine need not have any to spare."""
    if not Path("/sys/kernel/mm/hugepages/hugepages-2048kB").exists():
        pytest.skip("needs a kernel with huge pages of 2 MiB")

    def program():
        if old_kernel:
            forbid_procmap_query()
        check_budget_of_four_huge_pages(map_huge_pages(4, MAP_HUGETLB | MAP_NORESERVE))

    child.call(lab, program)


@pytest.mark.srdlab(set={"max_mr_pages": 4})
def test_transparent_huge_page_counts_once_if_the_mr_has_no_small_one(lab, child):
    def program():
        address = map_huge_pages(4)
        c_call("madvise", address, 4 * HUGE_PAGE, mmap.MADV_HUGEPAGE)
        ctypes.memset(address, 1, 4 * HUGE_PAGE)
        if f"AnonHugePages:{4 * HUGE_PAGE >> 10}kB" not in Path("/proc/self/smaps").read_text().replace(" ", ""):
            return False
        check_budget_of_four_huge_pages(address)
        c_call("madvise", address + HUGE_PAGE, PAGE, mmap.MADV_DONTNEED)
        with fails_with("ENOMEM"):
            MemoryRegion(Card(1), address, 4 * HUGE_PAGE)
        return True

    if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 7) or not child.call(lab, program):
        pytest.skip("needs transparent huge pages, and Linux 6.7 to tell of them")


def use_key_after(how, fork_init=False):
    """Returns libibverbs' view of fork(), the status of a write, and the findings."""
    libibverbs = ctypes.CDLL("libibverbs.so.1")
    if fork_init:
        assert libibverbs.ibv_fork_init() == 0
    link = Link.open()
    source, sink = link.source(8), link.sink(8)
    if how == "spawn":
        subprocess.run("true", check=True, timeout=30)
    else:
        os.waitpid(os.fork() or os._exit(0), 0)
    link.sender.write(link.peer, source.local, sink.remote)
    found = [(each.kind, each.detail.split()[-1]) for each in fabric().misuse()]
    return libibverbs.ibv_is_fork_initialized(), *link.statuses(), found


def test_fork_needs_no_care_by_default(lab, child):
    assert child.call(lab, use_key_after, "fork") == (FORK_UNNEEDED, 0, [])


@pytest.mark.srdlab(set={"copy_on_fork": False})
def test_without_copy_on_fork_only_ibv_fork_init_keeps_the_pages(lab, child):
    assert child.call(lab, use_key_after, "fork", True) == (FORK_ENABLED, 0, [])
    assert child.call(lab, use_key_after, "spawn") == (FORK_DISABLED, 0, [])
    assert child.call(lab, use_key_after, "fork") == (FORK_DISABLED, 5, [("stale-mr", "fork()")])
