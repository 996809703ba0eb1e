"""Trying seeds, and shrinking those that fail, on several cores."""

import ctypes
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from srdlab.hunt.checker import judge
from srdlab.hunt.draw import draw
from srdlab.hunt.history import Finding
from srdlab.hunt.plan import Plan
from srdlab.hunt.reach import Reach
from srdlab.hunt.shrink import shrink
from srdlab.hunt.stage import Cast, play
from srdlab.util.errors import SrdlabError, Unavailable

PR_SET_PDEATHSIG = 1
Given = TypeVar("Given")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Verdict:
    plan: Plan
    finding: Finding | None
    reach: Reach


def try_plan(cast: Cast, plan: Plan) -> Verdict:
    record = play(plan, cast)
    return Verdict(plan, judge(record), Reach.of(record))


def try_seed(cast: Cast, without: Collection[str], seed: int) -> Verdict:
    plan = draw(seed, without)
    try:
        return try_plan(cast, plan)
    except Unavailable:
        # Old releases have no direct path, and old builds of rdma-core do not know the newest card.
        return try_plan(cast, replace(plan, path="rdm", device=plan.device.replace("p6", "p5")))


def shrunk(cast: Cast, verdict: Verdict) -> Verdict:
    """The result may have lost an upset that its signature named, which was then not a part of the bug."""
    original = verdict.finding
    assert original

    def fails(plan: Plan) -> bool:
        finding = judge(play(plan, cast))
        return bool(finding and (finding.provider, finding.what) == (original.provider, original.what))

    return try_plan(cast, shrink(verdict.plan, fails))


@contextmanager
def on_one_core(index: int) -> Iterator[None]:
    """Only one actor runs at a time, and passing the turn to another core would cost more than the turn."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(cores)[index % len(cores)]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _start_worker(started: Any) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    with started.get_lock():
        started.value += 1
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[started.value % len(cores)]})


def in_parallel(function: Callable[[Given], Result], items: Iterable[Given], jobs: int) -> Iterator[Result]:
    """In order, and taking items only as they are needed."""
    context = multiprocessing.get_context("fork")
    pending: deque[Future[Result]] = deque()
    pool = ProcessPoolExecutor(jobs, context, _start_worker, (context.Value("i", os.getpid()),))
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * jobs:
                yield pending[0].result()
                pending.popleft()
        while pending:
            yield pending[0].result()
            pending.popleft()
    except BrokenExecutor:
        raise SrdlabError("one of the hunt's own processes was killed") from None
    finally:
        for worker in context.active_children() if pending else ():
            worker.kill()
        pool.shutdown(cancel_futures=True)
