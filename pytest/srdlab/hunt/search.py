"""Trying seeds, and shrinking those that fail, on several cores."""

import ctypes
import multiprocessing
import os
import re
import signal
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from srdlab.hunt.checker import judge
from srdlab.hunt.coverage import Coverage
from srdlab.hunt.draw import draw
from srdlab.hunt.history import Finding
from srdlab.hunt.plan import Plan
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.runner import play
from srdlab.hunt.shrink import shrink
from srdlab.util.errors import SrdlabError, Unavailable

PR_SET_PDEATHSIG = 1
Given = TypeVar("Given")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Verdict:
    plan: Plan
    finding: Finding | None
    coverage: Coverage

    def fails_like(self, other: "Verdict") -> bool:
        """The disruptions that the two signatures name may differ."""
        ours, theirs = self.finding, other.finding
        return bool(ours and theirs and (ours.provider, ours.what) == (theirs.provider, theirs.what))


def try_plan(choice: ProviderChoice, plan: Plan) -> Verdict:
    record = play(plan, choice)
    return Verdict(plan, judge(record), Coverage.of(record))


def try_adapted(choice: ProviderChoice, plan: Plan) -> Verdict:
    try:
        return try_plan(choice, plan)
    except Unavailable:
        # Old releases have no direct path, and old builds of rdma-core do not know the newest card.
        return try_plan(choice, replace(plan, path="rdm", device=re.sub(r"\bp6[^,]*", "p5", plan.device)))


def try_seed(choice: ProviderChoice, without: Collection[str], seed: int, one_node: bool = False) -> Verdict:
    return try_adapted(choice, draw(seed, without, one_node))


def shrunk(choice: ProviderChoice, verdict: Verdict, base: ProviderChoice | None = None) -> Verdict:
    """The verdict on the shrunk plan, which any base passes. Its signature loses a disruption that it did not need."""

    def fails(plan: Plan) -> bool:
        return try_plan(choice, plan).fails_like(verdict) and not (base and try_adapted(base, plan).finding)

    return try_plan(choice, shrink(verdict.plan, fails))


@contextmanager
def on_one_core(index: int) -> Iterator[None]:
    """Only one driver runs at a time, and waking the next on another core costs more than its time slice."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(cores)[index % len(cores)]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def leave_signals_to_parent() -> None:
    """For a forked helper, which the hunt ends itself. A handler, unlike SIG_IGN, does not pass to the drivers."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, where the drivers must outlast it too
            signal.signal(number, lambda *_: None)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if (parent := multiprocessing.parent_process()) and os.getppid() != parent.pid:
        os._exit(1)  # the hunt was killed before that call


def _start_worker(started: Any) -> None:
    leave_signals_to_parent()
    with started.get_lock():
        started.value += 1
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[started.value % len(cores)]})


def in_parallel(
    function: Callable[[Given], Result], items: Iterable[Given], jobs: int
) -> Generator[Result, None, None]:
    """Like map(), on several cores. items is consumed lazily, so it may be endless."""
    # The first call writes a file there and removes it. A worker that is killed in between would leave the file.
    tempfile.gettempdir()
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
