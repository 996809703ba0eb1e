"""srdlab run, pair, on and ctl, as a user types them."""

import ipaddress
import json
import os
import pty
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from srdlab.doctor import model as model_doctor
from srdlab.process import pairing
from srdlab.util import installation
from support import SRDLAB, build, eventually, reported, srdlab

NO_REGISTRATION = "mr-exhausted:node=0,size=2M..8M"


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["true"], 0),
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -TERM $$"], 143),
        (["no-such-program"], 127),
        (["/"], 126),
    ],
)
def test_exit_status_is_the_programs(tmp_path, command, status):
    done, report = reported(tmp_path, "run", "--", *command)
    assert done.returncode == report["exit"] == status


def test_streams_and_descriptors_are_the_programs(tmp_path):
    done = subprocess.run(
        ["sh", "-c", '"$0" run -- sh -c "cat; echo extra >&3; ls /proc/self/fd" 3>"$1"', SRDLAB, tmp_path / "extra"],
        input="in\n",
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.stdout.split() == ["in", "0", "1", "2", "3", "4"]
    assert (tmp_path / "extra").read_text() == "extra\n"


def test_closed_standard_error_leaves_standard_output_alone():
    done = subprocess.run(["sh", "-c", '"$0" run -- echo mine 2>&- <&-', SRDLAB], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, b"mine\n")


def test_an_input_is_not_overwritten(tmp_path):
    (path := tmp_path / "faults.toml").write_text(text := '[[fault]]\nkind = "rnr"\n')
    assert srdlab("run", "--faults", path, "--report", path, "--", "true").returncode == 2
    assert path.read_text() == text


def test_failure_names_the_failed_commands_and_guesses_nothing():
    errors = srdlab("pair", "--fault", "fail:verb=create_qp", "--", "srdlab-transfer").stderr
    assert "control commands that failed on node 0: create_qp" in errors
    assert "the device carried no traffic\n" in errors


def test_report_of_a_read_nack(tmp_path):
    done, report = reported(
        tmp_path, "pair", "--strict", "--seed", 5, "--fault", NO_REGISTRATION, "--", "srdlab-transfer"
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "received 4194304 bytes intact\n", "")
    assert (report["version"], report["seed"], report["exit"], report["misuse"]) == (1, 5, 0, [])
    assert report["packets"]["READ_NACK"] == report["nodes"][0]["packets"]["READ_NACK"] == 1
    assert [(fault["spec"], fault["fired"]) for fault in report["faults"]] == [(NO_REGISTRATION, 1)]
    assert [node["counters"]["rdma_read_wrs"] for node in report["nodes"]] == [0, 0]
    assert report["nodes"][0]["counters"]["recv_bytes"] > 4 * 2**20


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["run", "--", "true"], "carried no traffic: no process opened a card"),
        (["pair", "--fault", "mr-exhausted:size=1G..", "--", "srdlab-transfer"], "never fired: nothing matched it"),
        (["pair", "--fault", "rnr:after=1M", "--", "srdlab-transfer"], "never fired: its triggers spared"),
    ],
)
def test_a_pass_that_proves_nothing_warns_or_fails(words, complaint):
    lenient, strict = srdlab(*words), srdlab(words[0], "--strict", *words[1:])
    assert (lenient.returncode, strict.returncode) == (0, 125)
    assert complaint in lenient.stderr
    assert complaint in strict.stderr


def test_strict_fails_on_misuse(tmp_path):
    code = """if 1:
        from srdlab.verbs import *
        qp = QueuePair(Card(), rnr_retry=0)
        qp.send(qp.peer(qp), inline=b"")
        qp.send(qp.peer(qp), Sge(8, 8, 9))"""
    done, report = reported(tmp_path, "run", "--strict", "--", sys.executable, "-c", code)
    assert done.returncode == 125
    assert (
        f"bad-key: node 0, pid {report['misuse'][0]['pid']}, QP 0, send request 2: lkey 0x9 names no MR" in done.stderr
    )


