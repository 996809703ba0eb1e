"""What becomes of a sender's last packets when it destroys its QP, closes its endpoint or exits."""

import re
import subprocess
import sys

import pytest

from srdlab.verbs import AddressHandle, Buffer, Card, Peer, QueuePair
from support import Link, fabric, runtime

SENDS = 40


@pytest.mark.parametrize("wire", [False, True])
def test_only_the_long_tail_of_chaos_is_lost_with_its_qp(lab, child, tmp_path, wire):
    def program():
        link = Link.open(datagram=True)  # which meet no RNR
        link.post_receives(SENDS)
        link.send_numbered(range(1, SENDS + 1))
        early = fabric().total("rx_pkts")
        link.sender.destroy()
        return early, link.arrivals(fabric().total("rx_pkts"))

    lab.configure(nics=2, seed=1, wire=wire, faults=["chaos:p=1,time=1000s,tail=1000s"])
    early, arrivals = child.call(lab, program)
    lab.write_trace(trace := tmp_path / "trace.pcapng")
    in_tail = set(map(int, re.findall(rb"request (\d+) \(long tail\)", trace.read_bytes())))
    assert early < len(arrivals) < SENDS
    assert sorted([*arrivals, *in_tail]) == list(range(1, SENDS + 1))


@pytest.mark.srdlab(nics=2, wire=True, set={"latency": "1000s"})
def test_packets_on_the_wire_arrive_although_their_process_exits(lab, child):
    def send(gid, qpn):
        qp = QueuePair(Card(0))
        qp.send(Peer(AddressHandle(qp.card, gid), qpn), inline=b"x", immediate=7)
        assert not fabric().total("rx_pkts")

    def receive(sender):
        qp = QueuePair(Card(1))
        inbox = Buffer(qp.card, 64)
        qp.recv(inbox.local)
        subprocess.run([*sender, qp.card.gid.hex(), str(qp.number)], check=True, timeout=30)
        return [each.immediate for each in qp.cq.wait()]

    sender = child.command(lambda: send(bytes.fromhex(sys.argv[-2]), int(sys.argv[-1])))
    assert child.call(lab, receive, sender) == [7]


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(
    ("provider", "release", "arrives"), [("efa", "2.4", True), ("efa", "2.5", False), ("srd", "2.6", True)]
)
def test_closing_waits_for_an_inject_that_is_resent(lab, provider, release, arrives):
    """Since d918331f1 efa does not wait, which is what hangs MPICH's MPI_Finalize (docs/upstream-bugs.md)."""
    lab.configure(provider=provider, libfabric=runtime(f"libfabric-{release}"), set={"rnr_delay": "500ms"})
    sender, receiver = lab.endpoints(2)
    message, inbox = sender.buffer(8, fill="random"), receiver.buffer(8)
    content, received = bytes(message), receiver.recv(inbox)
    before = lab.packets["EAGER_MSGRTM"]
    with lab.fault("rnr", node=sender, count=1):
        sender.inject(receiver, message)
        sender.close()
    assert not any(qp.node == 0 for qp in lab.fabric.qps())
    assert lab.packets["EAGER_MSGRTM"] - before == arrives
    if arrives:
        lab.wait(received)
    assert (bytes(inbox) == content) == arrives
