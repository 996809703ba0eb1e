"""A peer whose work requests do not complete, as on a host that has died, leaves room in the send queue for others."""

import pytest

from srd_support import K
from srdlab.libfabric.terms import FabricError

pytestmark = [pytest.mark.srdlab(provider="srd", nodes=3), pytest.mark.srdlab_needs("model")]
DEPTH = 32


@pytest.mark.parametrize("size", [8, 60 * K], ids=["eager", "medium"])
@pytest.mark.parametrize("node", [0, 2], ids=["local", "card"])
def test_silent_peer_holds_up_no_other(lab, node, size):
    sender, silent, other = (lab.endpoint(each, tunables={"TX_SIZE": DEPTH}) for each in (0, 1, node))
    lab.connect(sender, silent, other)
    message, inbox, held = sender.buffer(size, fill="random"), other.buffer(size), []
    for peer in silent, other:
        lab.wait(peer.recv(peer.buffer(8)), sender.send(peer, sender.buffer(8)))
    with lab.fault("hold", node=0, to=1):
        with pytest.raises(FabricError, match="EAGAIN"):  # noqa: PT012
            while True:
                held.append(sender.send(silent, message, retry=False))
        lab.wait(other.recv(inbox), sender.send(other, message, retry=False))
        assert inbox == message
    lab.wait(*held, *(silent.recv(silent.buffer(size)) for _ in held))
