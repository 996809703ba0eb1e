"""`srdlab hunt` as a gate: a build against its base, known bugs by their cause, --json, and bisection."""

import json
import os
import re
import signal
import subprocess
import time
from dataclasses import replace

import pytest

from srdlab.hunt import draw, gate, known, labels, plan, reproducer
from srdlab.hunt.causes import CAUSES
from srdlab.hunt.coverage import Coverage
from srdlab.hunt.history import Finding
from srdlab.hunt.job import Job, Outcome
from srdlab.hunt.plan import Plan, Step
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.results import Results
from srdlab.hunt.search import Verdict
from srdlab.util import installation
from srdlab.util.errors import SrdlabError
from support import SRDLAB, build, eventually, runtime, srdlab

slow, versions = pytest.mark.slow, pytest.mark.versions
BASE = installation.stack_prefixes()[0]
SWAP = Plan(steps=(Step(1, 0, "swap", 1, size=8),))
CRASH = "efa: SIGABRT in crash"


def faulty(bug, tmp_path_factory):
    """The prefix of the base's libfabric with that bug in its compare and swap."""
    folder = tmp_path_factory.mktemp(bug)
    flags = "-shared", "-fPIC", f"-DBUG={bug}", f'-DREAL="{BASE}/lib/libfabric.so.1"'
    build("faulty_libfabric", folder, *flags).rename(folder / "libfabric.so.1")
    return folder


@pytest.fixture(scope="module")
def crashing(tmp_path_factory):
    return faulty("crash", tmp_path_factory)


def hunt(tmp_path, *words, plan=None, **options):
    """Returns the finished process and what --json holds."""
    if plan:
        (tmp_path / "plan.toml").write_text(plan.as_toml())
        words = "--plan", "plan.toml", *words
    done = srdlab("hunt", "--json", "hunt.json", *words, cwd=tmp_path, **options)
    return done, json.loads((tmp_path / "hunt.json").read_text())


def test_new_failure_fails_the_gate_and_a_fix_does_not(tmp_path, crashing):
    done, record = hunt(tmp_path, "--libfabric", crashing, "--against", BASE, plan=SWAP)
    assert (done.returncode, f"FINDING  {CRASH}" in done.stdout) == (1, True), done.stderr
    assert [(each["signature"], each["new"], each["base"]) for each in record["plans"]] == [(CRASH, True, None)]
    assert hunt(tmp_path, "--against", crashing, plan=SWAP)[0].returncode == 0


def test_failure_of_both_builds_passes_the_gate(tmp_path, crashing):
    done, record = hunt(tmp_path, "--libfabric", crashing, "--against", crashing, plan=SWAP)
    assert (done.returncode, "FINDING" in done.stdout) == (0, False), done.stderr
    assert [(each["signature"], each["new"], each["base"]) for each in record["plans"]] == [(CRASH, False, CRASH)]


def test_gate_steers_past_the_bug_that_hides_a_new_one(tmp_path, crashing):
    """Node 1 crashes in fi_cancel on both builds, before its swap."""
    stored = plan.load("cancel-directed")
    hidden = stored.with_steps([*stored.steps, Step(99, 1, "swap", 0, size=8)])
    alone, record = hunt(tmp_path, "--libfabric", crashing, plan=hidden)
    assert (alone.returncode, record["plans"][0]["known"]) == (1, "cancel-directed")

    done, record = hunt(tmp_path, "--libfabric", crashing, "--against", BASE, plan=hidden)
    (entry,) = record["plans"]
    assert (done.returncode, entry["signature"], entry["known"], entry["new"]) == (1, CRASH, None, True)
    assert "util_cancel" in entry["base"]
    again = srdlab(*entry["replay"][1:], cwd=tmp_path)
    assert (again.returncode, CRASH in again.stdout) == (1, True)


