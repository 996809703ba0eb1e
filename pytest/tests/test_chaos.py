"""Upstream, with data checking on, under everything that healthy hardware may do."""

import pytest

from srdlab.scenarios.fabtests_cases import Case, run_case

LINES = [
    "fi_rdm_tagged_pingpong -f efa -v -I 10",
    "fi_rdm_tagged_bw -f efa -v -I 8 -U",
    "fi_rma_bw -e rdm -f efa -o writedata -v -I 8 -U",
    "fi_unexpected_msg -e rdm -f efa -v -M 64 -I 3 -S 20000",
    "fi_rdm_pingpong -f efa-direct -v -I 20 -S r:0,1024,8192",
]
# Without RDMA, everything large goes by the protocols that depend on order the most.
DEVICES = ("p5en", "c5n")


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 21))])
@pytest.mark.parametrize("line", LINES, ids=[line.split()[0] for line in LINES])
def test_fabtests_pass(lab, line, seed):
    run_case(lab, Case(line), faults=["chaos"], seed=seed, device=DEVICES[seed % 2])
    assert lab.fabric.faults()[0].fired >= 10
    assert lab.misuse == []
