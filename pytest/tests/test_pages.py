"""Keys belong to pages: what the card does once a program has replaced or protected registered memory."""

import faulthandler
import mmap
import os
import platform
import random
import re
import signal
import sys
import threading

import pytest

from file_memory import FileMemory
from seccomp import forbid_procmap_query
from srd_in_worker import c_call, map_over
from srdlab.verbs import Buffer, Card, MemoryRegion, QueuePair, Sge
from support import (
    MPI_SETTINGS,
    Link,
    build,
    eventually,
    fabric,
    fails_with,
    mpi_command,
    reported,
    runtime,
    without_randomisation,
)

pytestmark = [
    pytest.mark.srdlab(nics=2),
    pytest.mark.srdlab_needs("model"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64, for the hooks in libc"),
]

PAGE = mmap.PAGESIZE
CALLS = {
    "munmap()": ("unmap", "unmap_by_syscall", "free_mapping"),
    "mmap()": ("map_over", "unmap_unseen_and_map"),
    "madvise()": ("discard", "discard_across_a_gap", "remove_shared", "free_in_thread_heap"),
    "mremap()": ("move_away", "move_onto", "shrink"),
    "shmat()": ("attach_over",),
    "shmdt()": ("detach",),
    "brk()": ("free_in_main_heap",),
}
STALE = {way: call for call, ways in CALLS.items() for way in ways}
FREES = {way for way in STALE if way.startswith("free")}
INTACT_WAYS = 8


@pytest.fixture(scope="module")
def replace_pages(tmp_path_factory):
    return build("replace_pages", tmp_path_factory.mktemp("pages"), "-libverbs", "-lfabric", "-pthread", "-ldl")


def check_each_way(lab, command, env=None, stale=STALE, hooked_by_others=False):
    """Returns the detail of each way's finding."""
    lines = [line.split() for line in lab.run(command, env=env).output.splitlines()]
    ways = {name: (int(qp), int(status)) for name, qp, status in lines}
    assert ways.pop("hooked-by-others")[0] == hooked_by_others
    assert {way: status for way, (_, status) in ways.items() if status} == dict.fromkeys(stale, 5)
    assert len(ways) == len(stale) + INTACT_WAYS
    findings = {each.qp: each for each in lab.misuse}
    assert [each.kind for each in lab.misuse] == ["stale-mr"] * len(stale)
    details = {way: findings[ways[way][0]].detail for way in stale}
    assert {way: re.search(r"to (\w+\(\))", detail)[1] for way, detail in details.items()} == stale
    return details


def test_each_way_to_replace_pages_is_named_and_no_other(lab, replace_pages):
    details = check_each_way(lab, [replace_pages])
    assert {way for way, detail in details.items() if "free()" in detail} == FREES
    assert re.fullmatch(
        r"lkey 0x\w+, registered for 4096 bytes at (0x\w+), lost its pages to munmap\(\) of 4096 bytes at \1",
        details["unmap"],
    )


@pytest.mark.parametrize(
    ("monitor", "domain", "hooked"),
    [("memhooks", "efa", True), ("memhooks", "efa-closed", False), ("userfaultfd", "efa", False)],
)
def test_beside_the_memory_monitors_of_libfabric(lab, replace_pages, monitor, domain, hooked):
    check_each_way(lab, [replace_pages, domain], {"FI_MR_CACHE_MONITOR": monitor}, hooked_by_others=hooked)


@pytest.mark.slow
@pytest.mark.parametrize("linked", [False, True])
def test_beside_the_hooks_of_ucx(lab, replace_pages, tmp_path, linked):
    """A library that the program links puts its hooks in before the model does."""
    ucx = runtime("openmpi") / "lib/libucs.so.0"
    if linked:
        flags = "-libverbs", "-lfabric", "-pthread", "-ldl", "-Wl,--no-as-needed", ucx, f"-Wl,-rpath,{ucx.parent}"
        replace_pages = build("replace_pages", tmp_path, *flags)
    check_each_way(lab, [replace_pages, ucx], hooked_by_others=not linked)


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_in_a_sanitized_program(lab, tmp_path, sanitizer):
    program = build("replace_pages", tmp_path, "-libverbs", "-lfabric", "-ldl", f"-fsanitize={sanitizer}")
    stale = {way: call for way, call in STALE.items() if way not in FREES}
    env = {"ASAN_OPTIONS": "detect_leaks=0:verify_asan_link_order=0"}
    check_each_way(lab, [*without_randomisation(), program], env, stale)


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(
    ("provider", "ucx_hooks", "stale"), [("srd", "yes", False), ("efa", "no", False), ("efa", "yes", True)]
)
def test_mpi_that_frees_its_buffers_is_stale_only_where_ucx_hides_brk(tmp_path, provider, ucx_hooks, stale):
    launcher, *_, program = mpi_command("mpich", "mpi_heap_churn", tmp_path)
    env = MPI_SETTINGS["mpich"] | {"FI_PROVIDER": provider, "UCX_MEM_EVENTS": ucx_hooks}
    options = ["--strict", "--libfabric", runtime("mpich"), *(f"--env={key}={value}" for key, value in env.items())]
    done, report = reported(tmp_path, "run", *options, "--timeout", 60, "--", launcher, "-n", 2, program)
    assert report["nodes"][0]["counters"]["rdma_read_wrs"] >= 10
    assert {each["kind"] for each in report["misuse"]} == ({"stale-mr"} if stale else set())
    assert (done.returncode != 0, "try UCX_MEM_EVENTS=no" in done.stderr) == (stale, stale)


def findings():
    return [(each.kind, each.queue) for each in fabric().misuse()]


def replace(buffer, page=0, pages=1):
    map_over(buffer.local.address + page * PAGE, pages * PAGE)


def protect(buffer, protection):
    c_call("mprotect", buffer.local.address, buffer.local.length, protection)


def start(link, use, local, remote):
    """Every use moves bytes from the sender's buffer to the receiver's, but a read."""
    if use == "send":
        link.receiver.recv(remote.local)
        link.sender.send(link.peer, local.local)
    else:
        getattr(link.sender, use)(link.peer, local.local, remote.remote)


@pytest.mark.inside
@pytest.mark.parametrize("held", [False, True])
def test_new_pages_are_neither_read_nor_written(held):
    control, expected = fabric(), []
    for use, side, status in (
        *(("send", 0, 5), ("write", 0, 5), ("read", 0, 5)),
        *(("send", 1, 12), ("write", 1, 7), ("read", 1, 7)),
    ):
        link = Link.open()
        buffers = link.source(b"sender"), link.sink(b"target")
        if held:
            hold = control.add_fault("hold")
            start(link, use, *buffers)
        replace(buffers[side])
        buffers[side].memory[:] = b"newest"
        before = [bytes(each) for each in buffers]
        if held:
            control.remove_fault(hold)
        else:
            start(link, use, *buffers)
        assert (link.statuses(), [bytes(each) for each in buffers]) == ([status], before)
        if status == 12:
            assert link.receiver.cq.wait()[0].status == 5
        expected.append(("stale-mr", "receive" if status == 12 else "send"))
        assert findings() == expected


@pytest.mark.inside
def test_only_the_replaced_pages_of_an_mr_are_stale():
    link, draw, pages = Link.open(), random.Random(1), 300
    whole, source = link.sink(pages * PAGE), link.source(2)
    spans = [sorted(draw.sample(range(pages + 1), 2)) for _ in range(60)]
    mrs = [MemoryRegion(link.receiver.card, whole.local.address + lo * PAGE, (hi - lo) * PAGE) for lo, hi in spans]
    replaced = set()
    for _ in range(3):
        for page in draw.sample(range(pages), 30):
            replace(whole, page)
            replaced.add(page)
        for mr, (lo, hi) in zip(mrs, spans, strict=True):
            for page in draw.choices(range(lo, hi), k=8):
                for offset in (0, PAGE - 2):
                    address = whole.local.address + page * PAGE + offset
                    link.sender.write(link.peer, source.local, Sge(address, 2, mr.remote.key))
                    assert link.statuses() == [7 if page in replaced else 0]
        for _ in range(15):
            spans.pop(index := draw.randrange(len(mrs)))
            mrs.pop(index).deregister()


@pytest.mark.inside
def test_message_that_came_before_the_replacement_is_no_misuse_and_stays_out_of_the_new_pages():
    link = Link.open()
    for _ in range(100):
        sink = link.post_receives(1)
        link.sender.send(link.peer, inline=b"early")
        replace(sink)
        assert (link.statuses(), link.receiver.cq.wait()[0].status, any(bytes(sink))) == ([0], 0, False)
        sink.deregister()
    assert findings() == []


@pytest.mark.inside
def test_writes_of_another_process_stop_at_the_replacement():
    card, size = Card(), 8 << 20
    target, sinks = QueuePair(card), [Buffer(card, size) for _ in range(5)]
    target.peer(target)
    if not (pid := os.fork()):
        writer = QueuePair(card)
        peer, source = writer.peer(target), Buffer(card, b"\1" * size)
        for sink in sinks:
            status = 0
            while not status:
                writer.write(peer, source.local, sink.remote)
                status = writer.cq.wait()[0].status
        os._exit(status)
    for sink in sinks:
        eventually(lambda sink=sink: sink.memory[0])
        replace(sink, pages=size // PAGE)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    assert [sink.memory.find(b"\1", 0) for sink in sinks] == [-1] * len(sinks)
    assert [(each.kind, each.count) for each in fabric().misuse()] == [("stale-mr", 1)] * len(sinks)


@pytest.mark.inside
def test_address_that_another_thread_has_just_unmapped_can_be_registered():
    def churn(link):
        for _ in range(300):
            address = c_call("mmap", 0, PAGE, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
            mr = MemoryRegion(link.sender.card, address, 8)
            link.sender.write(link.peer, mr.local, sinks[id(link)].remote)
            statuses.extend(link.statuses())
            c_call("munmap", address, PAGE)
            mr.deregister()

    links, statuses = [Link.open() for _ in range(3)], []
    sinks = {id(link): link.sink(8) for link in links}
    threads = [threading.Thread(target=churn, args=[link]) for link in links]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert (statuses, findings()) == ([0] * 900, [])


@pytest.mark.inside
def test_write_protected_memory_gets_its_data_in_a_thread_that_blocks_sigsegv():
    link, size = Link.open(), 1 << 20
    rt_sigprocmask = 14  # past libc, whose functions leave SIGSEGV unblocked
    c_call("syscall", rt_sigprocmask, signal.SIG_BLOCK, (1 << signal.SIGSEGV - 1).to_bytes(8, "little"), 0, 8)
    for use, length in (("send", 64), ("write", size), ("read", size)):
        buffers = link.source(b"s" * length), link.sink(b"t" * length)
        for buffer in buffers:
            protect(buffer, mmap.PROT_READ)
        start(link, use, *buffers)
        assert link.statuses() == [0]
        if use == "send":
            assert link.receiver.cq.wait()[0].status == 0
        assert [bytes(each) for each in buffers] == [(b"t" if use == "read" else b"s") * length] * 2
    assert findings() == []


@pytest.mark.inside
def test_memory_that_cannot_be_written_is_reported():
    expected = []
    for use, status, queue in (("send", 0, "receive"), ("write", 7, "send"), ("read", 5, "send")):
        link = Link.open()
        shared = FileMemory((link.sender if use == "read" else link.receiver).card, 8)
        shared.truncate()
        start(link, use, *((shared, link.sink(8)) if use == "read" else (link.source(8), shared)))
        assert link.statuses() == [status]
        if use == "send":
            assert link.receiver.cq.wait()[0].status == 5
        expected.append(("buffer-unmapped", queue))
        assert findings() == expected


@pytest.mark.inside
def test_guard_stays_in_front_of_faulthandler():
    link, file = Link.open(), os.memfd_create("truncated")
    os.ftruncate(file, PAGE)
    source = MemoryRegion(link.sender.card, c_call("mmap", 0, PAGE, mmap.PROT_READ, mmap.MAP_SHARED, file, 0), 8, 0)
    link.post_receives(1)
    faulthandler.enable(sys.__stderr__)
    os.ftruncate(file, 0)
    link.sender.send(link.peer, source.local)
    assert (link.statuses(), findings()) == ([5], [("buffer-unmapped", "send")])


@pytest.mark.inside
def test_each_stale_mr_is_named_until_a_qp_has_many():
    link = Link.open()
    sink = link.sink(8)
    for _ in range(20):
        replace(source := link.source(8))
        for _ in range(2):
            link.sender.write(link.peer, source.local, sink.remote)
        assert link.statuses(2) == [5, 5]
    assert [each.count for each in fabric().misuse()] == [2] * 15 + [10]


@pytest.mark.inside
def test_on_a_kernel_that_lists_mappings_only_as_text():
    forbid_procmap_query()
    link, size = Link.open(), 1 << 20
    private, source = link.sink(size), link.source(8)
    address = c_call("mmap", 0, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_ANON, -1, 0)
    for mr, status in ((private, 7), (MemoryRegion(link.receiver.card, address, size), 0)):
        c_call("madvise", mr.local.address, size, mmap.MADV_DONTNEED)
        link.sender.write(link.peer, source.local, mr.remote._replace(length=8))
        assert link.statuses() == [status]
    c_call("mprotect", address + size - PAGE, PAGE, mmap.PROT_READ)
    MemoryRegion(link.receiver.card, address, size, 0)
    with fails_with("EFAULT"):
        MemoryRegion(link.receiver.card, address, size)
    c_call("munmap", address + PAGE, PAGE)
    with fails_with("EFAULT"):
        MemoryRegion(link.receiver.card, address, size, 0)


def test_guard_stays_in_front_of_the_programs_handler(lab, tmp_path):
    program = build("own_handler", tmp_path, "-libverbs")
    killed = 128 + signal.SIGSEGV
    expected = dict.fromkeys(("before", "after", "signal", "masked"), (0, 2))
    expected |= {"once": (killed, 2), "none": (killed, 1)}
    results = {when: lab.run(["sh", "-c", f"ulimit -c 0; {program} {when}; exit"], check=False) for when in expected}
    assert {when: (each.status, each.output.count("round")) for when, each in results.items()} == expected
