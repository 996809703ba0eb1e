"""Retries after the receiver was not ready."""

import time

from srdlab.conform.probe import Skip, Topic
from srdlab.conform.resources import (
    CQE_TIMEOUT_SECONDS,
    Loopback,
    counter_delta,
    describe_statuses,
    queue_pair,
    require,
    settle_and_poll,
)
from srdlab.verbs import Card

topic = Topic("Receiver not ready")

STATUS_RNR = 10
MAX_RETRIES = 6
MIN_SAMPLES, SAMPLING_NS = 5, 50_000_000
SIGNIFICANT_DIGITS = 2


def _retrying(card: Card, retries: int) -> Loopback:
    require(card.can_limit_rnr, "the RNR retry capability")
    return Loopback(card, sender=queue_pair(card, rnr_retry=retries))


def _time_to_give_up_ns(loopback: Loopback) -> int:
    """The minimum of several samples, since noise on the host can only lengthen one."""
    samples: list[int] = []
    while len(samples) < MIN_SAMPLES or sum(samples) < SAMPLING_NS:
        start_ns = time.perf_counter_ns()
        loopback.sender.send(loopback.peer, loopback.message.local)
        (completion,) = loopback.sender.cq.wait(timeout=CQE_TIMEOUT_SECONDS)
        samples.append(time.perf_counter_ns() - start_ns)
        if completion.status != STATUS_RNR:
            raise RuntimeError(f"a send without a receive ended with {describe_statuses([completion])}")
    return min(samples)


def _time_in_retries_ns(card: Card, retries: int) -> int:
    with_retries, without = (_time_to_give_up_ns(_retrying(card, number)) for number in (retries, 0))
    if with_retries <= without:
        raise Skip("too short to time")
    return round(with_retries - without, SIGNIFICANT_DIGITS - len(str(with_retries - without)))


@topic.probe("rnr_delay", timing=True)
def rnr_delay(card: Card) -> int:
    return _time_in_retries_ns(card, 1)


@topic.probe(f"time for {MAX_RETRIES} retries", timing=True)
def time_for_all_retries(card: Card) -> int:
    return _time_in_retries_ns(card, MAX_RETRIES)


@topic.probe("retrans_pkts for 2 retries")
def retries_counted(card: Card) -> int:
    return counter_delta(card, "retrans_pkts", _retrying(card, 2).send)


@topic.probe("a retrying send holds up one to another QP")
def retry_holds_up_others(card: Card) -> bool:
    unready = Loopback(card, sender=queue_pair(card, rnr_retry=None))
    ready = Loopback(card, sender=unready.sender)
    ready.post_receives()
    for loopback in (unready, ready):
        loopback.sender.send(loopback.peer, loopback.message.local)
    return not settle_and_poll(ready.receiver.cq)
