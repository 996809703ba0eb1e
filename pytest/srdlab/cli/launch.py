"""srdlab run, and srdlab pair."""

import os
import shlex
import signal
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from srdlab.cli.output import output_path, refuse_overlap, write_json
from srdlab.cli.targets import lab_options
from srdlab.process.pairing import split_pair
from srdlab.spec import faults, warnings
from srdlab.spec.config import Config
from srdlab.targets import factory, report
from srdlab.targets.options import HOST_OPTIONS
from srdlab.targets.testbed import GRACE_SECONDS, HostLost, Outcome, Testbed
from srdlab.util import values
from srdlab.util.errors import EXIT_FAILURE, EXIT_NOT_FOUND, SrdlabError, UsageError, located, say

CONFIG_OPTIONS = (
    "nodes",
    "ranks_per_node",
    "nics",
    "accel",
    "device",
    "instance",
    "set",
    "libfabric",
    "env",
    "name",
    "ssh_stand_in",
    "deterministic",
    "switches",
    "wire",
    "srd_as_efa",
)
ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
SENT_BY_TERMINAL = 0x80  # si_code SI_KERNEL


class _Interrupted(Exception):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


def run_options(arguments: Namespace) -> dict[str, Any]:
    nodes = Config(nodes=arguments.nodes).nodes
    from_files = [rule for file in arguments.faults for rule in faults.load(file, nodes)]
    options = {name: getattr(arguments, name) for name in CONFIG_OPTIONS if getattr(arguments, name) is not None}
    options["faults"] = from_files + [faults.Fault(spec) for spec in arguments.fault]
    options["trace_size"] = arguments.trace_size if arguments.trace else 0
    return options if arguments.seed is None else {**options, "seed": arguments.seed}


def _testbed_maker(arguments: Namespace) -> Callable[[], Testbed]:
    """Checks the options now; nothing starts until the result is called."""
    options, chosen = run_options(arguments), lab_options(arguments)
    return factory.prepare(options | {name: chosen[name] for name in ("target", *HOST_OPTIONS) if name in chosen})


def _outputs(arguments: Namespace) -> tuple[Path | None, Path | None]:
    outputs = output_path("--trace", arguments.trace), output_path("--report", arguments.report)
    refuse_overlap(outputs, [*arguments.faults, *(arguments.device or "").split(",")])
    return outputs


def inherited_descriptors() -> list[int]:
    """Those that the user's shell opened for the program, as in `3>log` or `<(...)`."""
    open_now = [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]
    return [fd for fd in open_now if fd > 2 and os.get_inheritable(fd)]


def _watch_signals(run: Testbed, watched: set[signal.Signals]) -> None:
    received = signal.sigtimedwait(watched, 0)
    if received is None:
        return
    if received.si_signo == signal.SIGUSR1:
        say(f"as of now:\n{run.diagnose_live()}")
    # The terminal's Ctrl-C has reached the program too, and gdb or a shell means to survive it.
    elif received.si_signo != signal.SIGINT or received.si_code != SENT_BY_TERMINAL or not run.is_local:
        raise _Interrupted(received.si_signo)


def _execute(
    arguments: Namespace, timeout: float | None, watched: set[signal.Signals], run: Testbed, **streams: Any
) -> Outcome:
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    run.on_tick = lambda: _watch_signals(run, watched)
    run.ends_at_diagnosis = True
    streams |= {"inherit": inherited_descriptors()} if run.is_local else {}
    try:
        if arguments.subcommand == "run":
            return run.run(arguments.command, 0, timeout, **streams)
        return run.pair(*split_pair(arguments.command), timeout, streams, streams)
    except _Interrupted as interruption:
        return Outcome(interruption.status)
    except HostLost:
        raise  # nothing can be read from it for a report
    except SrdlabError as error:
        say(str(error))
        return Outcome(error.exit_status)
    finally:
        run.stop()


@contextmanager
def _prepared(
    make_testbed: Callable[[], Testbed], execute: Callable[..., Outcome], arguments: Namespace
) -> Iterator[tuple[Testbed, Callable[[Testbed], Outcome]]]:
    if arguments.self_check or arguments.stop_at or arguments.gdb_node is not None:
        from srdlab.cli import replay  # here, since other runs should not pay for the import

        with replay.prepared(make_testbed, execute, arguments) as prepared:
            yield prepared
    else:
        with make_testbed() as run:
            yield run, execute


