"""The mistakes of a newcomer's first hour: each is either understood, or answered with its cause."""

import platform
import shlex
from pathlib import Path

import pytest

from srdlab.util import installation
from support import srdlab

STACK = installation.stack_prefixes()[0]
needs_supervisor = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64, where the supervisor runs")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("hunt ./program -x", "'./program' is not an option of srdlab hunt; "),
        ("hunt --seeds 3 ./program", "a program to hunt in goes after --"),
        ("doctor --hosts localhost other", "'other' is not an option of srdlab doctor; a list is written with commas"),
        ("doctor --hosts localhost,localhost", "--hosts names localhost twice"),
        ("trace one two", "unrecognized arguments: two; see 'srdlab trace --help'"),
        ("run --hosts localhost -- true", "(--hosts belongs to: srdlab pair, test, "),
        ("run --node 3 -- true", "did you mean '--nodes'?"),
        ("test --update-expected", "with --expected"),
        (f"run --libfabric {shlex.quote(f'{STACK}/lib/libfabric.so.1')} -- true", "is a file; name the folder"),
        ("run --libfabric v2.6.0 -- true", "that folder does not exist, and a release is written as 2.6"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_usage_names_the_mistake(words, message):
    done = srdlab(*shlex.split(words))
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_libfabric_that_is_not_built_yet(tmp_path):
    (tmp_path / "include/rdma").mkdir(parents=True)
    for name in ("include/rdma/fabric.h", "configure.ac"):
        (tmp_path / name).touch()
    done = srdlab("run", "--libfabric", tmp_path, "--", "true")
    assert (done.returncode, "has libfabric's sources, but no build" in done.stderr) == (2, True), done.stderr


@pytest.mark.slow
def test_gate_says_when_it_compares_a_build_with_itself(tmp_path):
    (tmp_path / "plan.toml").write_text('steps = [{ id = 1, node = 0, do = "poll", us = 1 }]')
    (tmp_path / "link").symlink_to(STACK)
    (tmp_path / "other").mkdir()
    for library in (STACK / "lib").iterdir():
        (tmp_path / "other" / library.name).symlink_to(library)
    for base, warns in (("link", True), ("other", False)):
        done = srdlab("hunt", "--plan", "plan.toml", "--libfabric", STACK, "--against", base, cwd=tmp_path)
        assert (done.returncode, "name the same build" in done.stderr) == (0, warns), done.stderr


def test_login_that_refuses_the_user_is_quoted(tmp_path):
    """The stand-in for ssh does what an EC2 image does to root."""
    (tmp_path / "ssh").write_text("echo 'Please log in as ec2-user.'; echo; exit 142")
    done = srdlab("doctor", "--hosts", "one", "--ssh-command", "sh ssh", cwd=tmp_path)
    assert done.returncode == 125
    assert "status 142; the login printed: Please log in as ec2-user.\n" in done.stdout


@pytest.mark.slow
def test_program_that_is_missing_on_a_host(hosts):
    done = hosts.srdlab("pair", "--", "./only-here", "{port}", "{server}")
    assert (done.returncode, "srdlab copies no files to one, " in done.stderr) == (127, True), done.stderr


def test_lab_takes_a_pair_as_the_command_does(lab):
    result = lab.pair("srdlab-transfer -p srd -s 64 ::: env SIDE=client srdlab-transfer -p srd -s 64")
    assert "received 64 bytes intact" in result.outputs[0]
    assert lab.counters(1)["tx_pkts"] > 0


def test_lab_runs_a_path(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = Path("my program")
    program.write_text("#!/bin/sh\necho on $SRDLAB_NODE")
    program.chmod(0o755)
    lab.allow("no-traffic")
    assert lab.run(program, node=1).output == "on 1\n"


@pytest.mark.slow
@needs_supervisor
def test_hunt_takes_a_command_with_placeholders_for_a_pair():
    done = srdlab("hunt", "--strict", "--seeds", 1, "--", "srdlab-write-flag", "--fixed", "{port}", "{server}")
    assert (done.returncode, "1 passed" in done.stdout) == (0, True), done.stdout + done.stderr
    done = srdlab("hunt", "--seeds", 1, "--", "sh", "-c", "port=1; test ${port} = 1")
    assert (done.returncode, "1 passed" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.mark.slow
@needs_supervisor
def test_replay_needs_no_folder_for_findings(tmp_path):
    """`srdlab demo` runs one. A file in the folder's place stops root too, as a read-only folder would not."""
    (tmp_path / "srdlab-findings").touch()
    done = srdlab("hunt", "--no-shrink", "--seed", 1, "--", "false", cwd=tmp_path)
    assert (done.returncode, done.stdout.startswith("FINDING")) == (1, True), done.stderr
    done = srdlab("hunt", "--", "false", cwd=tmp_path)
    assert (done.returncode, "--out: " in done.stderr) == (2, True)
