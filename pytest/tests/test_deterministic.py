"""A deterministic run is a function of its seed, keeps the kernel's rules, and says when it cannot."""

import platform
import re
import signal
import sys

import pytest

from srdlab.util.errors import UsageError
from support import build, reported, srdlab

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64, where the supervisor runs")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build("supervised", tmp_path_factory.mktemp("supervised"), "-O1", "-pthread", stack=False)


def run(tmp_path, *command, seed=1, subcommand="run", options=(), seconds=150, **more):
    words = "--deterministic", "--seed", seed, "--timeout", seconds, "--allow", "no-traffic", "--strict", *options
    return reported(tmp_path, subcommand, *words, "--", *command, timeout=seconds + 20, **more)


def test_seed_decides_a_race(tmp_path, program):
    first, again, other = (run(tmp_path, program, "race", seed=seed) for seed in (1, 1, 2))
    assert sorted(first[0].stdout) == sorted(other[0].stdout) == sorted("abcd" * 50 + "\n")
    assert (first[0].stdout, first[1]["digest"]) == (again[0].stdout, again[1]["digest"])
    assert first[0].stdout != other[0].stdout
    assert first[1]["digest"] != other[1]["digest"]


def test_clocks_and_random_bytes_come_from_the_seed(tmp_path):
    script = "date +%s; sleep 86400; date +%s; head -c 16 /dev/urandom | od -x"
    (first, report), (other, _) = (run(tmp_path, "bash", "-c", script, seed=s) for s in (1, 2))
    assert first.stdout.split()[:2] == other.stdout.split()[:2] == ["1700000000", "1700086400"]
    assert first.stdout != other.stdout
    assert report["virtual_seconds"] == pytest.approx(86400, abs=1)


@pytest.mark.parametrize(
    ("case", "output"),
    [
        ("spin", "seen"),
        ("large_transfer", "1 1 0\n1 7000"),
        ("stop_and_kill", "2 4 9"),
        ("main_exits", "executed"),
        (
            "timers",
            "timerfd 2000\ntimerfd 4000\nselect 0 0 0 7000\n"
            "alarm Interrupted system call 60 47000\ntimer Interrupted system call 2 50000",
        ),
        pytest.param("sleeps_after_a_spin", "seen\n3000000", marks=pytest.mark.slow),
        pytest.param("shared_memory", "12000", marks=pytest.mark.slow),
    ],
    ids=lambda value: value.split()[0],
)
def test_kernel_keeps_its_rules_and_the_run_repeats(tmp_path, program, case, output):
    (done, report), (_, again) = (run(tmp_path, program, case) for _ in range(2))
    assert (done.returncode, done.stdout.strip()) == (0, output), done.stderr
    assert report["digest"] == again["digest"]


@pytest.mark.parametrize(("case", "reason"), [("deadlock", "waits for ever"), ("livelock", "only poll")])
def test_stuck_run_ends_by_itself(tmp_path, program, case, reason):
    done, report = run(tmp_path, program, case)
    assert (done.returncode, report["timed_out"]) == (124, False)
    assert reason in done.stderr
    assert f"{case}  supervised.c" in done.stderr
    assert "to replay this run: srdlab run " in done.stderr


@pytest.mark.slow
def test_loop_that_real_time_must_break_is_named(tmp_path, program):
    done, report = run(tmp_path, program, "counting_spin")
    assert (done.returncode, done.stdout) == (125, "seen\n")
    assert "interrupted by real time" in report["warnings"][0]
    assert f"(supervised), at {program}+0x" in report["warnings"][0]


def test_input_from_outside_is_named(tmp_path):
    done, report = run(tmp_path, "cat", input="words")
    assert (done.returncode, done.stdout) == (125, "words")
    assert "input came from outside the run" in report["warnings"][0]


def test_timeout_ends_a_run_that_goes_on(tmp_path):
    done, report = run(tmp_path, "sh", "-c", "while :; do sleep 1; done", options=("--timeout", 0.5))
    assert (done.returncode, report["timed_out"]) == (124, True)


