"""libfabric's own test programs, in the variations that it runs them in for efa."""

import pytest

from srdlab.scenarios.fabtests_cases import CASES, run_case


@pytest.mark.parametrize("case", [case.param() for case in CASES])
def test_program(lab, case):
    if case.alone:
        lab.allow("no-traffic")
    if "av_xfer" in case.line:  # it removes an address while the provider may still be retrying a packet to it
        lab.allow("ah-destroyed")
    run_case(lab, case)
