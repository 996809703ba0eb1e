"""The examples in docs/faults.md do what the page says."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from srdlab import faults, profile
from support import ROOT, SRDLAB, runtime

PAGE = (ROOT / "docs/faults.md").read_text()
# Under each kind's heading: a command, and a comment with its exit status.
EXAMPLES = re.findall(r"^### `([\w-]+)`\n.*?```sh\n(.*?)\n# exits with (\d+)", PAGE, re.DOTALL | re.MULTILINE)


def test_every_kind_and_profile_key_is_documented():
    assert [kind for kind, _, _ in EXAMPLES] == list(faults.KINDS)
    assert all(f"`{key}`" in PAGE or f"`{key}=" in PAGE for key in faults.READERS)
    assert all(f"`{key}`" in (ROOT / "docs/devices.md").read_text() for key in profile.KEYS)


@pytest.mark.parametrize(
    ("kind", "command", "status"),
    [pytest.param(*each, id=each[0], marks=[pytest.mark.slow] * (".deps/cuda" in each[1])) for each in EXAMPLES],
)
def test_example(kind, command, status):
    if ".deps/cuda" in command:
        runtime("cuda")
    env = {**os.environ, "PATH": f"{Path(SRDLAB).parent}:{os.environ['PATH']}"}
    done = subprocess.run(command, shell=True, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
    assert f"--fault {kind}" in command
    assert done.returncode == int(status), done.stderr
    assert "never fired" not in done.stderr
