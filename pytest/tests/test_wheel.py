"""The manylinux wheel, as a user has it who has no privilege, compiler, network or checkout."""

import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from installing import PARTS, files_naming_a_build, fixed_run_paths, parts_of, run
from support import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64, for which the wheel is built"),
]
KEPT = ROOT / ".deps/manylinux"
SYSROOT = KEPT / "toolchain/x86_64-conda-linux-gnu/sysroot"
# Not the Python that the wheel is built with.
OTHER_PYTHON = "3.13"
PLATFORMS = ("manylinux_2_28", "manylinux_2_17", "manylinux2014", "manylinux2010")
HOME = "/tmp/home of user"
EFA = "/opt/amazon/efa"
OWN_FILES = {
    "passwd": "user:x:1000:1000::/tmp:/bin/sh\n",
    "group": "user:x:1000:\n",
    "hosts": "127.0.0.1 localhost\n",
}


def conda(name, compiled_in, *specs):
    run(ROOT / "ci/conda", "--as", compiled_in, KEPT / name, *specs, PYTHON=sys.executable)
    return KEPT / name


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    run(ROOT / "ci/wheel", dist, PYTHON=sys.executable)
    (wheel,) = dist.iterdir()
    return wheel


class System:
    """A root with a Python, a shell, coreutils and the mounts that are given. The user's home is all that it keeps."""

    def __init__(self, home, *mounts):
        self.home = home
        self.usr = conda("usr", "/usr", f"python={OTHER_PYTHON}", "bash", "coreutils", "bubblewrap")
        self.mounts = [
            *("--ro-bind", self.usr, "/usr", "--dev", "/dev", "--bind", "/proc", "/proc", "--ro-bind", "/sys", "/sys"),
            *("--tmpfs", "/tmp", "--bind", home, HOME, "--ro-bind", home / "etc", "/etc"),
            *("--symlink", "/usr/bin/bash", "/bin/sh", "--symlink", "/usr/bin/bash", "/bin/bash", *mounts),
        ]

    def run(self, *words, mounts=()):
        user = "--unshare-user", "--uid", "1000", "--gid", "1000", "--unshare-net", "--die-with-parent"
        variables = "--clearenv", "--setenv", "HOME", HOME, "--setenv", "PATH", f"{HOME}/venv/bin:/usr/bin:/bin"
        return run(self.usr / "bin/bwrap", *user, *variables, *self.mounts, *mounts, "--chdir", HOME, *words)

    def report(self, *words, mounts=()):
        self.run("srdlab", words[0], "--strict", "--report", "report.json", *words[1:], mounts=mounts)
        return json.loads((self.home / "report.json").read_text())


def each_into(folder, files):
    return [word for file in files for word in ("--ro-bind", file, f"{folder}/{file.name}")]


GLIBC = ("ld-linux-x86-64", "libc", "libm", "libdl", "librt", "libpthread", "libutil", "libresolv", "libnss_files")


def glibc_in(folder):
    return [file for name in GLIBC for file in folder.glob(f"{name}.so.[0-9]")]


@pytest.fixture(scope="module")
def old(tmp_path_factory, wheel):
    """On glibc 2.28, with the wheel installed."""
    if subprocess.run(["unshare", "--user", "--map-root-user", "--mount", "true"], timeout=30).returncode:
        pytest.skip("needs user and mount namespaces")
    home = tmp_path_factory.mktemp("home")
    (home / "etc").mkdir()
    for name, text in OWN_FILES.items():
        (home / "etc" / name).write_text(text)
    target = "--python-version", OTHER_PYTHON, *(f"--platform={name}_x86_64" for name in PLATFORMS)
    run(sys.executable, "-m", "pip", "download", "--only-binary=:all:", *target, "--dest", home / "wheels", wheel)
    system = System(
        home, *each_into("/lib64", glibc_in(SYSROOT / "lib64")), *each_into("/bin", [SYSROOT / "usr/bin/ldd"])
    )
    system.run("python3", "-m", "venv", "venv")
    system.run("pip", "install", "--no-index", "--find-links", "wheels", "srdlab")
    return system


@pytest.fixture(scope="module")
def new(old):
    """The same home, on this machine's glibc."""
    loader = Path("/lib64/ld-linux-x86-64.so.2")
    folder = loader.resolve().parent
    libraries = each_into(str(folder).removeprefix("/usr"), glibc_in(folder))
    return System(old.home, *libraries, *each_into("/lib64", [loader]))


