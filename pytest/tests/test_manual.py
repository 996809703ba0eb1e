"""The manual's commands run, page by page and in the page's order, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import manual
from srdlab import cli
from srdlab.hunt import known
from srdlab.util import installation
from support import MPI_SETTINGS, ROOT, SRDLAB, mpi_command, runtime, srdlab

PAGES = {path.name: path for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md")))}
QUICK_PAGES = {"README.md"}
# test_docs.py, test_runfabtests.py and test_tutorial.py take their commands from these.
PAGES_WITH_OWN_TESTS = {"faults.md", "fabtests.md", "tutorial.md"}
# What builds, installs, soaks or boots a guest is the business of a lane.
RUN_BY_A_LANE = re.compile(
    r"(make|pip|podman|\.ci/run|ci/\S+|\w+=\S+ (make|fi_info|ci/\S+)) |\. \.venv/|.*(target rxe|test_soak\.py)"
)
# Examples that would take many minutes are given less to do.
SHORTENED = {
    r"--seeds \d+": "--seeds 5",
    r"--time \d+": "--time 2",
    r"--srdlab-seeds \d+ -n \d+": "--srdlab-seeds 5",
    r"^(srdlab test( --[a-z]+ (?!-)\S+)*)$": r"\1 read-nack",
    r"^(pytest --pyargs srdlab.scenarios .*)": r"\1 -k read_nack",
    r"^srdlab bench --hosts": "srdlab bench sweep-read --contenders srd --rounds 1 --hosts",
    r"--rounds \d+": "--rounds 1",
}
USERS_FILES = {
    "program.c": "#include <rdma/fabric.h>\nint main(void) { return !fi_version(); }\n",
    "test_own.py": "def test_transfer(lab):\n    lab.pair('srdlab-transfer')\n",
    "server": '#!/bin/sh\nexec srdlab-transfer "$2"\n',
    "client": '#!/bin/sh\nexec srdlab-transfer "${1#*:}" "${1%:*}"\n',
}


def commands_of(page):
    """Each command without its comment, and the exit statuses that the comment allows."""
    for block in re.findall(r"^```sh\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE):
        for line in re.findall(r"(?:[^'\n#]|'[^']*')+(?:#.*)?", re.sub(r"(?m)^#.*|\\\n", "", block)):
            command, _, comment = line.partition(" # ")
            statuses = re.search(r"exits with (\d+)( if)?", comment)
            yield command.strip(), {0} if not statuses else {int(statuses[1]), *[0] * bool(statuses[2])}


def runnable(page):
    return [each for each in commands_of(page) if not RUN_BY_A_LANE.match(each[0] + " ")]


def with_stand_ins(command, request, folder):
    """Puts this machine's hosts, prefixes and programs in place of the reader's."""
    env = {**os.environ, "PATH": f"{Path(SRDLAB).parent}:{os.environ['PATH']}"}
    for pattern, replacement in SHORTENED.items():
        command = re.sub(pattern, replacement, command)
    command = re.sub(r"(?:/opt/(?=libfabric)|\.deps/)([\w.-]+)", lambda found: str(runtime(found[1])), command)
    command = command.replace("/opt/amazon/efa", str(installation.stack_prefixes()[0]))
    if "gpu-1" in command:
        hosts = request.getfixturevalue("hosts")
        command = command.replace("gpu-1", "one").replace("gpu-2", "two")
        command = re.sub(r"(--\S*)hosts \S+", rf"\g<0> \1ssh-command={shlex.quote(hosts.ssh_command)}", command)
    if "mpiexec" in command:
        mpi = "mpich" if "MPIR_CVAR" in command else "openmpi"
        mpiexec, *_, program = mpi_command(mpi, "allreduce", folder)
        command = command.replace("mpiexec", str(mpiexec)).replace("./program", str(program))
        env |= {key: str(value) for key, value in MPI_SETTINGS["openmpi"].items()}
    if " FILE" in command and not (folder / "FILE").exists():
        fault = "mr-exhausted:node=0,size=2M..8M"
        assert srdlab("pair", "--fault", fault, "--trace", folder / "FILE", "--", "srdlab-transfer").returncode == 0
    return command, env


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[] if page in QUICK_PAGES else [pytest.mark.slow, pytest.mark.versions])
        for page in PAGES
        if page not in PAGES_WITH_OWN_TESTS and runnable(page)
    ],
)
def test_commands_run(page, request, tmp_path):
    for name, text in USERS_FILES.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    for shown, statuses in runnable(page):
        command, env = with_stand_ins(shown, request, tmp_path)
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=240)
        assert done.returncode in statuses, f"{command}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"


def test_make_targets_exist():
    text = "".join(path.read_text() for path in PAGES.values())
    named = set(re.findall(r"(?:^|`)make ([a-z][a-z-]+)", text, re.MULTILINE))
    assert {"demo", "test", "bench"} <= named
    assert named <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    assert page == "README.md" or f"({PAGES[page].relative_to(ROOT)})" in PAGES["README.md"].read_text()


def test_every_command_and_option_is_in_the_manual():
    sections = dict(re.findall(r"^## `(\w+)`\n(.*?)^```$", manual.page("commands.md"), re.DOTALL | re.MULTILINE))
    for name, parser in cli.build_parser().subcommands.items():
        for option, action in parser.options.items():
            assert action.help, f"{name} {option}"
            assert option in sections[name]


def test_every_generated_part_is_filled_in():
    marked = [name for name, path in PAGES.items() if "<!--" in path.read_text()]
    assert marked
    assert [name for name in marked if "<!--" in manual.page(name)] == []


def test_every_known_bug_is_explained():
    for name in known.BUGS:
        assert {"Trigger", "Effect"} <= known.description(name).keys(), name
    assert "Cause: `util_cancel_src`" in srdlab("list", "bugs", "cancel-directed").stdout
    mistyped = srdlab("list", "bugs", "cancel-direct")
    assert (mistyped.returncode, "'cancel-directed'" in mistyped.stderr) == (2, True)
