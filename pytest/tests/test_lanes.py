"""The scripts that CI runs."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support import ROOT

LANES = {path.name for path in (ROOT / "ci/lanes").iterdir() if os.access(path, os.X_OK)}
STAND_INS = {"good": "true", "bad": "false", "absent": "needs a card", "unlucky": "exit 77"}


def run(*words, **variables):
    return subprocess.run(words, env={**os.environ, **variables}, capture_output=True, text=True, timeout=30)


@pytest.mark.parametrize(
    ("lanes", "status", "verdict"),
    [
        ("absent good", 1, "absent      left out: needs a card\ngood        passed"),
        ("bad good", 1, "bad         FAILED with status 1\ngood        passed"),
        ("absent unlucky good", 1, "unlucky     FAILED with status 77"),
        ("absent", 1, "left out"),
        ("good misspelt", 2, "no lane 'misspelt'"),
    ],
)
def test_all_lanes_says_how_each_ended(tmp_path, lanes, status, verdict):
    ci = shutil.copytree(ROOT / "ci", tmp_path / "ci")
    for name, body in STAND_INS.items():
        (ci / "lanes" / name).write_text(f'#!/bin/bash\n. "{ci}/lanes/common.sh"\n{body}\n')
        (ci / "lanes" / name).chmod(0o755)
    done = run(ci / "all-lanes", *lanes.split())
    assert done.returncode == status
    assert verdict in done.stdout + done.stderr


def test_with_none_named_a_lane_may_be_left_out(tmp_path):
    ci = shutil.copytree(ROOT / "ci", tmp_path / "ci")
    for name in LANES:
        body = STAND_INS["absent" if name == "hardware" else "good"]
        (ci / "lanes" / name).write_text(f'#!/bin/bash\n. "{ci}/lanes/common.sh"\n{body}\n')
    done = run(ci / "all-lanes")
    assert (done.returncode, "hardware    left out: needs a card" in done.stdout) == (0, True)


@pytest.mark.parametrize(
    ("reasons", "words", "status", "complaint"),
    [
        ([None, "needs valgrind", "needs valgrind"], [], 77, "needs valgrind (2 skipped)\n"),
        ([None, "needs tshark"], ["--junit-xml", "my own.xml"], 77, "needs tshark (1 skipped)\n"),
        ([None, "needs rdma-read, which the card of node 0 lacks"], ["--junitxml=own.xml"], 0, ""),
        (["needs hardware"], [], 77, "needs a test that is not skipped\n"),
    ],
    ids=["tool", "own-results", "card", "all-skipped"],
)
def test_lane_that_skips_for_want_of_a_tool_does_not_pass(tmp_path, reasons, words, status, complaint):
    ci = shutil.copytree(ROOT / "ci", tmp_path / "ci")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    bodies = [f"pytest.skip({reason!r})" if reason else "pass" for reason in reasons]
    tests = [f"def test_{number}(): {body}" for number, body in enumerate(bodies)]
    (tmp_path / "test_it.py").write_text("\n".join(["import pytest", *tests]))
    (ci / "lanes/model").write_text(f'#!/bin/bash\n. "{ci}/lanes/common.sh"\nrun_pytest test_it.py "$@"\n')
    done = run(ci / "lanes/model", *words, PYTEST_FLAGS="", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert (done.returncode, done.stderr) == (status, complaint)


def test_no_lane_is_forgotten():
    assert set(re.search(r"set -- (.*)", (ROOT / "ci/all-lanes").read_text())[1].split()) == LANES
    assert set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/ci.md").read_text(), re.MULTILINE)) == LANES
    workflow = (ROOT / ".github/workflows/ci.yml").read_text()
    assert {*re.search(r"lane: \[(.*)]", workflow)[1].split(", "), "container", "hardware"} == LANES


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["ci/lanes/hardware"], {"HOSTS": ""}, "needs HOSTS=A,B"),
        (["ci/lanes/container"], {"ENGINE": "no-such-engine"}, "needs a working no-such-engine"),
        (["containers/test", "13"], {"ENGINE": "no-such-engine"}, "needs no-such-engine, which is not installed"),
        (["containers/test", "11"], {}, "no container for Debian '11'"),
    ],
)
def test_what_is_missing_is_named(words, variables, message):
    done = run(ROOT / words[0], *words[1:], **variables)
    assert done.returncode
    assert message in done.stderr
