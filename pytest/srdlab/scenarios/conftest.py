import pytest

from srdlab.lab import Lab
from srdlab.scenarios.upstream import Upstream

pytest.register_assert_rewrite(*(f"{__package__}.{name}" for name in ("protocols", "steps", "fabtests_cases")))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow: left out of `srdlab test` without --all")


@pytest.fixture(autouse=True)
def _strict(lab: Lab) -> None:
    lab.configure(strict=True)


@pytest.fixture
def upstream(request: pytest.FixtureRequest, lab: Lab) -> Upstream:
    return Upstream(request.node, lab)


@pytest.fixture
def card_that_only_reads(lab: Lab) -> None:
    lab.prefer(device="p4d")
    lab.require("rdma-read")
    if lab.card(0).rdma_write and lab.card(1).rdma_write:
        pytest.skip("needs a card with RDMA read and without RDMA write")
