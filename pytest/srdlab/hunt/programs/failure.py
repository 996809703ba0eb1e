"""Whether a program's run has failed, and the signature by which such failures are grouped."""

import re
import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from srdlab.control import backtrace
from srdlab.process.spawn import Process
from srdlab.spec.warnings import MISUSES, RunWarning
from srdlab.targets.testbed import GRACE_SECONDS, Outcome
from srdlab.util import sanitizer

MAX_QUOTE = 100
MAX_FRAMES = 16
# Many different bugs crash in these.
RUNTIME_LIBRARIES = ("libc.so", "libpthread", "libsrdlab-")


@dataclass(frozen=True)
class Failure:
    what: str  # shrinking keeps this
    detail: str = ""
    crashed_in: str = ""  # a function of the command, or of a process under it

    @property
    def signature(self) -> str:
        return self.what + f", after a crash in {self.crashed_in}" * bool(self.crashed_in)


@dataclass(frozen=True)
class Output:
    who: str
    stdout: str
    stderr: str


def _last_words(stderr: str) -> str:
    """The last line that says something, without the numbers that differ between runs."""
    line = next((line for line in reversed(stderr.splitlines()) if re.search(r"[a-zA-Z]{3}", line)), "")
    return re.sub(r"\b0x[\da-f]+|\b\d+", "N", " ".join(line.split()))[:MAX_QUOTE]


def _ending(process: Process, output: Output) -> str:
    if not process.signal:
        words = _last_words(output.stderr)
        return f"{output.who} exits with {process.status}" + f": {words}" * bool(words)
    name = next((each.name for each in signal.Signals if each == process.signal), f"signal {process.signal}")
    assertion = re.search(r"Assertion [`'](.*)' failed", output.stderr)
    return f"{output.who} gets {name}" + (f", asserting {assertion[1]}" if assertion else "")


def judge(
    outcome: Outcome, outputs: Sequence[Output], warnings: Collection[RunWarning], fault_has_killed: bool
) -> Failure | None:
    """Of several failures, the one that most likely caused the others. The victim of a fault is not blamed."""
    for output in outputs:
        if report := sanitizer.report_in(f"{output.stderr}\n{output.stdout}"):
            return Failure(report.kind + "".join(f" in {name}" for name in report.functions[:1]))
    failed = [each for each in outcome.failed if not (fault_has_killed and each.signal == signal.SIGKILL)]
    misuses = [each for each in warnings if each.kind in MISUSES]
    detail = "\n".join(each.text for each in misuses)
    if failed:
        return Failure(_ending(failed[0], outputs[outcome.processes.index(failed[0])]), detail)
    if outcome.hang:
        if outcome.timed_out:
            what = "a timeout"
        elif outcome.stuck:
            what = f"a hang: {outcome.stuck}"
        else:
            what = f"a hang: one side still runs {GRACE_SECONDS:g} s after the other was killed"
        return Failure(what, f"{detail}\n{outcome.hang}".strip())
    return Failure(f"device misuse: {misuses[0].kind}", detail) if misuses else None


def with_crash(failure: Failure, pid: int, tid: int) -> Failure:
    """Adds the backtrace of a thread that has stopped at a failure, unless the thread only exits."""
    try:
        frames = next((thread.frames for thread in backtrace.threads_of(pid) if thread.tid == tid), ())
    except backtrace.NoBacktrace:
        return failure
    culprit = next((frame for frame in frames if not frame.library.startswith(RUNTIME_LIBRARIES)), None)
    if not culprit or frames[0].function.lower().endswith("_exit"):
        return failure
    detail = "\n".join([failure.detail, "the crash:", *(f"  {frame}" for frame in frames[:MAX_FRAMES])])
    return Failure(failure.what, detail.strip(), crashed_in=culprit.function)
