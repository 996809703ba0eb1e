"""A reader who follows docs/tutorial.md sees what the page shows, and the examples and completion are as described."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from srdlab.spec.faults import Fault
from support import ROOT, SRDLAB, srdlab

PAGE = (ROOT / "docs/tutorial.md").read_text()
ENV = {**os.environ, "PATH": f"{Path(SRDLAB).parent}:{os.environ['PATH']}"}


def shell(command, folder):
    done = subprocess.run(["bash", "-c", command], cwd=folder, env=ENV, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout + done.stderr


def without_numbers(text):
    """Times, seeds and line numbers may differ from the page's."""
    return re.sub(r" +", " ", re.sub(r"\d[\d.]*", "N", text))


def apply(diff, path):
    before, after = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
    assert before in path.read_text()
    path.write_text(path.read_text().replace(before, after))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_tutorial(tmp_path):
    folder, output, replays = tmp_path, "", 0
    for kind, block in re.findall(r"^```(\w*)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        if kind == "diff":
            apply(block, folder / "mailbox.c")
        elif kind == "python":
            assert block in (folder / "test_mailbox.py").read_text()
        elif not kind:
            for line in block.splitlines():
                assert without_numbers(line).strip() in without_numbers(output), output
        for command in block.replace("\\\n", "").splitlines() if kind == "sh" else ():
            if command.startswith("cd "):
                folder /= command.removeprefix("cd ")
                continue
            status, output = shell(command, folder)
            assert status == ("# exits with 1" in command), f"{command}\n{output}"
            for replay in re.findall(r"replay: +(.*)", output):
                status, again = shell(replay, folder)
                assert (status, "the record has not arrived" in again) == (1, True)
                replays += 1
    assert replays == 1
    assert "20 passed" in output


def test_faults_for_applications_are_valid():
    specs = re.findall(r"--fault ([^ `]+)", (ROOT / "docs/applications.md").read_text())
    assert len([Fault(spec) for spec in specs]) >= 5


def test_example_overwrites_nothing(tmp_path):
    assert "tutorial" in srdlab("example").stdout.split()
    assert shell("srdlab example tutorial && echo mine >tutorial/mailbox.c", tmp_path)[0] == 0
    status, output = shell("srdlab example tutorial", tmp_path)
    assert (status, "there already" in output, (tmp_path / "tutorial/mailbox.c").read_text()) == (2, True, "mine\n")
    assert "tutorial" in shell("srdlab example tutorail", tmp_path)[1]


@pytest.mark.parametrize(
    ("words", "expected"),
    [("srdlab hu", "hunt"), ("srdlab run --determ", "--deterministic"), ("srdlab pair --fault mr-ex", "mr-exhausted")],
)
def test_bash_completes(tmp_path, words, expected):
    script = f"""eval "$(srdlab completion bash)"; COMP_WORDS=({words}); COMP_CWORD={words.count(" ")}
        $(complete -p srdlab | grep -oP '(?<=-F )\\S+'); echo "${{COMPREPLY[@]}}" """
    assert shell(script, tmp_path) == (0, f"{expected}\n")
