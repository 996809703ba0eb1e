"""Sends that the sender's own card rejects: which check comes first, and what becomes of the QP."""

from functools import partial
from itertools import combinations

from srdlab.conform.probe import Topic
from srdlab.conform.resources import MESSAGE_SIZE, Loopback, second_pd, with_foreign_key
from srdlab.verbs import AddressHandle, Buffer, Card

topic = Topic("Local errors")

FLAWS = {"foreign_ah": "AH of another PD", "bad_key": "bad key", "above_mtu": "above the MTU"}


def _send_with(flaws: tuple[str, ...], card: Card) -> str:
    loopback = Loopback(card)
    loopback.post_receives()
    message = Buffer(card, card.port.max_msg_sz + 1 if "above_mtu" in flaws else MESSAGE_SIZE)
    sge = with_foreign_key(message, card) if "bad_key" in flaws else message.local
    peer = (
        loopback.peer._replace(ah=AddressHandle(second_pd(card), card.gid)) if "foreign_ah" in flaws else loopback.peer
    )
    return f"{loopback.send(sge, peer)}; QP in {loopback.sender.state}"


for chosen in (*combinations(FLAWS, 1), *combinations(FLAWS, 2)):
    topic.add("_and_".join(chosen), " and ".join(FLAWS[flaw] for flaw in chosen), partial(_send_with, chosen))
