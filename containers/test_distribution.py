"""In Debian 13's image, what runs on the model is the distribution's own software."""

import subprocess
from pathlib import Path

import pytest

from srdlab.lab import Lab

ONLY_LIBFABRIC = {"OMPI_MCA_pml": "cm", "OMPI_MCA_mtl": "ofi", "OMPI_MCA_btl": "self"}


def test_libfabric_and_perftest_are_debians(lab: Lab) -> None:
    lab.pair("srdlab-transfer")
    assert lab.fabric.node(0).libfabric.startswith(("/usr/lib/", "/lib/"))
    assert lab.run(["sh", "-c", "command -v ib_read_bw"]).output == "/usr/bin/ib_read_bw\n"


@pytest.mark.parametrize("provider", ["efa", "srd"])
def test_open_mpi(lab: Lab, tmp_path: Path, provider: str) -> None:
    program = tmp_path / "allreduce"
    subprocess.run(["mpicc", Path(__file__).with_name("allreduce.c"), "-o", program], check=True, timeout=60)
    lab.configure(nodes=4, env={**ONLY_LIBFABRIC, "FI_PROVIDER": provider})
    output = lab.run(["mpiexec", "--oversubscribe", "-n", "4", program], timeout=150).output
    for rank in range(4):
        assert f"rank {rank} of 4 on srdlab-node{rank}: 0 wrong" in output
        assert lab.counters(rank)["rx_bytes"] >= 8 * 2**20
