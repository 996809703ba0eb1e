"""Which rdma-core a node's processes get, and what the run says of it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from srdlab.util import installation, rdma_core
from support import reported, runtime

LOAD_BOTH = "import srdlab.verbs; from srdlab.libfabric import library; print(library.load())"


def bundled():
    if not (path := installation.stack_prefixes()[0] / "lib/libefa.so.1").exists():
        pytest.skip("needs Debian 12, on which srdlab brings an rdma-core of its own")
    return path.resolve()


def relabelled(folder, release):
    """A folder with the stack's libefa, under the name that it has in that release."""
    (folder := folder / release).mkdir()
    (folder / "libefa.so.1").symlink_to(shutil.copy(bundled(), folder / f"libefa.so.1.2.{release}"))
    return folder


def test_release_is_read_from_the_name_or_else_from_pkg_config(tmp_path):
    assert rdma_core.release_of(tmp_path / "libefa-1a2b3c4d.so.1.2.48.1") == (48, 1)
    assert rdma_core.release_of(tmp_path / "libefa.so.1") is None
    (tmp_path / "pkgconfig").mkdir()
    (tmp_path / "pkgconfig/libefa.pc").write_text("Name: libefa\nVersion: 1.3.56.1\n")
    assert rdma_core.release_of(tmp_path / "libefa.so.1") == (56, 1)


def test_report_names_each_nodes_oldest_and_warns_by_profile(tmp_path):
    old, older = relabelled(tmp_path, "48.0"), relabelled(tmp_path, "44.0")
    on = "srdlab on {} -- env LD_LIBRARY_PATH={} ibv_devinfo".format
    script = "; ".join(["ibv_devinfo", on(1, ""), on(1, older), on(1, old), on(2, old), on(3, older)])
    options = "--nodes=5", "--device=p5en,p5en,p5en,p4d", "--allow=no-traffic", "--strict"
    done, report = reported(tmp_path, "run", *options, "--", "sh", "-c", script)
    own = re.sub(r".*so\.1\.\d+\.", "", bundled().name)
    assert [node["rdma_core"] for node in report["nodes"]] == [own, "44.0", "48.0", "44.0", None]
    assert report["nodes"][0]["libefa"] == str(bundled())
    first, second = report["warnings"]
    assert re.match(rf"node 1 loaded rdma-core 44.0 \({older}/.* p5en card has: RDMA write; .* rdma-core 52", first)
    assert re.match(r"node 2 loaded rdma-core 48.0 .* has: writes with CQ data", second)
    assert (done.returncode, "--allow old-rdma-core" in done.stderr) == (125, True)


@pytest.mark.slow
@pytest.mark.versions
def test_debian_12s_loses_rdma_write_and_the_run_says_so(tmp_path):
    prefix = runtime("debian")
    if not list(prefix.glob("libibverbs1_44*.deb")):
        pytest.skip("needs Debian 12, whose rdma-core is 44")
    done, report = reported(tmp_path, "pair", "--libfabric", prefix, "--", "srdlab-transfer")
    assert [node["rdma_core"] for node in report["nodes"]] == ["44.0", "44.0"]
    assert re.search("nodes 0, 1 loaded rdma-core 44.0 .* RDMA write", done.stderr)


@pytest.fixture
def libfabric_alone(tmp_path):
    """Laid out as /opt/amazon/efa is. Its run path stands for the system's folder, with a newer rdma-core than ours."""
    bundled()
    newer, library = runtime("libfabric-2.6") / "lib", tmp_path / "efa/lib64/libfabric.so.1"
    library.parent.mkdir(parents=True)
    shutil.copy(newer / "libfabric.so.1", library)
    subprocess.run(["patchelf", "--set-rpath", newer, library], check=True, timeout=30)
    return library.parent


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("by_option", [True, False])
def test_bundled_rdma_core_does_not_shadow_a_newer_one(lab, libfabric_alone, by_option, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)  # without the stack's tools, which would count as the user's own choice
    lab.configure(
        **{"libfabric": libfabric_alone.parent} if by_option else {"env": {"LD_LIBRARY_PATH": libfabric_alone}}
    )
    assert lab.run([sys.executable, "-c", LOAD_BOTH]).output == "(2, 6)\n"
    lab.run("ibv_devinfo")
    lab.pair("srdlab-transfer -p srd")
    assert {Path(path).resolve() for node in (0, 1) for path in lab.fabric.libefas(node)} == {
        (runtime("libfabric-2.6") / "lib/libefa.so.1").resolve()
    }


@pytest.mark.slow
@pytest.mark.versions
def test_nor_does_it_outside_a_run(libfabric_alone):
    env = os.environ | {"LD_LIBRARY_PATH": str(libfabric_alone)}
    done = subprocess.run([sys.executable, "-c", LOAD_BOTH], env=env, capture_output=True, text=True, timeout=60)
    assert done.stdout == "(2, 6)\n", done.stderr
