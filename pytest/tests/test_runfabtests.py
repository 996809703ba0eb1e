"""The ssh stand-in, and fabtests' own runner on top of it."""

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from srdlab import verbs
from srdlab.util import installation
from support import ROOT, srdlab

SSH = installation.STAND_INS / "ssh"
PAGE = (ROOT / "docs/fabtests.md").read_text()
WHOLE_SET_SECONDS = 5400


@pytest.fixture
def nodes(lab, monkeypatch):
    monkeypatch.setenv("SHELL", "/bin/sh")
    lab.configure(nodes=3, ssh_stand_in=True)
    return lab


def in_run(script, *options, **keywords):
    """Runs a script, and never with the machine's own ssh."""
    guarded = f'[ "$(command -v ssh)" = "$0" ] || exit 99; {script}'
    env = {**os.environ, "SHELL": "/bin/sh"}
    return srdlab("run", "--ssh-stand-in", *options, "--", "sh", "-c", guarded, SSH, env=env, **keywords)


@pytest.mark.parametrize(
    "words",
    [
        "srdlab-node2",
        "someone@SRDLAB-NODE2",
        "ssh://someone@srdlab-node2:2222",
        "ssh://srdlab-node2",
        "-n -o StrictHostKeyChecking=no -o ConnectTimeout=30 -oBatchMode=yes srdlab-node2",
        "-qxT -p22 -l srdlab-node1 -i key srdlab-node2",
        "srdlab-node2 -n -p 22",
        "-- srdlab-node2",
        "srdlab-node2 --",
    ],
)
def test_host_name_chooses_the_node(nodes, words):
    assert nodes.run([SSH, *words.split(), "uname", "-n"]).output == "srdlab-node2\n"


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "::1"])
def test_loopback_is_the_callers_node(nodes, host):
    assert nodes.run([SSH, host, "uname -n"], node=1).output == "srdlab-node1\n"


def test_remote_command_has_the_nodes_card_and_variables():
    show = "'echo $SRDLAB_NODE ${ONE-unset} ${TWO-unset} $(cat /sys/class/infiniband/*/device/device)'"
    done = in_run(
        f"ssh srdlab-node1 {show}; srdlab on 1 -- ssh srdlab-node0 {show}",
        *("--device", "p5,c5n", "--env", "0:ONE=a b=c", "--env", "1:TWO=-u"),
    )
    assert done.stdout.splitlines() == ["1 unset -u 0xefa0", "0 a b=c unset 0xefa1"]


def test_words_are_joined_for_a_shell_in_the_home_folder(tmp_path):
    done = in_run(f"HOME={tmp_path} ssh srdlab-node1 echo 'a   b' '$((1+2));' pwd '|' cat")
    assert done.stdout.splitlines() == ["a b 3", str(tmp_path)]


@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("ssh srdlab-node1 cat", "uname -n\n"),
        ("ssh srdlab-node1", "srdlab-node1\n"),
        ("ssh -n srdlab-node1 cat; echo left; cat", "left\nuname -n\n"),
        ("ssh srdlab-node1 ssh srdlab-node0", "srdlab-node0\n"),
    ],
)
def test_standard_input(script, output):
    assert in_run(script, input="uname -n\n").stdout == output


def test_status_and_streams_are_the_commands():
    done = in_run("ssh srdlab-node1 'echo out; echo err >&2; exit 61'")
    assert (done.returncode, done.stdout, done.stderr.splitlines()[0]) == (61, "out\n", "err")


def test_background(tmp_path):
    os.mkfifo(tmp_path / "go")
    script = f"(ssh -f srdlab-node1 'cat {tmp_path}/go; uname -n'; echo returned >{tmp_path}/go) | cat"
    assert in_run(script, timeout=20).stdout == "returned\nsrdlab-node1\n"


def test_remote_command_inherits_neither_rank_nor_ignored_signals():
    done = in_run("trap '' INT; PMI_RANK=0 ssh srdlab-node1 'uname -n; kill -INT $$; echo survived'; echo $?")
    assert done.stdout.split() == ["srdlab-node1", str(128 + signal.SIGINT)]


