"""A program that polls until a deadline is not stuck."""

import pytest

from support import build
from test_deterministic import pytestmark, run  # noqa: F401

HOUR, YEAR = 3600, 365 * 24 * 3600


@pytest.mark.slow
def test_polling_is_a_hang_only_after_a_day(tmp_path):
    program = build("deadline", tmp_path, stack=False)
    for seconds in (120, 20 * HOUR):
        done, report = run(tmp_path, program, seconds, seconds=30)
        assert done.returncode == 0, done.stderr
        assert seconds <= report["virtual_seconds"] < 1.02 * seconds
    done, report = run(tmp_path, program, YEAR, seconds=30)
    assert (done.returncode, report["timed_out"], "only poll" in done.stderr) == (124, False, True)
