"""UD queue pairs."""

from srdlab.conform.probe import Topic
from srdlab.conform.resources import (
    MESSAGE_SIZE,
    Loopback,
    expect_success,
    queue_pair,
)
from srdlab.verbs import Card

topic = Topic("Datagrams")

PREFIX_SIZE = 40
UNTOUCHED = b"\xa5" * PREFIX_SIZE


def _loopback(card: Card, from_datagram: bool = True, to_datagram: bool = True) -> Loopback:
    return Loopback(card, queue_pair(card, datagram=from_datagram), queue_pair(card, datagram=to_datagram))


@topic.probe(f"the {PREFIX_SIZE} bytes before the payload")
def datagram_prefix(card: Card) -> str:
    loopback = _loopback(card)
    loopback.inbox.memory[:PREFIX_SIZE] = UNTOUCHED
    loopback.deliver()
    (arrival,) = expect_success(loopback.receiver)
    fate = "skipped" if bytes(loopback.inbox).startswith(UNTOUCHED) else "written"
    return f"{fate}; the length counts {arrival.length - MESSAGE_SIZE}"


@topic.probe("datagram without a receive")
def dropped_datagram(card: Card) -> str:
    return _loopback(card).send()


def _mixed(loopback: Loopback) -> str:
    loopback.post_receives()
    return f"{loopback.send()}; receiver: {loopback.receiver_statuses()}"


@topic.probe("datagram to an SRD QP")
def datagram_to_srd(card: Card) -> str:
    return _mixed(_loopback(card, to_datagram=False))


@topic.probe("SRD send to a UD QP")
def srd_to_datagram(card: Card) -> str:
    return _mixed(_loopback(card, from_datagram=False))
