"""What the srd provider's keys allow, what closing an MR does, and how much stack the provider takes."""

import copy
import struct
from array import array

import pytest

from srd_support import Cause, Exchange, K, M, case, endpoints_on, wait_until_idle
from srdlab.lab.buffer import Buffer
from srdlab.libfabric.terms import Flag
from support import build

pytestmark = [pytest.mark.srdlab(provider="srd"), pytest.mark.srdlab_needs("model")]

LOCAL = Flag.SEND | Flag.RECV | Flag.READ | Flag.WRITE
SIZE = 2 * M  # goes by long read


def attempts(initiator, target, remote):
    """Each kind of request for the buffer, with the access that it needs."""
    local, result, confirmed = initiator.buffer(8), initiator.buffer(8), Flag.DELIVERY_COMPLETE
    return [
        (Flag.REMOTE_READ, initiator.read(target, result, remote)),
        (Flag.REMOTE_WRITE, initiator.write(target, local, remote, flags=confirmed)),
        (Flag.REMOTE_WRITE, initiator.atomic(target, "sum", "uint64", local, remote, flags=confirmed)),
        (Flag.REMOTE_READ | Flag.REMOTE_WRITE, initiator.atomic(target, "sum", "uint64", local, remote, result=result)),
    ]


@pytest.mark.parametrize(
    ("device", "node"),
    [("p5en", 1), ("p5en", 0), *(pytest.param(each, 1, marks=pytest.mark.slow) for each in ("p4d", "c5n"))],
)
def test_key_grants_only_what_was_asked_for(lab, device, node):
    lab.configure(device=device)
    lab.connect(target := lab.endpoint(0), initiator := lab.endpoint(node))
    inbox = initiator.buffer(SIZE)
    for access in (Flag.SEND, Flag.WRITE, LOCAL, LOCAL | Flag.REMOTE_WRITE, LOCAL | Flag.REMOTE_READ):
        with case(access):
            remote = target.buffer(SIZE).register(access)
            lab.wait(initiator.recv(inbox), target.send(initiator, remote))
            for needed, operation in attempts(initiator, target, remote[:8]):
                assert (lab.wait(operation, check=False)[0].error is None) == (needed in access)
            target.take_eq_errors()


def with_revealed_key(sender, message):
    """The message as its receiver knows it from the latest LONGREAD_MSGRTM."""
    header = [post.header for post in sender.posts if post.packet == "LONGREAD_MSGRTM"][-1]
    source = struct.pack("QQ", message.address, len(message))
    allocation = copy.copy(message._allocation)
    (allocation.key,) = struct.unpack_from("I", header, header.index(source) + len(source))
    return Buffer(allocation, 0, len(message))


@pytest.mark.srdlab_needs("tap", "accelerator")
@pytest.mark.parametrize("memory", ["host", "cuda"])
def test_key_that_long_read_reveals_lasts_as_long_as_the_mr(lab, memory):
    sender, receiver = lab.endpoints(2, accelerator=True)
    inbox = receiver.buffer(SIZE, register=True)
    for access, more_registrations in ((Flag.SEND, 0), (Flag.SEND | Flag.REMOTE_WRITE, 1)):
        with case(access):
            message = sender.buffer(SIZE, fill="random", memory=memory, register=False).register(access)
            refusal = lab.fault("mr-exhausted", node=sender, after=more_registrations)
            lab.reset_counts()
            for _ in range(3):
                lab.wait(receiver.recv(inbox), sender.send(receiver, message))
            assert inbox == message
            assert (receiver.counters["rdma_read_bytes"], refusal.fired) == (3 * SIZE, 0)
            refusal.remove()

            revealed = with_revealed_key(sender, message)
            lab.wait(receiver.read(sender, inbox, revealed))
            message.deregister()
            assert (
                lab.wait(receiver.read(sender, inbox, revealed), check=False)[0].provider_errno == Cause.BAD_REMOTE_KEY
            )


