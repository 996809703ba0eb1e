"""UD queue pairs."""

from srdlab.conform.probe import Topic
from srdlab.conform.rig import MESSAGE_SIZE, Loop, queue_pair, settled, succeed, tally
from srdlab.verbs import Card

topic = Topic("Datagrams")

PREFIX_SIZE = 40
UNTOUCHED = b"\xa5" * PREFIX_SIZE


def _loop(card: Card, from_datagram: bool = True, to_datagram: bool = True) -> Loop:
    return Loop(card, queue_pair(card, datagram=from_datagram), queue_pair(card, datagram=to_datagram))


@topic.probe(f"the {PREFIX_SIZE} bytes before the payload")
def datagram_prefix(card: Card) -> str:
    loop = _loop(card)
    loop.inbox.memory[:PREFIX_SIZE] = UNTOUCHED
    loop.deliver()
    (arrival,) = succeed(loop.receiver)
    fate = "skipped" if bytes(loop.inbox).startswith(UNTOUCHED) else "written"
    return f"{fate}; the length counts {arrival.length - MESSAGE_SIZE}"


@topic.probe("datagram without a receive")
def dropped_datagram(card: Card) -> str:
    return _loop(card).send()


def _mixed(loop: Loop) -> str:
    loop.post_receives()
    return f"{loop.send()}; receiver: {tally(settled(loop.receiver.cq))}"


@topic.probe("datagram to an SRD QP")
def datagram_to_srd(card: Card) -> str:
    return _mixed(_loop(card, to_datagram=False))


@topic.probe("SRD send to a UD QP")
def srd_to_datagram(card: Card) -> str:
    return _mixed(_loop(card, from_datagram=False))
