"""srdlab conform gives back the profile that it was run on, and shows where a card and the model differ."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import tomllib

import pytest

import manual
from srdlab.conform import compare, results, runner
from srdlab.conform.derive import derive
from srdlab.conform.probe import Answer, Outcome, Skip
from srdlab.conform.probes import PROBES, TOPICS
from srdlab.spec import profile
from srdlab.util.errors import SrdlabError
from support import srdlab

INEXACT = {key for key in profile.KEYS if profile.is_timed(key) or key in profile.HOST_KEYS}
UNLIKE_ANY = {
    "device_id": "0xefa1",
    "link_gbps": 60,
    "comp_vectors": 5,
    "sub_cqs": 3,
    "max_contexts": 21,
    "max_pd": 17,
    "max_ah": 99,
    "max_qp": 48,
    "max_cq": 70,
    "max_cqe": 128,
    "max_mr": 3000,
    "max_mr_size": "5G",
    "max_mr_pages": 1234567,
    "max_sq_wr": 512,
    "max_rq_wr": 1024,
    "max_sq_sge": 1,
    "max_rq_sge": 2,
    "max_llq_size": "16K",
    "max_tx_batch": 7,
    "min_sq_wr": 24,
    "inline_size": 12,
    "inline_size_ex": 72,
    "mtu": 3000,
    "max_rdma_size": "3M",
    "rdma_read": False,
    "rdma_write": True,
    "unsolicited_write_recv": False,
    "rnr_retry": False,
    "cq_notifications": False,
    "in_order_128": True,
    "comp_counters": False,
    "request_id_64": True,
    "cq_external_memory": False,
}


def conform(folder, *words):
    """Returns the profile, and the report's questions by name."""
    done = srdlab("conform", "--output", folder / "card.toml", "--report", folder / "report.json", *words)
    assert done.returncode == 0, done.stderr
    report = json.loads((folder / "report.json").read_text())
    assert report["version"] == 1
    assert f"{len(PROBES)} questions" in done.stdout
    return profile.load(folder / "card.toml"), {each["name"]: each for each in report["questions"]}


def untimed(card):
    return {key: value for key, value in card.values.items() if key not in INEXACT}


def assert_agreement(questions):
    assert [each for each in questions.values() if each["verdict"] == "differs"] == []
    assert [
        each for each in questions.values() if "failed" in (each["card"]["outcome"], each["model"]["outcome"])
    ] == []


def answered(**values):
    """Results with these answers and no others."""
    answers = {probe.name: Answer(Outcome.SKIPPED, "not asked") for probe in PROBES}
    answers |= {name: Answer(Outcome.ANSWERED, value) for name, value in values.items()}
    return results.Results({"name": "efa_0", "instance_type": 'odd "name"'}, answers)


def loaded(derived, folder):
    (folder / "derived.toml").write_text(derived.text)
    return profile.load(folder / "derived.toml")


@pytest.mark.parametrize("name", profile.shipped_names())
def test_a_shipped_profile_comes_back_without_disturbing_anyone(tmp_path, name):
    card = results.collect({"target": "model", "device": name})
    found, shipped = loaded(derive(card, on_hardware=False), tmp_path), profile.load(name)
    assert (untimed(found), found.instance_type) == (untimed(shipped), shipped.instance_type)
    assert [probe for probe, answer in card.answers.items() if answer.outcome is Outcome.FAILED] == []
    held_back = {probe for probe, answer in card.answers.items() if answer.value == "needs --disruptive"}
    assert held_back == {probe.name for probe in PROBES if probe.disruptive}


@pytest.mark.slow
@pytest.mark.parametrize("name", profile.shipped_names())
def test_the_command_gives_back_a_shipped_profile(tmp_path, name):
    found, questions = conform(tmp_path, "--device", name, "--disruptive")
    assert untimed(found) == untimed(profile.load(name))
    assert_agreement(questions)


def test_a_profile_unlike_any_shipped_one_comes_back(tmp_path):
    assert UNLIKE_ANY.keys() == profile.KEYS.keys() - INEXACT
    settings = [f"--set={key}={value}" for key, value in UNLIKE_ANY.items()]
    found, questions = conform(tmp_path, "--disruptive", "--nic", 1, *settings)
    assert untimed(found) == {key: profile.KEYS[key].read(value) for key, value in UNLIKE_ANY.items()}
    assert found.observed == set()
    assert_agreement(questions)
    assert questions["sub_cq_assignment"]["card"]["value"] == "0/1 2/0 1/2"
    assert questions["read_wrong_qkey"]["card"] == {"outcome": "skipped", "value": "needs RDMA read"}