def _explain_ending(run: Testbed, outcome: Outcome, is_pair: bool, timeout: float | None) -> None:
    for process in outcome.failed:
        who = ("the server", "the client")[outcome.processes.index(process)] if is_pair else "the program"
        if process.signal:
            say(f"{who} was ended by signal {process.signal} ({signal.strsignal(process.signal)})")
        elif is_pair:
            say(f"{who} exited with {process.status}")
        if process.status == EXIT_NOT_FOUND and run.target == "hw":
            host = run.identity(outcome.processes.index(process) % run.nodes)["hostname"]
            say(f"srdlab copies no files to {host}, and a command starts there in the folder that ssh logs in to")
    for line in report.circumstances(run) if outcome.failed or outcome.timed_out else ():
        say(line)
    if outcome.timed_out:
        say(f"timed out after {timeout:g} s\n{outcome.hang}")
    elif outcome.stuck:
        say(f"the run is stuck: {outcome.stuck}\n{outcome.hang}")
    elif outcome.hang:
        say(f"the other side was still running {GRACE_SECONDS:g} s later\n{outcome.hang}")


def _write_trace(run: Testbed, path: Path) -> bool:
    try:
        dropped = run.fabric.write_trace(path)
    except SrdlabError as error:
        say(str(error))
        return False
    if dropped:
        say(f"the trace dropped {values.plural(dropped, 'record')} in its middle; see --trace-size")
    return True


def _is_random(spec: str) -> bool:
    try:
        return faults.Fault(spec).is_random
    except UsageError:
        return True  # added through the C API, under a name of the caller's choosing


def _repeat_command(arguments: Namespace, seed: int) -> str:
    subcommand, *rest = arguments.words
    return shlex.join(["srdlab", subcommand, *(["--seed", str(seed)] if arguments.seed is None else []), *rest])


def main(arguments: Namespace) -> int:
    make_testbed = _testbed_maker(arguments)
    with located("--timeout"):
        timeout = None if arguments.timeout is None else values.seconds(arguments.timeout)
    with located("--allow"):
        allowed = warnings.kinds(arguments.allow)
    trace_path, report_path = _outputs(arguments)
    if arguments.subcommand == "pair":
        split_pair(arguments.command)

    watched = {signal.SIGUSR1, *ENDING_SIGNALS}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
        watched.remove(signal.SIGHUP)
    # A host can keep us waiting for minutes, and a signal must still be able to end that.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1} if getattr(arguments, "hosts", None) else watched)
    with _prepared(make_testbed, partial(_execute, arguments, timeout, watched), arguments) as (run, execute):
        has_random_faults = any(_is_random(fault.spec) for fault in run.controls.faults())
        seed_shown = arguments.deterministic or arguments.wire or has_random_faults
        if seed_shown:
            say(f"seed {run.seed}")
        outcome = execute(run)

        _explain_ending(run, outcome, arguments.subcommand == "pair", timeout)
        found = report.warnings(run, allowed, failed=bool(outcome.status))
        for warning in found:
            say(f"{'error' if arguments.strict else 'warning'}: {warning.text}")
        if found and arguments.strict and not outcome.status:
            say(f"to excuse that: --allow {','.join(sorted({each.kind for each in found}))}")
        traced = not trace_path or _write_trace(run, trace_path)
        status = outcome.status or (EXIT_FAILURE if not traced or (arguments.strict and found) else 0)

        for remark in run.remarks():
            say(remark)
        if facts := run.determinism():
            say(f"digest {facts['digest']} after {facts['virtual_seconds']:.6f} s of virtual time")
            if status:
                say(f"to replay this run: {_repeat_command(arguments, run.seed)}")
        elif any(_is_random(fault.spec) for fault in run.controls.faults()):
            if not seed_shown:
                say(f"seed {run.seed}")
            if status:
                say(f"to repeat these fault decisions: {_repeat_command(arguments, run.seed)}")
        if report_path:
            write_json("report", report_path, report.build(run, outcome, status, [each.text for each in found]))
    return status
