"""Upstream, with data checking on, under everything that healthy hardware may do."""

import time
from contextlib import closing
from itertools import pairwise

import pytest

from srdlab.lab import Lab
from srdlab.libfabric.terms import Flag
from srdlab.scenarios.fabtests_cases import Case, run_case
from support import Link, eventually, fabric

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
    assert [each.text for each in lab.warnings if "known bug" not in each.text] == []


def test_efa_gives_a_buffer_back_at_the_receipt_while_the_card_still_has_it(lab):
    sender, receiver = lab.endpoints(2)
    message, received = sender.buffer(64, fill="random", register=True), receiver.recv(receiver.buffer(64))
    with lab.fault("hold", what="completion", node=sender, op="send"):
        lab.wait(sender.send(receiver, message, flags=Flag.DELIVERY_COMPLETE), received)
        message.write(bytes(64))
        lab.release()
    lab.until(lambda: lab.misuse, "a report of misuse")
    assert [each.kind for each in lab.misuse] == ["buffer-changed"]
    assert "known bug 'receipt-before-completion'" in lab.warnings[0].text


@pytest.mark.parametrize(
    ("provider", "flags"), [("srd", Flag.DELIVERY_COMPLETE), ("efa", Flag.NONE)], ids=["srd", "efa"]
)
def test_a_programs_own_misuse_is_not_put_down_to_that_bug(lab, provider, flags):
    lab.configure(provider=provider)
    sender, receiver = lab.endpoints(2)
    message, received = sender.buffer(30_000, fill="random", register=True), receiver.recv(receiver.buffer(30_000))
    with lab.fault("hold", what="completion", node=sender, op="send"):
        sent = sender.send(receiver, message, flags=flags)
        lab.until(lambda: received.done and lab.packets["RECEIPT"] == bool(flags), "the message, and any receipt")
        message.write(bytes(30_000))
    lab.wait(sent)
    assert [(each.kind, "known bug" in each.text) for each in lab.warnings] == [("buffer-changed", False)]


@pytest.mark.inside
@pytest.mark.srdlab(nics=2, seed=1)
def test_long_tail_holds_early_writes_after_many_sends():
    link, control = Link.open(), fabric()
    control.add_fault("chaos:tail=10min")

    def finish(number):
        completions = []
        eventually(lambda: control.release() or completions.extend(link.sender.cq.poll()) or len(completions) == number)

    for _ in range(8):
        link.post_receives(250)
        link.send_numbered(range(250))
        finish(250)
        link.receiver.cq.wait(250)

    source, sink = link.source(b"x"), link.sink(16)
    for offset in range(16):
        link.sender.write(link.peer, source.local, sink.remote._replace(address=sink.remote.address + offset, length=1))
    # Any other wait of chaos ends within a millisecond.
    time.sleep(0.05)
    assert b"\0x" in bytes(sink)
    finish(16)
    assert bytes(sink) == b"x" * 16


@pytest.mark.parametrize("provider", ["efa", "srd"])
def test_providers_resends_shift_no_later_decision(provider):
    def delayed_messages(*more_faults):
        with closing(Lab(seed=1, provider=provider)) as lab:
            sender, receiver = lab.endpoints(2)
            message, inbox = sender.buffer(8), receiver.buffer(8)
            delay, *others = (lab.fault(spec, node=0) for spec in ("delay:p=0.5,time=1us", *more_faults))
            fired = []
            for _ in range(20):
                lab.wait(receiver.recv(inbox), sender.send(receiver, message))
                fired.append(delay.fired)
            assert all(other.fired == 10 for other in others)
            # The card gives up after a few attempts, and the provider then posts the packet again.
            assert (lab.fabric.faults()[0].matched > 20) == bool(others)
        return [after - before for before, after in pairwise(fired)]

    assert set(decisions := delayed_messages()) == {0, 1}
    assert delayed_messages("rnr:count=10") == decisions
