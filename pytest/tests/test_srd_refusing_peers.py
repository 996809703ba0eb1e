"""What a peer that refuses every packet costs its sender, and what is left of that once the peer goes on."""

import pytest

from srdlab.libfabric.terms import FabricError, Flag, Option

pytestmark = [pytest.mark.srdlab(provider="srd", nodes=4), pytest.mark.srdlab_needs("model")]
DEPTH = 32
NO_RETRY = {Option.EFA_RNR_RETRY: 0}


def unmanaged_pair(lab):
    """Both have the other's HANDSHAKE, so the sender reports each failed message by a PEER_ERROR."""
    sender, receiver = lab.endpoints(2, tunables={"TX_SIZE": DEPTH}, options=NO_RETRY, manages_resources=False)
    assert sender.stats["received.HANDSHAKE"]
    return sender, receiver


def fail_in_bursts(lab, sender, receiver, bursts):
    """The card holds each burst, so that its first sends fail while later ones are under way."""
    message = sender.buffer(8)
    for _ in range(bursts):
        with lab.fault("hold", node=sender, pkt="EAGER_MSGRTM"):
            sends = [sender.send(receiver, message, retry=False) for _ in range(DEPTH // 2)]
        assert {sent.error for sent in lab.wait(*sends, check=False)} == {"ENORX"}


def check_next_message(lab, sender, receiver):
    message, inbox = sender.buffer(8, fill="random"), receiver.buffer(8)
    lab.wait(receiver.recv(inbox), sender.send(receiver, message))
    assert inbox == message


def test_unmanaged_sends_go_on_failing_while_their_peer_errors_are_refused(lab):
    sender, receiver = unmanaged_pair(lab)
    bursts = 10
    with lab.fault("rnr", node=sender):
        fail_in_bursts(lab, sender, receiver, bursts)
        assert sender.stats["rnr_retries"]
    check_next_message(lab, sender, receiver)
    # Most of the failed messages' ids are used again.
    assert 0 < lab.packets["PEER_ERROR"] < DEPTH


def test_unmanaged_messages_pass_more_failed_ones_than_peer_errors_may_be_posted(lab):
    sender, receiver = unmanaged_pair(lab)
    lost, message, inbox = sender.buffer(8), sender.buffer(8, fill="random"), receiver.buffer(8)
    count = DEPTH // 2
    with lab.fault("rnr", node=sender, pkt="PEER_ERROR") as refusal:
        with lab.fault("rnr", node=sender, pkt="EAGER_MSGRTM"):
            with lab.fault("hold", node=sender):
                sends = [sender.send(receiver, lost) for _ in range(count)]
                sent = sender.send(receiver, message, tag=1)
            assert {each.error for each in lab.wait(*sends, check=False)} == {"ENORX"}
        lab.wait(sent)
        lab.until(lambda: refusal.fired, "a PEER_ERROR to be refused")
    lab.wait(receiver.recv(inbox, tag=1))
    assert inbox == message
    assert lab.packets["PEER_ERROR"] == count


def test_unmanaged_send_does_not_wait_for_the_back_off_of_a_response(lab):
    tunables = {"TIMEOUT_INTERVAL": 10**9, "MAX_TIMEOUT": 10**9}
    sender, receiver = lab.endpoints(2, tunables=tunables, options=NO_RETRY, manages_resources=False)
    with lab.fault("rnr", node=sender, pkt="RECEIPT"):
        receiver.send(sender, receiver.buffer(8), flags=Flag.DELIVERY_COMPLETE)
        lab.wait(sender.recv(sender.buffer(8)))
        lab.until(lambda: sender.stats["rnr_retries"], "the RECEIPT to be refused")
        check_next_message(lab, sender, receiver)


def test_send_buffers_for_refusing_peers_are_given_back(lab):
    depth = 128
    sender, *receivers = lab.endpoints(4, tunables={"TX_SIZE": depth, "MAX_TIMEOUT": 1000}, options=NO_RETRY)
    message, sends = sender.buffer(8), []
    with lab.fault("rnr", node=sender):
        for receiver in receivers:
            with pytest.raises(FabricError, match="EAGAIN"):  # noqa: PT012
                while True:
                    sends.append(sender.send(receiver, message, tag=1, retry=False))
        assert sender.stats["send_buffers"] > 2 * depth
    lab.wait(*sends)
    lab.until(lambda: sender.stats["send_buffers"] == depth, "the surplus buffers to be freed")
    check_next_message(lab, sender, receivers[0])


def test_closing_goes_on_for_as_long_as_peer_errors_get_through(lab):
    tunables = {"TX_SIZE": DEPTH, "PEER_PROBE_INTERVAL": 0}
    sender, receiver = lab.endpoints(2, tunables=tunables, options=NO_RETRY, manages_resources=False)
    lost, message, inbox = sender.buffer(8), sender.buffer(8, fill="random"), receiver.buffer(8)
    received = receiver.recv(inbox, tag=1)
    # Four at a time, they take longer than srd waits for a peer that takes nothing.
    lab.fault("delay", node=sender, pkt="PEER_ERROR", time="200ms")
    with lab.fault("rnr", node=sender, pkt="EAGER_MSGRTM"):
        with lab.fault("hold", node=sender):
            sends = [sender.send(receiver, lost) for _ in range(3 * DEPTH // 4)]
            sent = sender.send(receiver, message, tag=1)
        lab.wait(*sends, check=False)
    lab.wait(sent)
    sender.close()
    lab.wait(received)
    assert inbox == message
