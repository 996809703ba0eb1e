"""One receive queue for the card and for shm: a wildcard receive is posted before anyone knows which will serve it.

Its descriptor is the owner's, and shm must be given its own. On host memory shm never looks at one; on accelerator
memory a wrong one makes it copy with the CPU, and crash.
"""

import pytest

from srdlab.errors import SrdlabError
from srdlab.libfabric.domain import check_provider
from srdlab.libfabric.terms import Flag, Option
from srdlab.scenarios.protocols import M, expected_or_not, let_arrive, tagged_or_not
from srdlab.scenarios.steps import check_delivery, pieces

SIZES = (100, 30_000, 2 * M)
each_memory = pytest.mark.parametrize(
    "memory", ["host", pytest.param("cuda", marks=pytest.mark.srdlab_needs("accelerator"))]
)


def neighbourhood(lab, upstream, memory, **wishes):
    """A receiver, a sender on its own node, and a sender on another."""
    wishes["accelerator"] = memory == "cuda"
    receiver, remote = lab.endpoints(2, **wishes)
    upstream.lacks("srd-shm", receiver)
    try:
        receiver.worker.call(check_provider, "shm")
    except SrdlabError:
        pytest.skip("needs libfabric's shm provider, which needs 16 MiB free in /dev/shm for each core")
    local = lab.endpoint(receiver.node, **wishes)
    lab.connect(receiver, local)
    return receiver, local, remote


def requests(endpoint):
    """How many packets that start a message its node gave to the card."""
    return sum(count for name, count in endpoint.packets.items() if name.endswith("RTM"))


@expected_or_not
@tagged_or_not
@each_memory
def test_wildcard_receive_is_served_by_either(lab, upstream, memory, tag, expected):
    receiver, local, remote = neighbourhood(lab, upstream, memory)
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
def test_claimed_message_from_either(lab, upstream, memory):
    receiver, local, remote = neighbourhood(lab, upstream, memory)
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
def test_one_multi_receive_buffer_takes_from_both(lab, upstream, memory):
    receiver, local, remote = neighbourhood(lab, upstream, memory, options={Option.MIN_MULTI_RECV: 1000})
    pool = receiver.buffer(4000, memory=memory, register=True)
    multi = receiver.recv(pool, flags=Flag.MULTI_RECV)
    messages = []
    for sender in (local, remote, local, remote):
        messages.append(sender.buffer(1000, fill="random", memory=memory))
        lab.wait(sender.send(receiver, messages[-1]))
        lab.until(lambda: len(multi.completions) >= len(messages), "its completion")
    lab.wait(multi)
    assert pieces(pool, 1000) == messages
    assert (requests(local), requests(remote)) == (0, 2)


def test_without_shm_neighbours_use_the_card(lab):
    first, second = (lab.endpoint(0, options={Option.SHARED_MEMORY_PERMITTED: False}) for _ in range(2))
    lab.connect(first, second)
    check_delivery(lab, first, second)
    assert first.packets["EAGER_MSGRTM"] == 1
