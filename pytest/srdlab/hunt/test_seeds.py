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
    with search.on_one_core(int(os.environ.get("PYTEST_XDIST_WORKER", "0").removeprefix("gw"))):
        verdicts = [search.try_seed(choice, (), seed) for seed in seeds]
    failures = [
        f"{each.finding.signature}\n    {reproducer.command(choice, '--seed', each.plan.seed)}"
        for each in verdicts
        if each.finding
    ]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
