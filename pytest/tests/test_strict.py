"""A test's warnings, --strict and --allow; and what the fixture does before and after a test's body."""

import json
import re
from xml.etree import ElementTree

import pytest

from srdlab.process import pairing
from srdlab.process.link import Disconnected
from srdlab.spec import warnings
from support import ROOT, srdlab

WARNED = """
    import pytest

    def exchange(lab):
        sender, receiver = lab.endpoints(2, path="direct")
        return sender, receiver, sender.buffer(4000, fill="random")

    def misuse(lab):
        sender, receiver, message = exchange(lab)
        with lab.fault("hold", node=sender):
            operations = receiver.recv(receiver.buffer(4000)), sender.send(receiver, message)
            message.write(bytes(4000))
        lab.wait(*operations)

    def test_sound(lab):
        exchange(lab)

    def test_unused(lab):
        pass

    def test_no_traffic(lab):
        lab.run("true")

    @pytest.mark.srdlab(faults=["kill:pkt=READ_NACK"])
    def test_unfired(lab):
        exchange(lab)

    @pytest.mark.srdlab(allow="no-traffic")
    def test_misuse(lab):
        misuse(lab)

    @pytest.mark.srdlab(allow=["no-traffic"], faults=["kill:pkt=READ_NACK"])
    def test_allowed(lab):
        lab.configure(allow="buffer-changed")
        misuse(lab)
        lab.allow("unfired-fault")
"""
WARNINGS = {
    "test_unused": "the device carried no traffic: the test never used its lab",
    "test_no_traffic": "the device carried no traffic: no process opened a card",
    "test_unfired": "fault 'kill:pkt=READ_NACK' never fired",
    "test_misuse": "device misuse: buffer-changed: node 0",
}


def run(pytester, source, *words):
    """The result, and the text of each test's failure, error or skip."""
    pytester.makepyfile(test_it=source)
    result = pytester.runpytest_subprocess("--junitxml=junit.xml", "--srdlab-provider=srd", *words, timeout=170)
    cases = ElementTree.parse(pytester.path / "junit.xml").iter("testcase")
    return result, {
        case.get("name"): f"{each.tag}: {each.get('message')}"
        for case in cases
        for each in case
        if each.tag in ("failure", "error", "skipped")
    }


def test_strict_test_fails_on_each_warning_that_is_not_allowed(pytester):
    result, troubles = run(pytester, WARNED, "--srdlab-strict")
    result.assert_outcomes(failed=4, passed=2)
    assert troubles.keys() == WARNINGS.keys()
    assert all(WARNINGS[name] in trouble for name, trouble in troubles.items())
    assert "allow=['buffer-changed']" in troubles["test_misuse"]


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_other_tests_get_the_warnings(pytester, words):
    result, _ = run(pytester, WARNED, "--srdlab-allow=unfired-fault", *words)
    result.assert_outcomes(passed=6, warnings=3)
    result.stdout.fnmatch_lines_random([f"*LabWarning: {text}*" for text in WARNINGS.values() if "fired" not in text])


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "status"), [("delay:time=1us,size=4000", 0), ("delay:time=1us,size=4001", 1)])
def test_fault_for_every_test_must_fire_in_one(pytester, spec, status):
    source = """
        import pytest

        @pytest.mark.parametrize("size", [8, 4000])
        def test_send(lab, size):
            one, other = lab.endpoints(2, path="direct")
            lab.wait(other.recv(other.buffer(size)), one.send(other, one.buffer(size)))
    """
    result, _ = run(pytester, source, "--srdlab-strict", f"--srdlab-fault={spec}")
    result.assert_outcomes(passed=2)
    assert (result.ret, "never fired, in any test" in result.stdout.str()) == (status, bool(status))


