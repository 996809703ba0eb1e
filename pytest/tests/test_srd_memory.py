"""What the srd provider's keys allow, and how much stack it takes."""

import copy
import struct
from array import array

import pytest

from srd_support import Cause, K, M, case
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
