"""One deterministic run of a user's program, and what it showed."""

import os
import re
import subprocess
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from srdlab.control.trace import ladder
from srdlab.control.trace.reader import Kind
from srdlab.hunt.programs.failure import Failure, Output, judge, with_crash
from srdlab.spec.config import Config
from srdlab.spec.warnings import MISUSES, RunWarning
from srdlab.targets import report
from srdlab.targets.model.deterministic import DeterministicRun
from srdlab.targets.testbed import Outcome
from srdlab.util import sanitizer
from srdlab.util.errors import SrdlabError

# What healthy hardware may do. A stall stands for congestion, and fills the send queue.
HEALTHY_FAULTS = ((), ("chaos",), ("chaos:p=0.5",), ("chaos:p=0.05", "stall:p=0.05,time=1ms"))
OUTPUT_KEPT = 2000
LADDER_ROWS = 20
CANNOT_RUN = (126, 127)
BREAK_AT_FAILURE = 0


@dataclass(frozen=True)
class Choices:
    """All that differs between the runs of a hunt."""

    seed: int
    faults: tuple[str, ...]
    switches: str | None  # as for --switches


@dataclass(frozen=True)
class Firing:
    spec: str
    node: int
    match: int  # among the rule's matches on that node, from 1


@dataclass(frozen=True)
class Trial:
    choices: Choices
    failure: Failure | None
    digest: str
    warnings: list[RunWarning]  # other than misuse
    decisions: int  # how often a fault fired
    switches: range  # those that were carried out
    timed_out: bool
    has_crashed: bool
    remarks: tuple[str, ...]  # what the run could not pin down
    # These are kept only for a failure.
    firings: list[Firing] = field(default_factory=list)
    account: str = ""

    def fails_like(self, other: "Trial") -> bool:
        return bool(self.failure and other.failure and self.failure.what == other.failure.what)


def _account(run: DeterministicRun, outputs: list[Output]) -> str:
    parts = [
        f"{each.who}'s {name}:\n" + "\n".join(f"  {line}" for line in text.splitlines())
        for each in outputs
        for name, text in (("output", each.stdout), ("error output", each.stderr))
        if text
    ]
    rows = ladder.rows(run.events(), ladder.Filter(commands=False))
    earlier = f"{'':12}after {len(rows) - LADDER_ROWS} earlier rows\n" * (len(rows) > LADDER_ROWS)
    parts += [
        "\n".join(report.circumstances(run)),
        earlier + ladder.as_text(rows[-LADDER_ROWS:], 0, numbered=True) if rows else "",
    ]
    return "\n\n".join(filter(None, parts))


def _firings(run: DeterministicRun) -> list[Firing]:
    notes = (event for event in run.events() if event.kind == Kind.FAULT)
    found = ((event.node, re.match(r"(\S+) fired on match (\d+)", event.text)) for event in notes)
    return [Firing(words[1], node, int(words[2])) for node, words in found if words]


@dataclass(frozen=True)
class Program:
    command: list[str]  # of a pair, the server's
    client: list[str] | None
    is_pair: bool
    options: Mapping[str, Any]  # for Config
    faults: tuple[str, ...] | None  # None if the seed chooses
    timeout: float
    allowed: Collection[str]
    cores: Collection[int]  # a program may size itself by these, so they are the same in every run

    def choices(self, seed: int) -> Choices:
        faults = HEALTHY_FAULTS[seed % len(HEALTHY_FAULTS)] if self.faults is None else self.faults
        return Choices(seed, faults, self.options.get("switches"))

    def config(self, choices: Choices) -> Config:
        return Config.of({**self.options, **vars(choices), "deterministic": True})

    @contextmanager
    def _run(self, choices: Choices, breaks: bool = False) -> Iterator[tuple[DeterministicRun, list[dict[str, Any]]]]:
        """A run that has not started, and the streams for each of its commands."""
        os.sched_setaffinity(0, self.cores)
        with ExitStack() as stack:
            streams: list[dict[str, Any]] = [
                {"stdin": subprocess.DEVNULL}
                | {name: stack.enter_context(tempfile.TemporaryFile()) for name in ("stdout", "stderr")}
                for _ in range(1 + self.is_pair)
            ]
            run = stack.enter_context(DeterministicRun(self.config(choices)))
            run.ends_at_diagnosis = True
            if breaks:
                run.supervisor.request("break", BREAK_AT_FAILURE)
            yield run, streams

    def _execute(self, run: DeterministicRun, streams: list[dict[str, Any]]) -> Outcome:
        if self.is_pair:
            return run.pair(self.command, self.client, self.timeout, *streams)
        return run.run(self.command, 0, self.timeout, **streams[0])

    def play(self, choices: Choices, trace: Path | None = None, reports: list[object] | None = None) -> Trial:
        with self._run(choices) as (run, streams):
            outcome = self._execute(run, streams)
            outputs = [
                Output(who, *(sanitizer.tail_with_report(each[name], OUTPUT_KEPT) for name in ("stdout", "stderr")))
                for who, each in zip(
                    ("the server", "the client") if self.is_pair else ("the program",), streams, strict=True
                )
            ]
            warnings, faults = report.warnings(run, self.allowed, bool(outcome.status)), run.controls.faults()
            if outcome.status in CANNOT_RUN and not any(run.fabric.node(node).processes for node in range(run.nodes)):
                raise SrdlabError(f"the command cannot be run: {' '.join(each.stderr for each in outputs).strip()}")
            has_killed = any(each.fired and each.spec.partition(":")[0] == "kill" for each in faults)
            failure = judge(outcome, outputs, warnings, has_killed)
            first, last = run.config.switch_range or (1, run.supervisor.switches)
            trial = Trial(
                choices,
                failure,
                run.supervisor.digest,
                [each for each in warnings if each.kind not in MISUSES],
                sum(each.fired for each in faults),
                range(first, min(last, run.supervisor.switches) + 1),
                outcome.timed_out,
                run.supervisor.has_seen_crash,
                tuple(run.remarks()),
            )
            if trace:
                run.fabric.write_trace(trace)
            if reports is not None:
                reports.append(report.build(run, outcome, outcome.status, [each.text for each in warnings]))
            return replace(trial, firings=_firings(run), account=_account(run, outputs)) if failure else trial

    def locate(self, trial: Trial) -> Trial:
        """Runs a failure again, up to any crash, for the backtrace. A launcher hides that a rank has crashed."""
        if not trial.failure or not trial.has_crashed:
            return trial
        failures = [trial.failure]
        with self._run(trial.choices, breaks=True) as (run, streams):

            def on_stop() -> None:
                if run.supervisor.stopped_thread:
                    failures.append(with_crash(failures[0], *run.supervisor.stopped_thread))
                raise _Located

            run.on_stop = on_stop
            with suppress(_Located):
                self._execute(run, streams)
        return replace(trial, failure=failures[-1])

    def try_seed(self, seed: int) -> Trial:
        return self.locate(self.play(self.choices(seed)))


class _Located(Exception):
    """Ends a run without the hang report, which would unwind every process."""
