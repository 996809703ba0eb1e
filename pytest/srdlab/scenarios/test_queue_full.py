"""A full queue gives -FI_EAGAIN; what was accepted arrives once, and what was refused never does."""

import pytest

from srdlab.libfabric.terms import FabricError
from srdlab.scenarios.protocols import EAGER, MEDIUM
from srdlab.scenarios.steps import check_delivery, slices

DEPTH = 32


def fill(post, buffers):
    """Returns the operations that were accepted before the queue was full."""
    accepted = []
    with pytest.raises(FabricError, match="EAGAIN"):  # noqa: PT012
        for buffer in buffers:
            accepted.append(post(buffer))
    assert accepted
    return accepted


@pytest.mark.parametrize("protocol", [each.param() for each in (EAGER, MEDIUM)])
def test_send_queue(lab, protocol):
    sender, receiver = lab.endpoints(2, tunables={"TX_SIZE": DEPTH})
    size = protocol.typical_size
    messages, inboxes = sender.buffer(4 * DEPTH * size, fill="random"), receiver.buffer(4 * DEPTH * size)
    with sender.paused():
        sends = fill(lambda message: sender.send(receiver, message, retry=False), slices(messages, size))
    used = len(sends) * size
    lab.wait(*sends, *(receiver.recv(inbox) for inbox in slices(inboxes[:used], size)))
    assert inboxes[:used] == messages[:used]
    assert set(lab.packets) == {protocol.request()}
    check_delivery(lab, sender, receiver)


def test_send_queue_of_rma(lab):
    initiator, target = lab.endpoints(2, tunables={"TX_SIZE": DEPTH})
    source, remote = initiator.buffer(32 * DEPTH, fill="random").register(), target.buffer(32 * DEPTH).register()
    with initiator.paused():
        parts = zip(slices(source, 8), slices(remote, 8), strict=True)
        writes = fill(lambda part: initiator.write(target, *part, retry=False), parts)
    lab.wait(*writes)
    used = 8 * len(writes)
    lab.until(lambda: remote[:used] == source[:used], "the data")
    assert remote[used:].untouched
    assert initiator.counters["rdma_write_wrs"] + lab.packets["EAGER_RTW"] == len(writes)


def test_both_queues_of_the_direct_path(lab):
    # A provider may size its queues by the card's limits, whatever is asked for.
    lab.prefer(set={"max_sq_wr": DEPTH, "max_rq_wr": 4 * DEPTH})
    sender, receiver = lab.endpoints(2, path="direct", tx_size=DEPTH, rx_size=DEPTH, cq_size=2**14)
    messages, inboxes = sender.buffer("512K", fill="random"), receiver.buffer("512K")
    receives = fill(lambda inbox: receiver.recv(inbox, retry=False), slices(inboxes, 8))
    with sender.paused():
        sends = fill(lambda message: sender.send(receiver, message, retry=False), slices(messages, 8))
    assert len(receives) >= len(sends) >= DEPTH
    lab.wait(*sends, *receives[: len(sends)])
    used = 8 * len(sends)
    assert sorted(inboxes[:used].numbers("Q")) == sorted(messages[:used].numbers("Q"))
    assert receiver.counters["recv_wrs"] == len(sends)
