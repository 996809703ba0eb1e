"""Sends that the receiving side cannot take."""

from collections.abc import Callable
from functools import partial

from srdlab.conform.probe import Topic
from srdlab.conform.resources import (
    MESSAGE_SIZE,
    Loopback,
    counter_delta,
    queue_pair,
    settle_and_poll,
    with_foreign_key,
)
from srdlab.verbs import DEFAULT_QKEY, Card, Sge

topic = Topic("Refused sends")


def _send_with_wrong_qkey(loopback: Loopback) -> str:
    return loopback.send(peer=loopback.peer._replace(qkey=DEFAULT_QKEY + 1))


@topic.probe("wrong Q_Key")
def wrong_qkey(card: Card) -> str:
    loopback = Loopback(card)
    loopback.post_receives()
    return f"{_send_with_wrong_qkey(loopback)}; receiver: {loopback.receiver_statuses()}"


@topic.probe("wrong Q_Key: rx_drops moves")
def wrong_qkey_is_counted(card: Card) -> bool:
    loopback = Loopback(card)
    loopback.post_receives()
    return counter_delta(card, "rx_drops", lambda: _send_with_wrong_qkey(loopback)) > 0


def _send_into(faulty_receive: Callable[[Loopback], Sge], card: Card) -> str:
    loopback = Loopback(card)
    loopback.receiver.recv(faulty_receive(loopback))
    return f"{loopback.send()}; receiver: {loopback.receiver_statuses()}"


def _is_consumed(faulty_receive: Callable[[Loopback], Sge], card: Card) -> bool:
    """A consumed receive either gets a CQE itself, or lets the second message reach the valid receive behind it."""
    loopback = Loopback(card)
    loopback.receiver.recv(faulty_receive(loopback))
    loopback.receiver.recv(loopback.inbox.local)
    loopback.send()
    loopback.send()
    return bool(settle_and_poll(loopback.receiver.cq))


def _short(loopback: Loopback) -> Sge:
    return loopback.inbox.part(0, MESSAGE_SIZE // 2)


def _bad_key(loopback: Loopback) -> Sge:
    return with_foreign_key(loopback.inbox, loopback.receiver.card)


topic.add("short_receive", "receive too short", partial(_send_into, _short))
topic.add("short_receive_is_consumed", "receive too short: it is consumed", partial(_is_consumed, _short))
topic.add("bad_receive_key", "receive with a bad key", partial(_send_into, _bad_key))
topic.add("bad_receive_key_is_consumed", "receive with a bad key: it is consumed", partial(_is_consumed, _bad_key))


@topic.probe("target in RESET")
def target_in_reset(card: Card) -> str:
    return Loopback(card, receiver=queue_pair(card, ready=False)).send()


@topic.probe("target in INIT, with a receive")
def target_in_init(card: Card) -> str:
    loopback = Loopback(card, receiver=queue_pair(card, ready=False))
    loopback.receiver.modify("INIT", pkey_index=0, port_num=1, qkey=DEFAULT_QKEY)
    loopback.post_receives()
    return f"{loopback.send()}; receiver: {loopback.receiver_statuses()}"


@topic.probe("target in ERR")
def target_in_error(card: Card) -> str:
    loopback = Loopback(card)
    loopback.receiver.modify("ERR")
    return loopback.send()
