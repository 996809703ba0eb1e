"""The `lab` fixture, here and in someone else's project."""

import re
from xml.etree import ElementTree

import pytest

from srdlab.control.trace import reader
from support import ROOT, srdlab

# A session whose tests must leave nothing behind, in the controller or in the hosts' agents.
LEAK_CHECK = """
    import gc, os, time
    from pathlib import Path
    import pytest
    from srdlab.util.errors import SrdlabError

    gc.disable()
    pids = {os.getpid()}

    def holdings():
        return {
            pid: (len(os.listdir(f"/proc/{pid}/fd")), len(os.listdir(f"/proc/{pid}/task")))
            for pid in pids
        }

    @pytest.mark.srdlab_needs("tap")
    @pytest.mark.parametrize("number", range(5))
    def test_use(lab, number):
        global first
        if number == 1:
            time.sleep(0.5)
            first = holdings()
        if lab.target == "hw":
            pids.update(host.call(os.getpid) for host in lab.testbed.hosts)
        sender, receiver = lab.endpoints(2)
        receiver.kill()
        lab.start("sleep 100")
        lab.run("true", node=1)
        with pytest.raises(SrdlabError, match="cannot start echo: .*too long"):
            lab.run(["echo", "x" * 200_000])

    def test_nothing_has_grown():
        time.sleep(0.5)
        assert holdings() == first
        assert [pid for pid in pids if "/tap (deleted)" in Path(f"/proc/{pid}/maps").read_text()] == []
"""


def test_healthy_receiver_reads_the_message(lab):
    assert "received 4194304 bytes intact" in lab.pair("srdlab-transfer").output
    assert (lab.packets["LONGREAD_TAGRTM"], lab.packets["EOR"], lab.packets["READ_NACK"]) == (1, 1, 0)
    assert lab.counters(0)["rdma_read_bytes"] == 4 * 2**20


def test_receiver_out_of_mrs_falls_back_to_long_cts(lab):
    with lab.fault("mr-exhausted", node=0, size="2M..8M"):
        assert "received 4194304 bytes intact" in lab.pair("srdlab-transfer").output
    assert (lab.packets["READ_NACK"], lab.packets["LONGCTS_TAGRTM"]) == (1, 1)
    assert lab.counters(0)["rdma_read_wrs"] == 0


def test_examples_of_the_manual_pass_in_another_project(pytester):
    assert ROOT not in pytester.path.parents
    pytester.makepyfile(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/writing-tests.md").read_text(), re.DOTALL))
    )
    pytester.runpytest_subprocess("--strict-markers", timeout=120).assert_outcomes(passed=6)


def test_failures_explain_themselves(pytester):
    pytester.makepyfile("""
        import pytest

        def test_idle_fault(lab):
            with lab.fault("rnr"):
                pass

        def test_crash(lab):
            lab.run(["sh", "-c", "echo last words; exit 3"])

        def test_hang(lab):
            lab.fault("stall", pkt="LONGREAD_*")
            lab.pair("srdlab-transfer -p srd", timeout=3)

        @pytest.mark.srdlab(nic=2)
        def test_typo(lab):
            lab.run("true")

        @pytest.mark.srdlab("p5")
        def test_nameless(lab):
            pass

        def test_options(lab):
            assert lab.run("cat /sys/class/infiniband/rdmap79s0/device/device").output == "0xefa0\\n"
    """)
    result = pytester.runpytest_subprocess(
        "--srdlab-seed", "41", "--srdlab-device", "c5n", "--tb=short", "-k", "not hang", timeout=120
    )
    result.assert_outcomes(failed=2, errors=2, passed=1)
    result.stdout.fnmatch_lines(["*did you mean 'nics'?", "*marker takes only named options*"])
    result.stdout.fnmatch_lines(["*fault 'rnr' never fired", "*--srdlab-seed 41", "*exit status 3", "*last words"])
    result = pytester.runpytest_subprocess("-k", "hang", timeout=120)
    result.stdout.fnmatch_lines(["*timed out", "*Likeliest cause: fault 1 (stall:pkt=LONGREAD_*) is keeping back*"])


def test_other_peoples_tests_load_nothing_of_it(pytester):
    pytester.makepyfile("""
        import sys

        def test_modules():
            assert sorted(name for name in sys.modules if name.startswith("srdlab")) == ["srdlab", "srdlab.plugin"]
    """)
    pytester.runpytest_subprocess("-W", "error", timeout=60).assert_outcomes(passed=1)


