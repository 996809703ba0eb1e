"""`srdlab hunt --one-node`: srd's local transport under it, and that it is as strict and as repeatable as any hunt."""

import errno
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import pytest

from srdlab.hunt import draw, known, plan, reproducer
from srdlab.hunt.checker import judge
from srdlab.hunt.enums import Kind, Phase
from srdlab.hunt.history import Finding
from srdlab.hunt.plan import Plan, Step
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.runner import play
from support import srdlab

SRD = ProviderChoice("srd")
SEND, RECEIVE = Step(1, 0, "send", 1, size=2**21), Step(2, 1, "recv", size=2**21)


def summary(done):
    return " ".join(done.stdout.split())


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seeds", [200, pytest.param(10000, marks=pytest.mark.hours)])
def test_srd_passes(tmp_path, seeds):
    done = srdlab("hunt", "--provider", "srd", "--one-node", "--seeds", seeds, cwd=tmp_path, timeout=1100)
    assert (done.returncode, f"{seeds} passed" in done.stdout) == (0, True), done.stdout[-6000:]
    pattern = r"local transport carried (\d+) packets and made (\d+) copies, in (\d+) of .* loopback carried (\d+)"
    packets, copies, runs, by_card = map(int, re.search(pattern, summary(done)).groups())
    assert copies
    assert runs > 0.9 * seeds
    assert packets > 10 * by_card
    assert all(f" {name}=" in done.stdout for name in ("LONGREAD_MSGRTM", "LONGCTS_MSGRTM", "READ_NACK", "PEER_ERROR"))


@pytest.mark.slow
@pytest.mark.parametrize("name", known.BUGS)
def test_srd_has_none_of_the_known_bugs(name):
    assert judge(play(replace(plan.load(name), one_node=True), SRD)) is None


def _outcomes(seeds):
    records = [play(draw.draw(seed, one_node=True), SRD) for seed in seeds]
    return [(record.events, record.stats, record.packets) for record in records]


def test_one_seed_gives_one_run_beside_others_of_that_seed():
    deadly = [seed for seed in range(100) if any(step.do == "die" for step in draw.draw(seed, one_node=True).steps)]
    seeds = [*deadly[:4], *range(4)]
    with ProcessPoolExecutor(3, get_context("fork")) as pool:
        together = list(pool.map(_outcomes, [seeds] * 3))
    assert together == [_outcomes(seeds)] * 3
    assert all(stats["local.received"] for _, stats, _ in together[0])


@pytest.mark.parametrize("remote_copies", [True, False])
def test_long_local_transfer_is_no_hang(remote_copies):
    steps = replace(SEND, size=2**23), replace(RECEIVE, size=2**23)
    record = play(Plan(one_node=True, remote_copies=remote_copies, tunables=("TX_MIN_CREDITS=2",), steps=steps), SRD)
    ends = [event.phase for event in record.events if event.kind == Kind.COMPLETED and event.step in steps]
    assert (judge(record), ends, record.packets) == (None, [Phase.FAULTY] * 2, {})
    assert record.stats["local.copies"] == remote_copies


def test_fault_on_the_loopback_excuses_nothing():
    steps = Step(3, 0, "fault", spec="error:status=unresponsive"), Step(4, 0, "read", 1, size=8), SEND, RECEIVE
    true = play(Plan(one_node=True, steps=steps), SRD)
    assert (judge(true), true.fired) == (None, [])
    events = [
        event._replace(error=errno.EIO) if (event.kind, event.step) == (Kind.COMPLETED, SEND) else event
        for event in true.events
    ]
    assert judge(replace(true, events=events)).what == "a send fails with EIO"


@pytest.mark.parametrize("words", [["efa"], ["srd,efa"], ["srd", "--env", "FI_SRD_ENABLE_SHM_TRANSFER=0"]], ids=str)
def test_summary_says_that_no_local_transport_was_tested(tmp_path, words):
    (tmp_path / "plan.toml").write_text(Plan(steps=(SEND, RECEIVE)).as_toml())
    done = srdlab("hunt", "--one-node", "--plan", tmp_path / "plan.toml", "--provider", *words)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"no local transport was tested; the card's loopback carried everything, [1-9]", summary(done))


def test_reproducer_stays_on_one_node(tmp_path):
    stored = Plan(one_node=True, remote_copies=False, steps=(SEND, RECEIVE))
    plan_file, _ = reproducer.write(tmp_path, Finding("srd", "nothing", ""), stored, SRD)
    assert plan.load(plan_file) == stored
    assert "the local transport carried" in summary(srdlab("hunt", "--provider", "srd", "--plan", plan_file))


@pytest.mark.parametrize(("is_on", "outcome"), [(1, "1 passed"), (0, "no local transport was tested")])
def test_seeds_run_as_tests(tmp_path, is_on, outcome):
    options = ["one-node", "provider=srd", "seeds=3", f"env=FI_SRD_ENABLE_SHM_TRANSFER={is_on}"]
    command = [sys.executable, "-m", "pytest", "--pyargs", "srdlab.hunt", *(f"--srdlab-{each}" for each in options)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, outcome in done.stdout) == (1 - is_on, True), done.stdout + done.stderr
