"""Bugs of libfabric's efa provider that take a fault at the receiver: each shows before its fix, and not after."""

import pytest

from srdlab.libfabric.terms import Flag
from support import runtime

pytestmark = [pytest.mark.slow, pytest.mark.versions, pytest.mark.srdlab_needs("model")]


def let_progress(lab, endpoint, peer):
    """A send's completion is behind all that the endpoint's CQ already has."""
    lab.wait(peer.recv(peer.buffer(8), tag=1), endpoint.send(peer, endpoint.buffer(8), tag=1))
    endpoint.collect()


@pytest.mark.parametrize(("release", "is_fixed"), [("2.5", False), ("2.6", True)])
def test_failed_unsolicited_write_is_reported_on_the_cq(lab, release, is_fixed):
    """Fixed by 35f0f3d68. Before, the error went to the EQ."""
    lab.configure(libfabric=runtime(f"libfabric-{release}"))
    initiator, target = lab.endpoints(2)
    source, sink = initiator.buffer(8, register=True), target.buffer(8, register=True)
    with lab.fault("recv-error", status="flushed", op="write-imm"):
        lab.wait(initiator.write(target, source, sink, data=1), check=False)
    let_progress(lab, target, initiator)
    on_cq = [each.error for each in target.notices if Flag.REMOTE_WRITE in each.flags]
    on_eq = [each.error for each in target.take_eq_errors()]
    assert (on_cq, on_eq) == ((["ECANCELED"], []) if is_fixed else ([], ["ECANCELED"]))


@pytest.mark.parametrize(("release", "is_fixed"), [("1.15", False), ("1.22", True)])
def test_message_from_a_known_peer_with_an_unknown_ah_arrives(lab, release, is_fixed):
    """Fixed by 9f94dc76c. Before, the send succeeded and the message was dropped."""
    lab.configure(libfabric=runtime(f"libfabric-{release}"))
    sender, receiver = lab.endpoints(2)
    message, inbox = sender.buffer(8, fill="random"), receiver.buffer(8)
    received = receiver.recv(inbox)
    with lab.fault("unknown-ah", pkt="EAGER_MSGRTM"):
        lab.wait(sender.send(receiver, message))
    let_progress(lab, receiver, sender)
    assert (received.done, inbox == message) == (is_fixed, is_fixed)
