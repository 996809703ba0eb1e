"""`srdlab hunt` from outside: determinism, findings and their reproducers, stored plans, and srd under it."""

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import manual
from srdlab.control.trace import reader
from srdlab.hunt import draw, known, plan
from srdlab.hunt.checker import judge
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.runner import play
from srdlab.targets.model import aslr
from support import SRDLAB, TESTS, eventually, runtime, srdlab

slow, versions = pytest.mark.slow, pytest.mark.versions


def prefix(release):
    return "" if release == "2.1" else str(runtime("debian" if release == "1.17" else f"libfabric-{release}"))


@pytest.mark.parametrize(
    ("provider", "release"),
    [("srd", "2.1"), ("efa", "2.1"), ("srd,efa", "2.1"), pytest.param("efa", "2.6", marks=[slow, versions])],
)
def test_one_seed_gives_one_trace(tmp_path, provider, release):
    with aslr.disabled() as are_fixed:
        if "efa" in provider and not are_fixed:
            pytest.skip("needs personality(ADDR_NO_RANDOMIZE), since upstream's packets hold stale pointers")
    choice, traces = ProviderChoice(provider, prefix(release)), {}
    for seed in (3, 13, 18, 19):
        for attempt in "ab":
            play(draw.draw(seed), choice, tmp_path / attempt)
        traces[seed] = (tmp_path / "a").read_bytes()
        assert traces[seed] == (tmp_path / "b").read_bytes()
        assert any(event.kind == reader.Kind.PACKET for event in reader.read(tmp_path / "a").events)
    assert len(set(traces.values())) == len(traces)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seeds", [300, pytest.param(10000, marks=pytest.mark.hours)])
def test_srd_passes(tmp_path, seeds):
    done = srdlab("hunt", "--provider", "srd", "--seeds", seeds, cwd=tmp_path, timeout=1100)
    assert (done.returncode, f"{seeds} passed" in done.stdout) == (0, True), done.stdout[-6000:]
    assert re.findall(r"never: (\S+)", done.stdout)[:2] == ["none", "none"]
    # The share of a few hundred seeds varies by a point or so.
    assert float(re.search(r"fully checked: ([\d.]+)%", done.stdout)[1]) >= (95 if seeds >= 10000 else 93)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", known.BUGS)
def test_srd_has_none_of_the_known_bugs(name):
    loaded = plan.load(name)
    record = play(loaded, ProviderChoice("srd"))
    assert judge(record) is None
    assert len(record.fired) == sum(step.do == "fault" for step in loaded.steps)


@slow
@versions
@pytest.mark.parametrize("name", [name for name, bug in known.BUGS.items() if bug.release != known.UNRELEASED])
def test_known_bug_is_in_its_release_and_not_in_the_fixed_one(name):
    bug, loaded = known.BUGS[name], plan.load(name)
    record = play(loaded, ProviderChoice("efa", prefix(bug.release)))
    if "{}.{}".format(*record.drivers[0].version) != bug.release:
        pytest.skip(f"needs libfabric {bug.release}, which only Debian 12 has")
    assert judge(record).what == bug.finding
    assert not bug.fixed_in or judge(play(loaded, ProviderChoice("efa", prefix(bug.fixed_in)))) is None


def test_every_known_bug_has_a_plan_and_every_word_is_in_the_manual():
    assert {path.stem for path in plan.KNOWN_BUGS.iterdir()} == set(known.BUGS)
    pages = manual.page("formats.md") + manual.page("upstream-bugs.md")
    words = {*known.BUGS, *plan.ACTIONS, *plan.Step.__dataclass_fields__, *plan.Plan.__dataclass_fields__}
    assert [word for word in words if f"`{word}`" not in pages] == []
    assert set(re.findall(r"^(\S+)", srdlab("list", "features").stdout, re.MULTILINE)) == set(draw.FEATURES)