def test_self_check_passes_a_run_that_repeats(tmp_path, program):
    done, _ = run(tmp_path, program, "race", options=["--self-check"])
    assert (done.returncode, done.stdout.count("\n")) == (0, 1)
    assert "a second run of the seed did the same" in done.stderr


def test_self_check_names_the_thread_that_differs(tmp_path):
    script = f"cd {tmp_path}; test -e seen && sleep 1; touch seen"
    done, report = run(tmp_path, "sh", "-c", script, options=["--self-check"])
    assert done.returncode == 125
    assert re.search(r"first differed .* process \d+ \((sh|sleep)\)", report["warnings"][0])


@pytest.mark.slow
def test_self_check_shows_the_row_that_differs(tmp_path):
    script = f'echo >>{tmp_path}/$0; exec fi_rdm_pingpong -p efa -I 1 -S $(wc -l <{tmp_path}/$0) -E={{port}} "$@"'
    command = "sh", "-c", script, "server", ":::", "sh", "-c", script, "client", "{server}"
    _, report = run(tmp_path, *command, subcommand="pair", options=["--self-check"])
    assert re.search(r"row \d+ of the ladder", report["warnings"][-1])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["crash", "deadlock"])
def test_gdb_gets_the_failure(tmp_path, program, case):
    done, _ = run(tmp_path, "sh", "-c", f"exec {program} {case}", options=["--stop-at", "failure"], input="bt\n")
    assert done.returncode == 125
    assert re.search(rf"{case} \(\)\s+at .*supervised.c", done.stdout), done.stdout + done.stderr


@pytest.mark.slow
def test_gdb_gets_the_call_that_made_a_row(tmp_path):
    trace = tmp_path / "trace.pcapng"
    run(tmp_path, "srdlab-transfer", subcommand="pair", options=["--trace", trace])
    rows = srdlab("trace", "--numbers", "--no-fold", trace).stdout.splitlines()
    first_qp = next(row for row in rows if "create_qp" in row).split()[0]
    options = ["--stop-at", first_qp, "--trace", trace]
    done, _ = run(tmp_path, "srdlab-transfer", subcommand="pair", options=options, input="bt\n")
    assert "create_qp" in done.stdout, done.stdout + done.stderr
    assert srdlab("trace", "--numbers", "--no-fold", trace).stdout.splitlines()[-1].split()[0] == first_qp


@pytest.mark.parametrize("words", [["--self-check"], ["--stop-at", "3"], ["--deterministic", "--gdb-node", "0"]])
def test_option_without_the_one_that_it_needs(words):
    done = srdlab("run", *words, "--", "true")
    assert (done.returncode, "need" in done.stderr) == (2, True)


def test_missing_program(tmp_path):
    done, _ = run(tmp_path, "no-such-program")
    assert done.returncode == 127


def test_other_side_of_a_pair_gets_its_grace_in_virtual_time(tmp_path):
    server = (
        sys.executable,
        "-Sc",
        "import socket, time; s = socket.create_server(('127.0.0.1', {port})); time.sleep(99)",
    )
    done, report = run(tmp_path, *server, ":::", "sh", "-c", "sleep 2; exit 3", subcommand="pair")
    assert done.returncode == 3
    assert report["virtual_seconds"] == pytest.approx(7, abs=0.5)
    assert "sleep" in report["hang"]["cause"]


@pytest.mark.srdlab(deterministic=True, allow="no-traffic")
def test_time_of_a_lab_passes_only_while_the_test_waits(lab):
    process = lab.start(["sh", "-c", "trap 'exit 7' TERM; sleep 60; echo awake; while :; do sleep 1; done"])
    assert (process.wait(59), process.output) == (None, "")
    lab.until(lambda: process.output == "awake\n")
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 7
    with pytest.raises(UsageError, match="no endpoints"):
        lab.endpoint(0)
