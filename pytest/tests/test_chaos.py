"""Upstream, with data checking on, under everything that healthy hardware may do."""

import pytest

from srdlab.libfabric.terms import Flag
from srdlab.scenarios.fabtests_cases import Case, run_case, unexplained_misuse

LINES = [
    "fi_rdm_tagged_pingpong -f efa -v -I 10",
    "fi_rdm_tagged_bw -f efa -v -I 8 -U",
    "fi_rma_bw -e rdm -f efa -o writedata -v -I 8 -U",
    "fi_unexpected_msg -e rdm -f efa -v -M 64 -I 3 -S 20000",
    "fi_rdm_pingpong -f efa-direct -v -I 20 -S r:0,1024,8192",
]
# Without RDMA, everything large goes by the protocols that depend on order the most.
DEVICES = ("p5en", "c5n")


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 21))])
@pytest.mark.parametrize("line", LINES, ids=[line.split()[0] for line in LINES])
def test_fabtests_pass(lab, line, seed):
    run_case(lab, Case(line), faults=["chaos"], seed=seed, device=DEVICES[seed % 2])
    assert lab.fabric.faults()[0].fired >= 10
    assert unexplained_misuse(lab, Case(line)) == []


def test_efa_gives_a_buffer_back_at_the_receipt_while_the_card_still_has_it(lab):
    sender, receiver = lab.endpoints(2)
    message, received = sender.buffer(64, fill="random", register=True), receiver.recv(receiver.buffer(64))
    with lab.fault("hold", what="completion", node=sender, op="send"):
        lab.wait(sender.send(receiver, message, flags=Flag.DELIVERY_COMPLETE), received)
        message.write(bytes(64))
        lab.release()
    lab.until(lambda: lab.misuse, "a report of misuse")
    assert [each.kind for each in lab.misuse] == ["buffer-changed"]
    assert unexplained_misuse(lab, Case("fi_rdm -U")) == []
    assert unexplained_misuse(lab, Case("fi_rdm")) == lab.misuse
