"""Other people's builds on the model: libfabric 1.17 and 2.6, MPICH, Intel MPI and Open MPI."""

import json
import os
import re
import subprocess
import sys

import pytest

from srdlab.bench import trials
from srdlab.bench.runner import NEWER, Runner
from srdlab.scenarios.fabtests_cases import CASES, Case, run_case
from support import MPI_SETTINGS, ROOT, SRDLAB, TESTS, mpi_command, reported, runtime, with_small_disk

pytestmark = [pytest.mark.slow, pytest.mark.versions]
NO_REGISTRATION = "mr-exhausted:node=0,size=2M..8M"
SAMPLE = [case for case in CASES if case.quick and not case.alone]


# The RNR program is left out on efa-direct: it expects a zero-length fi_cq_read to drain the CQ, as 2.6's does not.
@pytest.mark.parametrize("case", [*SAMPLE, Case("fi_efa_rnr_read_cq_error -f efa")], ids=lambda case: case.id)
def test_fabtests_on_2_6(lab, case):
    prefix = runtime("libfabric-2.6")
    run_case(lab, case, libfabric=prefix)
    assert lab.fabric.node(0).libfabric.startswith(str(prefix))


def test_2_6_reading_the_ring_itself_is_not_taken_for_an_overflow(lab):
    run_case(lab, Case("fi_rdm_tagged_bw -f efa -S 8 -I 100000"), libfabric=runtime("libfabric-2.6"))
    assert lab.counters(0)["recv_wrs"] > 2**16
    assert lab.misuse == []


def test_2_6_runs_the_engine_in_its_own_polls():
    """Callgrind counts the program's thread alone, in which nothing of the model would run without the hooks."""
    runner = Runner({"target": "model"}, newer_libfabric=str(runtime("libfabric-2.6")))
    assert trials.instructions(runner, NEWER, "messages", 64, 64)["model"] > 300


@pytest.mark.parametrize("newer_node", [0, 1])
def test_2_1_and_2_6_talk_and_nack(lab, newer_node):
    prefix = runtime("libfabric-2.6")
    lab.configure(libfabric=[prefix if node == newer_node else None for node in (0, 1)])
    with lab.fault(NO_REGISTRATION):
        assert "intact" in lab.pair("srdlab-transfer").output
    assert lab.packets["READ_NACK"] == 1
    assert [lab.fabric.node(node).libfabric.startswith(str(prefix)) for node in (0, 1)] == [
        node == newer_node for node in (0, 1)
    ]


def test_1_17_retries_for_ever_where_2_1_nacks(tmp_path):
    prefix = runtime("debian")
    if not list(prefix.glob("libfabric1_1.17*.deb")):
        pytest.skip("needs Debian 12, whose libfabric is 1.17")
    options = ("--libfabric", prefix, "--env", "FI_EFA_USE_DEVICE_RDMA=1", "--allow", "old-rdma-core")

    done, report = reported(tmp_path, "pair", *options, "--strict", "--", "srdlab-transfer")
    assert (done.returncode, report["nodes"][0]["counters"]["rdma_read_wrs"]) == (0, 1)

    done, report = reported(
        tmp_path, "pair", *options, "--timeout", 15, "--fault", NO_REGISTRATION, "--", "srdlab-transfer"
    )
    assert done.returncode == report["exit"] == 124
    assert report["faults"][0]["fired"] > 100
    assert "READ_NACK" not in report["packets"]
    assert report["hang"]["kind"] == "registration"


@pytest.mark.parametrize("faults", [[], ["chaos"]], ids=["healthy", "chaos"])
@pytest.mark.parametrize("name", MPI_SETTINGS)
def test_mpi_allreduce(lab, tmp_path, name, faults):
    lab.configure(nodes=4, env=MPI_SETTINGS[name], faults=faults)
    output = lab.run(mpi_command(name, "allreduce", tmp_path), timeout=150).output
    for rank in range(4):
        assert f"rank {rank} of 4 on srdlab-node{rank}: 0 wrong" in output
        assert lab.counters(rank)["rx_bytes"] >= 8 * 2**20
    assert all(fault.fired for fault in lab.fabric.faults())


