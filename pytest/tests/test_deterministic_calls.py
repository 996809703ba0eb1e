"""The calls that the supervisor emulates keep the kernel's rules, as one program checks with it and without it."""

import subprocess

import pytest

import test_deterministic
from support import build

pytestmark = test_deterministic.pytestmark

CASES = (
    "clocks",
    "time_left",
    "bad_setting",
    "deleted_timer",
    "missed_expirations",
    "message_in_pieces",
    "file_lock",
    "futex_wakes",
    "own_core",
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build("kernel_rules", tmp_path_factory.mktemp("kernel_rules"), "-pthread", stack=False)


def every_case(program, step_ms):
    return "sh", "-c", f"for name in {' '.join(CASES)}; do {program} $name {step_ms} && echo $name; done"


def test_the_rules_are_the_kernels(program):
    done = subprocess.run(every_case(program, 5), capture_output=True, text=True, timeout=60)
    assert tuple(done.stdout.split()) == CASES, done.stderr


def test_the_supervisor_keeps_them(tmp_path, program):
    done, report = test_deterministic.run(tmp_path, *every_case(program, 10_000))
    assert (done.returncode, tuple(done.stdout.split())) == (0, CASES), done.stderr
    assert report["virtual_seconds"] > 300
