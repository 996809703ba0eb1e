"""What the `lab` fixture gives a test: a fabric to run programs on, faults to inject, and the evidence afterwards."""

import shlex
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from srdlab.config import Config
from srdlab.errors import UsageError
from srdlab.fabric import Fabric, Misuse
from srdlab.faults import Fault
from srdlab.hang import HangReport
from srdlab.process import Process
from srdlab.run import Outcome, Run

DEFAULT_TIMEOUT_SECONDS = 60.0
Command = str | Sequence[object]


@dataclass(frozen=True)
class Result:
    status: int  # as `srdlab run` would exit
    statuses: list[int | None]  # for each command; the server's is first
    outputs: list[str]  # likewise: standard output and error together
    hang: HangReport | None

    @property
    def output(self) -> str:
        return "".join(self.outputs)


class ActiveFault:
    """In force from the moment it is made. A `with` block removes it, and fails the test if it never fired."""

    def __init__(self, fabric: Fabric, fault: Fault) -> None:
        self._fabric, self.spec, self.id = fabric, fault.spec, fabric.add_fault(fault)

    @property
    def fired(self) -> int:
        return self._fabric.faults()[self.id - 1].fired

    def remove(self) -> None:
        if self._fabric.faults()[self.id - 1].active:
            self._fabric.remove_fault(self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        __tracebackhide__ = True
        self.remove()
        if raised is None and not self.fired:
            raise AssertionError(f"fault '{self.spec}' never fired")


def _words(command: Command) -> list[str]:
    return shlex.split(command) if isinstance(command, str) else [str(word) for word in command]


class Lab:
    """The fabric starts on first use, and lasts for the test. Counts add up over all commands that ran on it."""

    def __init__(self, **options: object) -> None:
        self._options = options
        self._run: Run | None = None

    def configure(self, **options: object) -> None:
        """Takes the fields of srdlab.config.Config."""
        if self._run:
            raise UsageError("the lab's fabric has already started; configure it first")
        self._options |= options

    @property
    def _started(self) -> Run:
        if not self._run:
            self._run = Run(Config.of(self._options))
        return self._run

    @property
    def seed(self) -> int | None:
        """None until the fabric has started."""
        return self._run.config.seed if self._run else None

    @property
    def fabric(self) -> Fabric:
        return self._started.fabric

    @property
    def packets(self) -> Counter[str]:
        return self.fabric.packets()

    @property
    def misuse(self) -> list[Misuse]:
        return self.fabric.misuse()

    def counters(self, node: int, nic: int | None = None) -> dict[str, int]:
        return self.fabric.counters(node, nic)

    def fault(self, spec: str, /, **keys: object) -> ActiveFault:
        return ActiveFault(self.fabric, Fault(spec, **keys))

    def release(self) -> None:
        self.fabric.release()

    def write_trace(self, path: Path) -> int:
        """Needs a trace_size. Returns how many records that bound left out."""
        return self.fabric.write_trace(path)

    def start(self, command: Command, node: int = 0, **streams: IO[bytes] | int) -> Process:
        """Leaves the command running, until the test's end at most."""
        return self._started.start(_words(command), node, **streams)

    def run(
        self, command: Command, node: int = 0, timeout: float = DEFAULT_TIMEOUT_SECONDS, check: bool = True
    ) -> Result:
        __tracebackhide__ = True
        with tempfile.TemporaryFile() as log:
            return _result(self._started.run(_words(command), node, timeout, stdout=log, stderr=log), [log], check)

    def pair(
        self,
        server: Command,
        client: Command | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        check: bool = True,
    ) -> Result:
        """As `srdlab pair`: the server is on node 0, and the client on node 1."""
        __tracebackhide__ = True
        with ExitStack() as stack:
            logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(2)]
            streams = [{"stdout": log, "stderr": log} for log in logs]
            outcome = self._started.pair(_words(server), None if client is None else _words(client), timeout, *streams)
            return _result(outcome, logs, check)

    def close(self) -> None:
        if self._run:
            self._run.close()


def _result(outcome: Outcome, logs: Sequence[IO[bytes]], check: bool) -> Result:
    __tracebackhide__ = True
    outputs = []
    for log in logs[: len(outcome.processes)]:
        log.seek(0)
        outputs.append(log.read().decode(errors="replace"))
    if check and outcome.status:
        lines = ["timed out" if outcome.timed_out and not outcome.failed else f"exit status {outcome.status}"]
        for process, output in zip(outcome.processes, outputs, strict=True):
            lines += [f"$ {shlex.join(process.command)}  (exit status {process.status})", output.rstrip()]
        raise AssertionError("\n".join([*lines, str(outcome.hang or "")]))
    return Result(outcome.status, [process.status for process in outcome.processes], outputs, outcome.hang)
