"""The soak: processes exchange checked data while endpoints open and close, and are killed at random moments.

programs/soak_member.c notices wrong data and hangs. This notices growth: in the two members that are never killed, in
the model's fabric and in /dev/shm. SOAK_SECONDS sets its length.
"""

import ctypes
import mmap
import os
import random
import re
import signal
import stat
import subprocess
import time
from contextlib import suppress
from ipaddress import IPv6Address
from pathlib import Path
from statistics import median

import pytest

from support import ROOT, build, eventually, runtime

SECONDS = float(os.environ.get("SOAK_SECONDS", 40))
SEATS = 6
STEADY, RESTLESS = 0, 1  # neither is killed, and the first keeps its endpoint too
LIFE_MS = 1000
MEAN_SECONDS_BETWEEN_KILLS = 0.7
MIN_SAMPLES = 40
PATIENCE_SECONDS = 40
K, M = 1 << 10, 1 << 20
TUNABLES = {
    "INTER_MAX_MEDIUM_MESSAGE_SIZE": 32 * K,
    "INTER_MIN_READ_MESSAGE_SIZE": 128 * K,
    "PEER_PROBE_INTERVAL": 50,
    "RX_SIZE": 64,  # for RNR, and so that every buffer is soon in use
}
# How far a median may rise from the second quarter of the soak to the last.
ALLOWED_GROWTH = {"heap": 3 * M, "descriptors": 2, "mappings": 12, "fabric": 8 * M, "shm files": 10}
TOTALS = ("kills", "opened", "verified", "verified_by_shm", "failed")


class Seat(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("kills", "rounds", *TOTALS[1:], "epoch", "kills_at_birth")),
        ("card", ctypes.c_uint8 * 48),
    )


def stacks_of(process):
    command = ["gdb", "--batch", "--pid", str(process.pid), "-ex", "thread apply all backtrace"]
    return subprocess.run(command, capture_output=True, text=True, timeout=100).stdout