@pytest.mark.parametrize(
    ("here", "there", "is_new"),
    [
        pytest.param(lambda *_: True, lambda *_: False, True, id="always"),
        pytest.param(lambda seed, _: seed == 0, lambda *_: False, True, id="a rare race"),
        pytest.param(lambda seed, _: seed % 3 == 0, lambda seed, _: seed % 3 == 2, False, id="a race that has moved"),
        pytest.param(lambda _, env: len(env) % 64 < 16, lambda _, env: len(env) % 64 >= 48, False, id="stack garbage"),
    ],
)
def test_bug_of_the_base_is_not_new_where_the_base_is_lucky(monkeypatch, here, there, is_new):
    ours, base = ProviderChoice("srd"), ProviderChoice("srd", str(BASE))

    def try_plan(choice, plan):
        fails = (there if choice.libfabric else here)(plan.seed, "".join(choice.env))
        return Verdict(plan, Finding("srd", "a race", "") if fails else None, Coverage())

    monkeypatch.setattr(gate, "try_plan", try_plan)
    assert bool(gate.Gate(ours, base).compare(try_plan(ours, SWAP)).new) == is_new


def test_base_that_fails_every_seed_gives_no_pass():
    results, finding = Results(Job(ProviderChoice(), ProviderChoice())), Finding("efa", "SIGSEGV in fi_getinfo", "")
    for seed in range(10):
        results.check_compared()
        results.add(Outcome(seed, Verdict(SWAP, finding, Coverage()), None, gate.Comparison(base=finding)))
    with pytest.raises(SrdlabError, match="the base fails every seed"):
        results.check_compared()
    results.add(Outcome(10, Verdict(SWAP, None, Coverage())))
    results.check_compared()


def test_trigger_alone_gives_no_label(crashing):
    """The build has the bug, whose symptoms can be any, and the plan has its trigger. Another bug strikes first."""
    choice, stored = ProviderChoice("efa", str(crashing)), plan.load("directed-behind-wildcard")
    verdict = labels.try_plan(choice, stored.with_steps([replace(SWAP.steps[0], id=99), *stored.steps]))
    assert labels.has_bug(choice, "directed-behind-wildcard")
    assert (verdict.finding.signature, labels.known_bug(choice, verdict)) == (CRASH, None)


def test_every_known_bug_has_a_cause_that_its_plan_holds():
    assert CAUSES.keys() == known.BUGS.keys()
    assert [name for name, cause in CAUSES.items() if cause.avoid(plan.load(name)) == plan.load(name)] == []


@slow
def test_edited_plans_are_valid(tmp_path):
    for seed in range(100):
        drawn = draw.draw(seed)
        for edited in {cause.avoid(drawn) for cause in CAUSES.values()} - {drawn}:
            (tmp_path / "plan.toml").write_text(edited.as_toml())
            assert not edited.steps or plan.load(tmp_path / "plan.toml") == edited


@slow
@versions
@pytest.mark.parametrize("name", [name for name, bug in known.BUGS.items() if bug.release == "2.6"])
def test_known_bug_gets_its_own_name(name):
    choice = ProviderChoice("efa", str(runtime("libfabric-2.6")))
    assert labels.known_bug(choice, labels.try_plan(choice, plan.load(name))) == name


@slow
@versions
@pytest.mark.timeout(600)
def test_most_failing_seeds_of_2_6_are_labelled(tmp_path):
    _, record = hunt(tmp_path, "--libfabric", runtime("libfabric-2.6"), "--seeds", 400, "--no-shrink", timeout=500)
    names = [each["known"] for each in record["seeds"] if each["signature"]]
    assert len(names) > 50
    assert names.count(None) <= len(names) / 10


@slow
@versions
@pytest.mark.timeout(600)
def test_2_6_fails_against_2_5_for_its_counter_and_passes_against_itself(tmp_path):
    newer, older = runtime("libfabric-2.6"), runtime("libfabric-2.5")
    done, record = hunt(tmp_path, "--libfabric", newer, "--against", older, "--seeds", 200, "--no-shrink", timeout=280)
    assert done.returncode == 1
    assert any(each["new"] and "FI_WRITE counter" in each["signature"] for each in record["seeds"])
    done, record = hunt(tmp_path, "--libfabric", newer, "--against", newer, "--seeds", 100, timeout=280)
    assert (done.returncode, any(each["signature"] for each in record["seeds"])) == (0, True), done.stdout


@slow
def test_gate_shrinks_the_first_new_failure(tmp_path, crashing):
    done, record = hunt(tmp_path, "--libfabric", crashing, "--against", BASE, "--fail-fast", timeout=170)
    assert (done.returncode, done.stdout.count("FINDING"), done.stdout.count("{ id = ")) == (1, 1, 1), done.stdout
    assert [each["new"] for each in record["seeds"]] == [False] * (len(record["seeds"]) - 1) + [True]
    assert {each["plan"] for each in record["plans"]} == known.BUGS.keys()