def test_random_fault_prints_its_seed_and_on_failure_how_to_repeat(tmp_path):
    done, report = reported(tmp_path, "run", "--fault", "rnr:p=0.5", "--", "sh", "-c", "exit 3")
    assert f"srdlab: seed {report['seed']}\n" in done.stderr
    assert (
        f"srdlab run --seed {report['seed']} --report {tmp_path}/report.json --fault rnr:p=0.5 -- sh -c 'exit 3'"
        in done.stderr
    )
    assert "seed" not in srdlab("run", "--fault", "rnr", "--", "false").stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rnu", "unknown command 'rnu'; did you mean 'run'?"),
        ("run --nodez 3", "unknown option '--nodez'; did you mean '--nodes'?"),
        ("pair --timeout 3 --falt=rnr", "unknown option '--falt'; did you mean '--fault'?"),
        ("run --nodes two", "--nodes: 'two' is not a whole number"),
        ("run --nodes 0", "--nodes: 0 is out of range"),
        ("run --nodes 256 --nics 32", "more than 1024 cards"),
        ("run --timeout -1", "--timeout: '-1s' is not a time"),
        ("run --device p5n", "unknown device profile 'p5n'; did you mean 'p5en'?"),
        ("run --device p5,p5,p5", "--device has 3 entries for 2 nodes"),
        ("run --device missing.toml", "cannot read the device profile missing.toml"),
        ("run --set max_mrs=3", "unknown profile key 'max_mrs'; did you mean 'max_mr'?"),
        ("run --set max_mr", "--set 'max_mr' is not of the form"),
        ("run --set 2:max_mr=3", "there is no node 2"),
        ("run --set max_cqe=1000", "max_cqe: 1000 is not a power of two"),
        ("run --fault mr-exausted", "unknown kind 'mr-exausted'; did you mean 'mr-exhausted'?"),
        ("run --fault rnr:nod=1", "unknown key 'nod'; did you mean 'node'?"),
        ("run --fault rnr:to=2", "there is no node 2"),
        ("run --faults read-nak", "did you mean 'read-nack'?"),
        ("run --libfabric /proc", "there is no libfabric.so.1 in /proc"),
        ("run --report /no/such/folder/r.json", "--report: there is no folder /no/such/folder"),
        ("run --name ../up", "--name '../up' must be"),
        ("run stray", "'stray' is not an option"),
        ("on 1", "only inside a run"),
    ],
)
def test_bad_usage_is_named_before_anything_starts(tmp_path, words, message):
    done = srdlab(*words.split(), "--", "touch", tmp_path / "started")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert not (tmp_path / "started").exists()


def test_nodes_have_their_own_names_cards_and_variables():
    show = "echo $(hostname) $(uname -n) ${X-unset} $Y $(cat /sys/class/infiniband/*/device/device)"
    script = (
        f"{show}; srdlab on 1 -- sh -c '{show}'; PMI_RANK=5 sh -c '{show}'; PMI_RANK=5 srdlab on 0 -- sh -c '{show}'"
    )
    done = srdlab(
        "run",
        "--nodes",
        3,
        "--device",
        "p5,c5n,p6",
        "--env",
        "0:X=x",
        "--env",
        "2:Y=two",
        "--env",
        "Y=y",
        "--",
        "sh",
        "-c",
        script,
    )
    assert done.stdout.splitlines() == [
        "srdlab-node0 srdlab-node0 x y 0xefa1",
        "srdlab-node1 srdlab-node1 unset y 0xefa0",
        "srdlab-node2 srdlab-node2 unset two 0xefa3",
        "srdlab-node0 srdlab-node0 x y 0xefa1",
    ]


@pytest.mark.parametrize(
    ("given", "server", "client"),
    [
        ("fi_rdm -p efa", "fi_rdm -E=P -p efa", "fi_rdm -E=P -p efa 127.0.0.1"),
        ("taskset -c 0 /x/fi_rdm -b", "taskset -c 0 /x/fi_rdm -b=P", "taskset -c 0 /x/fi_rdm -b=P 127.0.0.1"),
        ("fi_rdm -E=5000", "fi_rdm -E=5000", "fi_rdm -E=5000 127.0.0.1"),
        ("fi_pingpong", "fi_pingpong -B P", "fi_pingpong -P P 127.0.0.1"),
        ("ib_send_bw -c SRD", "ib_send_bw -p P -c SRD", "ib_send_bw -p P -c SRD 127.0.0.1"),
        ("mine --port={port} {server}", "mine --port=P", "mine --port=P 127.0.0.1"),
        ("mine", "mine", "mine"),
    ],
)
def test_pair_completes_the_commands(given, server, client):
    plan = pairing.plan(given.split(), None, pairing.LOOPBACK, "P")
    assert (plan.server, plan.client) == (server.split(), client.split())


def test_pair_waits_for_a_slow_server_on_a_port_of_its_own(tmp_path):
    server = """if 1:
        import pathlib, socket, sys, time
        listener = socket.socket()
        listener.bind(("127.0.0.1", 0))
        pathlib.Path(sys.argv[1]).write_text(str(listener.getsockname()[1]))
        time.sleep(0.3)
        listener.listen()
        listener.accept()"""
    client = """if 1:
        import socket, sys
        socket.create_connection((socket.gethostname(), int(open(sys.argv[1]).read())))
        sys.exit(4)"""
    done = srdlab(
        "pair",
        "--",
        sys.executable,
        "-c",
        server,
        tmp_path / "port",
        ":::",
        sys.executable,
        "-c",
        client,
        tmp_path / "port",
    )
    assert done.returncode == 4