@pytest.fixture(scope="module")
def healthy():
    return results.collect({"target": "model", "set": ["rnr_delay=2ms"]}, disruptive=True)


def test_the_probes_find_what_the_fidelity_page_says(healthy):
    expected = {
        "wrong_qkey": "status 9; receiver: no CQE",
        "wrong_qkey_is_counted": True,
        "short_receive": "status 11; receiver: status 6",
        "short_receive_is_consumed": True,
        "bad_receive_key": "status 12; receiver: status 5",
        "target_in_init": "status 9; receiver: no CQE",
        "foreign_ah_and_bad_key": "status 4; QP in RTS",
        "bad_key_and_above_mtu": "status 5; QP in RTS",
        "above_mtu": "status 6; QP in RTS",
        "error_with_sends": "status 1 x2",
        "error_with_receives": "status 1 x2",
        "destroy_with_receives": "no CQE",
        "retries_counted": 2,
        "retry_holds_up_others": False,
        "cq_overflow": "success; nothing is readable",
        "arming_sees_pending": True,
        "polling_disarms": False,
        "stale_arming_works": False,
        "counter_limits": "512 up to 2147483647, operations 0x37",
        "new_counter_is_zeroed": False,
        "counter_wraps_to": 0,
        "counter_above_limit": "EINVAL",
        "write_with_immediate_counts_as": "receives 0, remote writes 1",
        "flush_is_counted": True,
        "duplicate_ah": "one number",
        "qpn_is_reused": True,
        "key_is_reused": False,
        "read_wrong_qkey": "status 9",
        "read_from_other_pd": "status 7",
        "read_without_reverse_ah": "status 14",
        "empty_read_stale_lkey": "status 5",
        "empty_read_stale_rkey": "status 7",
        "read_too_long": "status 6",
        "unsolicited_mismatch": "status 18",
        "refused_write": "status 10; nothing is written",
        "datagram_prefix": "skipped; the length counts 40",
        "srd_to_datagram": "status 9; receiver: no CQE",
        "service_levels": "all accepted",
        "rnr_retry_too_high": "EINVAL",
        "odd_cq_depth": "EINVAL",
        "oversized_mr": "EINVAL",
        "reordering": "arriving: 10% or more; completing: 10% or more",
        "packets_for_sends": 8,
        "packets_for_read": 9,
    }
    assert {name: healthy.answers[name].value for name in expected} == expected
    assert {answer.outcome for answer in healthy.answers.values()} == {Outcome.ANSWERED}
    # A busy machine can only make it longer.
    assert healthy.answers["rnr_delay"].value > 1_000_000


def test_a_card_that_behaves_otherwise_shows_in_the_table(healthy):
    faults = ["error:status=13,op=write-imm", "kill:op=write"]
    # At this rate no packet waits for its turn, so none can be overtaken, however the process is scheduled.
    values = ["max_ah=77", "latency=1ns", "packet_rate=1000000000"]
    card = results.collect({"target": "model", "set": values, "faults": faults, "seed": 1})
    rows = compare.rows(card, healthy)
    different = {row.probe.name for row in rows if row.verdict is compare.Verdict.DIFFERS}
    assert different >= {"max_ah", "refused_write", "reordering", "packets_for_write"}
    assert different.isdisjoint({"max_pd", "read_wrong_qkey", "cq_overflow"})

    table = compare.table(rows)
    lines = [" ".join(line.split()) for line in table.splitlines()]
    assert "! max_ah 77 1024" in lines
    assert "max_pd 256 256" in lines
    assert "! unsolicited write to a QP without the flag status 13 status 18" in lines
    assert "! tx_pkts for a write of 64 KiB no answer: ended by SIGKILL 8" in lines
    assert "? max_contexts needs --disruptive 256" in lines
    assert "13=unresponsive" in table
    assert f"{len(different)} different (!)" in lines[-1]


