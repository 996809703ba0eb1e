"""A hunt as tests, which pytest-xdist can spread over machines: pytest --pyargs srdlab.hunt --srdlab-seeds N."""

import os
import shlex

import pytest

from srdlab.hunt import reproducer, search
from srdlab.hunt.job import Job
from srdlab.util import values

BATCH = 25


def pytest_generate_tests(metafunc):
    seeds = range(values.integer(metafunc.config.getoption("--srdlab-seeds"), low=1))
    batches = [seeds[start : start + BATCH] for start in seeds[::BATCH]]
    metafunc.parametrize("seeds", batches, ids=lambda batch: f"{batch[0]}-{batch[-1]}")


def test_seeds(request, seeds):
    one_node = bool(request.config.getoption("--srdlab-one-node"))
    job = Job(reproducer.provider_choice(request.config), one_node=one_node)
    with search.on_one_core(int(os.environ.get("PYTEST_XDIST_WORKER", "0").removeprefix("gw"))):
        outcomes = [job.run(seed) for seed in seeds]
    failures = [
        f"{finding.signature}{f' (the known bug {each.known})' * bool(each.known)}\n    {shlex.join(job.replay(each))}"
        for each in outcomes
        if (finding := each.verdict.finding)
    ]
    if one_node and not any(each.verdict.coverage.traffic["local_runs"] for each in outcomes):
        failures.append("no local transport was tested; the card's loopback carried everything")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