@pytest.mark.slow
def test_scenarios_are_strict():
    words = "test", "--jobs", 1, "--provider", "srd", "complex-product", "--fault", "drop"
    done = srdlab(*words)
    assert (done.returncode, "error: fault 'drop' never fired" in done.stdout) == (1, True)
    assert srdlab(*words, "--allow", "unfired-fault").returncode == 0


def test_run_excuses_only_the_kinds_that_it_is_given(tmp_path):
    words = "run", "--strict", "--fault", "drop", "--report", tmp_path / "report.json"
    done = srdlab(*words, "--allow", "no-traffic", "--", "true")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (125, "srdlab: to excuse that: --allow unfired-fault")
    assert json.loads((tmp_path / "report.json").read_text())["warnings"] == [
        "fault 'drop' never fired: nothing matched it"
    ]
    done = srdlab(*words, "--allow", "no-traffic,unfired-fault", "--", "true")
    assert (done.returncode, done.stderr) == (0, "")
    done = srdlab(*words, "--allow", "bad-kye", "--", "true")
    assert (done.returncode, "did you mean 'bad-key'?" in done.stderr) == (2, True)


def test_every_kind_is_documented():
    text = (ROOT / "docs/cli.md").read_text() + (ROOT / "docs/diagnosis.md").read_text()
    assert [kind for kind in warnings.KINDS if not re.search(rf"^\| `{kind}`", text, re.MULTILINE)] == []


def test_needs_and_teardown(pytester):
    source = """
        import pytest

        @pytest.mark.srdlab_needs("hardware")
        def test_target(lab):
            raise SystemError

        @pytest.mark.srdlab_needs("rdma-write")
        def test_card(lab):
            raise SystemError

        @pytest.mark.srdlab_needs("rdma-write")
        def test_no_lab():
            raise SystemError

        def test_swallowed(lab):
            lab.require("rdma-write")
            for _ in range(2):
                with pytest.raises(Exception, match="needs rdma-write"):
                    lab.run("true")

        @pytest.fixture
        def pair(lab):
            one, other = lab.endpoints(2, path="direct")
            yield one, other
            lab.wait(other.recv(other.buffer(8)), one.send(other, one.buffer(8)))

        def test_fixture_uses_its_endpoints(pair):
            pass

        def test_closing_is_still_checked(pair, lab):
            lab.fault("fail", verb="dereg_mr", errno="EBUSY")
    """
    result, troubles = run(pytester, source, "--srdlab-device=p4d")
    result.assert_outcomes(skipped=4, passed=2, errors=1)
    assert troubles.pop("test_target") == "skipped: needs hardware"
    assert re.match("error: .*fi_close returned -FI_EBUSY", troubles.pop("test_closing_is_still_checked"))
    assert set(troubles.values()) == {"skipped: needs rdma-write, which the card of node 0 lacks"}
    result.stdout.fnmatch_lines(["its trace: *test_closing_is_still_checked*"])


def test_started_command_shows_its_output_while_it_runs(lab, capfd):
    process = lab.start(["sh", "-c", "echo ready; echo steady >&2; exec sleep 60"])
    lab.until(lambda: process.output == "ready\nsteady\n", "its output")
    echoed = []
    lab.until(lambda: echoed.append(capfd.readouterr().out) or "".join(echoed) == process.output, "the echo")
    assert process.status is None


@pytest.mark.srdlab(provider="srd")
def test_buffer_of_a_dead_worker_says_so(lab):
    endpoint = lab.endpoint()
    buffer = endpoint.buffer(8)
    endpoint.kill()
    with pytest.raises(Disconnected, match=r"the worker on node 0 \(pid \d+\) is dead, and its endpoints and buffers"):
        bytes(buffer)


@pytest.mark.parametrize("line", ["./fi_mybench -x", "env A=1 fi_rdm_mine", "fi_info", "ib_my_bw", "ibv_my_pingpong"])
def test_pair_leaves_other_programs_alone(line):
    plan = pairing.plan(line.split(), None, pairing.LOOPBACK, 1)
    assert plan.server == plan.client == line.split()
