"""The scripts that CI runs."""

import os
import re
import shutil
import subprocess

import pytest

from support import ROOT

LANES = {path.name for path in (ROOT / "ci/lanes").iterdir() if os.access(path, os.X_OK)}
STAND_INS = {"good": "true", "bad": "false", "absent": "needs a card", "unlucky": "exit 77"}


def run(*words, **variables):
    return subprocess.run(words, env={**os.environ, **variables}, capture_output=True, text=True, timeout=30)


@pytest.mark.parametrize(
    ("lanes", "status", "verdict"),
    [
        ("absent good", 0, "absent      left out: needs a card\ngood        passed"),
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


def test_no_lane_is_forgotten():
    assert set(re.search(r"set -- (.*)", (ROOT / "ci/all-lanes").read_text())[1].split()) == LANES
    assert set(re.findall(r"^\| `([a-z]+)` \|", (ROOT / "docs/ci.md").read_text(), re.MULTILINE)) == LANES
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
