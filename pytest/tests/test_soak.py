"""The soak: processes exchange checked data on srd's default settings, while they close, stop and die at any moment.

programs/soak_member.c notices wrong data, lost messages and hangs. This notices members that are held up by one that is
stopped or dead, and growth: in the two members that are never killed, in the model's fabric and in /dev/shm.
SOAK_SECONDS sets its length.

Four processes on one node and two on another inject, send, read and write up to 4 MiB. Five reopen their endpoints
about once a second, with operations under way. One at a time gets SIGSTOP, sometimes for over 11 seconds, or SIGKILL. A
timer in the process raises the signal, so that it often comes inside libfabric. The soak fails on:

- Wrong data. Buffers are overwritten as soon as srd gives them back, and an MR's memory once the MR is closed.
- A lost message. Only the last messages of an endpoint that has gone may be missing, and closing drops no inject.
- A hang: an operation takes 30 seconds, not counting the time for which its peer is stopped.
- An error with a peer that is alive, even if stopped.
- Holding up others. After each signal, all other pairs must exchange messages of all sizes before the process is
  continued or replaced. After some stops they must also close and reopen.
- Growth of heap, descriptors, mappings, the fabric or /dev/shm, between the medians of the second and last quarters.
  Some is allowed, since srd's table of 4096 removed peers and the model's MR table fill slowly.
- Proving nothing: no kill or no stop came inside libfabric, or a default protocol did not run, within a node or on the
  cards.
"""

import ctypes
import mmap
import os
import random
import subprocess
import time
from collections import Counter
from ipaddress import IPv6Address
from itertools import permutations, product
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM
from statistics import median

import pytest

from srd_support import address_sanitizer
from support import ROOT, build

SECONDS = float(os.environ.get("SOAK_SECONDS", 40))
NODES = (0, 0, 0, 0, 1, 1)  # of each seat
SEATS, LANES = len(NODES), 4
STEADY, RESTLESS = 0, 1  # neither is killed, and the first keeps its endpoint too
LIFE_MS = 1000
MEAN_SECONDS_BETWEEN_SIGNALS = 0.4
LONG_STOP_SECONDS = 11  # two of srd's intervals between probes
MIN_SAMPLES = 24
PATIENCE_SECONDS = 60
# Each lane has one transmit at a time, so this many messages show that transmits complete too.
MESSAGES_THAT_SHOW_PROGRESS = 3
K, M = 1 << 10, 1 << 20
PROTOCOLS = [f"{kind}_TAGRTM" for kind in ("EAGER", "MEDIUM", "LONGCTS", "LONGREAD", "DC_EAGER")]
NEWER = ROOT / ".deps/libfabric-2.6/lib"
STATS = ("data_path_direct", "local.sent", "local.copies", *(f"received.{name}" for name in PROTOCOLS))
# How far a median may rise from the second quarter of the soak to the last.
ALLOWED_GROWTH = {"heap": 3 * M, "descriptors": 4, "mappings": 12, "fabric": 8 * M, "shm files": 2}


class Seat(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("signal", "signal_at_close", "is_stopped", "keeps_endpoint")),  # ours
        *((name, ctypes.c_uint64) for name in ("is_doomed", "is_in_call", "rounds", "opened", "verified", "failed")),
        ("heap_when_closed", ctypes.c_uint64),
        ("epoch", ctypes.c_uint64),
        ("received", ctypes.c_uint64 * LANES * SEATS),
        ("stats", ctypes.c_uint64 * 16),
        ("card", ctypes.c_uint8 * 48),
    )


def stacks_of(process):
    command = ["gdb", "--batch", "--pid", str(process.pid), "-ex", "thread apply all backtrace"]
    return subprocess.run(command, capture_output=True, text=True, timeout=100).stdout


