"""Users' software, unmodified, from the registries: UCX's perftest, Intel MPI's benchmarks, and NIXL.

Every message is checked, and a run in which the model corrupts one shows that the check can fail.
"""

import json
import re
import sys

import pytest

from srdlab.util import installation
from support import ROOT, SRDLAB, TESTS, build, runtime
from test_runtimes import with_only_loopback

pytestmark = [pytest.mark.slow, pytest.mark.versions]
K, M = 2**10, 2**20
HEALTHY = pytest.mark.parametrize("faults", [[], ["chaos"]], ids=["plain", "chaos"])
PROVIDERS = pytest.mark.parametrize("provider", ["efa", "srd"])
# Intel MPI's sends are delivery-complete, which efa ends too early under chaos. A run never names this bug for srd.
KNOWN_BUG = "known bug 'receipt-before-completion'"
CORRUPT = "corrupt:size=4K..,offset=2048,after=3,count=1"


class Run:
    """A run without warnings, in a network of its own, and what its programs say that they checked."""

    def __init__(self, folder, subcommand, options, env, faults, command):
        path = folder / "report.json"
        words = [*options, *(f"--env={name}={value}" for name, value in env.items())]
        words += ["--timeout=150", f"--report={path}", *(f"--fault={each}" for each in faults)]
        done = with_only_loopback(SRDLAB, subcommand, *words, "--", *command)
        assert done.returncode == 0, done.stdout
        self.output, self.report = done.stdout, json.loads(path.read_text())
        assert [each for each in self.report["warnings"] if not (faults and KNOWN_BUG in each)] == []
        verdicts = re.findall(r"^node (\d+) checked (\d+) bytes: (\d+) wrong$", self.output, re.MULTILINE)
        self.checked = sorted((int(node), int(size)) for node, size, _ in verdicts)
        self.wrong = sum(int(wrong) for _, _, wrong in verdicts)

    def counters(self, node):
        return self.report["nodes"][node]["counters"]


def ucx_perftest(folder, size, iterations, scheme, faults):
    env = {
        "LD_PRELOAD": build("ucp_payload", folder, "-O2", "-shared", "-fPIC", stack=False),
        "UCX_TLS": "srd",
        "UCX_RNDV_THRESH": "256k",
        "UCX_RNDV_SCHEME": scheme,
    }
    test = ["-t", "tag_lat", "-s", size, "-n", iterations, "-w", 0, "-f"]
    return Run(
        folder, "pair", [], env, faults, [runtime("ucx") / "bin/ucx_perftest", "{server}", "-p", "{port}", *test]
    )


@HEALTHY
@pytest.mark.parametrize(
    ("size", "iterations", "scheme", "counter"),
    [
        (8, 500, "auto", "recv_bytes"),
        (60 * K, 50, "auto", "recv_bytes"),
        (M, 10, "get_zcopy", "rdma_read_bytes"),
        (M, 10, "put_zcopy", "rdma_write_bytes"),
    ],
    ids=["short", "eager", "read", "write"],
)
def test_ucx_perftest(tmp_path, size, iterations, scheme, counter, faults):
    run = ucx_perftest(tmp_path, size, iterations, scheme, faults)
    assert (run.checked, run.wrong) == ([(0, size * iterations), (1, size * iterations)], 0), run.output
    assert all(run.counters(node)[counter] >= size * iterations for node in (0, 1))


def test_corruption_under_ucx_is_seen(tmp_path):
    assert ucx_perftest(tmp_path, 60 * K, 5, "auto", [CORRUPT]).wrong


IMB_SIZES, IMB_ITERATIONS = (4, 4 * K, 64 * K, M), 4


def intel_benchmark(folder, name, provider, faults):
    """Two ranks on each of two nodes, with Intel's own libfabric and its efa provider."""
    prefix = runtime("intelmpi")
    env = {
        "LD_PRELOAD": build("mpi_payload", folder, "-O2", "-shared", "-fPIC", f"-I{prefix}/include", stack=False),
        "I_MPI_ROOT": prefix,
        "FI_PROVIDER_PATH": prefix / "lib",
        "FI_PROVIDER": "efa",
        "LD_LIBRARY_PATH": runtime("ucx") / "lib",  # for its rdma-core, which Intel's wheels do not bring
    }
    options = ["--ranks-per-node=2", "--libfabric", prefix, *["--srd-as-efa"] * (provider == "srd")]
    (folder / "sizes").write_text("".join(f"{size}\n" for size in IMB_SIZES))
    sizes = ["-npmin", 4, "-msglen", folder / "sizes", "-iter", IMB_ITERATIONS, "-iter_policy", "off"]
    return Run(
        folder, "run", options, env, faults, [prefix / "bin/mpiexec", "-n", 4, prefix / "bin/IMB-MPI1", *sizes, name]
    )


@HEALTHY
@PROVIDERS
@pytest.mark.parametrize(("name", "received", "remote"), [("Sendrecv", 1, 1), ("Alltoall", 4, 4), ("Allreduce", 1, 1)])
def test_intel_mpi_benchmarks(tmp_path, name, received, remote, provider, faults):
    """In messages of each size: what a rank receives in one call, and the least that a node gets from the other."""
    run = intel_benchmark(tmp_path, name, provider, faults)
    size = sum(IMB_SIZES) * IMB_ITERATIONS
    assert ([node for node, _ in run.checked], run.wrong) == ([0, 0, 1, 1], 0), run.output
    assert all(checked >= size * received for _, checked in run.checked)
    assert all(run.counters(node)["rx_bytes"] >= size * remote for node in (0, 1))


def test_corruption_under_intel_mpi_is_seen(tmp_path):
    assert intel_benchmark(tmp_path, "Sendrecv", "efa", [CORRUPT]).wrong


NIXL_SIZE = 2 * M


def nixl(folder, memory, provider, faults):
    package = ROOT / ".deps/nixl"
    if not package.exists():
        pytest.skip("needs .deps/nixl, which `make test-all` installs")
    libfabric = installation.stack_prefixes()[0] if memory == "VRAM" else runtime("ucx")  # 2.6 there has no CUDA
    options = ["--instance=p5en", "--libfabric", libfabric, *["--srd-as-efa"] * (provider == "srd")]
    server, client = (
        [sys.executable, TESTS / "programs/nixl_transfers.py", role, "{port}", memory, NIXL_SIZE]
        for role in ("server", "client")
    )
    # For host memory NIXL would use only as many cards as the PCI switches can feed: 4 of a NUMA node's 8.
    env = {"PYTHONPATH": package, "NIXL_LIBFABRIC_MAX_BW_PER_DRAM_SEG": 8 * 200}
    return Run(folder, "pair", options, env, faults, [*server, ":::", *client])


@HEALTHY
@PROVIDERS
@pytest.mark.parametrize(("memory", "buffers"), [("VRAM", 8), ("DRAM", 2)])
def test_nixl_uses_all_cards_of_a_p5en(tmp_path, memory, buffers, provider, faults):
    run = nixl(tmp_path, memory, provider, faults)
    total = NIXL_SIZE * buffers
    assert (run.checked, run.wrong) == ([(0, total), (1, total)], 0), run.output
    server, client = ([card["counters"] for card in node["nics"]] for node in run.report["nodes"])
    assert [(card["rdma_write_bytes"], card["rdma_read_bytes"]) for card in client] == [(total // 16,) * 2] * 16
    assert [card["rdma_write_recv_bytes"] for card in server] == [total // 16] * 16


def test_corruption_under_nixl_is_seen(tmp_path):
    assert nixl(tmp_path, "DRAM", "efa", [CORRUPT]).wrong
