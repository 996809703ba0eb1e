"""What srd's HANDSHAKE says to whom, and what srd makes of others'. A direct endpoint stands in for the peer."""

import struct

import pytest

from srd_support import Cause, K
from srdlab.libfabric.terms import Flag, Option
from srdlab.scenarios.steps import slices
from test_srd_malformed import CONNID, RAW_ADDRESS, Forger, packet

pytestmark = [pytest.mark.srdlab(provider="srd", device="p5en"), pytest.mark.srdlab_needs("model")]

READS, WRITES, PEER_ERROR, SRD = 1 << 0, 1 << 5, 1 << 9, 1 << 63
DEVICE_VERSION, USER_RECV_QP, P2P = 0x2, 0x4, 0x8
P2P_DISABLED = 3
PEERS = {"newer-upstream": PEER_ERROR, "earlier-srd": SRD | PEER_ERROR, "srd": SRD}


class Peer(Forger):
    """One that has not shaken hands yet."""

    def __init__(self, lab, victim):
        self.lab, self.victim, self.msg_id = lab, victim, 0
        self.endpoint = endpoint = lab.endpoint(1, path="direct", caps=Flag.MSG | Flag.RMA)
        endpoint.insert(victim)
        victim.insert(endpoint)
        self._outbox = endpoint.buffer(K)
        self._inboxes = [(each, endpoint.recv(each)) for each in slices(endpoint.buffer(8 * 9 * K), 9 * K)]

    def trigger(self):
        self.send(packet("EAGER_RTW", flags=RAW_ADDRESS, optional=self.raw_address(self.endpoint.name)))

    def shake_hands(self, features, flags=0, options=b""):
        self.send(packet("HANDSHAKE", struct.pack("<Q", features) + options, flags, words=4))

    def take_handshake(self):
        """Its flags, its features, and its last word."""
        inbox, received = self._inboxes[0]
        assert self.take("HANDSHAKE") == {"words": 4}
        content = bytes(inbox[: received.completions[0].length])
        return *struct.unpack_from("<2xH4xQ", content), int.from_bytes(content[-8:], "little")

    def advertises_peer_error(self):
        return bool(self.take_handshake()[1] & PEER_ERROR)

    def has_got_nothing_more(self):
        """The victim's next packet is one that it is made to send now."""
        self.lab.wait(self.victim.send(self.endpoint, self.victim.buffer(1)))
        return self.take("EAGER_MSGRTM")


def endpoint(lab, **wishes):
    return lab.endpoint(0, tunables={"PEER_PROBE_INTERVAL": 0}, **wishes)


@pytest.mark.parametrize("kind", PEERS)
def test_only_an_earlier_srd_is_offered_peer_error(lab, kind):
    victim = endpoint(lab)
    first = Peer(lab, victim)
    first.trigger()
    assert not first.advertises_peer_error()
    first.shake_hands(PEERS[kind])
    if kind == "earlier-srd":
        assert first.advertises_peer_error()
    first.shake_hands(PEERS[kind])
    assert first.has_got_nothing_more()

    # Where srd speaks first, it knows the peer by the time that it answers.
    second = Peer(lab, victim)
    assert second.has_got_nothing_more()
    second.shake_hands(PEERS[kind])
    assert second.advertises_peer_error() == (kind == "earlier-srd")
    assert second.has_got_nothing_more()


def test_last_handshake_that_an_earlier_srd_gets_offers_peer_error(lab):
    peer = Peer(lab, endpoint(lab))
    with lab.fault("hold", node=0, pkt="HANDSHAKE", count=1):
        peer.trigger()
        peer.shake_hands(PEERS["earlier-srd"])
        assert peer.advertises_peer_error()
        lab.release()
    assert [peer.advertises_peer_error() for _ in range(2)] == [False, True]
    assert peer.has_got_nothing_more()


@pytest.mark.parametrize("kind", PEERS)
def test_peer_error_goes_to_and_comes_from_srd_alone(lab, kind):
    victim = endpoint(lab)
    peer = Peer(lab, victim)
    assert peer.has_got_nothing_more()
    peer.shake_hands(PEERS[kind])
    peer.take_handshake()

    peer.send(packet("SHORT_RTR", at=[(0, 8, 0)], size=8, window=8, recv_id=5))
    assert [each.error for each in victim.take_eq_errors()] == ["EACCES"]
    if PEERS[kind] & SRD:
        assert peer.take("PEER_ERROR")["send_id"] == 5
    assert peer.has_got_nothing_more()

    sent = victim.send(peer.endpoint, victim.buffer(100 * K))
    send_id = peer.take("LONGCTS_MSGRTM")["send_id"]
    refusal = packet("PEER_ERROR", flags=CONNID, send_id=send_id, connid=peer.endpoint.qkey)
    if PEERS[kind] & SRD:
        peer.send(refusal)
        assert lab.wait(sent, check=False)[0].provider_errno == Cause.PEER_GAVE_UP
    else:
        peer.is_dropped(refusal + bytes(8), "stale_packets")
        assert not sent.done


@pytest.mark.srdlab_needs("accelerator")
@pytest.mark.parametrize("lack", [None, "option", "card", "no-accelerator"])
def test_handshake_tells_whether_the_card_reaches_accelerator_memory(lab, lack):
    if lack in ("card", "no-accelerator"):
        lab.fault("no-p2p", node=0)
    options = {Option.HMEM_P2P: P2P_DISABLED} if lack == "option" else {}
    peer = Peer(lab, endpoint(lab, accelerator=lack != "no-accelerator", options=options))
    peer.trigger()
    flags, _, p2p = peer.take_handshake()
    assert (flags, p2p) == (CONNID | DEVICE_VERSION | P2P, lack in (None, "no-accelerator"))


@pytest.mark.parametrize("p2p", [None, 0, 1, 0xFF00])
def test_rma_is_emulated_for_a_peer_without_p2p(lab, p2p):
    victim = endpoint(lab)
    peer = Peer(lab, victim)
    peer.trigger()
    peer.take_handshake()
    # Only the first byte of the header is defined, and it follows the part for zero-copy receive.
    options = struct.pack("<QQ", lab.card().device_id, 0) + (b"" if p2p is None else struct.pack("<Q", p2p))
    peer.shake_hands(READS | WRITES, DEVICE_VERSION | USER_RECV_QP | (0 if p2p is None else P2P), options)
    local, remote = victim.buffer(8, fill="random"), peer.endpoint.buffer(8)
    lab.wait(victim.write(peer.endpoint, local, remote))
    read = victim.read(peer.endpoint, victim.buffer(8), remote)
    if p2p in (None, 1):
        lab.wait(read)
        assert (victim.stats["rdma_writes"], victim.stats["rdma_reads"]) == (1, 1)
    else:
        peer.take("EAGER_RTW")
        peer.take("SHORT_RTR")
