"""Two cards of different generations use only what both can do."""

import pytest

from srdlab.libfabric.terms import Flag
from srdlab.scenarios.protocols import LONG_CTS, LONG_READ, M
from srdlab.scenarios.steps import transfer
from srdlab.scenarios.test_rma import read, write

pytestmark = pytest.mark.srdlab_needs("two-nodes")
# RDMA read does not work between the first generation and later ones, even where both have it.
PAIRS = [("p5en", "c5n", False), ("c5n", "p5en", False), ("p4d", "p5", False), ("p5", "p4d", False), ("p5", "p6", True)]
each_pair = pytest.mark.parametrize(("first", "second", "rdma"), PAIRS, ids=[f"{a}-{b}" for a, b, _ in PAIRS])


@each_pair
def test_large_message(lab, first, second, rdma):
    lab.configure(device=[first, second])
    sender, receiver = lab.endpoints(2)
    message, inbox = LONG_READ.message(sender, 2 * M), receiver.buffer(2 * M)
    transfer(lab, sender, receiver, message, inbox)
    assert inbox == message
    (LONG_READ if rdma else LONG_CTS).check(lab, receiver, 2 * M)


@each_pair
def test_read_and_write(lab, first, second, rdma):
    lab.configure(device=[first, second])
    initiator, target = lab.endpoints(2)
    assert read(lab, initiator, target, M)["LONGCTS_RTR"] == (not rdma)
    assert initiator.counters["rdma_read_wrs"] == rdma
    assert write(lab, initiator, target, M, Flag.DELIVERY_COMPLETE)["DC_LONGCTS_RTW"] == (not rdma)
    assert initiator.counters["rdma_write_wrs"] == rdma