def test_ending_ssh_ends_the_command(tmp_path):
    os.mkfifo(tmp_path / "up")
    script = f"(ssh srdlab-node1 'echo >{tmp_path}/up; exec sleep 60' & cat {tmp_path}/up; kill $!) | cat"
    assert in_run(script, timeout=20).returncode == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("srdlab-node3", "'srdlab-node3' is no node of this run; they are srdlab-node0 to srdlab-node2"),
        ("srdlab-node01", "'srdlab-node01' is no node"),
        ("srdlab-node18446744073709551616", "is no node"),
        ("srdlab-node1@node", "'node' is no node"),
        ("-Z srdlab-node1", "unknown option -Z"),
        ("-L 1:srdlab-node0:1 srdlab-node1", "-L is not offered"),
        ("srdlab-node1 -o HostName=srdlab-node2", "-o HostName is not offered"),
    ],
)
def test_refusal_runs_nothing(nodes, tmp_path, words, cause):
    result = nodes.run([SSH, *words.split(), "touch", tmp_path / "ran"], check=False)
    assert result.status == 255
    assert cause in result.output
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("words", "env", "cause"),
    [
        ("", {}, "no host given"),
        ("-p", {}, "-p needs a value"),
        ("srdlab-node0 true", {}, "only inside a run"),
        ("srdlab-node0 true", {"SRDLAB_RUN": "/nonexistent", "SRDLAB_NODES": "2"}, "the run has ended"),
    ],
)
def test_refusal_outside_a_run(words, env, cause):
    done = subprocess.run([SSH, *words.split()], env=env, capture_output=True, text=True, timeout=20)
    assert done.returncode == 255
    assert cause in done.stderr


@pytest.mark.inside
def test_libibverbs_learns_that_fork_is_safe():
    """The runner asks libibverbs itself, and expects the provider to have heard the same."""
    fork_unneeded = 2
    verbs.Card(0)
    assert ctypes.CDLL("libibverbs.so.1").ibv_is_fork_initialized() == fork_unneeded


def documented_command():
    return re.search(r"^srdlab run --ssh-stand-in --libfabric .*?\n(?=```)", PAGE, re.DOTALL | re.MULTILINE)[0]


def table_under(heading):
    """The rows that begin with a quoted name and a count."""
    section = PAGE.split(f"# {heading}\n")[1].split("\n#")[0]
    return {name: int(count) for name, count in re.findall(r"^\| `(.+?)` \| (\d+) \|", section, re.MULTILINE)}


def test_every_exclusion_is_listed():
    expression = re.search(r"--expression '(.*?)'", documented_command())[1]
    assert expression == " and ".join(f"not {name}" for name in table_under("Left out"))
    assert not {"-e", "-f", "-N", "--exclusion-list", "--exclusion-file"} & set(documented_command().split())


def run_documented_command(folder):
    runner, program = ROOT / ".deps/runfabtests", shutil.which("runfabtests.py")
    if not (runner / ".complete").exists():
        pytest.skip("needs .deps/runfabtests, which `make test-all` installs")
    prefix = Path(program).parents[1]
    if not (prefix / "lib/libfabric.so.1").exists():
        pytest.skip(f"needs a libfabric in {prefix}, beside fabtests")
    (folder / "runner").symlink_to(runner)
    # The runner is a pytest too, and must not take itself for a worker of this one.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    with open(folder / "output", "w") as output:
        status = subprocess.run(
            ["sh", "-c", f"exec {documented_command()}"],
            cwd=folder,
            env={**env, "PREFIX": str(prefix)},
            stdout=output,
            stderr=output,
            timeout=WHOLE_SET_SECONDS,
        ).returncode
    assert status == 0, (folder / "output").read_text()[-20000:]


def check_results(folder):
    cases = list(ElementTree.parse(folder / "junit.xml").iter("testcase"))
    assert [case.get("name") for case in cases if {"failure", "error"} & {part.tag for part in case}] == []
    # A program that finds no card counts as skipped, so each skip must be one that the page explains.
    skips = Counter(skip.get("message") for case in cases for skip in case.iter("skipped"))
    assert skips == table_under("Skipped by the runner")
    assert len(cases) - skips.total() == int(re.search(r"(\d+) pass\b", PAGE)[1])

    report = json.loads((folder / "report.json").read_text())
    for node in report["nodes"]:
        assert all(node["counters"][name] > 2**30 for name in ("send_bytes", "rdma_read_bytes", "rdma_write_bytes"))
    assert report["packets"]["READ_NACK"] > 0
    assert {each["kind"] for each in report["misuse"]} <= {"ah-destroyed"}


@pytest.mark.hours
@pytest.mark.timeout(WHOLE_SET_SECONDS + 60)
def test_runner_passes_its_quick_host_memory_set(tmp_path):
    run_documented_command(tmp_path)
    check_results(tmp_path)