def is_stopped(process):
    stats = [path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/stat")]
    return all(stat.rpartition(")")[2].split()[0] == "T" for stat in stats)


def checking_leaks(folder):
    """libfabric 2.1 never frees its efa provider's fi_info, so what libfabric itself allocates is excused."""
    (folder / "excused").write_text("leak:libfabric.so\n")
    options = {"ASAN_OPTIONS": "malloc_context_size=2", "LSAN_OPTIONS": f"suppressions={folder / 'excused'}"}
    return address_sanitizer() | options


class Soak:
    def __init__(self, lab, folder):
        self.lab, self.path = lab, folder / "board"
        self.program = build("soak_member", folder, "-O2", f"-I{ROOT}/prov/include", "-lfabric")
        self.path.write_bytes(bytes(ctypes.sizeof(Seat) * SEATS))
        with self.path.open("r+b") as file:
            self.board = (Seat * SEATS).from_buffer(mmap.mmap(file.fileno(), 0))
        self.random = random.Random(lab.testbed.seed)
        self.counts, self.samples = Counter(), []
        self.members = [self.start(seat) for seat in range(SEATS)]

    def start(self, seat):
        words = seat, self.random.getrandbits(31), 0 if seat == STEADY else LIFE_MS
        # Every other seat has the rdma-core with which srd drives the rings, if that is installed.
        env = {"LD_LIBRARY_PATH": NEWER} if seat % 2 == 0 and NEWER.exists() else {}
        return self.lab.start([self.program, self.path, *words, *STATS], node=NODES[seat], env=env)

    def wait_until_none(self, what, lacking, victim=None):
        """Waits until lacking() gives no more, while every member but the victim stays alive."""
        deadline, rounds = time.monotonic() + PATIENCE_SECONDS, [seat.rounds for seat in self.board]
        others = [seat for seat in range(SEATS) if seat != victim]
        while left := lacking():
            for seat in others:
                assert self.members[seat].status is None, f"seat {seat} has ended; its standard error says why"
            if time.monotonic() > deadline:
                stuck = [seat for seat in others if self.board[seat].rounds - rounds[seat] < 1000]
                stacks = "".join(f"\nseat {seat} is stuck:\n{stacks_of(self.members[seat])}" for seat in stuck)
                pytest.fail(f"{what}: {left}{stacks}")
            time.sleep(0.005)

    def others_go_on(self, victim, state):
        """They keep their endpoints meanwhile, since closing one would also end whatever the victim holds up."""
        pairs = permutations(set(range(SEATS)) - {victim}, 2)
        before = {(to, by, lane): self.board[to].received[by][lane] for (to, by), lane in product(pairs, range(LANES))}

        def held_up():
            return [
                (to, by, lane)
                for (to, by, lane), count in before.items()
                if self.board[to].received[by][lane] < count + MESSAGES_THAT_SHOW_PROGRESS
            ]

        for seat in self.board:
            seat.keeps_endpoint = True
        self.wait_until_none(f"while seat {victim} is {state}, nothing goes (to, from, lane)", held_up, victim)
        self.samples.append(self.measure())
        for seat in self.board:
            seat.keeps_endpoint = False

    def others_reopen(self, victim):
        before = {seat: self.board[seat].opened for seat in range(SEATS) if seat not in (victim, STEADY)}
        self.wait_until_none(
            f"while seat {victim} is stopped, these cannot close and open",
            lambda: [seat for seat, opened in before.items() if self.board[seat].opened == opened],
        )

    def signal(self, seat, number, has_come):
        """The member sets a timer, before a round of operations or before closing its endpoint."""
        self.board[seat].signal_at_close = seat != STEADY and self.random.random() < 0.25
        self.board[seat].signal = number
        member = self.members[seat]
        self.wait_until_none(
            f"no {number.name} comes", lambda: [seat] * (member.status is None and not has_come(member)), seat
        )
        self.counts[number.name] += 1
        self.counts[f"{number.name} inside libfabric"] += self.board[seat].is_in_call

    def replace(self, seat):
        assert self.members[seat].wait(PATIENCE_SECONDS) == 128 + SIGKILL, f"seat {seat} has ended by itself"
        self.others_go_on(seat, "dead")
        self.members[seat].close()
        self.members[seat] = self.start(seat)

    def kill_one(self):
        seat = self.random.randrange(RESTLESS + 1, SEATS)
        self.signal(seat, SIGKILL, lambda _: False)
        self.replace(seat)

    def stop_one(self, seat, seconds):
        member = self.members[seat]
        self.signal(seat, SIGSTOP, is_stopped)
        self.board[seat].is_stopped = True
        time.sleep(seconds)
        self.others_go_on(seat, "stopped")
        if seconds or self.random.random() < 0.25:
            self.others_reopen(seat)
        is_killed = seat > RESTLESS and self.random.random() < 0.25
        self.board[seat].is_doomed, self.board[seat].is_stopped = is_killed, False
        member.send_signal(SIGKILL if is_killed else SIGCONT)
        if is_killed:
            self.replace(seat)

    def go_on(self):
        time.sleep(self.random.uniform(0, 2 * MEAN_SECONDS_BETWEEN_SIGNALS))
        if self.random.random() < 0.5:
            self.kill_one()
        else:
            self.stop_one(self.random.randrange(SEATS), LONG_STOP_SECONDS * (self.random.random() < 0.03))

    def shm_files(self):
        gids = {IPv6Address(self.lab.fabric.card(node).gid) for node in NODES}
        return [path for gid in gids for path in Path("/dev/shm").glob(f"*{gid}*")]

    def measure(self):
        sample = {("fabric", "all"): os.stat(self.lab.fabric.path).st_blocks * 512}
        sample["shm files", "all"] = len(self.shm_files())
        status = Path(f"/proc/{self.members[STEADY].pid}/status").read_text()
        sample["heap", "steady"] = int(status.split("RssAnon:")[1].split()[0]) * K
        sample["heap", "restless"] = self.board[RESTLESS].heap_when_closed
        for name, seat in ("steady", STEADY), ("restless", RESTLESS):
            folder = Path(f"/proc/{self.members[seat].pid}")
            sample["descriptors", name] = len(os.listdir(folder / "fd"))
            sample["mappings", name] = (folder / "maps").read_text().count("\n")
        return sample

    def finish(self):
        self.others_go_on(None, "awaited")
        for member in self.members:
            member.send_signal(SIGTERM)
        assert [member.wait(PATIENCE_SECONDS) for member in self.members] == [0] * SEATS
        for seat in self.board:
            self.counts.update({name: getattr(seat, name) for name in ("opened", "verified", "failed")})
            self.counts.update(dict(zip(STATS, seat.stats, strict=False)))


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 600)
@pytest.mark.parametrize("is_sanitized", [False, True], ids=["plain", "address-sanitizer"])
def test_soak(lab, tmp_path, capfd, is_sanitized):
    lab.configure(nodes=len(set(NODES)), env=checking_leaks(tmp_path) if is_sanitized else {})
    soak = Soak(lab, tmp_path)
    soak.others_go_on(None, "awaited")
    assert ("build/sanitized" in Path(f"/proc/{soak.members[STEADY].pid}/maps").read_text()) == is_sanitized
    # Long stops fill the steady member's pools: its own, one on its node, and one on the other node.
    for seat in STEADY, RESTLESS, SEATS - 1:
        soak.stop_one(seat, LONG_STOP_SECONDS)
    end, samples = time.monotonic() + SECONDS, soak.samples
    samples.clear()
    signals = ("SIGKILL inside libfabric", "SIGSTOP inside libfabric")
    while time.monotonic() < end or len(samples) < MIN_SAMPLES or not all(soak.counts[name] for name in signals):
        soak.go_on()
    soak.finish()
    assert "an inject has failed" not in "".join(capfd.readouterr())

    counts, by_card, quarter = soak.counts, lab.fabric.packets(), len(samples) // 4
    early, late = (
        {key: median(sample[key] for sample in part) for key in samples[0]}
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    print(
        *(f"{name}: {count}" for name, count in counts.items()),
        *(f"{name} by the cards: {by_card[name]}" for name in PROTOCOLS),
        *(f"{what}, {whose}: {early[what, whose]:.0f} to {late[what, whose]:.0f}" for what, whose in early),
        sep="\n",
    )
    assert counts["failed"]
    assert counts["opened"] > counts["SIGKILL"] + SEATS
    # ASan keeps freed memory in quarantine, and checks for leaks itself when a member exits.
    grown = {what for what, whose in early if late[what, whose] - early[what, whose] > ALLOWED_GROWTH[what]}
    assert grown <= ({"heap", "mappings"} if is_sanitized else set())
    assert [name for name in PROTOCOLS if not by_card[name]] == []
    # What the cards did not carry went within a node. There, one copy takes the place of long CTS.
    assert {name for name in PROTOCOLS if counts[f"received.{name}"] <= by_card[name]} <= {"LONGCTS_TAGRTM"}
    assert all(seat.stats[STATS.index("local.sent")] for seat in soak.board)
    assert counts["local.copies"]
    on_rings = [bool(seat.stats[STATS.index("data_path_direct")]) for seat in soak.board]
    assert on_rings == [NEWER.exists(), False] * (SEATS // 2)
