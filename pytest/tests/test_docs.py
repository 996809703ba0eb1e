"""The examples in docs/faults.md do what the page says."""

import errno
import re
import subprocess

import pytest

import manual
from srdlab.spec import faults, profile
from support import ROOT, reported

PAGE = (ROOT / "docs/faults.md").read_text()
# Under each kind's heading: a command, and a comment with its exit status.
EXAMPLES = re.findall(r"^### `([\w-]+)`\n.*?```sh\n(.*?)\n# exits with (\d+)", PAGE, re.DOTALL | re.MULTILINE)


def test_every_kind_and_profile_key_is_documented():
    assert [kind for kind, _, _ in EXAMPLES] == list(faults.KINDS)
    assert all(f"`{key}`" in PAGE or f"`{key}=" in PAGE for key in faults.READERS)
    assert set(profile.KEYS) <= set(re.findall(r"^\| `(\w+)`", manual.page("devices.md"), re.MULTILINE))


@pytest.mark.parametrize(("kind", "command", "status"), [pytest.param(*each, id=each[0]) for each in EXAMPLES])
def test_example(kind, command, status):
    done = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert f"--fault {kind}" in command
    assert done.returncode == int(status), done.stderr
    assert "never fired" not in done.stderr


@pytest.mark.parametrize(
    ("name", "command", "status"),
    [
        ("busy-network", "fi_rdm_tagged_pingpong -p efa -v -I 500 -S 64", 0),
        ("slow-receiver", "fi_rdm_tagged_pingpong -p efa -v -I 50 -S 64", 0),
        ("read-nack", "srdlab-transfer", 0),
        ("network-split", "fi_rdm_pingpong -p efa -f efa-direct -S 64", errno.ECONNABORTED),
    ],
)
def test_ready_fault_file(tmp_path, name, command, status):
    done, report = reported(tmp_path, "pair", "--faults", name, "--seed", 1, "--", *command.split())
    assert f"| `{name}` |" in PAGE
    assert done.returncode == status
    assert all(fault["fired"] for fault in report["faults"])
