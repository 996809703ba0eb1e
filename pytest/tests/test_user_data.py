"""User data that starts like a packet's header is no packet: not for counts, faults, traces or the tap."""

import pytest

from srdlab.control.trace import reader
from srdlab.libfabric.terms import Flag, Option

pytestmark = [pytest.mark.srdlab(provider="srd"), pytest.mark.srdlab_needs("tap")]
ZERO_COPY = {
    "caps": Flag.MSG,
    "ordered": False,
    "registers": True,
    "options": {Option.SHARED_MEMORY_PERMITTED: False, Option.MAX_MSG_SIZE: 4096},
}
# READ_NACK, EAGER_MSGRTM and CTSDATA: with no flags, with a connid, and with a raw address.
LOOKALIKES = [
    bytes([kind, 4]) + flags + filling * 60
    for kind in (11, 64, 4)
    for flags in (b"\x00\x00", b"\x00\x80", b"\x01\x00")
    for filling in (b"\x00", b"\xff")
]


@pytest.mark.parametrize("wishes", [{"path": "direct"}, ZERO_COPY], ids=["direct", "zero-copy"])
def test_lookalikes_are_user_data(lab, tmp_path, wishes):
    sender, receiver = lab.endpoints(2, **wishes)
    fault = lab.fault("error", pkt="READ_NACK+EAGER_*+CTSDATA", status="unresponsive")
    inbox = receiver.buffer(64)
    for payload in LOOKALIKES:
        lab.wait(receiver.recv(inbox), sender.send(receiver, sender.buffer(payload)))
        assert inbox == payload
    assert (fault.fired, lab.packets) == (0, {})
    assert [post.packet for post in sender.posts if post.op == "send"] == [None] * len(LOOKALIKES)
    lab.write_trace(tmp_path / "trace")
    names = [event.name for event in reader.read(tmp_path / "trace").events if event.data in LOOKALIKES]
    assert names == ["send"] * len(LOOKALIKES)


@pytest.mark.parametrize("provider", ["srd", "efa"])
def test_packets_are_known_before_any_handshake(lab, provider):
    """The sender hears no handshake, so its connid is in its raw address, behind an RMA iov."""
    lab.configure(provider=provider)
    sender, receiver = lab.endpoints(2, warm=False, tunables={"USE_DEVICE_RDMA": 0})
    with lab.fault("hold", node=receiver, pkt="HANDSHAKE") as hold:
        lab.wait(sender.atomic(receiver, "sum", "uint64", sender.buffer(8), receiver.buffer(8).register()))
        lab.until(lambda: hold.fired, "the handshake to be held")
        assert [post.packet for post in sender.posts if post.op == "send"] == ["WRITE_RTA"]
        assert lab.packets == {"WRITE_RTA": 1}
