"""A validation engineer's commands with --hosts: ready hosts, lost hosts, and arguments that no shell may expand."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import contextmanager, suppress
from xml.etree import ElementTree

import psutil
import pytest

from ssh_hosts import outcomes
from support import eventually, srdlab

LOSSES = [
    "closed",
    pytest.param("frozen", marks=pytest.mark.slow),
    pytest.param("agent-hangs", marks=pytest.mark.slow),
]
SLOW_LOSSES = [pytest.param("closed", marks=pytest.mark.slow), *LOSSES[1:]]
ODD = "-a b'c\"$(touch x);`touch x`"


@contextmanager
def losing(hosts, node, how):
    if how == "closed":
        hosts.sshds[node].close()
        yield
        return
    agent = next(hosts.find(node, "srdlab.process.link_server"))
    # With its commands: the exit of one would orphan the agent's process group, and the kernel would continue it.
    stopped = [agent, *agent.children(recursive=True)] if how == "agent-hangs" else list(hosts.find(node, "sshd"))
    for process in stopped:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    try:
        yield
    finally:
        for process in stopped:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def output_after_loss(hosts, controller, node, how):
    with losing(hosts, node, how):
        try:
            output = controller.communicate(timeout=120)[0]
        finally:
            controller.kill()
    assert controller.returncode == 125, output
    assert f"lost the host {('one', 'two')[node]}: " in output
    assert "Traceback" not in output
    eventually(lambda: not hosts.processes())
    return output


def test_doctor_goes_on_after_a_bad_host(hosts):
    done = hosts.srdlab("doctor", hosts="absent,one,bare,two")
    problems = re.findall(r"^PROBLEM (cannot reach absent|bare has no EFA device|.*)", done.stdout, re.MULTILINE)
    assert (done.returncode, problems) == (125, ["cannot reach absent", "bare has no EFA device"])
    assert f"one runs this version of srdlab, and has 1 card: {hosts.model.card(0).name}" in done.stdout
    assert done.stdout.endswith("ok      the efa provider sends from two to one\n")
    assert hosts.model.counters(0)["rdma_read_bytes"] == 4 * 2**20
    hosts.assert_nothing_is_left()


@pytest.mark.slow
def test_doctor_tells_ready_hosts_from_those_whose_cards_cannot_talk(hosts):
    assert hosts.srdlab("doctor").returncode == 0
    with hosts.model.fault("partition", node=1, to=0):
        done = hosts.srdlab("doctor")
    assert (done.returncode, "PROBLEM the efa provider cannot send from two to one" in done.stdout) == (125, True)


def test_bench_measures_the_cards_and_skips_what_needs_the_model(hosts, tmp_path):
    done = hosts.srdlab("bench", "startup", "--rounds", 1, "launch", "--contenders", "srd", "--json", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    record = json.loads((tmp_path / "out").read_text())
    assert (record["target"], [each["host"] for each in record["machines"]]) == ("hw", ["one", "two"])
    assert (list(record["measures"]), record["skipped"]) == (["startup"], {"launch": "needs the model"})
    assert hosts.model.packets["EAGER_TAGRTM"] == 1
    hosts.assert_nothing_is_left()


@pytest.mark.parametrize("how", LOSSES)
def test_pair_notices_a_loss_without_any_timeout(hosts, how):
    with hosts.start("pair", "--", "sleep", "174") as controller:
        eventually(lambda: "sleep 174" in hosts.processes())
        assert len(output_after_loss(hosts, controller, 0, how).splitlines()) == 1


@pytest.mark.parametrize("how", LOSSES)
def test_suite_keeps_its_results(hosts, tmp_path, how):
    with hosts.start("test", "native-read", "atomics", "--junit", tmp_path / "junit.xml") as controller:
        eventually(lambda: hosts.model.packets["FETCH_RTA"], timeout=60)
        output_after_loss(hosts, controller, 1, how)
    first, *between, last = outcomes(tmp_path / "junit.xml").values()
    assert {first, *between} == {"passed"}
    assert "lost the host two" in last


@pytest.mark.parametrize("how", SLOW_LOSSES)
def test_conform_keeps_its_answers(hosts, tmp_path, how):
    words = "--output", tmp_path / "card.toml", "--report", tmp_path / "card.json"
    # conform goes on to probe the model, so the controller needs the control API here.
    with hosts.start("conform", *words, hosts="one", env=os.environ) as controller:
        eventually(lambda: hosts.model.counters(0)["tx_pkts"], timeout=60)
        assert "the host was lost first" in output_after_loss(hosts, controller, 0, how)
    report = json.loads((tmp_path / "card.json").read_text())
    assert report["cut_short"].startswith("lost the host one")
    assert (report["questions"][0]["verdict"], report["questions"][-1]["verdict"]) == ("same", "open")
    assert tomllib.loads((tmp_path / "card.toml").read_text())["observed"]["rdma_write"] is True


@pytest.mark.parametrize("how", SLOW_LOSSES)
def test_bench_keeps_its_finished_measures(hosts, tmp_path, how):
    words = "startup", "latency", "--contenders", "srd", "--json", tmp_path / "out", "--markdown", tmp_path / "md"
    with hosts.start("bench", *words) as controller:
        eventually(lambda: hosts.model.packets["EAGER_TAGRTM"] > 100, timeout=60)
        assert "resident memory gained" in output_after_loss(hosts, controller, 1, how)
    record = json.loads((tmp_path / "out").read_text())
    assert record["cut_short"].startswith("lost the host two")
    assert len(record["measures"]["startup"][0]["contenders"]["srd"]["samples"]) == 7
    assert "lost the host two" in (tmp_path / "md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["closed", "frozen"])
def test_doctor_keeps_its_findings(hosts, how):
    with hosts.model.fault("hold"), hosts.start("doctor") as controller:
        eventually(lambda: hosts.model.fabric.faults()[0].fired, timeout=60)
        assert "ok      two's libfabric finds a card" in output_after_loss(hosts, controller, 1, how)


@pytest.mark.slow
def test_slow_reader_is_not_taken_for_a_silent_host(hosts):
    server = "import socket; socket.create_server(('127.0.0.1', {port})).accept()"
    client = "import socket; socket.create_connection(('127.0.0.1', {port})); print('x' * 2**23)"
    with hosts.start("pair", "--", sys.executable, "-c", server, ":::", sys.executable, "-c", client) as controller:
        with pytest.raises(subprocess.TimeoutExpired):
            controller.wait(75)
        assert controller.communicate(timeout=60)[0].count("x") >= 2**23
    assert controller.returncode == 0


@pytest.mark.parametrize("subcommand", ["doctor", "conform", "test", "bench"])
def test_names_and_paths_stay_words_for_ssh_and_its_shell(tmp_path, subcommand):
    """The stand-in for ssh records its arguments, and gives the last to a shell as sshd would."""
    (tmp_path / "my ssh").write_text('printf "%s\\0" "$@" >>words; for last; do :; done; exec bash -c "$last"')
    (tmp_path / ODD).write_text("#!/bin/sh\necho this is the odd python >&2")
    (tmp_path / ODD).chmod(0o755)
    names = ODD if subcommand == "conform" else f"{ODD},other"
    words = f"--hosts={names}", f"--python={ODD}", "--ssh-command", shlex.join(["sh", "my ssh"])
    done = srdlab(subcommand, *words, cwd=tmp_path)
    assert done.returncode == 125
    assert f"{ODD} cannot run srdlab with {ODD}: this is the odd python" in done.stdout + done.stderr
    given = (tmp_path / "words").read_text().split("\0")
    assert given[given.index(ODD) - 1] == "--"
    assert not (tmp_path / "x").exists()


@pytest.mark.slow
def test_program_output_stays_text_in_junit(hosts, pytester, monkeypatch, tmp_path):
    pytester.makepyfile(r"""
        def test_noisy(lab):
            lab.run(["sh", "-c", r"printf '</failure>]]><b>&amp; \033[31m \0 \377'; exit 1"])
    """)
    hosts.pytest(pytester, monkeypatch, "--junitxml", tmp_path / "junit.xml").assert_outcomes(failed=1)
    (failure,) = ElementTree.parse(tmp_path / "junit.xml").iter("failure")
    assert "</failure>]]><b>&amp; #x1B[31m #x00 \N{REPLACEMENT CHARACTER}" in failure.text


def test_junit_goes_to_the_very_path_that_was_given(tmp_path):
    name = "-$HOME 'a'.xml"
    assert srdlab("test", "native-read", "--jobs", 1, f"--junit={name}", cwd=tmp_path).returncode == 0
    assert list(outcomes(tmp_path / name).values()) == ["passed"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["conform", "--hosts", "a,b"], "conform probes one card, so it takes one host"),
        (["doctor", "--hosts", "-a"], "one that begins with a dash is written --hosts=VALUE"),
        (["doctor", "--hosts", "a,"], "needs a list of hosts"),
        (["doctor", "--python", "python3"], "--python does not go with the target 'model'"),
    ],
)
def test_bad_usage(words, message):
    done = srdlab(*words, *["--ssh-command", "false"] * ("--hosts" in words))
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