WORKER_TROUBLE = """
    import ctypes, os, time
    import pytest

    def test_crash_between_calls(lab):
        sender, receiver = lab.endpoints(2)
        lab.fault("kill", victim="target", pkt="LONGREAD_*")
        lab.wait(receiver.recv(receiver.buffer("2M")), sender.send(receiver, sender.buffer("2M")), check=False)

    def test_crash_in_a_call(lab):
        worker = lab.endpoints(2)[1].worker
        worker.call(os.write, 1, b"last words\\n")
        worker.call(ctypes.string_at, 8)

    @pytest.mark.srdlab(patience=2)
    def test_stuck_worker(lab):
        lab.endpoint().worker.call(time.sleep, 100)

    def test_stuck_operation(lab):
        sender, receiver = lab.endpoints(2)
        lab.fault("hold", pkt="CTS")
        lab.wait(receiver.recv(receiver.buffer("100K")), sender.send(receiver, sender.buffer("100K")), timeout=0.5)

    def test_error_entry(lab):
        sender, receiver = lab.endpoints(2)
        lab.fault("error", status="unreachable")
        lab.wait(sender.send(receiver, sender.buffer(8)))

    def test_wrong_data(lab):
        sender, receiver = lab.endpoints(2)
        message, inbox = sender.buffer("2M", fill=0x11), receiver.buffer("2M", fill=0x11)
        inbox[1234567:].write(b"\\x22")
        assert inbox == message

    def test_failure_to_close(lab):
        lab.endpoint(path="direct").buffer(8)
        lab.fault("fail", verb="dereg_mr", errno="EBUSY")

    def test_next_one_runs(lab):
        sender, receiver = lab.endpoints(2)
        lab.wait(receiver.recv(receiver.buffer(8)), sender.send(receiver, sender.buffer(8)))
"""


