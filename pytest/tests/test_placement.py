"""Which node a launcher's ranks are on, and the warning about memory that nodes share."""

import ctypes
import json
import os
import platform
import re

import pytest

from support import SRDLAB, build, mpi_command, runtime, srdlab
from test_runtimes import with_only_loopback

AS_ROOT = "env", "OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"
MPIS = "mpich", "openmpi", "intelmpi"
# MPICH's launcher dies of SIGPIPE if rank 0 has gone before it can pass on the end of its input.
AWAIT_INPUT = '[ "$PMI_RANK" != 0 ] || cat'
SHOW = "sh", "-c", f"{AWAIT_INPUT}; echo $PMI_RANK$PMIX_RANK $(uname -n)"
NEEDS_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64, where libc's mmap is hooked")


def nodes_of(lab, *commands, **env):
    """Where each of these prefixes of a command puts it."""
    output = lab.run(["sh", "-c", "; ".join(f"{each} uname -n" for each in commands)], env=env).output
    return [int(name.removeprefix("srdlab-node")) for name in output.split()]


@pytest.mark.parametrize("name", ["RANK", "SLURM_PROCID", "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"])
def test_ranks_fill_one_node_after_another(lab, name):
    lab.configure(nodes=3, ranks_per_node=2, allow="no-traffic")
    assert nodes_of(lab, *(f"{name}={rank}" for rank in range(8))) == [0, 0, 1, 1, 2, 2, 0, 0]


@pytest.mark.srdlab(nodes=3, ranks_per_node=1, ssh_stand_in=True, allow="no-traffic")
def test_launchers_own_placement_wins_over_the_rank(lab):
    expected = {
        "RANK=1 GROUP_RANK=2 GROUP_WORLD_SIZE=3": 2,
        "RANK=1 GROUP_RANK=0 GROUP_WORLD_SIZE=1": 1,
        "SLURM_PROCID=2 SLURM_NODEID=0 SLURM_NNODES=2": 0,
        "SLURM_PROCID=2 PMIX_RANK=2 SLURM_NODEID=1": 1,
        "SLURM_PROCID=2 SLURM_NODEID=0 SLURM_NNODES=1": 2,
        "SLURM_PROCID=2 env RANK=1": 2,
        "RANK=captain": 0,
        "srdlab on 2 -- env RANK=1 GROUP_RANK=1": 2,
        "ssh srdlab-node1 ssh srdlab-node2 SRDLAB_HOP1=1 SRDLAB_NODE=1 PMI_RANK=0": 2,
        "ssh srdlab-node1 SRDLAB_NODE=2": 2,
    }
    assert dict(zip(expected, nodes_of(lab, *expected), strict=True)) == expected


def test_rank_from_before_the_run_places_nothing():
    done = srdlab("run", "--", "sh", "-c", "uname -n; RANK=1 uname -n", env=os.environ | {"SLURM_PROCID": "3"})
    assert done.stdout.split() == ["srdlab-node0", "srdlab-node1"]


def test_ranks_of_a_pair_stay_on_their_side(lab):
    lab.allow("no-traffic")
    listen = f"{lab.python} -c 'import socket; socket.create_server((\"127.0.0.1\", {{port}})).accept()'"
    server = ["sh", "-c", f"RANK=1 uname -n; {listen}"]
    client = ["bash", "-c", "RANK=0 uname -n; : </dev/tcp/127.0.0.1/{port}"]
    assert lab.pair(server, client).outputs == ["srdlab-node0\n", "srdlab-node1\n"]


def test_each_node_has_its_own_boot_id(lab):
    lab.allow("no-traffic")
    ids = [lab.run("cat /proc/sys/kernel/random/boot_id", node).output for node in (0, 1, 1)]
    assert ids[0] != ids[1] == ids[2]
    assert re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\n", ids[0])


@pytest.mark.parametrize("value", ["0", "two", "1025"])
def test_bad_ranks_per_node_is_refused(value):
    done = srdlab("run", "--ranks-per-node", value, "--", "true")
    assert (done.returncode, "--ranks-per-node" in done.stderr) == (2, True)


@pytest.fixture(scope="module")
def map_shared(tmp_path_factory):
    return build("map_shared", tmp_path_factory.mktemp("map"), stack=False)


@pytest.fixture
def segment():
    libc, ipc_private, ipc_rmid = ctypes.CDLL(None), 0, 0
    number = libc.shmget(ipc_private, 4096, 0o600)
    yield number
    libc.shmctl(number, ipc_rmid, None)


