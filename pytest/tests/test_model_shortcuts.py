"""Where the model takes a quicker way, it comes to the same result."""

import mmap
import os
import random
import re
from pathlib import Path

import pytest

from seccomp import forbid_procmap_query
from srd_in_worker import c_call
from srdlab.verbs import Card, MemoryRegion, QueuePair
from support import Link, fabric, fails_with

pytestmark = [pytest.mark.srdlab(nics=2), pytest.mark.srdlab_needs("model"), pytest.mark.inside]

PAGE, MIB = mmap.PAGESIZE, 2**20
READ_WRITE, PRIVATE = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON


def test_payloads_of_every_kind_of_copy():
    link = Link.open()
    for length in 1, 2047, 2048, 2049, 2303, 8192:
        for first in sorted({length, length - 1, 1} - {0}):
            payload, sink = random.randbytes(length), link.sink(b"." * (length + 3))
            link.receiver.recv(sink.part(1, first), sink.part(first + 2, length - first + 1))
            link.sender.send(link.peer, link.source(payload).local)
            assert (link.statuses(), link.receiver.cq.wait()[0].status) == ([0], 0)
            assert bytes(sink) == b".".join([b"", payload[:first], payload[first:], b""])


def test_a_fault_in_a_long_copy_is_reported():
    link, file = Link.open(), os.memfd_create("truncated")
    os.ftruncate(file, 2 * PAGE)
    address = c_call("mmap", 0, 2 * PAGE, READ_WRITE, mmap.MAP_SHARED, file, 0)
    link.receiver.recv(MemoryRegion(link.receiver.card, address + PAGE - 1024, 4096).local)
    os.ftruncate(file, PAGE)
    link.sender.send(link.peer, link.source(4096).local)
    assert (link.statuses(), link.receiver.cq.wait()[0].status) == ([0], 5)
    assert [(each.kind, each.queue) for each in fabric().misuse()] == [("buffer-unmapped", "receive")]


def test_more_targets_than_the_engine_remembers():
    link = Link.open()
    receivers = [QueuePair(link.receiver.card, link.receiver.cq, depth=16) for _ in range(140)]
    sink = link.sink(8)
    for receiver in receivers * 2:
        receiver.recv(sink.local, id=receiver.number)
        link.sender.send(link.peer._replace(qpn=receiver.number), inline=b"x")
        assert (link.statuses(), link.receiver.cq.wait()[0].id) == ([0], receiver.number)


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/thread-self/io").read_text())[1])


def test_registration_on_an_old_kernel_does_not_list_the_mappings():
    if not Path("/proc/thread-self/io").exists():
        pytest.skip("needs a kernel that counts what a thread reads")
    forbid_procmap_query()
    card = Card()
    address = c_call("mmap", 0, MIB, READ_WRITE, PRIVATE, -1, 0)
    MemoryRegion(card, address, MIB)  # the model learns what the kernel lacks
    before = bytes_read()
    for offset, length in (0, MIB), (100, MIB - 200), (PAGE, MIB // 2):
        MemoryRegion(card, address + offset, length)
    assert bytes_read() - before < 1000


def test_registration_on_an_old_kernel_sees_every_page():
    forbid_procmap_query()
    card = Card()
    for offset in 0, PAGE, MIB // 2, MIB - 2 * PAGE, MIB - PAGE:
        address = c_call("mmap", 0, MIB, READ_WRITE, PRIVATE, -1, 0)
        MemoryRegion(card, address, MIB).deregister()
        c_call("mprotect", address + offset, PAGE, mmap.PROT_READ)
        MemoryRegion(card, address, MIB, 0).deregister()
        with fails_with("EFAULT"):
            MemoryRegion(card, address, MIB)
        for take_away in ("mprotect", address + offset, PAGE, 0), ("munmap", address + offset, PAGE):
            c_call(*take_away)
            with fails_with("EFAULT"):
                MemoryRegion(card, address, MIB, 0)
