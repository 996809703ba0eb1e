"""The pytest plugin. It imports the rest of srdlab only for a test that asks for `lab`."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from srdlab.lab import Lab

OPTIONS = {
    "device": "device profile, by name or file (p5en)",
    "libfabric": "prefix of the libfabric that programs load",
    "seed": "seed for random faults (a new one for each test)",
}
_LAB = pytest.StashKey["Lab"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("srdlab", "the EFA device model")
    for name, summary in OPTIONS.items():
        group.addoption(f"--srdlab-{name}", metavar=name.upper(), help=summary)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "srdlab(**options): the options of `srdlab run` for this test's lab")


@pytest.fixture
def lab(request: pytest.FixtureRequest) -> Iterator["Lab"]:
    """A fresh EFA fabric: run programs on it under faults, then read its counters and packet counts."""
    from srdlab.lab import Lab

    given = {name: request.config.getoption(f"--srdlab-{name}") for name in OPTIONS}
    options = {name: value for name, value in given.items() if value is not None}
    for marker in reversed(list(request.node.iter_markers("srdlab"))):
        options |= marker.kwargs
    lab = request.node.stash[_LAB] = Lab(**options)
    yield lab
    lab.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    lab = item.stash.get(_LAB, None)
    if report.failed and lab and lab.seed is not None:
        report.sections.append(("srdlab", f"to repeat this test's fault decisions: --srdlab-seed {lab.seed}"))
    return report
