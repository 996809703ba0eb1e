"""How numbers and keys are handed out. Another user who makes objects at the same moment can change the answers."""

from srdlab.conform.probe import Topic
from srdlab.conform.resources import MESSAGE_SIZE, completion_queue, error_name, queue_pair, second_pd
from srdlab.verbs import AddressHandle, Buffer, Card

topic = Topic("Numbering")


@topic.probe("two AHs for one GID in one PD")
def duplicate_ah(card: Card) -> str:
    return _second_ah(AddressHandle(card, card.gid), card)


@topic.probe("two AHs for one GID in two PDs")
def duplicate_ah_in_other_pd(card: Card) -> str:
    return _second_ah(AddressHandle(card, card.gid), second_pd(card))


def _second_ah(first: AddressHandle, card: Card) -> str:
    try:
        second = AddressHandle(card, card.gid)
    except OSError as error:
        return error_name(error)
    return "one number" if second.number == first.number else "two numbers"


@topic.probe("an AH's number is reused at once")
def ahn_is_reused(card: Card) -> bool:
    first = AddressHandle(card, card.gid)
    first.destroy()
    return AddressHandle(card, card.gid).number == first.number


@topic.probe("a QP's number is reused at once")
def qpn_is_reused(card: Card) -> bool:
    cq = completion_queue(card)
    first = queue_pair(card, cq)
    first.destroy()
    return queue_pair(card, cq).number == first.number


@topic.probe("QP numbers are consecutive")
def qpns_are_consecutive(card: Card) -> bool:
    first, second = queue_pair(card), queue_pair(card)
    return second.number == first.number + 1


@topic.probe("an MR's key is reused at once")
def key_is_reused(card: Card) -> bool:
    first = Buffer(card, MESSAGE_SIZE)
    first.deregister()
    return Buffer(card, MESSAGE_SIZE).local.key == first.local.key


@topic.probe("an MR's rkey is its lkey")
def rkey_is_lkey(card: Card) -> bool:
    buffer = Buffer(card, MESSAGE_SIZE)
    return buffer.remote.key == buffer.local.key