def test_message_goes_in_packets_if_its_mr_cannot_be_made_readable(lab):
    sender, receiver = lab.endpoints(2)
    message, inbox = sender.buffer(SIZE, fill="random").register(Flag.SEND | Flag.REMOTE_WRITE), receiver.buffer(SIZE)
    with lab.fault("mr-exhausted", node=sender, size=f"{SIZE}..{SIZE}"):
        lab.wait(receiver.recv(inbox), sender.send(receiver, message))
    assert inbox == message
    assert (sender.stats["registration_fallbacks"], lab.packets["LONGCTS_MSGRTM"]) == (1, 1)


# The work request at which each exchange is held while its initiator's MR is closed.
ABORTS = {
    "p5en": {
        "dc-medium": {"pkt": "DC_MEDIUM_TAGRTM", "after": 1},
        "long-cts": {"pkt": "CTS"},
        "long-read": {"op": "read"},
        "write-native": {"op": "write"},
        "read-native": {"op": "read"},
    },
    "p4d": {"runting-read": {"op": "read"}, "write-long-read": {"op": "read"}},
    "c5n": {"write-long-cts": {"pkt": "CTS"}, "read-long": {"pkt": "READRSP"}},
}


@pytest.mark.parametrize("device", ABORTS)
def test_closing_the_initiators_mr_aborts_both_sides_alike(lab, device):
    pair = endpoints_on(lab, device)
    for name, selector in ABORTS[device].items():
        with case(name):
            with lab.fault("hold", count=1, **selector) as hold:
                exchange = Exchange(name, *pair, register=True).start()
                lab.until(lambda: hold.fired, "the request to be held")
                exchange.local.deregister()
            entries = lab.wait(*exchange.operations, check=False)
            assert {(each.error, each.provider_errno) for each in entries} == {("ECANCELED", Cause.ABORTED)}
            wait_until_idle(lab, *pair)


def test_closing_the_mr_aborts_a_message_within_a_node(lab):
    lab.connect(sender := lab.endpoint(0), receiver := lab.endpoint(0))
    sent = sender.send(receiver, message := sender.buffer(SIZE, register=True))
    message.deregister()
    entries = lab.wait(sent, receiver.recv(receiver.buffer(SIZE)), check=False)
    assert [each.provider_errno for each in entries] == [Cause.ABORTED] * 2


def test_closing_the_receivers_mr_is_no_abort(lab):
    pair = endpoints_on(lab, "p5en")
    with lab.fault("hold", pkt="CTS", count=1) as hold:
        exchange = Exchange("long-cts", *pair, register=True).start()
        lab.until(lambda: hold.fired, "the CTS to be held")
        exchange.remote.deregister()
    entries = lab.wait(*exchange.operations, check=False)
    assert [each.provider_errno for each in entries] == [Cause.PEER_GAVE_UP, Cause.MR_CLOSED]


@pytest.mark.parametrize("path", ["rdm", "direct"])
def test_hint_for_a_high_packet_rate_is_taken(lab, path):
    initiator, target = lab.endpoints(2, path=path, caps=Flag.MSG | Flag.RMA)
    source, remote = initiator.buffer(K, fill="random", register=True), target.buffer(K, register=True)
    lab.wait(initiator.write(target, source, remote, flags=Flag(1 << 60)))
    assert remote == source


def test_atomics_fit_a_small_stack(lab, tmp_path):
    program = build("small_stack", tmp_path, "-pthread", "-lfabric")
    assert "target 5 10, results 10 5" in lab.run([program, "48"], timeout=30).output


@pytest.mark.srdlab_needs("accelerator")
def test_upstreams_largest_fetch_is_served(lab):
    initiator, target = (
        lab.endpoint(0, provider="efa", tunables={"ENABLE_SHM_TRANSFER": 0}),
        lab.endpoint(1, accelerator=True),
    )
    lab.connect(initiator, target)
    numbers = array("Q", range(K))
    operands, results = initiator.buffer(numbers.tobytes()), initiator.buffer(8 * K)
    for memory in ("host", "cuda"):
        remote = target.buffer(numbers.tobytes(), memory=memory, register=True)
        lab.wait(initiator.atomic(target, "sum", "uint64", operands, [remote[:24], remote[24:]], result=results))
        assert results == operands
        assert remote.numbers("Q") == [2 * each for each in numbers]
