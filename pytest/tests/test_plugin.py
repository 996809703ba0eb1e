"""The `lab` fixture, here and in someone else's project."""

import re

from support import ROOT


def test_healthy_receiver_reads_the_message(lab):
    assert "received 4194304 bytes intact" in lab.pair("srdlab-transfer").output
    assert (lab.packets["LONGREAD_TAGRTM"], lab.packets["EOR"], lab.packets["READ_NACK"]) == (1, 1, 0)
    assert lab.counters(0)["rdma_read_bytes"] == 4 * 2**20


def test_receiver_out_of_mrs_falls_back_to_long_cts(lab):
    with lab.fault("mr-exhausted", node=0, size="2M..8M"):
        assert "received 4194304 bytes intact" in lab.pair("srdlab-transfer").output
    assert (lab.packets["READ_NACK"], lab.packets["LONGCTS_TAGRTM"]) == (1, 1)
    assert lab.counters(0)["rdma_read_wrs"] == 0


def test_examples_of_the_manual_pass(pytester):
    pytester.makepyfile(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/writing-tests.md").read_text(), re.DOTALL))
    )
    pytester.runpytest_subprocess("--strict-markers", timeout=120).assert_outcomes(passed=3)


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
            lab.pair("srdlab-transfer", timeout=3)

        @pytest.mark.srdlab(nic=2)
        def test_typo(lab):
            lab.run("true")

        def test_options(lab):
            assert lab.run("cat /sys/class/infiniband/rdmap79s0/device/device").output == "0xefa0\\n"
    """)
    result = pytester.runpytest_subprocess(
        "--srdlab-seed", "41", "--srdlab-device", "c5n", "--tb=short", "-k", "not hang", timeout=120
    )
    result.assert_outcomes(failed=3, passed=1)
    result.stdout.fnmatch_lines(
        ["*fault 'rnr' never fired", "*--srdlab-seed 41", "*exit status 3", "*last words", "*did you mean 'nics'?"]
    )
    result = pytester.runpytest_subprocess("-k", "hang", timeout=120)
    result.stdout.fnmatch_lines(["*timed out", "*Likeliest cause: fault 1 (stall:pkt=LONGREAD_*) is keeping back*"])


def test_other_peoples_tests_load_nothing_of_it(pytester):
    pytester.makepyfile("""
        import sys

        def test_modules():
            assert sorted(name for name in sys.modules if name.startswith("srdlab")) == ["srdlab", "srdlab.plugin"]
    """)
    pytester.runpytest_subprocess(timeout=60).assert_outcomes(passed=1)
