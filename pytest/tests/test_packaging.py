"""Each way to install srdlab from source works with the checkout gone. These need PyPI and conda-forge."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from installing import files_naming_a_build, fixed_run_paths, parts_of, run
from support import ROOT, TESTS, runtime

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
STACK = ROOT / ".deps/stack"
# The wheel's tests have the optimised build.
QUICK_BUILD = {"CFLAGS": "-Og -g", "LTO": ""}


def copy_of_checkout(parent):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = parent / "check out"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    return copy


def pip_install(venv, what, gone, **variables):
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", "--no-compile", what, TMPDIR=gone, **QUICK_BUILD, **variables)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Has venv/ and stage/, both from one build of a checkout in gone/, which borrowed our stack."""
    folder = tmp_path_factory.mktemp("installed")
    checkout = copy_of_checkout(folder / "gone")
    shutil.copytree(STACK, checkout / ".deps/stack", symlinks=True)
    # As a newer compiler may, this one warns.
    pip_install(folder / "my venv", checkout, folder / "gone", CPPFLAGS="-DTWICE=1 -DTWICE=2")
    places = "PREFIX=/opt/some where", f"DESTDIR={folder}/stage"
    run("make", "install", *places, cwd=checkout, PYTHON=sys.executable, **QUICK_BUILD)
    assert not (checkout / ".venv").exists()
    shutil.rmtree(folder / "gone")
    return folder


def check_stack(stack, parts):
    assert parts_of(stack) == parts
    assert parts <= {
        path.parent.name for path in stack.glob("share/licenses/*/*") if path.stem in ("COPYING", "LICENSE")
    }
    if "rdma-core" in parts:
        loaded = run("ldd", stack / "bin/ibv_devinfo")
        assert f"libefa.so.1 => {stack}/" in loaded
        assert f"{next(stack.glob('lib/librxe-*')).name} => {stack}/" in loaded


def check_package(venv, gone, parts, given=None):
    (package,) = venv.glob("lib/python*/site-packages/srdlab")
    assert files_naming_a_build(package, gone) == []
    assert fixed_run_paths(package, given) == []
    check_stack(package / "lib/stack", parts)
    srdlab = venv / "bin/srdlab"
    assert "READ_NACK" in run(srdlab, "demo")
    assert " passed" in run(srdlab, "test", "native-read", "--provider", "srd,efa")
    assert "PORT_ACTIVE" in run(srdlab, "run", "--", "ibv_devinfo")
    return package


def test_pip_in_a_checkout(installed, tmp_path):
    package = check_package(installed / "my venv", installed / "gone", parts_of(STACK))
    srdlab = installed / "my venv/bin/srdlab"
    for line in ("fi_rdm_pingpong -p srd -v -I 5 -S 64", "ib_read_bw -c SRD -x 0 -F -n 100"):
        run(srdlab, "pair", "--strict", "--", *line.split())

    # A user's own program builds against what the package carries.
    stack, program = package / "lib/stack", tmp_path / "threads"
    flags = f"-I{stack}/include", f"-L{stack}/lib", f"-Wl,-rpath,{stack}/lib", "-pthread", "-lfabric"
    run("cc", "-D_GNU_SOURCE", TESTS / "programs/threads.c", "-o", program, *flags)
    assert "160 messages" in run(srdlab, "run", "--", program, "safe")


@pytest.fixture
def no_mirror(tmp_path):
    (tmp_path / "apt.conf").write_text('Dir::Etc::SourceList "/dev/null"; Dir::Etc::SourceParts "/dev/null";\n')
    return {"APT_CONFIG": tmp_path / "apt.conf", "DEBIAN_MIRROR": "", "PKG_CONFIG_LIBDIR": tmp_path}


def test_pip_from_git_on_a_given_prefix(tmp_path, no_mirror):
    gone, given = tmp_path / "gone", shutil.copytree(runtime("stack"), tmp_path / "given prefix", symlinks=True)
    checkout = copy_of_checkout(gone)
    run("git", "init", cwd=checkout)
    run("git", "add", ".", cwd=checkout)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test", cwd=checkout)
    pip_install(tmp_path / "venv", f"git+{checkout.as_uri()}", gone, STACK=given, **no_mirror)
    shutil.rmtree(gone)
    check_package(tmp_path / "venv", gone, set(), given)


def test_stack_without_a_debian_mirror(lab, tmp_path, no_mirror):
    """The system has a libfabric, and no rdma-core."""
    ci, stack = shutil.copytree(ROOT / "ci", tmp_path / "check out/ci"), tmp_path / "moved"
    (tmp_path / "libfabric.pc").write_text("Name: libfabric\nDescription: a stand-in\nVersion: 2.1.0\n")
    said = run(ci / "stack", STACK="", PYTHON=sys.executable, **no_mirror)
    assert re.findall(r"(\w+) +(rdma-core|libfabric|fabtests)", said) == [("FETCH", "rdma-core"), ("SKIP", "fabtests")]
    shutil.move(ci.parent / ".deps/stack", stack)
    assert files_naming_a_build(stack, ci.parent) == []
    check_stack(stack, {"rdma-core"})
    assert "PORT_ACTIVE" in lab.run([stack / "bin/ibv_devinfo"]).output


def test_make_install(lab, tmp_path, installed):
    prefix = Path(shutil.move(installed / "stage/opt/some where", tmp_path / "moved"))
    assert files_naming_a_build(prefix, installed / "gone") == []
    assert fixed_run_paths(prefix) == []
    check_stack(prefix / "lib/srdlab/stack", parts_of(STACK))
    assert sorted(path.name for path in prefix.glob("include/*")) == ["fi_ext_srd.h", "srdlab.h"]
    provider = prefix / "lib/libfabric/libsrd-fi.so"
    assert (f"libfabric.so.1 => {prefix}/" in run("ldd", provider)) == ("libfabric" in parts_of(STACK))

    # The run lends only its fabric: the card, the provider and the program are the installed ones.
    variables = f"LD_PRELOAD={prefix}/lib/srdlab/libsrdlab-preload.so FI_PROVIDER_PATH={provider.parent}"
    assert "intact" in lab.pair(f"env {variables} {prefix}/lib/srdlab/bin/srdlab-transfer -p srd").output
    assert lab.counters(0)["rdma_read_wrs"] == 1

    client = tmp_path / "client"
    flags = f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lsrdlab"
    run("cc", "-D_GNU_SOURCE", TESTS / "programs/control_client.c", "-o", client, *flags)
    assert "from C fired 1" in lab.run([client]).output
