"""One receive queue for the card and for shm: a wildcard receive is posted before anyone knows which will serve it.

Its descriptor is the owner's, and shm must be given its own. On host memory shm never looks at one, so a recorder in
front of it does; on accelerator memory a wrong one makes it copy with the CPU, and crash.

srd sends through shm only when it is asked to, so these scenarios ask.
"""

import struct

import pytest

from srdlab.libfabric import shm_recorder
from srdlab.libfabric.domain import check_provider
from srdlab.libfabric.terms import Flag, Option
from srdlab.scenarios.protocols import M, expected_or_not, let_arrive, tagged_or_not
from srdlab.scenarios.steps import check_delivery, guarded, slices, transfer
from srdlab.util.errors import SrdlabError

pytestmark = [pytest.mark.srdlab(env={"FI_SRD_SEND_BY_SHM": 1}), pytest.mark.srdlab_needs("two-nodes")]

SIZES = (100, 30_000, 2 * M)
each_memory = pytest.mark.parametrize(
    "memory", ["host", pytest.param("cuda", marks=pytest.mark.srdlab_needs("accelerator"))]
)


def local_and_remote_senders(lab, memory, recorded=False, **wishes):
    """A receiver, a sender on its own node, and a sender on another."""
    wishes["accelerator"] = memory == "cuda"
    receiver, remote = lab.endpoints(2, **wishes)
    try:
        receiver.worker.call(check_provider, "shm")
    except SrdlabError:
        pytest.skip("needs libfabric's shm provider, which needs 16 MiB free in /dev/shm for each core")
    if recorded:
        receiver.worker.call(shm_recorder.start)
        receiver = receiver.sibling()
        lab.connect(receiver, remote)
    local = lab.endpoint(receiver.node, **wishes)
    lab.connect(receiver, local)
    return receiver, local, remote


def requests(endpoint):
    """How many packets that start a message its node gave to the card."""
    return sum(count for name, count in endpoint.packets.items() if name.endswith("RTM"))


@expected_or_not
@tagged_or_not
@each_memory
def test_wildcard_receive_is_served_by_either(lab, memory, tag, expected):
    receiver, local, remote = local_and_remote_senders(lab, memory)
    for size in SIZES:
        for sender in (local, remote):
            message = sender.buffer(size, fill="random", memory=memory)
            inbox = receiver.buffer(size, memory=memory, register=True)
            received = receiver.recv(inbox, tag=tag) if expected else None
            sent = sender.send(receiver, message, tag=tag)
            let_arrive(lab, sender, receiver)
            completion, _ = lab.wait(received or receiver.recv(inbox, tag=tag), sent)
            assert (completion.length, completion.source) == (size, receiver.address_of(sender))
            assert inbox == message
    assert requests(local) == 0
    assert requests(remote) >= 2 * len(SIZES)


@each_memory
def test_claimed_message_from_either(lab, memory):
    receiver, local, remote = local_and_remote_senders(lab, memory)
    for sender in (local, remote):
        message = sender.buffer(30_000, fill="random", memory=memory)
        inbox = receiver.buffer(30_000, memory=memory, register=True)
        sent = sender.send(receiver, message, tag=1)
        let_arrive(lab, sender, receiver)
        lab.wait(claimed := receiver.peek(1, flags=Flag.CLAIM))
        lab.wait(receiver.claim(claimed, inbox), sent)
        assert inbox == message
    assert (requests(local), requests(remote) > 0) == (0, True)


@each_memory
def test_one_multi_receive_buffer_takes_from_both(lab, memory):
    receiver, local, remote = local_and_remote_senders(lab, memory, options={Option.MIN_MULTI_RECV: 1000})
    pool = receiver.buffer(4000, memory=memory, register=True)
    multi = receiver.recv(pool, flags=Flag.MULTI_RECV)
    messages = []
    for sender in (local, remote, local, remote):
        messages.append(sender.buffer(1000, fill="random", memory=memory))
        lab.wait(sender.send(receiver, messages[-1]))
        lab.until(lambda: len(multi.completions) >= len(messages), "its completion")
    lab.wait(multi)
    assert slices(pool, 1000) == messages
    assert (requests(local), requests(remote)) == (0, 2)


