"""Other people's programs and libraries repeat under chaos: one digest and one trace for a seed, others for another."""

import sys

import pytest

import test_deterministic
from support import MPI_SETTINGS, ROOT, TESTS, build, mpi_command, runtime, without_randomisation
from test_deterministic import run
from test_hunt_programs import WITH_ENDPOINT

pytestmark = [test_deterministic.pytestmark, pytest.mark.timeout(3600)]
# On a busy machine, each of the supervisor's stops waits for a core.
SECONDS = 600
OPEN_MPI_BY_OFI = {"OMPI_MCA_pml": "cm", "OMPI_MCA_mtl": "ofi"}


@pytest.fixture(params=[pytest.param(2, marks=pytest.mark.slow), pytest.param(10, marks=pytest.mark.hours)])
def runs(request):
    return request.param


def lost_a_last_send(report):
    """MPICH on efa 2.6 hangs so in some seeds (docs/upstream-bugs.md). That must repeat like any other ending."""
    return report["hang"] and report["hang"]["kind"] == "peer-left" and not report["timed_out"]


def repeats(tmp_path, runs, *command, subcommand="run", options=(), may_lose_last_send=False):
    """Runs one seed so many times, and another seed once. Returns the last run."""
    without_randomisation()
    seen, trace = [], tmp_path / "trace.pcapng"
    for seed in [1] * runs + [2]:
        all_options = "--fault", "chaos", "--trace", trace, *options
        done, report = run(tmp_path, *command, seed=seed, subcommand=subcommand, options=all_options, seconds=SECONDS)
        is_excused = may_lose_last_send and lost_a_last_send(report)
        assert done.returncode == 0 or is_excused, done.stdout + done.stderr
        assert all(node["counters"]["rx_pkts"] for node in report["nodes"])
        seen.append((report["digest"], trace.read_bytes()))
    assert len(set(seen[:-1])) == 1
    assert all(ours != theirs for ours, theirs in zip(seen[0], seen[-1], strict=True))
    return done


def test_short_pair_repeats(tmp_path):
    repeats(tmp_path, 2, "fi_rdm_tagged_bw", "-p", "efa", "-v", "-I", 3, "-W", 4, "-S", 70000, subcommand="pair")


@pytest.mark.parametrize(
    ("line", "libfabric"),
    [
        ("fi_rdm_tagged_bw -p efa -v -I 3 -S 70000", None),
        pytest.param("fi_rdm_tagged_bw -p efa -v -I 3 -S 70000", "libfabric-2.6", marks=pytest.mark.versions),
        ("fi_rdm_pingpong -p srd -v -I 20 -S 64 -c fd", None),
        ("ib_write_lat -c SRD -x 0 -F -I 0 -n 20", None),
    ],
)
def test_pair_repeats(tmp_path, runs, line, libfabric):
    options = ("--libfabric", runtime(libfabric)) if libfabric else ()
    repeats(tmp_path, runs, *line.split(), subcommand="pair", options=options)


@pytest.mark.parametrize("provider", ["efa", "srd"])
def test_four_threads_a_side_repeat(tmp_path, runs, provider):
    program = build("threaded_transfer", tmp_path, "-O1", *WITH_ENDPOINT)
    done = repeats(tmp_path, runs, program, provider, "{port}", "{server}", subcommand="pair")
    assert done.stdout.count("24 messages intact") == 2


@pytest.mark.versions
def test_ucx_repeats(tmp_path, runs):
    server = runtime("openmpi") / "bin/ucx_perftest", "-t", "tag_lat", "-n", 20, "-w", 2, "-s", 20000, "-p", "{port}"
    repeats(tmp_path, runs, *server, ":::", *server, "{server}", subcommand="pair", options=["--env=UCX_TLS=srd"])


def mpi_options(mpi, provider, nodes=4, **more):
    settings = MPI_SETTINGS[mpi] | {"FI_PROVIDER": provider} | more
    if mpi == "openmpi":
        settings |= OPEN_MPI_BY_OFI | {"OMPI_MCA_mtl_ofi_provider_include": provider}
    # libfabric's efa destroys an AH under its last sends when Open MPI removes the address.
    allowed = ("--allow", "ah-destroyed") if (mpi, provider) == ("openmpi", "efa") else ()
    return "--nodes", nodes, *allowed, *(f"--env={name}={value}" for name, value in settings.items())


@pytest.mark.versions
@pytest.mark.parametrize("provider", ["efa", "srd"])
@pytest.mark.parametrize("mpi", MPI_SETTINGS)
def test_mpi_job_repeats(tmp_path, runs, mpi, provider):
    command, options = mpi_command(mpi, "allreduce", tmp_path), mpi_options(mpi, provider)
    repeats(tmp_path, runs, *command, options=options, may_lose_last_send=(mpi, provider) == ("mpich", "efa"))


@pytest.mark.versions
@pytest.mark.parametrize("provider", ["efa", "srd"])
def test_mpi4py_job_repeats(tmp_path, runs, provider):
    prefix, package = runtime("mpich"), ROOT / ".deps/mpi4py"
    if not package.exists():
        pytest.skip("needs .deps/mpi4py, which `make test-all` installs")
    options = mpi_options("mpich", provider, PYTHONPATH=package, MPI4PY_LIBMPI=prefix / "lib/libmpi.so")
    command = prefix / "bin/mpiexec", "-n", 4, sys.executable, TESTS / "programs/mpi_steps.py", 4
    repeats(tmp_path, runs, *command, options=options, may_lose_last_send=provider == "efa")


@pytest.mark.hours
@pytest.mark.versions
def test_32_ranks_finish_an_allreduce(tmp_path):
    launcher, *_, program = mpi_command("mpich", "allreduce", tmp_path)
    done, _ = run(tmp_path, launcher, "-n", 32, program, options=mpi_options("mpich", "srd", nodes=32), seconds=SECONDS)
    assert (done.returncode, done.stdout.count(": 0 wrong")) == (0, 32), done.stderr
