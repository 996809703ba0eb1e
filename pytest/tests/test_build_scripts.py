"""What a build says on a machine that lacks things. The package managers are stand-ins that change nothing."""

import os
import shutil
import subprocess
import sys

import pytest

from srdlab.targets.rxe import image
from srdlab.util.errors import SrdlabError
from support import ROOT

APT = {
    "apt-get": 'echo "$*" >>"${0%/*}/asked"',
    "dpkg-query": "case $4 in cmake | libpci-dev) ;; *) echo installed; esac",
}
DNF = {"dnf": APT["apt-get"], "rpm": "case $4 in make | libnl3-devel | pciutils-devel) exit 1; esac"}
NEW_PYTHON = f'exec "{sys.executable}" "$@"'


@pytest.fixture
def machine(tmp_path):
    """Gives a PATH with only a shell's tools and those programs."""

    def with_programs(programs):
        for name in ("bash", "dirname", "readlink", "grep", "sed", "awk"):
            (tmp_path / name).symlink_to(shutil.which(name))
        for name, body in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        return str(tmp_path)

    return with_programs


def script(line, **env):
    return subprocess.run(f"ci/{line}".split(), cwd=ROOT, env=env, capture_output=True, text=True, timeout=30)


@pytest.mark.parametrize(
    ("programs", "command"),
    [
        ({**APT, "python3": NEW_PYTHON}, "apt-get install -y --no-install-recommends cmake libpci-dev'"),
        ({**APT, "python3": NEW_PYTHON, "cmake": "true"}, "--no-install-recommends libpci-dev'"),
        ({**APT, "python3": "false"}, "recommends python3.11-dev python3.11-venv cmake libpci-dev'"),
        ({**DNF, "python3": "false"}, "dnf install -y python3.11-devel make libnl3-devel pciutils-devel"),
        ({**DNF, "python3": "false", "python3.12": NEW_PYTHON}, "dnf install -y make libnl3-devel pciutils-devel"),
    ],
    ids=["apt", "own-cmake", "apt-old-python", "dnf-old-python", "dnf"],
)
def test_missing_packages_are_named_at_once(machine, tmp_path, programs, command):
    done = script("packages build", PATH=machine(programs), INSTALL_PACKAGES="no")
    assert (done.returncode, done.stderr.endswith(f"{command}\n")) == (1, True), done.stderr
    assert done.stderr.startswith("srdlab needs Python 3.11") == (NEW_PYTHON not in programs.values())
    assert not (tmp_path / "asked").exists()


def test_python_that_was_named_is_not_replaced(machine):
    done = script("python", PATH=machine({"python3": NEW_PYTHON, "old": "false"}), PYTHON="old")
    assert (done.returncode, done.stdout, "PYTHON=old" in done.stderr) == (1, "", True)


def test_pip_installs_no_system_package(machine, tmp_path):
    pytest.importorskip("setuptools", reason="needs setuptools")
    words = sys.executable, "setup.py", "egg_info", "-e", tmp_path, "build", "-b", tmp_path / "build"
    done = subprocess.run(words, cwd=ROOT, env={"PATH": machine(APT)}, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.endswith("cmake libpci-dev'\n")) == (1, True), done.stderr
    assert not (tmp_path / "asked").exists()


@pytest.mark.skipif(
    not os.path.exists("/etc/debian_version") or os.path.exists("/etc/lsb-release"), reason="needs Debian"
)
def test_mirror_of_a_cloud_image(machine, tmp_path):
    (tmp_path / "debian.list").write_text("# a comment\nhttps://mirror.invalid/debian\tpriority:1\n")
    path = machine({"apt-get": f"echo mirror+file:{tmp_path}/debian.list/"})
    assert script("debian-mirror", PATH=path).stdout == "https://mirror.invalid/debian\n"


def test_mirror_is_the_named_one_or_none(machine):
    path = machine({"apt-get": "echo http://mirror.invalid/ubuntu/"})
    assert script("debian-mirror", PATH=path).returncode == 1
    assert script("debian-mirror", PATH=path, DEBIAN_MIRROR="file:/debian/").stdout == "file:/debian\n"


@pytest.mark.parametrize(
    ("programs", "message"),
    [
        (APT, r"needs some packages: sudo apt-get install qemu-system-x86 iproute2 kmod$"),
        (DNF, r"needs Debian's kernel, .* machine; and some packages: sudo dnf install qemu-system-x86 iproute$"),
    ],
    ids=["apt", "dnf"],
)
def test_guest_names_all_that_it_lacks(machine, monkeypatch, tmp_path, programs, message):
    monkeypatch.setattr(image, "SEARCH_PATH", machine(programs))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(SrdlabError, match=message):
        image.check_tools()
