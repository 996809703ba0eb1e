"""A run whose programs saw no card names the likely cause."""

import os
import shutil
import subprocess
import sys

import pytest

from srdlab.targets.model.no_card import NoCardWatch
from srdlab.util import elf, installation
from support import srdlab

TOLD = "no process opened a card, probably because "


@pytest.fixture(scope="module")
def static(tmp_path_factory):
    """A static program that sleeps for as many seconds as it has arguments."""
    folder = tmp_path_factory.mktemp("static")
    (folder / "main.c").write_text("#include <unistd.h>\nint main(int argc) { return sleep(argc - 1); }\n")
    if subprocess.run(["cc", "-w", "-static", "main.c", "-o", "static"], cwd=folder, timeout=60).returncode:
        pytest.skip("needs a static libc")
    return folder / "static"


def cause_in(*command):
    watch = NoCardWatch(os.environ["PATH"])
    watch.started(list(map(str, command)))
    return watch.cause() or ""


def test_static_program_is_named(static):
    assert f"{TOLD}{static} is linked statically" in srdlab("run", "--", static).stderr


def test_cause_is_named_when_the_program_fails_for_want_of_a_card():
    done = srdlab("run", "--", "sh", "-c", "env -i $(command -v ibv_devinfo)")
    assert done.returncode
    assert f"srdlab: {TOLD}'env -i' clears the environment" in done.stderr


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["/usr/bin/env", "-", "true"], "'env -' clears"),
        (["env", "-u", "HOME", "--ignore-environment", "true"], "--ignore-environment' clears"),
        (["env", "-u", "LD_PRELOAD", "true"], "'env -u LD_PRELOAD' clears"),
        (["bash", "-ec", "unset LD_PRELOAD;true"], "'unset LD_PRELOAD' clears"),
        (["mpiexec", "sudo", "-u", "nobody", "true"], "the command of 'sudo' runs as another user"),
        (["env", "A=1", "grep", "-i", "env"], ""),
        (["sh", "-c", "true # sudo env -i"], ""),
        (["sh", "-c", "echo 'unclosed"], ""),
    ],
)
def test_command_line_is_read(command, cause):
    assert cause in cause_in(*command)
    assert bool(cause) == bool(cause_in(*command))


def test_script_is_read(static, tmp_path):
    (script := tmp_path / "job").write_text(f"#!/usr/bin/env bash\n{script} again; {static}\n")
    script.chmod(0o755)
    assert cause_in(script).startswith(f"{static} is linked statically")


def test_python_is_not_read_as_a_shell_script():
    assert cause_in("sh", "-c", "su = 1")
    assert not cause_in(sys.executable, "-I", "-c", "su = 1")


def test_script_is_read_once_however_often_it_is_named(static, tmp_path):
    (script := tmp_path / "job").write_text("#!/bin/sh\n" + f"{script}\n" * 500)
    script.chmod(0o755)
    assert cause_in(script, static).startswith(f"{static} is linked statically")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("[{static!r}, *'123']", "static is linked statically"),
        ("['/bin/sleep', '3'], env={{}}", "whatever started sleep clears the environment"),
        ("['/bin/sleep', '3'], user=65534", "sleep runs as another user"),
    ],
)
def test_processes_are_watched(static, tmp_path, call, cause):
    if "user=" in call and os.geteuid():
        pytest.skip("needs root, to become another user")
    (tmp_path / "job.py").write_text(f"import subprocess\nsubprocess.run({call.format(static=str(static))})\n")
    assert TOLD + cause in srdlab("run", "--", sys.executable, tmp_path / "job.py").stderr


def test_nothing_is_guessed_without_evidence():
    assert "probably" not in srdlab("run", "--", "sh", "-c", "sleep 0.4; false").stderr
    assert "probably" not in srdlab("run", "--", "sh", "-c", "env -i true; ibv_devinfo; false").stderr


def test_build_for_the_unit_tests_is_named(tmp_path):
    original = next(path for each in installation.library_folders() if (path := each / "libfabric.so.1").exists())
    with open(shutil.copy(original, tmp_path), "ab") as library:
        library.write(b"\0efa_unit_test_data_path_ops.c\0")
    variable = f"--env=LD_LIBRARY_PATH={original.parent}"
    paired = srdlab(
        "pair", "--libfabric", tmp_path, variable, "--fault", "fail:verb=create_qp", "--", "srdlab-transfer"
    )
    hunted = srdlab("hunt", "--libfabric", tmp_path, "--seeds", 1)
    assert hunted.returncode == 2
    for done in (paired, hunted):
        assert "was built for efa's unit tests, with stubs for the data path" in done.stderr


def test_build_that_has_the_real_data_path_too_is_not_named(tmp_path):
    (library := tmp_path / "libfabric.so.1").write_bytes(b"\0efa_unit_test_data_path_ops.c\0efa_ibv_post_send\0")
    assert not elf.has_stub_data_path(library)


def test_commands_own_preload_does_not_take_the_card_away(lab):
    output = lab.run(["sh", "-c", "ibv_devices; cat /proc/self/maps"], env={"LD_PRELOAD": "libm.so.6"}).output
    assert "libm.so.6" in output
    assert lab.testbed.cards(0)[0].name in output
