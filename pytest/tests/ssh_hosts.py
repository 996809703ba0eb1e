"""The `hosts` fixture: a real sshd on loopback for each host, with one of the model's cards behind it."""

import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from srdlab.lab import Lab
from srdlab.process import pairing
from support import SRDLAB, build, eventually, srdlab

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
ON_A_NODE = ("LD_PRELOAD", "LD_LIBRARY_PATH", "SRDLAB_RUN", "SRDLAB_NODE", "SRDLAB_NODES", "SRDLAB_RANK")


@dataclass
class Hosts:
    """The hosts 'one' and 'two' have cards, 'bare' has none, and 'absent' has no sshd."""

    model: Lab
    folder: Path
    sshds: list
    env: dict

    @property
    def ssh_command(self):
        return f"ssh -F '{self.folder}/ssh config'"

    def srdlab(self, subcommand, *words, hosts="one,two", **options):
        return srdlab(subcommand, "--hosts", hosts, "--ssh-command", self.ssh_command, *words, env=self.env, **options)

    def start(self, subcommand, *words, hosts="one,two", env=None):
        srdlab = "env", "--default-signal=INT", SRDLAB  # a shell's background jobs ignore it
        command = [*srdlab, subcommand, "--hosts", hosts, "--ssh-command", self.ssh_command, *words]
        return subprocess.Popen(
            command, env=env or self.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def pytest(self, pytester, monkeypatch, *words):
        monkeypatch.setenv("LD_PRELOAD", self.env["LD_PRELOAD"])
        options = "--srdlab-hosts=one,two", f"--srdlab-ssh-command={self.ssh_command}"
        return pytester.runpytest_subprocess(*options, *words, timeout=150)

    def processes(self):
        """The command lines of all that ssh has started on the hosts."""
        return [
            " ".join(process.info["cmdline"] or ())
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("TMPDIR") == f"{self.folder}/tmp"
        ]

    def find(self, node, text):
        """The processes with that text in their command lines, among a host's sshd and its descendants."""
        sshd = psutil.Process(self.sshds[node].pid)
        for process in (sshd, *sshd.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                if text in " ".join(process.cmdline()):
                    yield process

    def assert_nothing_is_left(self):
        eventually(lambda: not self.processes())
        assert list((self.folder / "tmp").iterdir()) == []
        assert [path for node in (0, 1) for path in Path("/dev/shm").glob(f"{self.model.card(node).gid}_*")] == []


def start_sshd(lab, folder, name, node, variables):
    port = pairing.free_port()
    settings = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": folder / "key",
        "AuthorizedKeysFile": folder / "key.pub",
        "PidFile": "none",
        "StrictModes": "no",
        "UsePAM": "no",
        "PasswordAuthentication": "no",
        "SetEnv": " ".join(f'"{key}={value}"' for key, value in {**variables, "TMPDIR": folder / "tmp"}.items()),
    }
    (folder / f"{name}.conf").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
    sshd = lab.start(["env", "-i", SSHD, "-D", "-f", folder / f"{name}.conf", "-E", folder / f"{name}.log"], node)
    eventually(lambda: sshd.listens(port) or sshd.status is not None)
    assert sshd.status is None, (folder / f"{name}.log").read_text()
    return sshd, port


def start_hosts(lab, folder, nodes_and_variables, env):
    """Starts an sshd for each name of that dictionary."""
    if not SSHD:
        pytest.skip("needs sshd, of the package openssh-server")
    (folder / "tmp").mkdir()
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # where sshd drops its privileges
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True, timeout=30)

    sshds, ports = [], {"absent": pairing.free_port()}
    for name, (node, variables) in nodes_and_variables.items():
        sshd, ports[name] = start_sshd(lab, folder, name, node, variables)
        sshds.append(sshd)
    ports["one-again"] = ports["one"]
    (folder / "known").write_text(f"* {(folder / 'key.pub').read_text()}")
    (folder / "ssh config").write_text(
        "".join(f"Host {name}\n Port {port}\n" for name, port in ports.items())
        + f"Host *\n HostName 127.0.0.1\n IdentityFile {folder}/key\n UserKnownHostsFile {folder}/known\n"
    )
    return Hosts(lab, folder, sshds, {**os.environ, **env})


@pytest.fixture
def hosts(lab, tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("hosts"), {}
    guard = build("no_control_api", folder, "-shared", "-fPIC", stack=False)
    for node, name in ((0, "one"), (1, "two"), (0, "bare")):
        node_env = dict(entry.partition("=")[::2] for entry in lab.run("env -0", node).output.split("\0"))
        variables = {key: node_env[key] for key in ON_A_NODE if key in node_env and name != "bare"}
        variables["LD_PRELOAD"] = f"{guard}:{variables.get('LD_PRELOAD', '')}"
        settings[name] = node, variables | {"SYSFS_PATH": folder} if name == "bare" else variables
    return start_hosts(lab, folder, settings, {"LD_PRELOAD": str(guard)})


def outcomes(junit):
    return {
        case.get("name"): next(
            (f"{each.tag}: {each.get('message')}" for each in case if each.tag != "properties"), "passed"
        )
        for case in ElementTree.parse(junit).iter("testcase")
    }
