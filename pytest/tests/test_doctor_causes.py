"""doctor --hosts names the usual causes on EC2, each only when its symptom is there."""

import re

import pytest

pytestmark = pytest.mark.slow
CAUSES = "security group", "availability zones", "locked memory"


def causes(hosts):
    """Each cause that doctor names, with the host that it starts from."""
    done = hosts.srdlab("doctor", timeout=170)
    assert done.returncode == 125, done.stdout + done.stderr
    return re.findall(
        rf"^PROBLEM (\w+).* The usual cause .*({'|'.join(CAUSES)})", done.stdout, re.MULTILINE
    ), done.stdout


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("partition:node=1,to=0", [("two", "security group")]),
        ("fail:verb=create_ah,errno=EINVAL,node=0,to=1", [("one", "availability zones")]),
    ],
)
def test_cause_of_a_failed_transfer_is_named(hosts, fault, expected):
    with hosts.model.fault(fault):
        assert causes(hosts)[0] == expected


def test_cards_that_reach_each_other_are_not_blamed(hosts):
    with hosts.model.fault("corrupt:size=1M.."):
        found, output = causes(hosts)
    assert (found, "the cards of one and two reach each other" in output) == ([], True), output


@pytest.mark.srdlab(set="1:memlock=64M")
def test_limit_on_locked_memory_is_named(hosts):
    assert causes(hosts)[0] == [("two", "locked memory")]
    assert any("memlock" in each.reason for each in hosts.model.fabric.failed_commands())
