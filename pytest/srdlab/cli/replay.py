"""The options that only a deterministic run has: --stop-at, --gdb-node and --self-check."""

import os
import shutil
import signal
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import zip_longest

from srdlab.control.trace import ladder
from srdlab.control.trace.reader import Event, Kind
from srdlab.spec.config import check_node
from srdlab.targets.model.deterministic import DeterministicRun
from srdlab.targets.testbed import Outcome, Testbed
from srdlab.util import values
from srdlab.util.errors import SrdlabError, Unavailable, UsageError, located, say

AT_FAILURE = 0

Execute = Callable[..., Outcome]


def _attach_words(pid: int, tid: int) -> list[str]:
    """gdb sees every thread only by way of a live main thread, and numbers them as the kernel lists them."""
    if pid == tid or not os.path.exists(f"/proc/{pid}/exe"):
        return ["-p", str(tid)]
    return ["-p", str(pid), "-ex", f"thread {os.listdir(f'/proc/{pid}/task').index(str(tid)) + 1}"]


def _debug(run: DeterministicRun, node: int | None) -> None:
    stopped = run.supervisor.stopped_thread
    with_cards = [pid for each, pid in run.fabric.processes() if node in (None, each)]
    pids = with_cards or run.command_pids() * (node is None)
    candidates = [stopped] if stopped and node is None else [(pid, pid) for pid in pids if pid]
    if not candidates:
        raise SrdlabError(f"where the run stopped, no process of node {node} has a card open")
    say(f"stopped after {run.supervisor.now_ns / 1e9:.6f} s of virtual time")
    unblock = partial(signal.pthread_sigmask, signal.SIG_SETMASK, ())
    subprocess.run(["gdb", "-q", *_attach_words(*candidates[0])], preexec_fn=unblock, check=False)
    raise SrdlabError("the run ends where it was stopped")


def _arrange_stop(run: DeterministicRun, arguments: Namespace) -> None:
    with located("--stop-at"):
        row = AT_FAILURE if arguments.stop_at == "failure" else values.integer(arguments.stop_at, low=1)
    with located("--gdb-node"):
        node = None if arguments.gdb_node is None else check_node(arguments.gdb_node, run.nodes)
    if not shutil.which("gdb"):
        raise Unavailable("--stop-at needs gdb")
    run.supervisor.request("break", row)
    run.on_stop = partial(_debug, run, node)


def _first_difference(first: list[Event], second: list[Event]) -> Iterator[str]:
    def described(event: Event | None) -> str:
        if event is None:
            return "nothing"
        row = ladder.rows([event])[0]
        return f"{row.label} from node {row.node} at {row.time_ns} ns"

    packets = ([event for event in events if event.kind == Kind.PACKET] for events in (first, second))
    for one, other in zip_longest(*packets):
        if one != other:
            if described(one) == described(other):
                yield f"row {one.number} of the ladder has other bytes in the two runs: {described(one)}"
            else:
                yield f"row {(one or other).number} of the ladder is first {described(one)}, then {described(other)}"
            return


def _deterministic(run: Testbed) -> DeterministicRun:
    if not isinstance(run, DeterministicRun):
        raise UsageError("--stop-at and --self-check need --deterministic")
    return run


@contextmanager
def prepared(
    make_testbed: Callable[[], Testbed], execute: Execute, arguments: Namespace
) -> Iterator[tuple[Testbed, Execute]]:
    """The run, and the function that executes its commands as these options ask."""
    if arguments.gdb_node is not None and not arguments.stop_at:
        raise UsageError("--gdb-node needs --stop-at")
    with ExitStack() as stack:
        if arguments.self_check:
            log = stack.enter_context(tempfile.TemporaryFile())
            with make_testbed() as first:
                _deterministic(first).supervisor.request("log", os.getpid(), log.fileno())
                execute(first, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                digest, events = first.determinism()["digest"], first.events()
        run = _deterministic(stack.enter_context(make_testbed()))
        if arguments.stop_at:
            _arrange_stop(run, arguments)
        if arguments.self_check:
            run.supervisor.request("log", os.getpid(), log.fileno())

        def execute_and_check(_: Testbed) -> Outcome:
            outcome = execute(run, **({"stdin": subprocess.DEVNULL} if arguments.self_check else {}))
            if arguments.stop_at and not run.supervisor.stopped_thread and run.supervisor.can_run:
                say(f"the run ended without reaching --stop-at {arguments.stop_at}")
            if arguments.self_check and run.supervisor.digest == digest:
                say("a second run of the seed did the same")
            elif arguments.self_check:
                run.more_warnings += list(_first_difference(events, run.events())) or ["the two runs' schedules differ"]
            return outcome

        yield run, execute_and_check
