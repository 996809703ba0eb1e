"""Where a run's processes are, for the hang report. Processes with the same stacks are shown once."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from pathlib import Path

from srdlab.control import backtrace
from srdlab.control.backtrace import Frame, Thread
from srdlab.control.fabric import Fabric
from srdlab.util.values import plural

MAX_PROCESSES = 16
MAX_THREADS_SHOWN = 4
MAX_FRAMES_SHOWN = 24
MAX_PLACES_NAMED = 4


@dataclass(frozen=True)
class ProcessState:
    pid: int
    node: int | None  # None if the process has opened no card
    name: str
    threads: list[Thread]
    no_backtrace: str | None  # why there are no threads


def _is_in_epoll(pid: int) -> bool:
    waits = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/wchan"))
    return any("epoll" in wait or "ep_poll" in wait for wait in waits)


def _state_of(pid: int, node: int | None, goes_on: bool) -> ProcessState | None:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        name = os.fsdecode(Path(f"/proc/{pid}/comm").read_bytes()).strip()
        if goes_on and _is_in_epoll(pid):
            return ProcessState(pid, node, name, [], "it sleeps in epoll_wait(), which a debugger would interrupt")
        try:
            return ProcessState(pid, node, name, backtrace.threads_of(pid), None)
        except backtrace.NoBacktrace as error:
            return ProcessState(pid, node, name, [], str(error))
    return None


def _childless(pids: Collection[int]) -> Iterator[int]:
    """Of these processes and their descendants. A shell or a launcher only waits for its children."""
    import psutil  # here, since `srdlab run` should not pay for the import

    for pid in pids:
        with contextlib.suppress(psutil.Error):
            tree = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
            alive = [each for each in tree if each.status() != psutil.STATUS_ZOMBIE]
            yield from sorted({each.pid for each in alive} - {each.ppid() for each in alive})


def survey(
    fabric: Fabric, commands: Collection[int] = (), left_out: Collection[int] = (), goes_on: bool = False
) -> list[ProcessState]:
    """The processes that have opened a card, and then the others of these commands.

    If the run goes on afterwards, a process whose system call a debugger would make fail is left alone.
    """
    opened = sorted((node, pid) for node, pid in fabric.processes() if pid)
    nodes: dict[int, int | None] = {pid: node for node, pid in opened}
    nodes |= {pid: None for pid in _childless(commands) if pid not in nodes}
    chosen = [pid for pid in nodes if pid not in left_out and pid != os.getpid()]

    def look_at(index: int, pid: int) -> ProcessState | None:
        if index >= MAX_PROCESSES:
            return ProcessState(pid, nodes[pid], "", [], f"only the first {MAX_PROCESSES} processes get one")
        return _state_of(pid, nodes[pid], goes_on)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(filter(None, pool.map(look_at, range(len(chosen)), chosen)))


def _is_models(frame: Frame) -> bool:
    return frame.library.startswith("libsrdlab-")


def _is_libc(frame: Frame) -> bool:
    return frame.library.startswith(("libc.so", "libpthread", "libasan", "libtsan", "[vdso]"))


def _is_libfabric(frame: Frame) -> bool:
    return frame.library.startswith("libfabric") or frame.library.endswith("-fi.so")


def _programs_frames(thread: Thread) -> tuple[Frame, ...]:
    """Without the model's, which a card would not have, nor libc's beneath them and beyond main()."""
    frames = list(thread.frames)
    beyond_libc = list(dropwhile(_is_libc, frames))
    if beyond_libc and _is_models(beyond_libc[0]):
        frames = beyond_libc
    frames = [frame for frame in frames if not _is_models(frame)]
    while frames and (_is_libc(frames[-1]) or frames[-1].function == "_start"):
        frames.pop()
    return tuple(frames)


def _stacks(process: ProcessState) -> tuple[tuple[Frame, ...], ...]:
    """The different ones, the main thread's first. The model's progress thread has no frame left."""
    return tuple(dict.fromkeys(filter(None, map(_programs_frames, process.threads))))


def _who(processes: Sequence[ProcessState]) -> str:
    return ", ".join(f"pid {each.pid}" + f" on node {each.node}" * (each.node is not None) for each in processes)


def _describe_stacks(stacks: Sequence[Sequence[Frame]]) -> Iterator[str]:
    for index, frames in enumerate(stacks[:MAX_THREADS_SHOWN]):
        yield from ["  and another thread:"] * (index > 0)
        yield from (f"    {frame}" for frame in frames[:MAX_FRAMES_SHOWN])
        if len(frames) > MAX_FRAMES_SHOWN:
            yield f"    ... and {plural(len(frames) - MAX_FRAMES_SHOWN, 'more frame')}"
    if len(stacks) > MAX_THREADS_SHOWN:
        yield f"  ... and {plural(len(stacks) - MAX_THREADS_SHOWN, 'more stack')}, which the JSON report lists"


def describe(processes: Sequence[ProcessState]) -> Iterator[str]:
    alike = defaultdict(list)
    for process in processes:
        alike[process.name, process.no_backtrace, _stacks(process)].append(process)
    for (name, no_backtrace, stacks), group in alike.items():
        yield _who(group) + f" ({name})" * bool(name) + (f": no backtrace: {no_backtrace}" if no_backtrace else ":")
        yield from _describe_stacks(stacks)


def _call_into(frames: Sequence[Frame], is_inside: Callable[[Frame], bool]) -> str | None:
    """The outermost call from other code into the code that the test picks out."""
    for inner, caller in reversed(list(pairwise(frames))):
        if is_inside(inner) and not is_inside(caller):
            return f"{inner.function}, called by {caller.function}" + f" at {caller.source}" * bool(caller.source)
    return None


def _place(process: ProcessState) -> str | None:
    """The libfabric call that a thread is in, or else the main thread's call into any library."""
    stacks = _stacks(process)
    if not stacks:
        return None
    program = stacks[0][-1].library
    in_libfabric = next(filter(None, (_call_into(frames, _is_libfabric) for frames in stacks)), None)
    return in_libfabric or _call_into(stacks[0], lambda frame: frame.library != program) or stacks[0][0].function


def places(processes: Sequence[ProcessState]) -> str:
    """In a few words, such as "pid 7 on node 0 is in main"; empty if there is no backtrace."""
    by_place = defaultdict(list)
    for process in processes:
        if place := _place(process):
            by_place[place].append(process)
    return "; ".join(
        f"{_who(group[:1])} and {plural(len(group) - 1, 'other')} are in {place}"
        if len(group) > 1
        else f"{_who(group)} is in {place}"
        for place, group in list(by_place.items())[:MAX_PLACES_NAMED]
    )
