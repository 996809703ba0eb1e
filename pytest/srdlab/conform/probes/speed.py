"""The wire's latency and rates, on the card's loopback. A network adds to the latency."""

import time
from collections.abc import Callable

from srdlab._verbs import ffi, lib
from srdlab.conform.probe import Skip, Topic
from srdlab.conform.resources import CQE_TIMEOUT_SECONDS, Loopback, completion_queue, require
from srdlab.verbs import Buffer, Card, QueuePair

topic = Topic("Speed")

MIN_SAMPLES, SAMPLING_NS = 5, 50_000_000
SIGNIFICANT_DIGITS = 2
MAX_BURST = 1024
RDMA_SIZE = 4 * 2**20


def _rounded(number: int) -> int:
    return round(number, SIGNIFICANT_DIGITS - len(str(number)))


def _drain(qp: QueuePair, entries: object, number: int) -> None:
    """Through ibv_poll_cq(), since Python could not take CQEs one by one as fast as a card writes them."""
    deadline = time.monotonic() + CQE_TIMEOUT_SECONDS
    taken = 0
    while taken < number:
        found = lib.ibv_poll_cq(qp.cq.raw, number - taken, ffi.addressof(entries, taken))
        if found < 0 or time.monotonic() > deadline:
            raise RuntimeError(f"only {taken} of {number} completions came")
        taken += found


def _time_ns(sender: QueuePair, post: Callable[[], None], number: int, receiver: QueuePair | None = None) -> int:
    """From one doorbell to the last CQE. The least of several samples, since noise can only lengthen one."""
    entries = ffi.new("struct ibv_wc[]", number)
    samples: list[int] = []
    end_ns = time.perf_counter_ns() + SAMPLING_NS
    while len(samples) < MIN_SAMPLES or time.perf_counter_ns() < end_ns:
        with sender.batch():
            for _ in range(number):
                post()
            start_ns = time.perf_counter_ns()
        _drain(sender, entries, number)
        samples.append(time.perf_counter_ns() - start_ns)
        if status := max(entry.vendor_err for entry in entries):
            raise RuntimeError(f"a valid request ended with status {status}")
        if receiver:
            _drain(receiver, entries, number)
    return min(samples)


def _time_for_sends_ns(card: Card, number: int) -> int:
    loopback = Loopback(card, *(QueuePair(card, completion_queue(card, 2 * number), number) for _ in range(2)))

    def post() -> None:
        loopback.post_receives()
        loopback.sender.send(loopback.peer, loopback.message.local)

    return _time_ns(loopback.sender, post, number, loopback.receiver)


@topic.probe("latency", timing=True)
def latency(card: Card) -> int:
    """A send completes after its acknowledgement, and so takes the latency twice."""
    return _rounded(_time_for_sends_ns(card, 1) // 2)


@topic.probe("packet_rate", timing=True)
def packet_rate(card: Card) -> int:
    limits = card.attributes.max_qp_wr // 2, card.attributes.max_cqe // 2, card.efa.max_rq_wr // card.efa.max_rq_sge
    burst = min(MAX_BURST, *limits)
    require(burst > 1, "longer queues")
    extra_ns = _time_for_sends_ns(card, burst) - _time_for_sends_ns(card, 1)
    if extra_ns <= 0:
        raise Skip("too short to time")
    return _rounded((burst - 1) * 10**9 // extra_ns)


@topic.probe("time for a read of 4 MiB", timing=True)
def time_for_large_read(card: Card) -> int:
    require(card.can_read, "RDMA read")
    require(card.efa.max_rdma_size >= RDMA_SIZE, f"RDMA of {RDMA_SIZE} bytes")
    loopback, local, remote = Loopback(card), Buffer(card, RDMA_SIZE), Buffer(card, RDMA_SIZE)
    return _rounded(
        _time_ns(loopback.sender, lambda: loopback.sender.read(loopback.peer, local.local, remote.remote), 1)
    )