def test_finding_is_shrunk_and_can_be_replayed_in_three_ways(tmp_path):
    """Upstream 2.1 reports a send to a dead peer once for each packet."""
    others = ",".join(draw.FEATURES.keys() - {"death"})
    seed = next(seed for seed in range(300) if _finding(seed, others) == "a send ends twice")
    done = srdlab("hunt", "--seed", seed, "--without", others, "--out", "some folder", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert "FINDING  efa: a send ends twice, after a peer's death" in done.stdout
    assert "[status 9 (bad-dest-qp)]" in done.stdout
    assert done.stdout.count("{ id = ") <= 4

    replay, whole = (shlex.split(line)[1:] for line in re.findall(r"(?:replay|whole seed): +(.*)", done.stdout))
    for words in (replay, [*whole, "--no-shrink", "--out", "other"]):
        again = srdlab(*words, cwd=tmp_path)
        assert (again.returncode, "a send ends twice" in again.stdout) == (1, True)
    test = [sys.executable, "-m", "pytest", re.search(r"as a test: +(.*)", done.stdout)[1]]
    for options, status in (([], 1), (["--srdlab-provider=srd"], 0)):
        ran = subprocess.run([*test, *options], cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert (ran.returncode, "a send ends twice" in ran.stdout) == (status, bool(status)), ran.stdout

    (tmp_path / replay[-1]).unlink()
    (tmp_path / replay[-1]).symlink_to("/dev/full")
    again = srdlab(*whole, "--out", "some folder", cwd=tmp_path)
    assert (again.returncode, "{ id = " in again.stdout, "whole seed:" in again.stdout) == (1, True, True)
    assert "cannot write the reproducer to some folder: No space left on device" in again.stderr


def _finding(seed, without):
    drawn = draw.draw(seed, without.split(","))
    return (
        any(step.do == "die" for step in drawn.steps) and (found := judge(play(drawn, ProviderChoice()))) and found.what
    )


def test_seeds_run_as_tests_under_xdist(tmp_path):
    command = [sys.executable, "-m", "pytest", "--pyargs", "srdlab.hunt", "-n2", "--srdlab-seeds=27"]
    done = subprocess.run(
        [*command, "--srdlab-provider=srd"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert "2 passed" in done.stdout, done.stdout


def test_drawn_plans_can_be_stored(tmp_path):
    for seed in range(150):
        drawn = draw.draw(seed, one_node=seed % 3 == 0)
        (tmp_path / "plan.toml").write_text(drawn.as_toml())
        assert plan.load(tmp_path / "plan.toml") == drawn


def test_plan_of_version_1_opens():
    loaded = plan.load(TESTS / "data/plan-v1.toml")
    assert {step.do for step in loaded.steps} == set(plan.ACTIONS) - {"count"}
    assert (loaded.nodes, loaded.device, loaded.event_queue, loaded.steps[1].size) == (3, "p5,c5n", False, 20480)
    assert judge(play(loaded, ProviderChoice("srd"))) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "reads up to 1"),
        ("", "a plan needs a list"),
        ("stpes = []", "did you mean 'steps'"),
        ("steps = [3]", "entry 1 of steps: it is not a table"),
        ('steps = [{ id = 1, node = 0, do = "sned" }]', "did you mean 'send'"),
        ('steps = [{ id = 1, node = 0, do = "send" }]', "it needs 'peer'"),
        ('steps = [{ id = 1, node = 0, do = "send", peer = 2 }]', "there is no node 2"),
        ('steps = [{ id = 1, node = 0, do = "read", peer = 1, tag = 1 }]', "unknown key of a read step 'tag'"),
        ('steps = [{ id = 1, node = 0, do = "add", peer = 1, size = 3 }]', "a multiple of 8"),
        ('steps = [{ id = 1, node = 0, do = "wait", of = 7 }]', "cannot refer to step 7"),
        ('steps = [{ id = 1, node = 0, do = "fault", spec = "rnr:to=5" }]', "there is no node 5"),
        ('steps = [{ id = 1, node = 0, do = "die" }, { id = 1, node = 1, do = "die" }]', "two steps have the id 1"),
        ('steps = [{ id = 1, node = 0, do = "fault", spec = "drop" }]', "a plan can have these faults"),
        ('steps = [{ id = 1, node = 0, do = "recv" }, { id = 2, node = 1, do = "wait", of = 1 }]', "another node's"),
        ('tunables = ["RX_SIZE"]', "not of the form [NODE:]NAME=VALUE"),
        ('device = "p9"\nsteps = [{ id = 1, node = 0, do = "die" }]', "unknown device profile 'p9'"),
        ('path = "direct"\nsteps = [{ id = 1, node = 0, do = "recv", tag = 1 }]', "the direct path"),
    ],
)
def test_bad_plan_is_explained(tmp_path, text, message):
    (tmp_path / "plan.toml").write_text(text)
    with pytest.raises(ValueError, match=f"plan.toml:.*{re.escape(message)}"):
        plan.load(tmp_path / "plan.toml")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--without", "deth"], 2, "did you mean 'death'?"),
        (["--seed", ""], 2, "--seed is empty"),
        (["--seeds", "0"], 2, "--seeds"),
        (["--seed", "1", "--seeds", "2"], 2, "not allowed with"),
        (["--libfabric", "/no/such"], 2, "there is no libfabric.so.1"),
        (["--out", "/dev/null/x"], 2, "not a folder"),
        (["--provider", "nope"], 125, "offers no rdm endpoint of a provider 'nope'"),
    ],
)
def test_refusals(words, status, message):
    done = srdlab("hunt", *words)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_an_ended_hunt(tmp_path, number):
    def family():
        found = []
        for environ in Path("/proc").glob("[0-9]*/environ"):
            try:
                found += [environ] * (f"TMPDIR={tmp_path}".encode() in environ.read_bytes())
            except OSError:
                continue
        return found

    command = [
        "env",
        "--default-signal=INT",
        f"TMPDIR={tmp_path}",
        SRDLAB,
        "hunt",
        "--provider",
        "srd",
        "--time",
        "150",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as hunt:
        try:
            eventually(lambda: list(tmp_path.glob("*/1")), timeout=60)
        finally:
            hunt.send_signal(number)
        output = hunt.communicate(timeout=30)[0]
    assert (hunt.returncode, "seed" in output) == ((130, True) if number == signal.SIGINT else (-number, False))
    eventually(lambda: not family())
    eventually(lambda: not list(tmp_path.iterdir()))