@pytest.mark.parametrize("words", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_trouble_in_a_worker_fails_that_test_alone(pytester, words):
    pytester.makepyfile(WORKER_TROUBLE)
    result = pytester.runpytest_subprocess(*words, "--junitxml=junit.xml", "--srdlab-traces=kept", timeout=150)
    result.assert_outcomes(failed=7, passed=1)
    cases = {case.get("name"): case for case in ElementTree.parse(pytester.path / "junit.xml").iter("testcase")}

    def explains(name, *patterns):
        pytest.LineMatcher(cases[f"test_{name}"].find("failure").text.splitlines()).fnmatch_lines(
            [f"E *{pattern}" for pattern in patterns]
        )

    ladder = "End of the ladder diagram:"
    explains("crash_between_calls", "*worker on node 1 (pid *) was ended by signal 9*", "Likeliest*", ladder, "*kill*")
    explains("crash_in_a_call", "*signal 11 (Segm*", "last words", "*in string_at", "Likeliest cause: *", ladder)
    explains("stuck_worker", "*hangs: sleep has not returned after 2 s", "*link_server.py*in _execute")
    explains(
        "stuck_operation", "*waiting for <receive of 100 KiB on node 1>, <send *", "*fault 1 (hold:pkt=CTS)*", ladder
    )
    explains("error_entry", "*<send of 8 B on node 0> failed with FI_EHOSTUNREACH*", "*status 15 (unreachable)]")
    explains("wrong_data", "*first differ at byte 1234567:", "*22 11 11*", "*11 11 11*")
    explains("failure_to_close", "*fi_close returned -FI_EBUSY*")

    properties = {
        name: {each.get("name"): each.get("value") for each in case.iter("property")} for name, case in cases.items()
    }
    assert properties["test_next_one_runs"].keys() == {
        f"srdlab_{name}" for name in ("version", "seed", "target", "devices", "providers", "libfabric")
    }
    assert properties["test_next_one_runs"]["srdlab_providers"] == "efa,efa"
    assert len(list((pytester.path / "kept").iterdir())) == 7
    trace = reader.read(properties["test_stuck_operation"]["srdlab_trace"])
    assert "LONGCTS_MSGRTM" in {event.name for event in trace.events}


def test_session_holds_on_to_nothing_of_its_tests(pytester):
    pytester.makepyfile(LEAK_CHECK)
    pytester.runpytest_subprocess(timeout=120).assert_outcomes(passed=6)


def test_unmet_needs_skip_with_their_reason(pytester):
    pytester.makepyfile("""
        import pytest

        @pytest.mark.srdlab_needs("rdma-read")
        def test_met(lab):
            assert lab.card(1).rdma_read

        @pytest.mark.srdlab_needs("RDMA_WRITE")
        def test_card(lab):
            lab.endpoint()

        @pytest.fixture
        def on_hardware(lab):
            lab.require("hardware")
            return lab.endpoint()

        def test_in_a_fixture(on_hardware):
            pass

        def test_library(lab):
            lab.endpoint(accelerator=True, env={"FI_HMEM": "system"})

        @pytest.mark.srdlab_needs("rdma-raed")
        def test_typo(lab):
            pass
    """)
    result = pytester.runpytest_subprocess("--srdlab-device=p5,p4d", "-rsE", "--strict-markers", timeout=60)
    result.assert_outcomes(passed=1, skipped=3, errors=1)
    result.stdout.fnmatch_lines_random(
        [
            "*test_unmet_needs*.py:*: needs rdma-write, which the card of node 1 lacks",
            "*: needs hardware",
            "*: efa in libfabric * does not offer a rdm endpoint for accelerator memory",
            "*unknown need 'rdma-raed'; did you mean 'rdma-read'?",
        ]
    )


@pytest.mark.parametrize(
    ("option", "status", "message"),
    [
        ("device=p7", 4, "*p7*"),
        ("seed=many", 4, "--seed: 'many' is not a whole number"),
        ("fault=choas", 4, "*did you mean 'chaos'?"),
        ("target=hw", 4, "the hw target needs a list of hosts*"),
        ("target=cloud", 4, "unknown target 'cloud'*"),
        ("python=python3", 4, "the option 'python' does not go with the target 'model'"),
        ("provider=efo", 125, "*has no provider 'efo'*"),
    ],
)
def test_wrong_option_is_one_error(pytester, option, status, message):
    pytester.makepyfile("def test_never_run(lab): lab.endpoint()")
    result = pytester.runpytest_subprocess(f"--srdlab-{option}", timeout=60)
    assert (result.ret, result.outlines, len(result.errlines)) == (status, [], 1)
    result.stderr.fnmatch_lines([f"srdlab: {message}"])


def test_options_reach_every_test_beside_its_own(pytester):
    pytester.makepyfile("""
        import os
        import pytest

        @pytest.mark.srdlab(env={"MINE": 2}, faults=["drop"])
        def test_both(lab):
            worker = lab.endpoint(1, env={"WORKERS": 3}).worker
            assert [worker.call(os.getenv, name) for name in ("ALL", "MINE", "WORKERS")] == ["1", "2", "3"]
            assert [fault.spec for fault in lab.fabric.faults()] == ["drop", "chaos"]
    """)
    pytester.runpytest_subprocess("--srdlab-env=ALL=1", "--srdlab-fault=chaos", timeout=60).assert_outcomes(passed=1)


def test_empty_selection_of_scenarios_says_so():
    done = srdlab("test", "--jobs", "1", "atomics", "--", "-k", "no_such_scenario")
    assert (done.returncode, done.stderr) == (2, "srdlab: no scenario was selected; the slow ones need --all\n")


def test_commands_take_their_own_variables(lab):
    assert lab.run("printenv COLOUR", env={"COLOUR": 7}).output == "7\n"
    script = 'printenv COLOUR; exec srdlab-transfer -s 8 "$@"'
    result = lab.pair(["sh", "-c", script, "sh", "{port}", "{server}"], env={"COLOUR": "red"})
    assert [output.split()[0] for output in result.outputs] == ["red", "red"]


def test_a_command_that_srdlab_ended_is_not_blamed_for_its_status(lab):
    with pytest.raises(AssertionError, match=r"timed out\n\$ sleep 30  \(still running, so it was ended\)"):
        lab.run("sleep 30", timeout=0.1)


def test_a_tests_own_mistake_shows_none_of_srdlabs_source(pytester):
    pytester.makepyfile("""
        import pytest

        @pytest.mark.srdlab(nic=2)
        def test_marker(lab):
            pass

        def test_call(lab):
            lab.fault("hould")
    """)
    result = pytester.runpytest_subprocess(timeout=60)
    result.assert_outcomes(errors=1, failed=1)
    result.stdout.fnmatch_lines(["a marker of test_marker: unknown option 'nic'; did you mean 'nics'?", '>*"hould"*'])
    result.stdout.no_re_match_line(r".*srdlab/\w+\.py:")
