"""Each way to install srdlab gives something that works with the checkout gone. These need pip's package index."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, TESTS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
STACK = ROOT / ".deps/stack"
# A file that shows each part of the stack to be there.
PARTS = {
    "rdma-core": "lib/libibverbs.so.1",
    "libfabric": "lib/libfabric.so.1",
    "fabtests": "bin/fi_rdm_pingpong",
    "perftest": "bin/ib_read_bw",
}
BUILT_PARTS = {name for name, sign in PARTS.items() if (STACK / sign).exists()}


def run(*words, cwd="/", **variables):
    """With none of this checkout's tools on PATH."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PYTHON", "MAKE"))}
    env |= {"PATH": "/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin", **variables}
    done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """A copy of the working tree, in a folder that also takes the builds' temporary files. It borrows our stack."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path / "gone/checkout"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    shutil.copytree(STACK, copy / ".deps/stack", symlinks=True)
    return copy


def pip(venv, checkout, *words):
    if not venv.exists():
        run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", *words, cwd=checkout, TMPDIR=checkout.parent)


def from_folder(venv, checkout):
    pip(venv, checkout, "install", ".")


def from_wheel(venv, checkout):
    pip(checkout.parent / "builder", checkout, "wheel", "--no-deps", "--wheel-dir", "dist", ".")
    (wheel,) = checkout.glob("dist/srdlab-*-abi3-*.whl")
    pip(venv, checkout, "install", wheel)


def from_git(venv, checkout):
    """pip's own clone has no stack, so this builds one."""
    run("git", "init", cwd=checkout)
    run("git", "add", ".", cwd=checkout)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test", cwd=checkout)
    pip(venv, checkout, "install", f"git+{checkout.as_uri()}")


def files_naming_a_checkout(folder, checkout):
    paths = [os.fsencode(f"{path}/") for path in (ROOT / ".deps", ROOT / "pytest", checkout.parent)]
    contents = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    assert contents
    return [file for file, content in contents.items() if any(path in content for path in paths)]


def fixed_run_paths(folder):
    """Those that would not move with the folder, apart from the prefix that the user named."""
    sections = run("sh", "-c", 'find "$0" -type f -exec readelf --dynamic {} + || true', folder)
    entries = {entry for path in re.findall(r"Library r\w*path: \[(.*)]", sections) for entry in path.split(":")}
    assert entries
    return [entry for entry in entries if not entry.startswith(("$ORIGIN/", os.environ.get("STACK") or "$ORIGIN/"))]


def check_stack(stack):
    assert {name for name, sign in PARTS.items() if (stack / sign).exists()} == BUILT_PARTS
    assert {path.parent.name for path in stack.glob("share/licenses/*/COPYING*")} == BUILT_PARTS
    if "rdma-core" in BUILT_PARTS:
        loaded = run("ldd", stack / "bin/ibv_devinfo")
        assert all(f"{driver} => {stack}/" in loaded for driver in ("libefa.so.1", "librxe-rdmav34.so"))


@pytest.mark.parametrize("install", [from_folder, from_wheel, from_git])
def test_package(tmp_path, checkout, install):
    venv = tmp_path / "venv"
    install(venv, checkout)
    shutil.rmtree(checkout.parent)

    (package,) = venv.glob("lib/python*/site-packages/srdlab")
    assert files_naming_a_checkout(package, checkout) == []
    assert fixed_run_paths(package) == []
    check_stack(package / "lib/stack")
    srdlab = venv / "bin/srdlab"
    assert "READ_NACK" in run(srdlab, "demo")
    for provider in ("efa", "srd"):
        assert " passed" in run(srdlab, "test", "read-nack", "--provider", provider)
    assert "PORT_ACTIVE" in run(srdlab, "run", "--", "ibv_devinfo")
    for line in ("fi_rdm_pingpong -p srd -v -I 5 -S 64", "ib_read_bw -c SRD -x 0 -F -n 100"):
        run(srdlab, "pair", "--strict", "--", *line.split())

    # A user's own program builds against what the package carries.
    stack, program = package / "lib/stack", tmp_path / "threads"
    flags = f"-I{stack}/include", f"-L{stack}/lib", f"-Wl,-rpath,{stack}/lib", "-pthread", "-lfabric"
    run("cc", "-D_GNU_SOURCE", TESTS / "programs/threads.c", "-o", program, *flags)
    assert "160 messages" in run(srdlab, "run", "--", program, "safe")


def test_make_install(lab, tmp_path, checkout):
    run("make", "install", "PREFIX=/opt/somewhere", f"DESTDIR={tmp_path}/stage", cwd=checkout)
    assert not (checkout / ".venv").exists()
    shutil.rmtree(checkout.parent)
    prefix = Path(shutil.move(tmp_path / "stage/opt/somewhere", tmp_path / "moved"))

    assert files_naming_a_checkout(prefix, checkout) == []
    assert fixed_run_paths(prefix) == []
    stack = prefix / "lib/srdlab/stack"
    check_stack(stack)
    assert sorted(path.name for path in prefix.glob("include/*")) == ["fi_ext_srd.h", "srdlab.h"]
    provider = prefix / "lib/libfabric/libsrd-fi.so"
    assert (f"libfabric.so.1 => {prefix}/" in run("ldd", provider)) == ("libfabric" in BUILT_PARTS)

    # The run lends only its fabric: the card, the provider and the program are the installed ones.
    installed = f"LD_PRELOAD={prefix}/lib/srdlab/libsrdlab-preload.so FI_PROVIDER_PATH={provider.parent}"
    assert "intact" in lab.pair(f"env {installed} {prefix}/lib/srdlab/bin/srdlab-transfer -p srd").output
    assert lab.counters(0)["rdma_read_wrs"] == 1

    client = tmp_path / "client"
    flags = f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lsrdlab"
    run("cc", "-D_GNU_SOURCE", TESTS / "programs/control_client.c", "-o", client, *flags)
    assert "from C fired 1" in lab.run([client]).output
