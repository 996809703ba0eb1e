"""`srdlab hunt --hosts`, on two hosts behind real sshds."""

import json
import signal
import sys

import pytest

from srdlab.util import installation
from ssh_hosts import start_hosts
from support import eventually, srdlab

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts(lab, tmp_path_factory):
    """They have no card, and may run the model."""
    lab.allow("no-traffic")
    return start_hosts(lab, tmp_path_factory.mktemp("hosts"), {"one": (0, {}), "two": (1, {})}, {})


def test_hosts_give_each_seed_the_outcome_that_it_has_here(hosts, tmp_path):
    words = "--seeds", 24, "--jobs", 1, "--no-shrink", "--json"
    there = hosts.srdlab("hunt", *words, "there.json", cwd=tmp_path, timeout=170)
    here = srdlab("hunt", *words, "here.json", cwd=tmp_path)
    assert (there.returncode, here.returncode) == (1, 1), there.stderr
    spread, local = (json.loads((tmp_path / name).read_text())["seeds"] for name in ("there.json", "here.json"))
    assert {each.pop("host") for each in spread} == {"one", "two"}
    assert spread == local
    eventually(lambda: not hosts.processes() and not list((hosts.folder / "tmp").iterdir()))


@pytest.mark.parametrize("ending", ["a lost host", "SIGINT", "SIGKILL"])
def test_ended_hunt_keeps_its_results_and_leaves_no_process(hosts, tmp_path, ending):
    path = tmp_path / "hunt.json"
    with hosts.start("hunt", "--provider", "srd", "--time", "150", "--jobs", "1", "--json", path) as hunt:
        eventually(lambda: path.exists() and '"two"' in path.read_text(), timeout=120)
        if ending == "a lost host":
            next(hosts.find(1, "sys.stdin.readline")).kill()
        else:
            hunt.send_signal(signal.Signals[ending])
        output = hunt.communicate(timeout=60)[0]
    assert hunt.returncode == {"a lost host": 125, "SIGINT": 130, "SIGKILL": -signal.SIGKILL}[ending], output
    assert ("lost the host two" in output) == (ending == "a lost host"), output
    assert json.loads(path.read_text())["complete"] is False
    eventually(lambda: not hosts.processes(), timeout=60)


def test_unfit_host_is_refused(hosts, tmp_path):
    """The Python of these hosts starts where the same name leads to another libfabric."""
    (tmp_path / "other").mkdir()
    (tmp_path / "other/libfabric.so.1").write_text("another build")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ncd {tmp_path}/other && exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    for names, words, message in (
        ("one,absent", [], "cannot hunt on absent"),
        ("one", ["--python", "/no/such"], "cannot hunt on one with /no/such"),
        ("one", ["--python", python, "--libfabric", "/proc/self/cwd"], "on one is not the same build as here"),
    ):
        done = hosts.srdlab(
            "hunt", "--out", tmp_path, *words, hosts=names, cwd=installation.stack_prefixes()[0] / "lib", timeout=60
        )
        assert (done.returncode, message in done.stderr) == (125, True), done.stderr
