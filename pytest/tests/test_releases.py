"""`--libfabric N.N`, against a mirror of conda-forge on loopback, with made-up packages."""

import hashlib
import io
import json
import os
import signal
import subprocess
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import rattler

from srdlab.util import installation
from ssh_hosts import ON_A_NODE, start_hosts
from support import SRDLAB, eventually, srdlab

RELEASES = ("7.1.0", "7.1.2", "7.10.0")
SHOW = "sh", "-c", 'cat "${LD_LIBRARY_PATH%%:*}"/*.txt'


def package(folder, name, version, depends):
    """Writes the archive, and returns its name and its record. The library is an empty file."""
    record = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": depends}
    note = f"lib/{name}.txt"
    library = ["lib/libfabric.so.1"] * (name == "libfabric")
    files = {
        "info/index.json": json.dumps(record),
        "info/files": "\n".join([note, *library]),
        note: f"{name} {version}\n",
    }
    path = folder / f"{name}-{version}-0.tar.bz2"
    with tarfile.open(path, "w:bz2") as archive:
        for member, text in (files | dict.fromkeys(library, "")).items():
            info = tarfile.TarInfo(member)
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text.encode()))
    content = path.read_bytes()
    return path.name, record | {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}


class Mirror(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path.endswith(".tar.bz2"):
            self.server.downloads.append(self.path.rpartition("/")[2])
            self.server.is_open.wait(60)
        super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    for subdir in (str(rattler.Subdir.current()), "noarch"):
        (folder := tmp_path / "channel" / subdir).mkdir(parents=True)
        specs = [("rdma-core", "70.0", []), *(("libfabric", each, ["rdma-core"]) for each in RELEASES)]
        records = {} if subdir == "noarch" else dict(package(folder, *spec) for spec in specs)
        (folder / "repodata.json").write_text(json.dumps({"info": {"subdir": subdir}, "packages": records}))
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Mirror, directory=tmp_path / "channel"))
    server.downloads, server.is_open, server.handle_error = [], threading.Event(), lambda *_: None
    server.is_open.set()
    threading.Thread(target=server.serve_forever, args=(0.02,)).start()
    (settings := tmp_path / "settings/srdlab/config.toml").parent.mkdir(parents=True)
    channel = rattler.Channel("conda-forge").base_url
    settings.write_text(f'[mirrors]\n"{channel}" = ["http://127.0.0.1:{server.server_port}/"]\n')
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.is_open.set()
    server.shutdown()
    server.server_close()


def started(release):
    command = [SRDLAB, "run", "--libfabric", release, "--", *SHOW]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


def test_release_is_fetched_once_with_its_rdma_core(mirror):
    first = srdlab("run", "--libfabric", "7.1", "--", *SHOW)
    assert first.stdout == "libfabric 7.1.2\nrdma-core 70.0\n", first.stderr
    assert f"from conda-forge, into {installation.cache_folder()}/libfabric-7.1-" in first.stderr
    assert "installing 2 packages" in first.stderr
    mirror.shutdown()
    mirror.server_close()
    second = srdlab("run", "--libfabric", "7.1", "--", *SHOW)
    assert (second.stdout, "fetching" in second.stderr) == (first.stdout, False)


@pytest.mark.parametrize("words", [("run", "--libfabric", "7.2", "--", "true"), ("hunt", "--against", "7.2")])
def test_unknown_release_is_bad_usage_and_the_others_are_listed(mirror, words):
    done = srdlab(*words)
    assert done.returncode == 2
    assert (
        f"{words[1]} 7.2: conda-forge has no such release of libfabric; it has {', '.join(RELEASES)}\n" in done.stderr
    )


@pytest.mark.slow
def test_unreachable_channel_and_unwritable_cache_are_named(mirror):
    mirror.shutdown()
    mirror.server_close()
    for cache, cause in ((os.environ["XDG_CACHE_HOME"], "Connection refused"), ("/proc/none", "No such file")):
        done = srdlab("run", "--libfabric", "7.1", "--", "true", env=os.environ | {"XDG_CACHE_HOME": cache})
        assert (done.returncode, "Traceback" in done.stderr) == (125, False)
        assert f"--libfabric 7.1: cannot fetch from conda-forge into {cache}" in done.stderr
        assert cause in done.stderr


