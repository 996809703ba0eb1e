"""A hunt as tests, which pytest-xdist can spread over machines: pytest --pyargs srdlab.hunt --srdlab-seeds N."""

import os

import pytest

from srdlab.hunt import reproducer, search
from srdlab.util import values

BATCH = 25


def pytest_generate_tests(metafunc):
    seeds = range(values.integer(metafunc.config.getoption("--srdlab-seeds"), low=1))
    batches = [seeds[start : start + BATCH] for start in seeds[::BATCH]]
    metafunc.parametrize("seeds", batches, ids=lambda batch: f"{batch[0]}-{batch[-1]}")


def test_seeds(request, seeds):
    choice = reproducer.provider_choice(request.config)
    one_node = bool(request.config.getoption("--srdlab-one-node"))
    with search.on_one_core(int(os.environ.get("PYTEST_XDIST_WORKER", "0").removeprefix("gw"))):
        verdicts = [search.try_seed(choice, (), seed, one_node) for seed in seeds]
    flags = ["--one-node"] * one_node
    failures = [
        f"{each.finding.signature}\n    {reproducer.command(choice, *flags, '--seed', each.plan.seed)}"
        for each in verdicts
        if each.finding
    ]
    if one_node and not any(each.coverage.traffic["local_runs"] for each in verdicts):
        failures.append("no local transport was tested; the card's loopback carried everything")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
