"""Steps that several groups share."""

from collections import Counter

from srdlab.lab import Lab
from srdlab.lab.buffer import Buffer
from srdlab.lab.endpoint import Buffers, Endpoint
from srdlab.libfabric.terms import Completion, Flag
from srdlab.scenarios.protocols import let_arrive

GUARD_SIZE = 64


def transfer(
    lab: Lab,
    sender: Endpoint,
    receiver: Endpoint,
    message: Buffers,
    inbox: Buffers,
    tag: int | None = None,
    flags: Flag = Flag.NONE,
    expected: bool = True,
    check: bool = True,
) -> tuple[Completion, Completion, Counter[str]]:
    """Returns the send's completion, the receive's, and any packets that were not the message's own."""
    __tracebackhide__ = True
    received = receiver.recv(inbox, tag=tag) if expected else None
    sent = sender.send(receiver, message, tag=tag, flags=flags)
    extra = Counter[str]() if expected else let_arrive(lab, sender, receiver)
    sent_completion, received_completion = lab.wait(sent, received or receiver.recv(inbox, tag=tag), check=check)
    return sent_completion, received_completion, extra


def check_delivery(lab: Lab, sender: Endpoint, receiver: Endpoint, size: int = 100) -> Completion:
    """One more message gets through whole. Returns the receive's completion."""
    prefix = sender.granted.prefix_size
    message, inbox = sender.buffer(prefix + size, fill="random"), receiver.buffer(prefix + size)
    _, received, _ = transfer(lab, sender, receiver, message, inbox)
    assert received.length == prefix + size
    assert inbox[prefix:] == message[prefix:]
    return received


def guarded(endpoint: Endpoint, size: int) -> tuple[Buffer, Buffer]:
    """A buffer of that size, and the bytes right after it, which must stay untouched."""
    whole = endpoint.buffer(size + GUARD_SIZE)
    return whole[:size], whole[size:]


def slices(buffer: Buffer, size: int) -> list[Buffer]:
    return [buffer[start : start + size] for start in range(0, len(buffer), size)]