def test_folder_with_a_numbers_name_comes_first(mirror, tmp_path):
    (tmp_path / "7.1").symlink_to(installation.stack_prefixes()[0])
    done = srdlab("run", "--libfabric", "7.1", "--", "printenv", "LD_LIBRARY_PATH", cwd=tmp_path)
    assert (done.stdout.startswith(f"{tmp_path}/7.1/lib"), mirror.downloads) == (True, [])


@pytest.mark.slow
def test_two_runs_at_once_share_one_fetch(mirror):
    mirror.is_open.clear()
    with started("7.1.0") as first:
        eventually(lambda: mirror.downloads)
        with started("7.1.0") as second:
            assert "waiting for another srdlab" in second.stderr.readline()
            mirror.is_open.set()
            assert {each.communicate(timeout=60)[0] for each in (first, second)} == {
                "libfabric 7.1.0\nrdma-core 70.0\n"
            }
    assert sorted(mirror.downloads) == ["libfabric-7.1.0-0.tar.bz2", "rdma-core-70.0-0.tar.bz2"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_fetch_starts_afresh(mirror, ending):
    mirror.is_open.clear()
    with started("7.1") as first:
        eventually(lambda: mirror.downloads)
        os.killpg(first.pid, ending)
        assert "Traceback" not in first.communicate(timeout=60)[1]
    assert first.returncode
    (prefix,) = installation.cache_folder().glob("libfabric-7.1-*")
    (prefix / "lib").mkdir(exist_ok=True)
    (prefix / "lib/half-written.txt").write_text("left over\n")
    mirror.is_open.set()
    assert srdlab("run", "--libfabric", "7.1", "--", *SHOW).stdout == "libfabric 7.1.2\nrdma-core 70.0\n"


@pytest.mark.slow
def test_hosts_fetch_into_their_own_caches(lab, mirror, tmp_path):
    lab.allow("no-traffic")
    settings = {}
    for node, name in enumerate(("one", "two")):
        env = dict(entry.partition("=")[::2] for entry in lab.run("env -0", node).output.split("\0"))
        own = {"XDG_CACHE_HOME": tmp_path / name, "XDG_CONFIG_HOME": env["XDG_CONFIG_HOME"], "NO_PROXY": "127.0.0.1"}
        settings[name] = node, {key: env[key] for key in ON_A_NODE if key in env} | own
    (tmp_path / "hosts").mkdir()
    done = start_hosts(lab, tmp_path / "hosts", settings, {}).srdlab("pair", "--libfabric", "7.1,7.10", "--", *SHOW)
    assert "libfabric 7.1.2" in done.stdout, done.stderr
    assert [[each.name.split("-")[1] for each in (tmp_path / name).glob("srdlab/lib*")] for name in settings] == [
        ["7.1"],
        ["7.10"],
    ]
    assert not installation.cache_folder().exists()


@pytest.mark.slow
@pytest.mark.versions
def test_2_6_from_conda_forge_itself(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    lab.configure(libfabric="2.6", strict=True)
    assert "intact" in lab.pair("srdlab-transfer").output
    assert "libfabric: 2.6." in lab.run("fi_info --version").output
    loaded = lab.testbed.identity(1)
    assert all(loaded[name].startswith(str(tmp_path)) for name in ("libfabric", "libefa"))


@pytest.mark.slow
@pytest.mark.versions
def test_hunt_on_a_host_that_has_the_release_in_another_folder(lab, tmp_path, monkeypatch):
    """conda writes the prefix into the library, so the two copies differ."""
    lab.allow("no-traffic")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "here"))
    (tmp_path / "hosts").mkdir()
    trust = {name: os.environ[name] for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "HTTPS_PROXY") if name in os.environ}
    hosts = start_hosts(lab, tmp_path / "hosts", {"one": (0, trust | {"XDG_CACHE_HOME": tmp_path / "there"})}, {})
    words = "--provider", "srd", "--libfabric", "2.6", "--seeds", 2, "--jobs", 1, "--json", "seeds.json"
    done = hosts.srdlab("hunt", *words, hosts="one", cwd=tmp_path, timeout=170)
    assert done.returncode == 0, done.stderr
    assert [each["host"] for each in json.loads((tmp_path / "seeds.json").read_text())["seeds"]] == ["one", "one"]
    assert list(tmp_path.glob("there/srdlab/libfabric-2.6-*/lib/libfabric.so.1"))
