"""Sends that the receiving side cannot take."""

from collections.abc import Callable
from functools import partial

from srdlab.conform.probe import Topic
from srdlab.conform.rig import MESSAGE_SIZE, Loop, counted, queue_pair, settled, tally, with_foreign_key
from srdlab.verbs import DEFAULT_QKEY, Card, Span

topic = Topic("Refused sends")


def _send_with_wrong_qkey(loop: Loop) -> str:
    return loop.send(peer=loop.peer._replace(qkey=DEFAULT_QKEY + 1))


@topic.probe("wrong Q_Key")
def wrong_qkey(card: Card) -> str:
    loop = Loop(card)
    loop.post_receives()
    return f"{_send_with_wrong_qkey(loop)}; receiver: {tally(settled(loop.receiver.cq))}"


@topic.probe("wrong Q_Key: rx_drops moves")
def wrong_qkey_is_counted(card: Card) -> bool:
    loop = Loop(card)
    loop.post_receives()
    return counted(card, "rx_drops", lambda: _send_with_wrong_qkey(loop)) > 0


def _meet(faulty_receive: Callable[[Loop], Span], card: Card) -> str:
    loop = Loop(card)
    loop.receiver.recv(faulty_receive(loop))
    return f"{loop.send()}; receiver: {tally(settled(loop.receiver.cq))}"


def _is_consumed(faulty_receive: Callable[[Loop], Span], card: Card) -> bool:
    """If it is, it completes, or else the second message finds the receive behind it."""
    loop = Loop(card)
    loop.receiver.recv(faulty_receive(loop))
    loop.receiver.recv(loop.inbox.local)
    loop.send()
    loop.send()
    return bool(settled(loop.receiver.cq))


def _short(loop: Loop) -> Span:
    return loop.inbox.part(0, MESSAGE_SIZE // 2)


def _bad_key(loop: Loop) -> Span:
    return with_foreign_key(loop.inbox, loop.receiver.card)


topic.add("short_receive", "receive too short", partial(_meet, _short))
topic.add("short_receive_is_consumed", "receive too short: it is consumed", partial(_is_consumed, _short))
topic.add("bad_receive_key", "receive with a bad key", partial(_meet, _bad_key))
topic.add("bad_receive_key_is_consumed", "receive with a bad key: it is consumed", partial(_is_consumed, _bad_key))


@topic.probe("target in RESET")
def target_in_reset(card: Card) -> str:
    return Loop(card, receiver=queue_pair(card, ready=False)).send()


@topic.probe("target in INIT, with a receive")
def target_in_init(card: Card) -> str:
    loop = Loop(card, receiver=queue_pair(card, ready=False))
    loop.receiver.modify("INIT", pkey_index=0, port_num=1, qkey=DEFAULT_QKEY)
    loop.post_receives()
    return f"{loop.send()}; receiver: {tally(settled(loop.receiver.cq))}"


@topic.probe("target in ERR")
def target_in_error(card: Card) -> str:
    loop = Loop(card)
    loop.receiver.modify("ERR")
    return loop.send()