@NEEDS_X86
@pytest.mark.parametrize(
    ("first", "second", "node", "warns"),
    [
        ("shm", "shm", 1, True),
        ("sysv", "sysv", 1, True),
        ("read", "write", 1, True),
        ("write", "write", 0, False),
        ("read", "read", 1, False),
        ("write", "private", 1, False),
        ("write", "fresh", 1, False),
    ],
)
def test_memory_that_nodes_share_is_noticed(lab, map_shared, segment, tmp_path, first, second, node, warns):
    lab.allow("no-traffic", "shared-memory")
    name = {"shm": f"srdlab-test-{os.getpid()}", "sysv": segment}.get(first, tmp_path / "file")
    lab.run([map_shared, first, name])
    lab.run([map_shared, second, name], node)
    found = [(each.kind, f"{name};" in each.text) for each in lab.testbed.warnings()]
    assert found == [("shared-memory", True)] * warns


@NEEDS_X86
@pytest.mark.parametrize("options", [[], ["--deterministic"]], ids=["plain", "deterministic"])
def test_strict_fails_on_shared_memory_unless_allowed(map_shared, options):
    command = "--", "sh", "-c", '"$@" && RANK=1 "$@"', "sh", map_shared, "shm", f"srdlab-test-{os.getpid()}"
    done = srdlab("run", *options, "--strict", "--allow", "no-traffic", *command)
    assert (done.returncode, "nodes 0 and 1 mapped the same shared memory" in done.stderr) == (125, True)
    assert srdlab("run", *options, "--strict", "--allow", "no-traffic,shared-memory", *command).returncode == 0


def launched(tmp_path, options, command):
    """Each rank's node and further words, in the order of the ranks; and the report of the strict run."""
    path = tmp_path / "report.json"
    run = SRDLAB, "run", "--strict", "--timeout", 150, "--report", path
    done = with_only_loopback(*AS_ROOT, *run, *options, "--", *command)
    assert done.returncode == 0, done.stdout
    rows = sorted(line.split() for line in done.stdout.splitlines() if not line.startswith("srdlab: "))
    return [(int(host.removeprefix("srdlab-node")), *rest) for _, host, *rest in rows], json.loads(path.read_text())


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        (["--ranks-per-node", 2], [0, 0, 1, 1]),
        ([], [0, 1, 0, 1]),
        pytest.param(["--ranks-per-node", 2, "--deterministic", "--seed", 3], [0, 0, 1, 1], marks=NEEDS_X86),
    ],
    ids=["block", "in-turn", "deterministic"],
)
@pytest.mark.parametrize("mpi", MPIS)
def test_plain_mpiexec_uses_the_card_between_nodes_only(tmp_path, mpi, options, nodes):
    ranks, report = launched(tmp_path, options, mpi_command(mpi, "neighbours", tmp_path))
    assert ranks == [(node, "2") for node in nodes]
    # A node needs the other's 1 MiB, at most once for each of its ranks. Its own ranks' data would come on top.
    assert all(2**20 <= node["counters"]["rx_bytes"] < 2.2 * 2**20 for node in report["nodes"])


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(
    ("mpi", "words", "nodes"),
    [
        ("mpich", "-hosts srdlab-node2,srdlab-node0 -ppn 2", [2, 2, 0, 0]),
        ("mpich-4.3.2", "-hosts srdlab-node2,srdlab-node0 -ppn 2", [2, 2, 0, 0]),
        ("mpich", "-hosts localhost", [0, 0, 0, 0]),
        ("mpich", "-launcher fork", [0, 1, 2, 0]),
        ("intelmpi", "-hosts srdlab-node2,srdlab-node0 -ppn 2", [2, 2, 0, 0]),
        ("intelmpi", "-ppn 3", [0, 0, 0, 1]),
        ("openmpi", "--host srdlab-node1:3,srdlab-node2:1", [1, 1, 1, 2]),
        ("openmpi", "--map-by ppr:2:node", [0, 0, 1, 1]),
        ("openmpi", "--oversubscribe", [0, 1, 2, 0]),
    ],
)
def test_mpiexec_own_placement_wins(tmp_path, mpi, words, nodes):
    command = runtime(mpi) / "bin/mpiexec", *words.split(), "-n", 4, *SHOW
    assert launched(tmp_path, ["--nodes", 3, "--allow", "no-traffic"], command)[0] == [(node,) for node in nodes]


@pytest.mark.slow
@pytest.mark.versions
@NEEDS_X86
def test_hunt_places_ranks_and_says_so_in_its_replay(tmp_path):
    check = "sh", "-c", f'{AWAIT_INPUT}; test "$(uname -n)" = srdlab-node$((PMI_RANK / 2))'
    words = (
        "--seeds",
        1,
        "--no-faults",
        "--no-shrink",
        "--jobs",
        1,
        "--json",
        tmp_path / "seeds.json",
        "--ranks-per-node",
        2,
    )
    done = srdlab("hunt", *words, "--", runtime("mpich") / "bin/mpiexec", "-n", 4, *check, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "--ranks-per-node=2" in json.loads((tmp_path / "seeds.json").read_text())["seeds"][0]["replay"]
