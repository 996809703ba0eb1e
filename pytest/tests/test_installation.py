"""Which tools a run finds, and whether a host has the same srdlab."""

import os
import shutil
import sys

import psutil
import pytest

from srdlab.process import tools
from srdlab.targets.hardware import host
from srdlab.util import installation
from srdlab.util.errors import SrdlabError


def test_stacks_tools_hide_only_the_distributions(tmp_path, monkeypatch):
    programs = {
        "system": ["fi_info", "fi_pingpong", "fi_strerror", "python"],
        "own": ["fi_rdm"],
        "prefix/bin": ["fi_pingpong", "python"],
    }
    for folder, names in programs.items():
        (tmp_path / folder).mkdir(parents=True)
        for name in names:
            (tmp_path / folder / name).touch(0o755)
    monkeypatch.setattr(tools, "SYSTEM_FOLDERS", [str(tmp_path / "system")])
    path = tools.search_path(f"{tmp_path}/system:{tmp_path}/own", tmp_path / "prefix/lib", tmp_path)
    expected = {
        "fi_info": installation.stack_prefixes()[0] / "bin",
        "fi_pingpong": tmp_path / "prefix/bin",
        "fi_rdm": tmp_path / "own",
        "python": tmp_path / "system",
    }
    for name, folder in expected.items():
        assert (folder / name).samefile(shutil.which(name, path=path)), name


@pytest.mark.srdlab(provider="srd")
def test_workers_share_a_fork_server_whatever_their_path(lab):
    """Each run has its own folder of links on PATH."""
    workers = [lab.endpoint(env={"PATH": path}).worker for path in ("/one", "/other")]
    assert [worker.call(os.getenv, "PATH") for worker in workers] == ["/one", "/other"]
    assert len({psutil.Process(worker.process.pid).parent().ppid() for worker in workers} - {os.getpid()}) == 1


@pytest.mark.parametrize("changed", ["lab/pool.py", "lib/sources"])
def test_host_with_another_build_of_the_same_version_is_refused(tmp_path, changed):
    copy = shutil.copytree(installation.PACKAGE, tmp_path / "srdlab", symlinks=True)
    with (copy / changed).open("a") as file:
        file.write("\n")
    command = ["env", f"PYTHONPATH={tmp_path}", *host.command_for(host.THIS_HOST, "", sys.executable)]
    with pytest.raises(SrdlabError, match=rf"far has another build of srdlab \(\w+\) .*{installation.build_id()}"):
        host.Host("far", command, sys.executable)
