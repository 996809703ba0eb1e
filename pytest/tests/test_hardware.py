"""The hw target, through a real sshd on loopback for each of two hosts.

Their cards are the model's, and neither the controller nor anything behind an sshd can reach its control API. None of
this says anything about EFA hardware.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tomllib

import pytest

from srdlab.spec import profile
from srdlab.targets.hardware import agent
from ssh_hosts import outcomes
from support import ROOT, eventually, runtime, srdlab
from test_plugin import LEAK_CHECK


def test_the_control_api_is_really_out_of_reach(hosts):
    assert srdlab("run", "--", "true", env=hosts.env).returncode == 99
    done = hosts.srdlab("pair", "--", "srdlab", "ctl", "status")
    assert (done.returncode, "out of reach" in done.stderr) == (99, True)


def test_scenarios_pass_or_say_why_they_cannot_run(hosts, tmp_path):
    names = [
        "message-falls-back-to-long-cts[mr-exhausted-longread-tagged-unexpected]",
        "flagged-receives-reach-the-card-as-one-post[rdm]",
        "refused-message-is-sent-again-and-keeps-its-place",
        "send-to-a-dead-peer-fails-once[eager]",
        "native-read",
        "program[fi_rdm_tagged_peek]",
        "silent-host-ends-the-send-with-an-error",
        "large-message[p5-p6]",
    ]
    done = hosts.srdlab("test", *names, "--junit", tmp_path / "junit.xml")
    assert done.returncode == 0, done.stdout
    assert list(outcomes(tmp_path / "junit.xml").values()) == [
        *["passed"] * 6,
        "skipped: needs the model",
        "skipped: the option 'device' needs the model",
    ]
    assert '<property name="srdlab_target" value="hw"' in (tmp_path / "junit.xml").read_text()
    # The tap failed that registration before the card heard of it.
    assert (hosts.model.packets["READ_NACK"], hosts.model.counters(1)["reg_mr_err"]) == (1, 0)
    hosts.assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_hardware_lane(hosts, tmp_path):
    results = tmp_path / "results"
    # conform's second half is the model's, so the controller has no guard here.
    env = {**os.environ, "HOSTS": "one,two", "SSH_COMMAND": hosts.ssh_command, "RESULTS": str(results)}
    lane = [ROOT / "ci/lanes/hardware", "-k", "test_sender_that_cannot_register or (test_bare_paths_carry and direct)"]
    done = subprocess.run(lane, env=env, capture_output=True, text=True, timeout=580)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    reports = {f"{name}.xml" for name in ("efa", "srd", "srd-efa", "srd-rings")}
    assert {path.name for path in results.iterdir()} == {"card.toml", "card.json", *reports}


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.timeout(900)
@pytest.mark.srdlab(accel=1)
@pytest.mark.parametrize("build_name", ["stack", "libfabric-2.6"])
def test_whole_suite(hosts, tmp_path, build_name):
    done = hosts.srdlab("test", "--libfabric", runtime(build_name), "--junit", tmp_path / "junit.xml", timeout=880)
    assert done.returncode == 0, done.stdout[-6000:]
    results = outcomes(tmp_path / "junit.xml")
    assert list(results.values()).count("passed") > 200
    assert (results["test_delivery_complete_survives_the_switch[no-p2p]"] == "passed") == (build_name == "stack")
    hosts.assert_nothing_is_left()


def test_without_the_tap_only_counters_are_left(hosts, tmp_path):
    names = "bare-paths-carry-up-to-one-mtu[direct]", "complex-product"
    assert hosts.srdlab("test", *names, "--no-tap", "--junit", tmp_path / "junit.xml").returncode == 0
    assert list(outcomes(tmp_path / "junit.xml").values()) == ["passed", "skipped: needs the tap, which is turned off"]


@pytest.mark.parametrize(
    ("names", "words", "status", "message"),
    [
        ("one,absent", [], 125, "cannot reach absent: ssh: connect to host 127.0.0.1 port .*refused"),
        ("bare,two", [], 125, "bare has no EFA device that this user can open: "),
        ("one,two", ["--python", "/no such/python"], 125, "one cannot run srdlab with /no such/python: .*"),
        ("one,two", ["--provider", "efa,nope"], 125, "two: .*libfabric.so.1 has no provider 'nope'"),
        ("one,two", ["--libfabric", "/nowhere"], 2, "one: --libfabric: there is no libfabric.so.1 in /nowhere"),
        ("one,two", ["--fault", "chaos"], 125, "the fault 'chaos' needs the model"),
        ("one", [], 2, "the scenarios need two hosts"),
        ("one,two", ["--env", "2:A=1"], 2, "--env '2:A=1': there is no node 2"),
        ("one,one-again", [], 2, "the hosts one and one-again are the same machine"),
    ],
    ids=["unreachable", "no-card", "no-python", "no-provider", "no-libfabric", "fault", "alone", "env", "twice"],
)
def test_unusable_host_is_one_error_before_any_test(hosts, names, words, status, message):
    done = hosts.srdlab("test", *words, hosts=names)
    (line,) = (done.stdout + done.stderr).strip().splitlines()
    assert re.search(f"srdlab: {message}", line)
    assert done.returncode == status
    hosts.assert_nothing_is_left()


def test_failures_are_explained_and_the_next_test_runs(hosts, pytester, monkeypatch):
    pytester.makepyfile("""
        import os

        def test_crash(lab):
            sender, receiver = lab.endpoints(2)
            receiver.worker.call(os.abort)

        def test_hang(lab):
            sender, receiver = lab.endpoints(2)
            lab.wait(sender.send(receiver, sender.buffer("100K")), timeout=0.5)

        def test_fault_that_a_tap_lacks(lab):
            lab.fault("rnr")

        def test_counters_start_from_nothing(lab):
            assert lab.counters(0)["tx_pkts"] == 0
    """)
    result = hosts.pytest(pytester, monkeypatch, "--tb=short", "-rs")
    result.assert_outcomes(failed=2, skipped=1, passed=1)
    result.stdout.fnmatch_lines(
        [
            "*the worker on node 1 (pid *) was ended by signal 6 (Aborted)",
            "*Fatal Python error: Aborted",
            "*still waiting for <send of 100 KiB on node 0>",
            "*no packets are arriving (one has tx_pkts=*",
            "*|------------>|   LONGCTS_MSGRTM *msg_length=102400*",
            "its trace: *test_hang-*.txt",
            "*the fault 'rnr' needs the model*",
        ]
    )
    hosts.assert_nothing_is_left()


def test_xdist_workers_take_turns_on_the_cards(hosts, pytester, monkeypatch):
    pytester.makepyfile("""
        import time
        import pytest

        @pytest.mark.parametrize("size", [1, 2, 3, 4])
        def test_counters_are_this_tests_alone(lab, size):
            sender, receiver = lab.endpoints(2, path="direct", warm=False)
            lab.wait(receiver.recv(receiver.buffer(8)), sender.send(receiver, sender.buffer(size)))
            time.sleep(0.5)
            assert sender.counters["send_bytes"] == size
    """)
    hosts.pytest(pytester, monkeypatch, "-n", "2").assert_outcomes(passed=4)


def test_session_holds_on_to_nothing_of_its_tests(hosts, pytester, monkeypatch):
    pytester.makepyfile(LEAK_CHECK)
    hosts.pytest(pytester, monkeypatch).assert_outcomes(passed=6)
    hosts.assert_nothing_is_left()


def test_variables_reach_the_hosts_whatever_their_bytes(hosts):
    words = "--env", os.fsdecode(b"ODD=\xff"), "--env", "1:ODD=other"
    done = hosts.srdlab("pair", *words, "--", "sh", "-c", 'printf %s "$ODD" | od -An -tx1; exit 3')
    assert (done.returncode, done.stdout.split()) == (3, ["ff"])


def test_counters_that_a_kernel_lacks_or_refuses_are_left_out(tmp_path, monkeypatch):
    contents = {"tx_pkts": "7\n", "rx_drops": "N/A (no PMA)\n", "lifespan": "12\n"}
    for card in range(32):
        folder = tmp_path / f"efa_{card}/ports/1/hw_counters"
        (folder / "unreadable").mkdir(parents=True)
        for name, content in contents.items():
            (folder / name).write_text(content)
    sleeps = []
    monkeypatch.setattr(agent, "CARDS", tmp_path)
    monkeypatch.setattr(agent.time, "sleep", sleeps.append)
    assert agent.read_counters([f"efa_{card}" for card in range(32)]) == [{"tx_pkts": 7}] * 32
    assert sleeps == [0.022]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_the_controller(hosts, number):
    with hosts.start("pair", "--", "sh", "-c", "setsid sleep 171 & sleep 172") as controller:
        eventually(lambda: {"sleep 171", "sleep 172"} <= set(hosts.processes()))
        controller.send_signal(number)
    hosts.assert_nothing_is_left()


def test_wait_for_a_busy_host_is_announced_and_can_be_interrupted(hosts):
    with hosts.start("pair", "--", "sleep", "173") as first:
        eventually(lambda: "sleep 173" in hosts.processes())
        with hosts.start("pair", "--", "true") as second:
            try:
                assert "waiting for another srdlab to finish with" in second.stdout.readline()
                second.send_signal(signal.SIGINT)
                assert second.wait(10) == 130
            finally:
                first.terminate()
    hosts.assert_nothing_is_left()


def test_pair_under_a_fault_writes_the_same_report(hosts, tmp_path):
    words = "--fault", "mr-exhausted:node=0,size=2M..8M", "--strict", "--report", tmp_path / "report.json"
    done = hosts.srdlab("pair", *words, "--", "srdlab-transfer")
    assert (done.returncode, done.stdout) == (0, "received 4194304 bytes intact\n"), done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["target"], report["faults"][0]["fired"]) == ("hw", 1)
    for node, entry in enumerate(report["nodes"]):
        assert entry["packets"] == hosts.model.fabric.packets(node)
        assert entry["counters"]["tx_bytes"] == hosts.model.counters(node)["tx_bytes"] > 0


def test_words_reach_the_host_as_they_are(hosts):
    words = ["a b", "$(id)", "-x'\";", ""]
    script = "import sys; print(sys.argv[1:]); sys.exit(3)"
    done = hosts.srdlab("pair", "--", sys.executable, "-c", script, *words)
    assert (done.returncode, done.stdout) == (3, f"{words}\n")


@pytest.mark.slow
@pytest.mark.srdlab(device="p4d")
def test_conform_finds_the_hosts_card(hosts, tmp_path):
    options = "--hosts", "one", "--ssh-command", hosts.ssh_command, "--output", tmp_path / "card.toml"
    done = srdlab("conform", *options)  # its second half is the model's, so the controller has no guard here
    assert done.returncode == 0, done.stderr
    found, expected = (dict(profile.load(each).values) for each in (tmp_path / "card.toml", "p4d"))
    # The host's model runs without its wire, so what conform times is this machine.
    for timed in ("latency", "packet_rate"):
        del found[timed], expected[timed]
    assert found == expected
    assert tomllib.loads((tmp_path / "card.toml").read_text())["observed"]["rdma_write"] is False
    hosts.assert_nothing_is_left()
