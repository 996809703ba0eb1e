"""libfabric's own test programs, in the variations that it runs them in for efa."""

import pytest

from srdlab.scenarios.fabtests_cases import CASES, run_case, unexplained_misuse


@pytest.mark.parametrize("case", [case.param() for case in CASES])
def test_program(lab, case):
    run_case(lab, case)
    # fi_av_xfer removes an address while the provider may still be retrying a packet to it.
    allowed = {"ah-destroyed"} if "av_xfer" in case.line else set()
    assert {each.kind for each in unexplained_misuse(lab, case)} <= allowed