class Soak:
    def __init__(self, lab, folder, manner, deadly_signal):
        self.deadly_signal = deadly_signal
        self.lab, self.manner, self.path = lab, manner, folder / "board"
        self.program = build("soak_member", folder, "-O2", f"-I{ROOT}/prov/include", "-lfabric")
        self.path.write_bytes(bytes(ctypes.sizeof(Seat) * SEATS))
        with self.path.open("r+b") as file:
            self.board = (Seat * SEATS).from_buffer(mmap.mmap(file.fileno(), 0))
        self.random = random.Random(lab.testbed.seed)
        self.files_left = 0
        self.members = [self.start(seat) for seat in range(SEATS)]
        self.last_rounds = [(0, time.monotonic())] * SEATS

    def start(self, seat):
        words = seat, self.board[seat].kills, self.random.getrandbits(31), 0 if seat == STEADY else LIFE_MS
        return self.lab.start([self.program, self.path, *words, self.manner], node=seat % self.lab.testbed.nodes)

    def kill_one(self):
        seat = self.random.randrange(RESTLESS + 1, SEATS)
        self.board[seat].kills += 1
        self.members[seat].send_signal(self.deadly_signal)
        assert self.members[seat].wait(PATIENCE_SECONDS) == 128 + self.deadly_signal
        self.members[seat].close()
        self.members[seat] = self.start(seat)

    def check_lives(self):
        for seat, member in enumerate(self.members):
            assert member.status is None, f"seat {seat} has ended; the first line of the standard error says why"
            rounds, since = self.last_rounds[seat]
            if self.board[seat].rounds != rounds:
                self.last_rounds[seat] = self.board[seat].rounds, time.monotonic()
            else:
                assert time.monotonic() - since < PATIENCE_SECONDS, f"seat {seat} is stuck:\n{stacks_of(member)}"

    def shm_in_use(self):
        """Also removes what the killed have left, as a launcher would. A deleted file takes room while it is mapped."""
        files = list(Path("/dev/shm").glob(f"{IPv6Address(self.lab.card().gid)}_*"))
        maps = "".join(Path(f"/proc/{member.pid}/maps").read_text() for member in self.members)
        mapped = set(map(Path, re.findall(r"/dev/shm/\S+", maps)))
        for path in set(files) - mapped:
            with suppress(FileNotFoundError):
                path.unlink()
                self.files_left += 1
        return len(mapped)

    def takes_new_neighbours(self):
        qkey = int.from_bytes(bytes(self.board[STEADY].card)[20:24], "little")
        files = Path("/dev/shm").glob(f"{IPv6Address(self.lab.card().gid)}_*_{qkey:08x}_*")
        return not any(path.stat().st_mode & stat.S_ISVTX for path in files)

    def go_on(self):
        time.sleep(self.random.uniform(0, 2 * MEAN_SECONDS_BETWEEN_KILLS))
        self.check_lives()
        sample = self.measure()
        self.kill_one()
        return sample

    def measure(self):
        sample = {("fabric", "all"): os.stat(self.lab.fabric.path).st_blocks * 512}
        sample["shm files", "all"] = self.shm_in_use()
        for name, seat in ("steady", STEADY), ("restless", RESTLESS):
            folder = Path(f"/proc/{self.members[seat].pid}")
            sample["heap", name] = int((folder / "status").read_text().split("RssAnon:")[1].split()[0]) * K
            sample["descriptors", name] = len(os.listdir(folder / "fd"))
            sample["mappings", name] = (folder / "maps").read_text().count("\n")
        return sample

    def finish(self):
        eventually(lambda: all(seat.epoch % 2 and seat.kills == seat.kills_at_birth for seat in self.board))
        for member in self.members:
            member.send_signal(signal.SIGTERM)
        assert [member.wait(PATIENCE_SECONDS) for member in self.members] == [0] * SEATS
        return {name: sum(getattr(seat, name) for seat in self.board) for name in TOTALS}


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 300)
@pytest.mark.parametrize(
    ("shm", "libfabric", "manner"),
    [
        pytest.param(False, None, "abrupt", id="card"),
        # These two keep within the limits of libfabric's shm that docs/provider.md gives.
        pytest.param(True, None, "small", id="shm"),
        pytest.param(True, "libfabric-2.6", "patient", id="shm-2.6", marks=pytest.mark.versions),
    ],
)
def test_soak(lab, tmp_path, shm, libfabric, manner):
    env = {f"FI_SRD_{name}": value for name, value in (TUNABLES | {"ENABLE_SHM_TRANSFER": int(shm)}).items()}
    lab.configure(nodes=1 if shm else 3, env=env, libfabric=libfabric and runtime(libfabric))
    soak, samples = Soak(lab, tmp_path, manner, signal.SIGUSR1 if shm else signal.SIGKILL), []
    # An endpoint keeps the files of neighbours that have left, up to a limit.
    while shm and soak.takes_new_neighbours():
        assert soak.go_on()["shm files", "all"] < 80
    end = time.monotonic() + SECONDS
    while time.monotonic() < end or len(samples) < MIN_SAMPLES:
        samples.append(soak.go_on())
    totals = soak.finish()

    quarter = len(samples) // 4
    early, late = (
        {key: median(sample[key] for sample in part) for key in samples[0]}
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    print(
        totals,
        *(f"{what}, {whose}: {early[what, whose]:.0f} to {late[what, whose]:.0f}" for what, whose in early),
        sep="\n",
    )
    assert all(totals[name] for name in ("kills", "verified", "failed"))
    assert totals["opened"] > totals["kills"] + SEATS
    assert soak.files_left <= totals["kills"]
    assert bool(totals["verified_by_shm"]) == shm
    assert [key for key in early if late[key] - early[key] > ALLOWED_GROWTH[key[0]]] == []
