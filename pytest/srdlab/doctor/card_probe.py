"""Runs on a host, below libfabric, whose errors do not tell the usual causes apart. Prints one answer."""

import errno
import ipaddress
import sys

from srdlab.verbs import AddressHandle, Buffer, Card, Peer, QueuePair

ANSWER_SECONDS = 20
# No QP is likely to have both, so the other card refuses the send, and that refusal is its answer.
UNUSED_QPN, UNUSED_QKEY = 0xFFFF, 0x5D1AB
ANSWERS = (0, 9, 10)  # success, a bad destination QP, RNR


def _error_name(error: OSError) -> str:
    return errno.errorcode.get(error.errno or 0, str(error))


def _register(card: Card, size: int) -> str:
    try:
        Buffer(card, size).deregister()
    except OSError as error:
        return _error_name(error)
    return "ok"


def _reach(card: Card, gid: str) -> str:
    try:
        ah = AddressHandle(card, ipaddress.IPv6Address(gid).packed)
    except OSError as error:
        return f"address {_error_name(error)}"
    qp = QueuePair(card, rnr_retry=0)
    qp.send(Peer(ah, UNUSED_QPN, UNUSED_QKEY), inline=b"?")
    try:
        (completion,) = qp.cq.wait(timeout=ANSWER_SECONDS)
    except TimeoutError:
        return "silence"
    return "ok" if completion.status in ANSWERS else f"status {completion.status}"


def main(card_name: str, question: str, operand: str) -> None:
    card = Card(card_name)
    print(_register(card, int(operand)) if question == "register" else _reach(card, operand))


if __name__ == "__main__":
    main(*sys.argv[1:])