@pytest.mark.parametrize(
    ("server", "status", "message"),
    [("false", 1, ""), ("true", 125, "ended without listening"), ("sleep 9", 124, "never listened")],
)
def test_pair_whose_server_never_listens(tmp_path, server, status, message):
    done = srdlab("pair", "--timeout", 1, "--", *server.split(), ":::", "touch", tmp_path / "client")
    assert (done.returncode, (tmp_path / "client").exists()) == (status, False)
    assert message in done.stderr


def test_pair_reports_the_killed_side():
    assert (
        srdlab("pair", "--fault", "kill:node=1,victim=target,pkt=LONGREAD_*", "--", "srdlab-transfer").returncode == 137
    )


def test_ctl_steers_a_live_run(tmp_path):
    name = f"test-{os.getpid()}"
    words = [
        "pair",
        "--name",
        name,
        "--report",
        tmp_path / "report",
        "--fault",
        "hold:pkt=LONGREAD_*",
        "--",
        "srdlab-transfer",
    ]
    with subprocess.Popen([SRDLAB, *words], stdout=subprocess.PIPE, text=True) as run:
        try:
            eventually(lambda: "is keeping back 1 request" in srdlab("ctl", "--name", name, "status").stdout)
            assert "already going" in srdlab("run", "--name", name, "--", "true").stderr
            assert f"did you mean '{name}'" in srdlab("ctl", "--name", name + "x", "status").stderr
            assert srdlab("ctl", "--name", name, "add", NO_REGISTRATION).stdout == "2\n"
            assert "no active fault has the id 3" in srdlab("ctl", "--name", name, "remove", 3).stderr
            assert srdlab("ctl", "--name", name, "release").returncode == 0
            assert "intact" in run.communicate(timeout=60)[0]
        finally:
            run.kill()
    report = json.loads((tmp_path / "report").read_text())
    assert ([fault["fired"] for fault in report["faults"]], report["packets"]["READ_NACK"]) == ([1, 1], 1)


def test_ctl_from_inside():
    script = """
        id=$(srdlab ctl add fail:verb=open_device); ibv_devinfo; echo $?
        srdlab ctl remove $id; ibv_devinfo >/dev/null; echo $?"""
    first, second = srdlab("run", "--", "sh", "-c", script).stdout.split()
    assert first != second == "0"


