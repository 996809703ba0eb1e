"""docs/limits.md: what is within a limit works, what is past it is refused, and a full disk is a message."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from srdlab._control import lib

from srdlab.control import tap
from srdlab.hunt import plan
from srdlab.lab import Lab
from srdlab.scenarios.steps import check_delivery
from srdlab.spec import faults
from srdlab.util import tomlfile
from srdlab.util.errors import SrdlabError, UsageError
from support import ROOT, SRDLAB, TESTS, reported, srdlab, with_small_disk

RULE = '[[fault]]\nkind = "rnr"\nto = 1\nsize = "1G.."\n'
FULL = "No space left on device"
MAX_PROCESSES = 1024


def test_the_table_has_the_limits_that_are_enforced():
    rows = (line.split(" | ") for line in (ROOT / "docs/limits.md").read_text().splitlines() if line.startswith("| "))
    stated = {what[2:]: limit for what, limit, *_ in rows}
    enforced = {
        "Nodes": lib.SRDLAB_MAX_NODES,
        "Cards on a node": lib.SRDLAB_MAX_NICS,
        "Cards in a run": lib.SRDLAB_MAX_CARDS,
        "Accelerators on a node": lib.SRDLAB_MAX_ACCELS,
        "Processes with a card open at once": MAX_PROCESSES,
        "Faults in a run, removed ones included": lib.SRDLAB_MAX_FAULTS,
        "One fault's text": f"{lib.SRDLAB_MAX_SPEC - 1} bytes",
        "A fault file, profile or plan": f"{tomlfile.MAX_BYTES >> 20} MiB",
        "Steps in a plan or reproducer": plan.MAX_STEPS,
        "Nodes in a plan or reproducer": lib.HUNT_MAX_NODES,
    }
    assert {what: stated[what] for what in enforced} == {what: str(limit) for what, limit in enforced.items()}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--nodes 257", "--nodes: 257 is out of range; it must be from 1 to 256"),
        ("--nics 33", "--nics: 33 is out of range; it must be from 1 to 32"),
        ("--accel 17", "--accel: 17 is out of range; it must be from 0 to 16"),
        ("--nodes 205 --nics 5", "205 nodes of 5 cards are more than 1024 cards"),
        ("--trace t --trace-size 17G", "--trace-size: 18253611008 is out of range"),
        ("--fault rnr:op=" + "send+" * 50 + "read", "longer than 255 characters"),
        ("--faults /dev/zero", "/dev/zero is over 4 MiB, the limit for a fault file"),
        ("--device /dev/zero", "/dev/zero is over 4 MiB, the limit for a device profile"),
    ],
    ids=lambda text: text[:20],
)
def test_option_past_its_limit(words, message):
    done = srdlab("run", *words.split(), "--", "echo", "started")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_file_past_its_limit(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(tomlfile.MAX_BYTES + 1)
    with pytest.raises(UsageError, match=r"huge is over \d .iB, the limit for a "):
        plan.load(tmp_path / "huge")


def test_fault_file_at_both_of_its_limits_and_past_them(lab, tmp_path):
    path = tmp_path / "many.toml"
    path.write_text((RULE * lib.SRDLAB_MAX_FAULTS).ljust(tomlfile.MAX_BYTES, "#"))
    lab.configure(faults=faults.load(path))
    assert len(lab.fabric.faults()) == lib.SRDLAB_MAX_FAULTS
    with pytest.raises(SrdlabError, match="a run has room for 4096 faults in all"):
        lab.fault("rnr")
    path.write_text(RULE * (lib.SRDLAB_MAX_FAULTS + 1))
    with pytest.raises(UsageError, match=r"many\.toml:1: 4097 faults are more than the 4096"):
        faults.load(path)


@pytest.mark.slow
def test_the_last_card_of_the_largest_run_works(tmp_path):
    pingpong = ["fi_rdm_pingpong", "-pefa", "-fefa", "-drdmap82s0-rdm", "-I3", "-S64", "-E={port}"]
    sides = [*pingpong, ":::", SRDLAB, "on", 255, "--", *pingpong, "{server}"]
    done, report = reported(tmp_path, "pair", "--nodes", 256, "--nics", 4, "--", *sides, timeout=170)
    assert done.returncode == 0, done.stderr
    assert report["nodes"][255]["nics"][3]["counters"]["tx_pkts"] >= 3


def open_the_card_in_ever_more_processes():
    """Each child says whether it could, and stops: a thousand that ran would swamp a small machine."""
    answers, answer = os.pipe()
    for opened in range(2 * MAX_PROCESSES):
        if not os.fork():
            try:
                os.open("/dev/infiniband/uverbs0", os.O_RDWR)
                os.write(answer, b"y")
            except OSError:
                os.write(answer, b"n")
            os.kill(os.getpid(), signal.SIGSTOP)
            os._exit(0)
        if os.read(answers, 1) == b"n":
            print(f"{opened} could")
            return


@pytest.mark.slow
def test_one_process_too_many_is_told_why(lab, child):
    output = lab.run(child.command(open_the_card_in_ever_more_processes), timeout=170).output
    assert f"{MAX_PROCESSES} could" in output
    assert f"srdlab: a run has room for {MAX_PROCESSES} processes" in output


def fill(folder):
    with open(Path(folder, "ballast"), "wb", buffering=0) as file, pytest.raises(OSError, match=FULL):
        file.writelines(iter(lambda: bytes(2**20), None))


@pytest.mark.parametrize(("option", "what"), [("--trace", "trace"), ("--report", "report")])
def test_output_on_a_full_disk(option, what):
    done = srdlab("run", option, "/dev/full", "--", "true")
    assert done.returncode == 125
    assert f"cannot write the {what} to /dev/full: {FULL}" in done.stderr


def test_diagram_on_a_full_disk():
    done = srdlab("trace", "--svg", "/dev/full", TESTS / "data/trace-v1.pcapng")
    assert (done.returncode, done.stderr) == (125, f"srdlab: cannot write the diagram to /dev/full: {FULL}\n")


def test_run_folder_on_a_full_disk(tmp_path):
    script = 'TMPDIR=$0 "$1" run -- echo started; echo $?; ls -A "$0"'
    done = with_small_disk(tmp_path, "64k", "sh", "-c", script, tmp_path, SRDLAB)
    assert done.stdout == "125\n"
    assert f"cannot set up the run's folder: [Errno 28] {FULL}; TMPDIR" in done.stderr


def test_file_size_limit_is_named():
    done = subprocess.run(["prlimit", "--fsize=1000000", SRDLAB, "run", "true"], capture_output=True, timeout=60)
    assert done.returncode == 125
    assert b"see ulimit -v and -f" in done.stderr


def use_a_tap_on_a_full_disk(folder):
    first = tap.Tap(folder, 0, 0)
    fill(folder)
    assert [first.add_fault("no-p2p") for _ in range(4096)][-1] == 4096
    (folder / "second").mkdir()
    with pytest.raises(SrdlabError, match=FULL):
        tap.Tap(folder / "second", 0, 0)


def test_tap_has_its_room_from_the_start(child, tmp_path):
    (folder := tmp_path / "small").mkdir()
    done = with_small_disk(folder, "40m", *child.command(use_a_tap_on_a_full_disk, folder))
    assert done.returncode == 0, done.stderr


def exchange_within_a_node(filled, by_shm):
    """Prints which way the data went."""
    lab = Lab(provider="srd", env={"FI_SRD_SEND_BY_SHM": by_shm})
    try:
        if filled == "at the start":
            fill("/dev/shm")
        first, second = lab.endpoint(0), lab.endpoint(0)
        if filled == "with the domain open":
            fill("/dev/shm")
            first = first.sibling()
        if filled == "before they meet":
            fill("/dev/shm")
        lab.connect(first, second)
        if filled == "after they met":
            fill("/dev/shm")
        lab.reset_counts()
        for size in [4000] * 8 + [2**20]:
            check_delivery(lab, first, second, size)
        print("card" if lab.counters(0)["rx_bytes"] else "shm" if first.stats["shm.sent"] else "local")
        lab.finish()
    finally:
        lab.close()


@pytest.mark.parametrize(
    ("filled", "by_shm", "way"),
    [
        ("at the start", 0, "local"),
        ("with the domain open", 1, "local"),
        ("before they meet", 1, "local"),
        ("after they met", 1, "shm"),
    ],
)
def test_model_and_srd_outlive_a_full_dev_shm(child, filled, by_shm, way):
    room = f"{16 * (os.cpu_count() + 3)}m"  # below 16 MiB for each core, shm hides itself
    done = with_small_disk("/dev/shm", room, *child.command(exchange_within_a_node, filled, by_shm))
    assert (done.returncode, done.stdout.strip()) == (0, way), done.stderr
