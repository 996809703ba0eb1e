"""Retries after the receiver was not ready."""

import time

from srdlab.conform.probe import Skip, Topic
from srdlab.conform.rig import PATIENCE_SECONDS, Loop, counted, need, queue_pair, settled, tally
from srdlab.verbs import Card

topic = Topic("Receiver not ready")

STATUS_RNR = 10
MOST_RETRIES = 6
FEWEST_SAMPLES, SAMPLING_NS = 5, 50_000_000
SIGNIFICANT_DIGITS = 2


def _retrying(card: Card, retries: int) -> Loop:
    need(card.can_limit_rnr, "the RNR retry capability")
    return Loop(card, sender=queue_pair(card, rnr_retry=retries))


def _time_to_give_up_ns(loop: Loop) -> int:
    """The least of several, since the host can only add to it."""
    samples: list[int] = []
    while len(samples) < FEWEST_SAMPLES or sum(samples) < SAMPLING_NS:
        start_ns = time.perf_counter_ns()
        loop.sender.send(loop.peer, loop.message.local)
        (completion,) = loop.sender.cq.wait(timeout=PATIENCE_SECONDS)
        samples.append(time.perf_counter_ns() - start_ns)
        if completion.status != STATUS_RNR:
            raise RuntimeError(f"a send without a receive ended with {tally([completion])}")
    return min(samples)


def _time_in_retries_ns(card: Card, retries: int) -> int:
    with_retries, without = (_time_to_give_up_ns(_retrying(card, number)) for number in (retries, 0))
    if with_retries <= without:
        raise Skip("too short to time")
    return round(with_retries - without, SIGNIFICANT_DIGITS - len(str(with_retries - without)))


@topic.probe("rnr_delay", timing=True)
def rnr_delay(card: Card) -> int:
    return _time_in_retries_ns(card, 1)


@topic.probe(f"time for {MOST_RETRIES} retries", timing=True)
def time_for_all_retries(card: Card) -> int:
    return _time_in_retries_ns(card, MOST_RETRIES)


@topic.probe("retrans_pkts for 2 retries")
def retries_counted(card: Card) -> int:
    return counted(card, "retrans_pkts", _retrying(card, 2).send)


@topic.probe("a retrying send holds up one to another QP")
def retry_holds_up_others(card: Card) -> bool:
    unready = Loop(card, sender=queue_pair(card, rnr_retry=None))
    ready = Loop(card, sender=unready.sender)
    ready.post_receives()
    for loop in (unready, ready):
        loop.sender.send(loop.peer, loop.message.local)
    return not settled(ready.receiver.cq)