def test_control_api_from_c(lab, tmp_path):
    lib = installation.LIB
    client = build("control_client", tmp_path, f"-I{lib}/include", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lsrdlab")
    assert lab.run([client]).output.splitlines() == ["pingpong failed", "from C fired 1"]


def processes_with(marker):
    return [each for each in psutil.process_iter(["cmdline"]) if marker in " ".join(each.info["cmdline"] or ())]


@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL", "group SIGKILL", "Ctrl-C", "timeout"])
def test_nothing_is_left_behind(tmp_path, ending):
    """This includes a daemon that ignores SIGTERM and has no environment, and a killed libfabric's shm file."""
    marker, temporary = f"1000.{os.getpid()}", tmp_path / "tmp"
    temporary.mkdir()
    script = f"""
        (trap '' TERM; env -i setsid sleep {marker} &)
        {sys.executable} -c 'import ctypes; ctypes.CDLL(None).shm_open(b"{marker}", {os.O_CREAT}, 0o600)'
        cat /sys/class/infiniband/*/ports/1/gids/0 >{tmp_path}/gid
        srdlab-transfer {pairing.free_port()} & wait"""
    terminal, inner = pty.openpty()
    command = [
        SRDLAB,
        "run",
        "--name",
        "left",
        "--report",
        tmp_path / "report",
        *["--timeout", "6"] * (ending == "timeout"),
        "--",
        "sh",
        "-c",
        script,
    ]
    run = subprocess.Popen(
        ["setsid", "--ctty", "env", "--default-signal", *command],
        stdin=inner,
        env={**os.environ, "TMPDIR": str(temporary)},
    )
    try:
        status = ("ctl", "--name", "left", "status")
        eventually(lambda: "(pid" in srdlab(*status, env={"TMPDIR": str(temporary)}).stdout)
        gid_start = str(ipaddress.ip_address((tmp_path / "gid").read_text().strip())).rpartition(":")[0]
        assert Path("/dev/shm", marker).exists()
        if ending == "Ctrl-C":
            os.write(terminal, b"\x03")
        elif ending != "timeout":
            (os.killpg if "group" in ending else os.kill)(run.pid, signal.Signals[ending.split()[-1]])
        assert run.wait(30) == {"SIGINT": 130, "Ctrl-C": 130, "SIGTERM": 143, "timeout": 124}.get(ending, -9)
    finally:
        run.kill()
        os.close(terminal)
        os.close(inner)
    eventually(
        lambda: not (
            processes_with(marker) or list(temporary.iterdir()) or list(Path("/dev/shm").glob(f"{gid_start}*"))
        )
    )
    assert not Path("/dev/shm", marker).exists()
    assert (tmp_path / "report").exists() == ("KILL" not in ending)


def test_shared_memory_that_the_run_did_not_create_stays():
    theirs, replaced = (Path(f"/dev/shm/srdlab-test-{os.getpid()}-{name}") for name in ("theirs", "replaced"))
    code = f"""if 1:
        import ctypes, os
        for name in ({theirs.name!r}, {replaced.name!r}):
            assert ctypes.CDLL(None).shm_open(name.encode(), os.O_CREAT, 0o600) >= 0
        os.unlink("{replaced}")
        open("{replaced}", "w").close()"""
    theirs.touch()
    try:
        assert srdlab("run", "--", sys.executable, "-c", code).returncode == 0
        assert (theirs.exists(), replaced.exists()) == (True, True)
    finally:
        theirs.unlink(missing_ok=True)
        replaced.unlink(missing_ok=True)


def test_runs_side_by_side_do_not_see_each_other(lab):
    gid = ipaddress.ip_address(lab.fabric.card(1).gid).packed
    code = f"from srdlab.verbs import *; AddressHandle(Card(), {gid!r})"
    lab.run([sys.executable, "-c", code])
    assert "Invalid argument" in srdlab("run", "--", sys.executable, "-c", code).stderr
    assert "Invalid argument" in lab.run(["srdlab", "run", "--", sys.executable, "-c", code], check=False).output


def test_other_users_cannot_open_the_fabric(lab):
    directory = Path(lab.run("printenv SRDLAB_RUN").output.strip())
    assert (directory.stat().st_mode & 0o777, lab.fabric.path.stat().st_mode & 0o777) == (0o700, 0o600)
    if os.geteuid() != 0:
        pytest.skip("needs root, to become another user")
    for path in (directory / "fabric", lab.fabric.path):
        done = subprocess.run(
            ["head", "-c1", path], user=65534, group=65534, capture_output=True, text=True, timeout=10
        )
        assert "Permission denied" in done.stderr


def test_temporary_folder_with_awkward_name():
    with tempfile.TemporaryDirectory(prefix="a b'c*") as folder:
        assert srdlab("pair", "--strict", "--", "srdlab-transfer", env={**os.environ, "TMPDIR": folder}).returncode == 0
        assert os.listdir(folder) == []


@pytest.mark.parametrize(("cores", "advice"), [(2, []), (4, ["128m"])])
def test_doctor_says_when_a_container_needs_more_shm(monkeypatch, cores, advice):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr(model_doctor.shutil, "disk_usage", lambda path: SimpleNamespace(free=64 * 2**20))
    assert re.findall(r"--shm-size=(\w+)", str(list(model_doctor._machine()))) == advice


def test_demo_and_doctor():
    demo, doctor = srdlab("demo"), srdlab("doctor")
    assert (demo.returncode, doctor.returncode) == (0, 0)
    _, healthy, faulty, batch, hunt = re.split(r"\n\d\. ", demo.stdout)
    words = ("RDMA read  4 MiB", "EOR", "READ_NACK  16 B", "CTSDATA x", "intact")
    assert [word in healthy for word in words] == [True, True, False, False, True]
    assert [word in faulty for word in words] == [False, False, True, True, True]
    assert re.findall(r"card: (\d), posts: (\d)", batch) == [("0", "0")] * 3 + [("4", "1")]
    assert len(re.findall("FINDING .* the record has not arrived", hunt)) == 2 or os.uname().machine != "x86_64"
    broken = srdlab("doctor", env={**os.environ, "FI_PROVIDER": "tcp"})
    assert broken.returncode == 125
    assert "PROBLEM libfabric's efa provider cannot send" in broken.stdout
    assert "inherit FI_PROVIDER" in broken.stdout


def test_launcher_killed_just_after_making_its_folder_leaves_none(tmp_path):
    script = """if True:
        import os, pathlib
        from srdlab.rundir import RunDirectory
        pathlib.Path.mkdir = lambda path, mode: (os.mkdir(path), print(path, flush=True), os.kill(os.getpid(), 9))
        RunDirectory(None, None)"""
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stdout.startswith(str(tmp_path))) == (-9, True)
    eventually(lambda: not list(tmp_path.iterdir()))
