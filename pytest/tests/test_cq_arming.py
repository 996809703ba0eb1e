"""A program that rings a CQ's doorbell itself gets the event that it has armed the CQ for."""

import select
from ctypes import c_uint32

import pytest

from new_verbs import RingReader, on_rdma_core_65
from srdlab.verbs import Card, CompletionQueue, QueuePair
from support import build, runtime
from test_ring_checks import complete

ARM, EVENTS_SHIFT = 1 << 31, 29


@pytest.mark.inside
@on_rdma_core_65
def test_arming_that_the_next_doorbell_overwrites():
    card = Card()
    qp = QueuePair(card, CompletionQueue(card, 64, events=True), datagram=True)
    reader = RingReader(qp.cq)
    doorbell = c_uint32.from_address(reader._doorbell)
    for events in range(9):
        complete(qp, 1)
        assert not select.select([qp.cq], [], [], 0.01)[0]
        doorbell.value = reader.count | events % 4 << EVENTS_SHIFT | ARM
        reader.read(1)
        doorbell.value = reader.count | events % 4 << EVENTS_SHIFT
        complete(qp, 1)
        assert select.select([qp.cq], [], [], 2)[0]
        qp.cq.take_event()
        reader.read(1)


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.srdlab(nodes=1)
@pytest.mark.parametrize("provider", ["efa", "srd"])
def test_provider_that_polls_after_arming_is_woken(lab, tmp_path, provider):
    lab.configure(libfabric=runtime("libfabric-2.6"))
    program = build("silent_completion", tmp_path, "-lfabric")
    assert "woken" in lab.run([program, provider, f"{provider}-direct"], timeout=30).output
