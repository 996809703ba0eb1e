"""Deterministic runs for an ordinary user, with a default container's pid namespace and seccomp profile."""

import json
import subprocess
import sys

import pytest

import test_deterministic
from support import SRDLAB, TESTS, build
from test_hunt_programs import printed, signatures

pytestmark = [test_deterministic.pytestmark, pytest.mark.slow]
ENTER = f"import os, sys; sys.path.insert(0, {str(TESTS)!r}); import seccomp; seccomp.forbid_as_a_container_does()"


@pytest.fixture
def contained(tmp_path):
    user = ["unshare", "--user", "--map-user=1000", "--map-group=1000", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*user, "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("needs user and pid namespaces")

    def run(*command):
        words = [*user, sys.executable, "-c", f"{ENTER}; os.execvp(sys.argv[1], sys.argv[1:])", *map(str, command)]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=170)

    return run


def test_container_is_as_tight_as_it_claims(contained):
    done = contained("sh", "-c", "echo $$; id -u; grep CapEff /proc/self/status; setarch -R true || unshare -U true")
    assert (done.stdout.split(), done.stderr.count("not permitted")) == (["1", "1000", "CapEff:", "0" * 16], 2)


@pytest.mark.parametrize("provider", ["efa", "srd"])
def test_pair_repeats_and_says_what_it_leaves_out(tmp_path, contained, provider):
    digests = []
    for seed in (1, 1, 2):
        options = "--deterministic", "--strict", "--seed", seed, "--fault", "chaos", "--report", "report.json"
        done = contained(SRDLAB, "pair", *options, "--", "fi_rdm_tagged_bw", "-p", provider, "-v", "-I", 3, "-S", 70000)
        assert done.returncode == 0, done.stderr
        assert "address randomisation cannot be turned off here" in done.stderr
        digests.append(json.loads((tmp_path / "report.json").read_text())["digest"])
    assert digests[0] == digests[1] != digests[2]


def test_hunt_finds_and_replays(contained):
    found = contained(SRDLAB, "hunt", "--fail-fast", "--pair", "--", "srdlab-write-flag", "{port}", "{server}")
    assert (found.returncode, "do not repeat" in found.stderr) == (1, False), found.stderr
    assert "address randomisation cannot be turned off here" in found.stderr
    replay = contained(SRDLAB, *printed(found, "replay"))
    assert (replay.returncode, signatures(replay)) == (1, signatures(found))


def test_stuck_run_gets_its_report(tmp_path, contained):
    program = build("supervised", tmp_path, "-O1", "-pthread", stack=False)
    done = contained(SRDLAB, "run", "--deterministic", "--", program, "deadlock")
    assert (done.returncode, "deadlock  supervised.c" in done.stderr) == (124, True), done.stderr