def mpi4py_on_8_nodes(name, tmp_path, *faults):
    """In namespaces of its own, where what it leaves behind shows: the last three lines of standard output say."""
    prefix, package = runtime(name), ROOT / ".deps/mpi4py"
    if not package.exists():
        pytest.skip("needs .deps/mpi4py, which `make test-all` installs")
    settings = MPI_SETTINGS[name] | {"PYTHONPATH": package, "MPI4PY_LIBMPI": prefix / "lib/libmpi.so"}
    options = [*(f"--env={key}={value}" for key, value in settings.items()), *(f"--fault={each}" for each in faults)]
    program = [prefix / "bin/mpiexec", "-n", 8, sys.executable, TESTS / "programs/mpi_steps.py", 18]
    script = """
        "$@"; echo status $?
        echo files $(ls -A /dev/shm) $(ls -A "$TMPDIR" | grep ^srdlab-[0-9])
        echo processes; exec find /proc -maxdepth 1 -name '[0-9]*' ! -name 1"""
    own_processes = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", script, "sh"]
    run = [SRDLAB, "run", "--nodes", 8, "--timeout", 150, *options, "--", *program]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    return with_small_disk("/dev/shm", "4g", *own_processes, *run, env=env, timeout=170)


@pytest.mark.parametrize("name", MPI_SETTINGS)
def test_mpi4py_under_chaos(tmp_path, name):
    done = mpi4py_on_8_nodes(name, tmp_path, "chaos")
    assert done.stdout.endswith("status 0\nfiles\nprocesses\n"), done.stdout + done.stderr
    assert all(f"rank {rank} on srdlab-node{rank}: 18 steps right" in done.stdout for rank in range(8))
    assert "warning" not in done.stderr  # chaos fired, and the card carried the traffic


@pytest.mark.parametrize("name", MPI_SETTINGS)
def test_killed_mpi4py_rank_is_named_and_nothing_is_left(tmp_path, name):
    done = mpi4py_on_8_nodes(name, tmp_path, "chaos", "kill:node=5,after=60")
    assert re.search(r"status (?!0|124|125)\d+\nfiles\nprocesses\n\Z", done.stdout), done.stdout + done.stderr
    assert re.search(r"faults that fired: chaos x\d+; kill:node=5,after=60 x1\n", done.stderr)
    # The launcher may end the others before any of them has run into the dead one; then it is the one to tell.
    assert re.search(r"a process on node 5 ended|rank 5 with PID|BAD TERMINATION", done.stdout + done.stderr)


MPICH = {"MPIR_CVAR_CH4_NETMOD": "ofi"}
INTEL = {"I_MPI_ROOT": ROOT / ".deps/intelmpi", "FI_PROVIDER_PATH": ROOT / ".deps/intelmpi/lib"}  # as its script sets
OPEN_MPI = MPI_SETTINGS["openmpi"]
# By name: the prefix and the variables.
CALLERS = {
    "mpich-4.3.2": ("mpich-4.3.2", MPICH),
    "mpich-5.0.1": ("mpich-5.0.1", MPICH),
    "mpich": ("mpich", MPICH),
    "mpich-without-its-shm": ("mpich-5.0.1", MPI_SETTINGS["mpich"]),
    "intelmpi": ("intelmpi", INTEL),
    "intelmpi-without-its-shm": ("intelmpi", INTEL | {"I_MPI_FABRICS": "ofi"}),
    "openmpi": ("openmpi", OPEN_MPI),
    "openmpi-one-sided": ("openmpi", OPEN_MPI | {"OMPI_MCA_btl": "self,ofi", "OMPI_MCA_osc": "rdma"}),
}


def with_only_loopback(*command):
    """Runs the command in a network of its own, since some software for EFA calls on EC2's metadata service."""
    own = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*own, "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("needs ip, and a user namespace in which to make a network")
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run([*own, *map(str, command)], **streams, text=True, timeout=170)


@pytest.mark.parametrize("name", CALLERS)
def test_mpi_runs_on_srd_without_complaint(tmp_path, name):
    """Two ranks on each of two nodes. With every other provider hidden, the protocol's packets are all srd's."""
    mpi, env = CALLERS[name]
    command = mpi_command(mpi, "mpi_patterns", tmp_path)
    path = tmp_path / "report.json"
    run = [SRDLAB, "run", "--strict", "--timeout", 150, "--report", path, "--libfabric", runtime(mpi)]
    variables = [f"--env={key}={value}" for key, value in (env | {"FI_PROVIDER": "srd"}).items()]
    done = with_only_loopback(*run, *variables, "--", *command)
    assert sorted(done.stdout.splitlines()) == [f"rank {rank}: 0 wrong" for rank in range(4)], done.stdout
    assert done.returncode == 0

    report = json.loads(path.read_text())
    assert {"EAGER_TAGRTM", "LONGREAD_TAGRTM"} <= set(report["packets"])
    for node in report["nodes"]:
        assert node["counters"]["rx_bytes"] > 2**23
        assert node["counters"]["rdma_write_bytes"] > 2**21