@pytest.fixture(params=["old", "new"])
def system(request):
    return request.getfixturevalue(request.param)


def test_contents(wheel, tmp_path):
    assert wheel.name.endswith("-cp311-abi3-manylinux_2_28_x86_64.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    stack = tmp_path / "srdlab/lib/stack"
    assert files_naming_a_build(tmp_path) == []
    assert fixed_run_paths(tmp_path) == []
    assert parts_of(stack) == set(PARTS)

    assert {path.parent.name for path in stack.glob("share/licenses/*/COPYING*")} == {*PARTS, "libnl", "pciutils"}
    assert {path.name.partition("_")[0] for path in stack.glob("share/sources/*")} == {"pciutils", "perftest"}
    libraries = {path.name.partition(".")[0] for path in stack.glob("lib/*.so*")}
    rdma_core = {"libibverbs", "libefa", "libibumad", "librdmacm", "librxe-rdmav34"}
    assert libraries == {*rdma_core, "libfabric", "libnl-3", "libnl-route-3", "libpci"}
    assert [path for path in tmp_path.rglob("*.h") if b"NVIDIA intellectual property" in path.read_bytes()] == []


def test_systems_are_as_described(old, new):
    ask = "import os, shutil; print(os.confstr('CS_GNU_LIBC_VERSION'), os.geteuid(), shutil.which('cc'))"
    assert old.run("python", "-c", ask) == "glibc 2.28 1000 None\n"
    assert new.run("python", "-c", ask) == f"{os.confstr('CS_GNU_LIBC_VERSION')} 1000 None\n"
    old.run("test", "!", "-e", ROOT)


def test_demo(system):
    assert "READ_NACK" in system.run("srdlab", "demo")


@pytest.mark.parametrize(
    "line",
    [
        "-- fi_rdm_pingpong -p srd -v -I 5 -S 64",
        "-- ib_read_bw -c SRD -x 0 -F -n 100",
        "--fault no-p2p:node=0 --accel 1 -- fi_rdm_tagged_bw -p efa -D cuda -v -I 1 -w 0 -S 4194304",
        "--deterministic --seed 1 -- srdlab-transfer -p srd",
    ],
    ids=["srd", "perftest", "no-p2p", "deterministic"],
)
def test_pair(system, line):
    system.report("pair", *line.split())


def test_hooks_pass_on_to_the_default_version(system):
    """The oldest realpath() refuses NULL."""
    ask = "import ctypes; f = ctypes.CDLL(None).realpath; f.restype = ctypes.c_char_p; print(f(b'/usr/.', None))"
    assert system.run("srdlab", "run", "--", "python", "-c", ask) == "b'/usr'\n"


def test_program_of_this_machine_sees_the_card(new):
    """Since glibc 2.33, programs call stat() itself, which the glibc that the model was built with does not have."""
    (new.home / "stat.c").write_text(
        "#include <sys/stat.h>\n"
        'int main(void) { struct stat s; return stat("/dev/infiniband/uverbs0", &s) || !S_ISCHR(s.st_mode); }\n'
    )
    run("cc", "stat.c", "-o", "stat", cwd=new.home)
    new.run("srdlab", "run", "--", "./stat")


def test_prefix_of_the_efa_installer(old, tmp_path):
    """It has libfabric alone, which needs the system's rdma-core, and that is newer than the wheel's."""
    packages = conda("efa", "/opt/packages", "libfabric1=2.6.0", "rdma-core=65")
    for name in ("bin", "include", "lib64"):
        (tmp_path / name).mkdir()
    run(shutil.which("patchelf"), "--remove-rpath", shutil.copy(packages / "lib/libfabric.so.1", tmp_path / "lib64"))
    mounts = ["--ro-bind", tmp_path, EFA, "--ro-bind", packages, "/opt/packages"]
    for name in ("ibverbs.so.1", "efa.so.1", "rdmacm.so.1", "nl-3.so.200", "nl-route-3.so.200", "atomic.so.1"):
        mounts += ["--symlink", f"/opt/packages/lib/lib{name}", f"/lib64/lib{name}"]

    report = old.report("pair", "--libfabric", EFA, "--", "srdlab-transfer", mounts=mounts)
    assert all(node["libfabric"].startswith(EFA) for node in report["nodes"])
    assert all(node["rdma_core"].startswith("65") for node in report["nodes"])
    assert " passed" in old.run("srdlab", "test", "read-nack", "--libfabric", EFA, mounts=mounts)
