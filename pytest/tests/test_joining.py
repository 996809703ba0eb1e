"""srdlab on --name: joining a run from another terminal, and from a container."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from srdlab import rundir
from srdlab.util import installation
from support import SRDLAB, eventually, srdlab

NAME = "served"
CACHE_BYTES = 4 * 2**20
INTACT = f"read a KV cache of {CACHE_BYTES} bytes: 0 wrong words\n"
NOBODY = 65534
# Its user has another number, and the shared folder another path. It has its own /dev/shm, and no network at all.
CONTAINER = """
    mount --bind "$TMPDIR" "$0" && mount -t tmpfs hidden "$TMPDIR" && mount -t tmpfs own /dev/shm || exit 99
    cd "$0" && TMPDIR=$0 exec "$@"
"""


@pytest.fixture(scope="module")
def kv_server(tmp_path_factory):
    program = tmp_path_factory.mktemp("example") / "kv_server"
    source = installation.PACKAGE / "examples/prefill-decode/kv_server.c"
    flags = srdlab("list", "flags").stdout.split()
    subprocess.run(["cc", "-g", "-Wall", "-Werror", source, "-o", program, *flags, "-lfabric"], check=True, timeout=60)
    return program


@pytest.fixture
def shared(tmp_path, monkeypatch):
    """The folder for runs, which is also the working one."""
    folder = tmp_path / "shared"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def container(shared, tmp_path):
    """A command's prefix."""
    (tmp_path / "mounted").mkdir()
    user = "--user", "--map-user=4242", "--map-group=4242", "--keep-caps"
    own = *user, "--pid", "--mount", "--ipc", "--net", "--mount-proc"
    prefix = ["unshare", *own, "--fork", "--kill-child", "sh", "-c", CONTAINER, tmp_path / "mounted"]
    if subprocess.run([*prefix, "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("needs a user namespace in which to make the other namespaces")
    return prefix


@pytest.fixture
def start(shared):
    """Starts a command as another terminal would."""
    with ExitStack() as stack:

        def start(*command):
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            process = stack.enter_context(subprocess.Popen(list(map(str, command)), **streams, text=True))
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def served(lab, shared):
    """A lab whose run has a name. Its nodes come up on first use."""
    lab.configure(name=NAME)
    return lab


def on(node, *command):
    return SRDLAB, "on", "--name", NAME, node, "--", *command


def finished(process):
    output = process.communicate(timeout=60)[0]
    return process.returncode, output


def is_going(shared):
    return any(shared.glob(f"srdlab-*-{NAME}/socket"))


def test_servers_started_apart_share_a_run(start, shared, kv_server):
    run = start(SRDLAB, "run", "--name", NAME, "--strict", "--report", "report.json", "--", kv_server, "prefill", "kv")
    eventually(lambda: (shared / "kv").exists())
    assert finished(start(*on(1, kv_server, "decode", "kv"))) == (0, INTACT)
    run.terminate()
    assert finished(run) == (128 + signal.SIGTERM, "")
    nodes = json.loads((shared / "report.json").read_text())["nodes"]
    assert nodes[1]["counters"]["rdma_read_bytes"] == CACHE_BYTES
    assert list(shared.glob("srdlab-*")) == []


def test_joined_command_has_its_nodes_settings_and_its_own_variables(served, start, monkeypatch):
    served.configure(nodes=3, device="p5,p5,c5n", env=["2:THEIRS=two words"], allow="no-traffic")
    gid = ipaddress.ip_address(served.card(2).gid).exploded
    monkeypatch.setenv("MINE", "mine")
    script = """echo $(RANK=0 uname -n) $THEIRS $MINE; cat /sys/class/infiniband/*/ports/1/gids/0
        srdlab on 1 -- uname -n; exit 7"""
    assert finished(start(*on(2, "sh", "-c", script))) == (7, f"srdlab-node2 two words mine\n{gid}\nsrdlab-node1\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["ended", "killed"])
def test_joined_command_ends_with_the_run(start, shared, number):
    run = start(SRDLAB, "run", "--name", NAME, "--", "sleep", 100)
    eventually(lambda: is_going(shared))
    joined = start(*on(1, "sh", "-c", "echo $$; exec sleep 100"))
    pid = int(joined.stdout.readline())
    run.send_signal(number)
    assert finished(joined) == (143, f"srdlab: the run '{NAME}' has ended, and with it this command\n")
    assert not psutil.pid_exists(pid)
    eventually(lambda: not list(shared.iterdir()))


def test_signal_reaches_the_joined_command(served, start):
    served.allow("no-traffic")
    served.card(0)
    joined = start(*on(1, "sh", "-c", "trap 'exit 9' TERM; echo; sleep 100 & wait"))
    joined.stdout.readline()
    joined.terminate()
    assert finished(joined) == (9, "")


@pytest.mark.parametrize(
    ("options", "words", "message"),
    [
        ({}, ["--name", "serve", 1], f"did you mean '{NAME}'"),
        ({}, ["--name", NAME, 2], "there is no node 2"),
        ({"deterministic": True}, ["--name", NAME, 1], "is deterministic"),
    ],
)
def test_bad_join_is_refused(served, options, words, message):
    served.configure(**options, allow="no-traffic")
    served.card(0)
    done = srdlab("on", *words, "--", "echo", "started")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as a second user")
def test_only_its_own_user_can_join(served, shared):
    served.allow("no-traffic")
    served.card(0)
    folder = rundir.find(NAME)
    assert folder.stat().st_mode & 0o777 == 0o700
    os.chown(folder, NOBODY, NOBODY)
    done = srdlab(*on(1, "true")[1:])
    assert (done.returncode, "is another user's" in done.stderr) == (2, True)

    # That user can now reach the socket, and so only the run itself is left to refuse.
    (folder / rundir.SOCKET).chmod(0o777)
    script = f"""import os; from pathlib import Path; from srdlab import rundir
os.seteuid({NOBODY}); rundir.receive_fabric(rundir.call(Path()))"""
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, timeout=60)
    assert "the run has refused this process" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("provider", "node"), [("efa", 1), ("srd", 1), ("srd", 0)])
def test_containers_read_each_others_memory(served, start, container, kv_server, provider, node):
    served.configure(env={"FI_PROVIDER": provider}, strict=True)
    served.card(0)
    start(*container, *on(0, kv_server, "prefill", "kv"))
    for round_number in (1, 2):  # the second container has the first one's pids
        assert finished(start(*container, *on(node, kv_server, "decode", "kv"))) == (0, INTACT)
        assert served.counters(node)["rdma_read_bytes"] == round_number * CACHE_BYTES


@pytest.mark.slow
def test_kill_fault_reaches_into_a_container(served, start, container, kv_server):
    with served.fault("kill:node=1,victim=target,op=read"):
        prefill = start(*container, *on(0, kv_server, "prefill", "kv"))
        decode = served.run([kv_server, "decode", "kv"], 1, check=False)
    assert (decode.status, "the transfer: " in decode.output) == (1, True), decode.output
    assert finished(prefill)[0] == 128 + signal.SIGKILL
    assert served.fabric.processes() == []


@pytest.mark.slow
def test_hang_report_finds_a_containers_process(served, start, container, kv_server):
    served.start([kv_server, "prefill", "kv"])
    with served.fault("hold:op=read") as hold:
        decode = start(*container, *on(1, kv_server, "decode", "kv"))
        eventually(lambda: hold.fired, timeout=60)
        (pid,) = (each.pid for each in psutil.Process(decode.pid).children(True) if each.name() == kv_server.name)
        report = served.testbed.diagnose_live()
        assert (1, pid) in served.fabric.processes()
        assert f"node 1 QP 0 (pid {pid}," in str(report)
        assert [each.node for each in report.processes if each.pid == pid] == [1]

        status, seen = finished(start(*container, SRDLAB, "ctl", "--name", NAME, "status"))
        assert (status, "node 1 QP 0 (in another PID namespace," in seen) == (0, True), seen
    served.fabric.release()
    assert finished(decode) == (0, INTACT)


@pytest.mark.slow
def test_container_leaves_a_live_runs_folder_alone(served, start, container):
    served.allow("no-traffic")
    served.card(0)
    as_our_user = [f"--map-user={os.getuid()}" if word == "--map-user=4242" else word for word in container]
    status, output = finished(start(*as_our_user, SRDLAB, "run", "--name", NAME, "--", "true"))
    assert (status, "already going" in output) == (2, True)
    assert Path(rundir.find(NAME), "node0").is_dir()
