"""Runs of a hunt that get in each other's way are no finding."""

import pytest

from test_hunt_programs import hunt, pytestmark, signatures  # noqa: F401

# The first run keeps the folder, in real time, until another has failed to make it.
NEEDS_A_FOLDER = """
mkdir taken || { touch clashed; exit 1; }
until [ -e clashed ]; do sleep 1; done
rmdir taken
"""


def test_program_with_a_fixed_file_passes(tmp_path):
    done, record = hunt(tmp_path, "--seeds", 4, "--jobs", 2, "--", "sh", "-c", NEEDS_A_FOLDER)
    assert (done.returncode, (tmp_path / "clashed").exists()) == (0, True), done.stdout
    assert [(each["seed"], each["signature"]) for each in record["seeds"]] == [(seed, None) for seed in range(4)]
    assert "failed beside other runs but not alone" in done.stderr


@pytest.mark.slow
def test_its_own_failure_is_the_only_finding(tmp_path):
    done, _ = hunt(tmp_path, "--seeds", 3, "--jobs", 2, "--no-shrink", "--", "sh", "-c", NEEDS_A_FOLDER + "exit 3")
    assert (done.returncode, (tmp_path / "clashed").exists()) == (1, True)
    assert signatures(done) == ["the program exits with 3"]
    assert "0 passed, 3 failed" in done.stdout