def test_only_what_hardware_answered_is_observed(tmp_path):
    card = answered(device_id=0xEFA0, rdma_read=True, max_rdma_size=2**30, max_qp=64, max_cqe=2**20)
    derived = derive(card, on_hardware=True)
    found = loaded(derived, tmp_path)
    assert derived.base == "p4d"
    assert found.observed == {"device_id", "rdma_read", "max_rdma_size", "max_qp"}
    assert found.values == profile.load("p4d").values | {"max_qp": 64}
    assert found.instance_type == 'odd "name"'
    assert "max_cqe = 32768  # the card has 1048576, which the model cannot take" in derived.text
    assert "observed" not in tomllib.loads(derive(card, on_hardware=False).text)


@pytest.mark.parametrize(("timed", "written", "observed"), [(120_000, 100_000, False), (2_500_000, 2_500_000, True)])
def test_a_time_replaces_the_assumed_one_only_beyond_the_noise(tmp_path, timed, written, observed):
    card = answered(rnr_delay=timed)
    found = loaded(derive(card, on_hardware=True), tmp_path)
    assert (found.values["rnr_delay"], "rnr_delay" in found.observed) == (written, observed)
    (row,) = (row for row in compare.rows(card, answered(rnr_delay=100_000)) if row.probe.name == "rnr_delay")
    assert row.verdict == ("timing" if observed else "same")


def skip():
    raise Skip("needs a second card")


@pytest.mark.parametrize(
    ("ask", "timeout", "answer"),
    [
        (lambda: 7, 30, Answer(Outcome.ANSWERED, 7)),
        (skip, 30, Answer(Outcome.SKIPPED, "needs a second card")),
        (lambda: os.close(-1), 30, Answer(Outcome.FAILED, "EBADF")),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 30, Answer(Outcome.FAILED, "ended by SIGKILL")),
        (lambda: os._exit(3), 30, Answer(Outcome.FAILED, "exited with 3")),
        (lambda: time.sleep(60), 0.1, Answer(Outcome.FAILED, "still running after 0.1 s")),
    ],
)
def test_a_probe_that_fails_crashes_or_hangs_still_gives_an_answer(ask, timeout, answer):
    assert runner.isolated(ask, timeout) == answer


def answer_line(name, outcome, value):
    return runner.MARK + json.dumps({"name": name, "outcome": outcome, "value": value})


def test_a_run_that_is_cut_short_keeps_its_answers():
    lines = ["Welcome!", answer_line("identity", "answered", '{"name": "efa_0"}'), answer_line("mtu", "answered", 8928)]
    found = results.parse("\n".join([*lines, answer_line("max_qp", "answered", 256)[:-3]]), 255)
    assert found.answers["mtu"] == Answer(Outcome.ANSWERED, 8928)
    assert found.answers["max_qp"] == Answer(Outcome.FAILED, "the probes exited with 255 first")
    with pytest.raises(SrdlabError, match="exited with 1 before their first answer\nNo module named srdlab"):
        results.parse("No module named srdlab", 1)


def test_a_missing_card_is_named(lab):
    result = lab.run([sys.executable, "-m", runner.__name__, "--nic=3"])
    with pytest.raises(SrdlabError, match="there is no RDMA device 3; libibverbs lists rdmap"):
        results.parse(result.output, result.status)


def test_the_probes_load_nothing_of_the_model():
    code = f"import sys, {runner.__name__}; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=60
    ).stdout
    assert "srdlab._verbs" in modules.split()
    assert "srdlab._control" not in modules.split()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--device", "mine.toml", "--output", "./mine.toml"], "would be overwritten"),
        (["--output", "mine.toml", "--report", "mine.toml"], "would be overwritten"),
        (["--output", "absent/card.toml"], "--output: there is no folder"),
        (["--nic", "first"], "--nic: 'first' is not a whole number"),
        (["--output", "mine.toml", "--set", "max_qps=3"], "did you mean 'max_qp'"),
    ],
)
def test_bad_usage_is_named_and_costs_no_file(tmp_path, words, message):
    (tmp_path / "mine.toml").write_text('base = "p5"\n')
    done = srdlab("conform", *words, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert (tmp_path / "mine.toml").read_text() == 'base = "p5"\n'


def test_names_are_unique_and_every_topic_and_disruptive_probe_is_documented():
    page = re.sub(" +", " ", manual.page("conform.md"))
    assert len({probe.name for probe in PROBES}) == len(PROBES)
    assert [topic.title for topic in TOPICS if f"| {topic.title} |" not in page] == []
    assert [probe.name for probe in PROBES if probe.disruptive and f"`{probe.name}`" not in page] == []