def test_json_replays_each_seed(tmp_path, crashing):
    last = next(seed for seed in range(1, 500) if any(step.do == "swap" for step in draw.draw(seed).steps))
    done, record = hunt(tmp_path, "--libfabric", crashing, "--first", last - 1, "--seeds", 2, "--no-shrink")
    assert (done.returncode, record["version"], record["complete"]) == (1, 1, True)
    assert [each["seed"] for each in record["seeds"]] == [last - 1, last]
    for entry in record["seeds"]:
        assert hunt(tmp_path, *entry["replay"][2:])[1]["seeds"] == [entry]


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), pytest.param(signal.SIGKILL, -signal.SIGKILL, marks=slow)]
)
def test_results_survive_an_interruption(tmp_path, crashing, number, status):
    path = tmp_path / "hunt.json"
    command = [SRDLAB, "hunt", "--libfabric", crashing, "--time", "150", "--jobs", "1", "--json", path]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        eventually(lambda: path.exists() and CRASH in path.read_text(), timeout=120)
        process.send_signal(number)
        output, errors = process.communicate(timeout=60)
    record = json.loads(path.read_text())
    assert (process.returncode, record["complete"], f"fails: {CRASH}" in errors) == (status, False, True)
    assert CRASH in [each["signature"] for each in record["seeds"]]
    assert (f"FINDING  {CRASH}" in output) == (number == signal.SIGTERM)


@slow
def test_hunt_under_nohup_takes_no_hangup_for_a_finding(tmp_path):
    path = tmp_path / "hunt.json"
    command = ["nohup", SRDLAB, "hunt", "--provider", "srd", "--seeds", "30", "--jobs", "1", "--json", path]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        eventually(path.exists, timeout=120)
        while process.poll() is None:
            os.killpg(process.pid, signal.SIGHUP)
            time.sleep(0.02)
        assert "30 passed" in process.stdout.read()


@pytest.mark.parametrize(
    ("libfabric", "text", "status"),
    [("crashing", "SIGABRT in crash", 1), ("base", "SIGABRT", 0), ("crashing", "ends twice", 125), ("none", "x", 125)],
)
def test_signature_gives_the_statuses_of_git_bisect(tmp_path, crashing, libfabric, text, status):
    (tmp_path / "plan.toml").write_text(SWAP.as_toml())
    prefix = {"crashing": crashing, "base": BASE, "none": tmp_path}[libfabric]
    done = srdlab("hunt", "--plan", tmp_path / "plan.toml", "--libfabric", prefix, "--signature", text)
    assert done.returncode == status, done.stderr


def test_deadlock_has_its_whole_backtrace(tmp_path, tmp_path_factory):
    """Only a driver that is found asleep leaves a backtrace, and not one that runs into the time limit."""
    done, _ = hunt(tmp_path, "--libfabric", faulty("deadlock", tmp_path_factory), plan=SWAP)
    assert "FINDING  efa: a deadlock in fi_compare_atomicmsg" in done.stdout
    assert re.findall(r"(\w+)  faulty_libfabric.c", done.stdout) == ["deadlock", *["descend"] * 21, "compare_atomicmsg"]


def test_reproducer_keeps_backslashes(tmp_path):
    stored = replace(SWAP, tunables=('NAME=a\\b"\N{MICRO SIGN}',))
    _, test_file = reproducer.write(tmp_path, Finding("efa", r"a \N", ""), stored, ProviderChoice())
    names = {}
    exec(test_file.read_text(), names)
    (tmp_path / "again.toml").write_text(names["PLAN"])
    assert plan.load(tmp_path / "again.toml") == stored


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--against", "/no/such"], 2, "--against: there is no libfabric.so.1"),
        (["--against", BASE, "--provider", "nope"], 125, "the base: libfabric"),
        (["--json", "/no/such/file"], 2, "--json: there is no folder"),
        (["--signature", "SIGSEGV"], 2, "--signature needs --plan or --seed"),
        (["--python", "python3"], 2, "--python needs --hosts"),
    ],
)
def test_refusals(words, status, message):
    done = srdlab("hunt", *words)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr
