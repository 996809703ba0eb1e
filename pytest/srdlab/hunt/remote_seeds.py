"""A host's side of hosts.py. As a program it describes the host, and as a pytest module it tries seeds."""

import hashlib
import json
import os
import pickle
import sys
from collections.abc import Sequence

import pytest

from srdlab.hunt import search
from srdlab.hunt.job import Job
from srdlab.spec import releases
from srdlab.spec.config import libfabric_in
from srdlab.util import installation
from srdlab.util.errors import SrdlabError

WORK = "srdlab_hunt"  # the key in xdist's workerinput
MAX_BATCH = 10


def prefixes(job: Job) -> list[str]:
    return [each for choice in (job.choice, job.base) if choice for each in choice.libfabric.split(",") if each]


def builds(prefixes: Sequence[str]) -> dict[str, str]:
    """Digests of all that decides a seed's outcome."""
    digests = {"srdlab": installation.build_id()}
    for each in prefixes:
        if releases.is_release(each):
            digests[f"libfabric {each}"] = releases.builds_in(each)
        else:
            library = libfabric_in(each) / "libfabric.so.1"
            digests[f"the libfabric in {each}"] = hashlib.sha256(library.read_bytes()).hexdigest()
    return digests


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    job, seeds, workers = pickle.loads(vars(metafunc.config)["workerinput"][WORK])
    size = max(min(len(seeds) // (4 * workers), MAX_BATCH), 1)
    metafunc.parametrize(("job", "seeds"), [(job, seeds[start : start + size]) for start in range(0, len(seeds), size)])


def test_seeds(request: pytest.FixtureRequest, job: Job, seeds: range) -> None:
    with search.on_one_core(int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))):
        for seed in seeds:
            try:
                request.node.user_properties.append(("outcome", pickle.dumps(job.run(seed))))
            except SrdlabError as error:
                pytest.fail(str(error), pytrace=False)


if __name__ == "__main__":
    try:
        json.dump([len(os.sched_getaffinity(0)), builds(sys.argv[1:])], sys.stdout)
    except SrdlabError as error:
        sys.exit(str(error))
