"""The card reaches an MR's own pages wherever the program has put them, and however it has protected them."""

import ctypes
import mmap
import os
import signal

import pytest

from file_memory import FileMemory
from seccomp import forbid_procmap_query
from srd_in_worker import MAP_FIXED, MREMAP_FIXED, MREMAP_MAYMOVE, c_call, map_over
from srdlab.verbs import MemoryRegion
from support import Link, fabric
from test_pages import PAGE, findings, pytestmark, start  # noqa: F401

READ_WRITE, PROT_NONE, SIZE = mmap.PROT_READ | mmap.PROT_WRITE, 0, 2 * PAGE
USES = "send", "write", "read"
SHM_REMAP, MREMAP_DONTUNMAP = 0o40000, 4


def new_file():
    file = os.memfd_create("pages")
    os.ftruncate(file, 2 * SIZE)
    return file


def new_memory(flags=mmap.MAP_PRIVATE):
    """Low addresses, which the kernel does not hand out again unless it is asked to."""
    low = 0x40
    return c_call("mmap", 0, SIZE, READ_WRITE, flags | mmap.MAP_ANON | low, -1, 0)


def move(address, to, flags=0):
    return c_call("mremap", address, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED | flags, to)


def transfer(use, addresses, change, held=False):
    """change(side) does something to that side's memory, and returns a function that gives its address for the CPU."""
    link, control, contents = Link.open(), fabric(), (b"s" * 64, b"t" * 64)
    cards = link.sender.card, link.receiver.card
    mrs = [MemoryRegion(card, address + PAGE - 32, 64) for card, address in zip(cards, addresses, strict=True)]
    for address, content in zip(addresses, contents, strict=True):
        ctypes.memmove(address + PAGE - 32, content, 64)
    if held:
        hold = control.add_fault("hold")
        start(link, use, *mrs)
    places = [change(side) for side in (0, 1)]
    if held:
        control.remove_fault(hold)
    else:
        start(link, use, *mrs)
    assert link.statuses() == [0]
    if use == "send":
        assert link.receiver.cq.wait()[0].status == 0
    assert [ctypes.string_at(place() + PAGE - 32, 64) for place in places] == [contents[use == "read"]] * 2
    assert findings() == []


def status_of_a_write(link, mr):
    link.sender.write(link.peer, link.source(8).local, mr.remote._replace(length=8))
    return link.statuses()[0]


@pytest.mark.inside
def test_protection_does_not_stop_the_card():
    for use in USES:
        for flags in mmap.MAP_PRIVATE, mmap.MAP_SHARED:
            for protection in PROT_NONE, mmap.PROT_READ:
                addresses = new_memory(flags), new_memory(flags)

                def protect(side, addresses=addresses, protection=protection):
                    c_call("mprotect", addresses[side], SIZE, protection)
                    return lambda: c_call("mprotect", addresses[side], SIZE, READ_WRITE) or addresses[side]

                transfer(use, addresses, protect)


@pytest.mark.inside
def test_mr_follows_its_pages_when_they_move():
    for held in False, True:
        for use in USES:
            addresses, stops = (new_memory(), new_memory()), [new_memory() for _ in range(4)]

            def move_twice(side, addresses=addresses, stops=stops):
                moved = move(move(addresses[side], stops[side]), stops[side + 2])
                return lambda: moved

            transfer(use, addresses, move_twice, held)


@pytest.mark.inside
def test_moved_mr_is_stale_once_either_address_has_other_pages():
    link = Link.open()
    for spoil in (
        lambda old, new: map_over(old, PAGE),
        lambda old, new: map_over(new, PAGE),
        lambda old, new: move(move(new, old), new, MREMAP_DONTUNMAP),
    ):
        old, new = new_memory(), new_memory()
        mr = MemoryRegion(link.receiver.card, old, SIZE)
        move(move(move(old, new), old), new)
        assert status_of_a_write(link, mr) == 0
        spoil(old, new)
        assert status_of_a_write(link, mr) == 7
        assert f"registered for {SIZE} bytes at {old:#x}" in fabric().misuse()[-1].detail
        mr.deregister()


@pytest.mark.inside
@pytest.mark.parametrize("as_text", [False, True])
def test_shared_memory_that_is_mapped_again(as_text):
    if as_text:
        forbid_procmap_query()
    for use in USES:
        addresses, file, segment = (new_memory(), new_memory()), new_file(), c_call("shmget", 0, SIZE, 0o600)
        map_over(addresses[0], SIZE, mmap.MAP_SHARED, file)
        c_call("shmat", segment, 0, 0)
        c_call("shmctl", segment, 0, 0)
        c_call("shmat", segment, addresses[1], SHM_REMAP)

        def map_again(side, addresses=addresses, file=file, segment=segment):
            address = addresses[side]
            if side:
                c_call("shmdt", address)
                c_call("shmat", segment, address, 0)
            else:
                c_call("munmap", address, SIZE)
                for _ in range(2):
                    map_over(address, SIZE, mmap.MAP_SHARED, file)
            return lambda: address

        transfer(use, addresses, map_again)


@pytest.mark.inside
def test_other_shared_pages_at_the_address_are_stale():
    link, file = Link.open(), new_file()

    def map_file(address, file=file, offset=0, flags=mmap.MAP_SHARED):
        c_call("mmap", address, SIZE, READ_WRITE, flags | MAP_FIXED, file, offset)

    for spoil in (
        lambda address: map_file(address, file=new_file()),
        lambda address: map_file(address, offset=PAGE),
        lambda address: map_file(address, flags=mmap.MAP_PRIVATE),
        lambda address: (c_call("madvise", address, PAGE, mmap.MADV_REMOVE), map_file(address)),
    ):
        map_file(address := new_memory())
        mr = MemoryRegion(link.receiver.card, address, SIZE)
        map_file(address)
        assert status_of_a_write(link, mr) == 0
        spoil(address)
        assert status_of_a_write(link, mr) == 7


@pytest.mark.inside
def test_thread_that_blocks_every_signal_survives_a_truncated_file():
    link = Link.open()
    source = FileMemory(link.sender.card, 8)
    link.post_receives(2)
    source.truncate()
    for function in "pthread_sigmask", "sigprocmask":
        c_call(function, int(signal.SIG_SETMASK), b"\xff" * 128, 0)
        link.sender.send(link.peer, source.local)
        assert (link.statuses(), findings()) == ([5], [("buffer-unmapped", "send")])
        assert signal.SIGTERM in signal.pthread_sigmask(signal.SIG_SETMASK, ())
