"""What the card did with an operation's payload. Its trace tells that even of a node that never read its CQ."""

from array import array
from collections.abc import Iterable
from os.path import commonprefix
from typing import NamedTuple

from srdlab.control.trace import reader
from srdlab.hunt.plan import Step
from srdlab.spec import protocol

WORD = 8  # so many bytes tell a place in a payload from any other, and from a header


class Delivery(NamedTuple):
    is_whole: bool = False  # the target's card accepted every byte
    is_one_packet: bool = False  # and all in one packet
    has_failed: bool = False  # the card failed a packet with some of the bytes, other than by RNR
    number: int = 0  # in the trace, of the last packet that was accepted


def _payload(index: int, size: int) -> bytes:
    """As payload() in the driver's buffer.c makes it."""
    first = (index << 32) + index + 1
    words = (number * 0x9E3779B97F4A7C15 % 2**64 | 0x0101010101010101 for number in range(first, first + size, WORD))
    return bytes([index + 1]) + array("Q", words).tobytes()[1:size]


def delivery(step: Step, index: int, packets: Iterable[reader.Event]) -> Delivery:
    """Knows no protocol: a packet carries the payload if what the trace kept of it ends with a part of the payload."""
    ours = [each for each in packets if (each.node, each.to_node) == (step.node, step.peer) and len(each.data) >= WORD]
    payload = _payload(index, step.size) if ours else b""
    accepted, has_failed, number = [], False, 0
    for packet in ours:
        if (found := payload.find(packet.data[-WORD:])) < 0:
            continue
        kept_to = found + WORD
        kept = len(commonprefix([packet.data[::-1], payload[max(kept_to - len(packet.data), 0) : kept_to][::-1]]))
        if packet.status:
            has_failed |= protocol.STATUSES[packet.status] != "rnr" and not packet.flags & reader.Flag.WILL_RETRY
        elif not packet.flags & reader.Flag.LOST:
            accepted.append((kept_to - kept, kept_to + packet.length - len(packet.data)))
            number = packet.number
    covered = 0
    for start, end in sorted(accepted):
        covered = max(covered, end) if start <= covered else covered
    return Delivery(bool(accepted) and covered >= step.size, (0, step.size) in accepted, has_failed, number)