@tagged_or_not
@each_memory
def test_shm_is_handed_only_its_own_descriptors(lab, memory, tag):
    receiver, local, remote = local_and_remote_senders(
        lab, memory, recorded=True, options={Option.MIN_MULTI_RECV: 1000}
    )
    message, inbox = local.buffer(1000, fill="random"), receiver.buffer(1000, memory=memory, register=True)
    # Where shm has no support for the accelerator, it gets a bounce buffer, which needs no descriptor.
    bounced = memory == "cuda" and receiver.worker.call(shm_recorder.has_refused_an_mr)

    def send_ahead():
        lab.wait(local.send(receiver, message, tag=tag))
        let_arrive(lab, local, receiver)
        receiver.worker.call(shm_recorder.take)

    def check(transfer_kind):
        assert inbox == message
        handed = shm_recorder.Descriptors(missing=1) if bounced else shm_recorder.Descriptors(own=1)
        assert receiver.worker.call(shm_recorder.take) == {transfer_kind: handed}

    receiver.worker.call(shm_recorder.take)
    check_delivery(lab, remote, receiver)
    assert receiver.worker.call(shm_recorder.take) == {}
    lab.wait(receiver.recv(inbox, tag=tag), local.send(receiver, message, tag=tag))
    check("expected")
    lab.wait(local.recv(message, tag=tag), receiver.send(local, inbox, tag=tag))
    check("sent")
    send_ahead()
    lab.wait(receiver.recv(inbox, tag=tag))
    check("unexpected")
    if tag is None:
        lab.wait(receiver.recv(inbox, flags=Flag.MULTI_RECV), local.send(receiver, message))
        check("expected")
        send_ahead()
        lab.wait(receiver.recv(inbox, flags=Flag.MULTI_RECV))
    else:
        send_ahead()
        lab.wait(claimed := receiver.peek(tag, flags=Flag.CLAIM))
        lab.wait(receiver.claim(claimed, inbox))
    check("unexpected")


def test_without_shm_neighbours_use_the_card(lab):
    first, second = (lab.endpoint(0, options={Option.SHARED_MEMORY_PERMITTED: False}) for _ in range(2))
    lab.connect(first, second)
    check_delivery(lab, first, second)
    assert first.packets["EAGER_MSGRTM"] == 1


def local_pair(lab, **wishes):
    """Both on node 0; where the nodes have different providers, so have these."""
    first, second = lab.endpoint(0, **wishes), lab.endpoint(0, provider=lab.provider(1), **wishes)
    lab.connect(first, second)
    return first, second


@pytest.mark.srdlab(allow="no-traffic")
def test_neighbours_meet_in_shm(lab):
    first, second = local_pair(lab)
    for size in SIZES:
        check_delivery(lab, first, second, size)
        check_delivery(lab, second, first, size)
    assert first.counters["tx_pkts"] == 0


@pytest.mark.srdlab(allow="no-traffic")
def test_rma_and_atomics_between_neighbours(lab):
    """The buffers are registered, since efa gives shm an uninitialised descriptor in the place of NULL."""
    first, second = local_pair(lab)
    for initiator, target in ((first, second), (second, first)):
        source, copy = initiator.buffer(50_000, fill="random", register=True), initiator.buffer(50_000, register=True)
        remote = target.buffer(50_000, register=True)
        lab.wait(initiator.write(target, source, remote, data=9, flags=Flag.DELIVERY_COMPLETE))
        lab.wait(initiator.read(target, copy, remote))
        lab.until(lambda target=target: target.notices, "the target's completion")
        assert (copy, target.notices[0].data) == (source, 9)

        total, before = target.buffer(struct.pack("Q", 40)).register(), initiator.buffer(8)
        lab.wait(initiator.atomic(target, "sum", "uint64", initiator.buffer(struct.pack("Q", 2)), total, before))
        assert (before.numbers("Q"), total.numbers("Q")) == ([40], [42])
        check_delivery(lab, target, initiator)


@pytest.mark.srdlab(allow="no-traffic")
def test_neighbour_that_is_inserted_after_its_message_arrived(lab):
    receiver, sender = lab.endpoint(0), lab.endpoint(0)
    sender.insert(receiver)
    lab.wait(sender.send(receiver, message := sender.buffer(100, fill="random"), tag=1, data=5))
    lab.until(lambda: not lab.wait(receiver.peek(1), check=False)[0].error, "the message")
    receiver.insert(sender)
    (received,) = lab.wait(receiver.recv(inbox := receiver.buffer(100), source=sender, tag=1))
    assert (inbox, received.source, received.data) == (message, receiver.address_of(sender), 5)
    assert receiver.counters["tx_pkts"] == 0


@pytest.mark.srdlab(allow="no-traffic")
@expected_or_not
def test_truncation_within_a_node(lab, upstream, expected):
    sender, receiver = lab.endpoint(0), lab.endpoint(0)
    upstream.lacks("shm-truncation", receiver)
    lab.connect(sender, receiver)
    for size in (32, 3000, M):
        message, (inbox, beyond) = sender.buffer(size, fill="random"), guarded(receiver, size // 2)
        sent, received, _ = transfer(lab, sender, receiver, message, inbox, expected=expected, check=False)
        assert (sent.error, received.error, received.overflow) == (None, "ETRUNC", size // 2)
        assert (inbox, beyond.untouched) == (message[: size // 2], True)
    assert receiver.counters["tx_pkts"] == 0
