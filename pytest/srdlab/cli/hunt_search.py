"""What a hunt of the workload and a hunt of a program share: seeds, limits, progress, signals and the JSON file."""

import math
import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Generic, TypeVar

from tqdm import tqdm

from srdlab.cli.output import is_stream, output_path, replace_json
from srdlab.cli.targets import flag
from srdlab.cli.usage import build_parser
from srdlab.hunt.job import Source
from srdlab.util import values
from srdlab.util.errors import SrdlabError, UsageError, located, say

DEFAULT_SEEDS, MAX_SEEDS = 200, 2**40
SAVE_SECONDS = 1
# Any other option is for both kinds of hunt.
WORKLOAD_OPTIONS = (
    *("provider", "plan", "without", "one_node", "against", "signature"),
    *("hosts", "ssh_command", "python", "resilient"),
)
PROGRAM_OPTIONS = (
    "ranks_per_node",
    *("pair", "no_faults", "nodes", "nics", "device", "instance", "set", "accel", "wire", "fault", "faults"),
    *("deterministic", "switches", "timeout", "trace_size", "report", "ssh_stand_in", "strict", "allow"),
    "srd_as_efa",
)
Outcome = TypeVar("Outcome")

tqdm.monitor_interval = 0  # tqdm's monitor is a thread, which is unsafe before forking workers


def given(arguments: Namespace, names: Iterable[str]) -> list[str]:
    defaults = build_parser("hunt").parse(["hunt"])
    return [name for name in names if getattr(arguments, name) != getattr(defaults, name)]


def is_replay(arguments: Namespace) -> bool:
    """A replay writes no finding to --out, so it also runs in a folder that is read-only."""
    return bool(arguments.plan or (arguments.command and arguments.seed and arguments.no_shrink))


def check_options(arguments: Namespace) -> None:
    for option in (name for name, value in vars(arguments).items() if value == "" and name != "libfabric"):
        raise UsageError(f"{flag(option)} is empty")
    for option in given(arguments, WORKLOAD_OPTIONS if arguments.command else PROGRAM_OPTIONS):
        raise UsageError(f"{flag(option)} {'does not go with' if arguments.command else 'needs'} a command after --")
    for option in given(arguments, ("first", "time", "hosts")) if arguments.seed or arguments.plan else ():
        raise UsageError(f"--{option} does not go with --seed or --plan")
    if not is_replay(arguments):
        out = Path(arguments.out).absolute()
        nearest = next(each for each in (out, *out.parents) if each.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UsageError(f"--out: {nearest} is not a folder that can be written to")


def _seeds(arguments: Namespace) -> range:
    with located("--seed" if arguments.seed else "--first"):
        first = values.integer(arguments.seed or arguments.first or 0)
    with located("--seeds"):
        default = 1 if arguments.seed else MAX_SEEDS if arguments.time else DEFAULT_SEEDS
        total = values.integer(arguments.seeds or default, 1, MAX_SEEDS)
    return range(first, min(first + total, values.U64_MAX + 1))


class Search(ABC, Generic[Outcome]):
    def __init__(self, arguments: Namespace) -> None:
        self.arguments, self.seeds = arguments, _seeds(arguments)
        self.trace, self.json = output_path("--trace", arguments.trace), output_path("--json", arguments.json)
        with located("--jobs"):
            self.jobs = values.integer(arguments.jobs or len(os.sched_getaffinity(0)), 1, 1024)
        with located("--time"):
            self.deadline = time.monotonic() + (values.seconds(arguments.time) if arguments.time else math.inf)
        self.last: Outcome | None = None
        self.next_save = 0.0
        self.announced: set[str] = set()
        self.cut_short = 0  # the exit status if the hunt was cut short; its findings are still reported
        self.ending_signal = signal.SIGINT
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, self._interrupt)

    def _interrupt(self, number: int, _frame: object) -> None:
        self.ending_signal = signal.Signals(number)
        raise KeyboardInterrupt

    @contextmanager
    def _keeping_findings(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.cut_short = 128 + self.ending_signal
        except SrdlabError as error:
            if not self.last:
                raise
            say(str(error))
            self.cut_short = error.exit_status

    @abstractmethod
    def _outcomes(self) -> Generator[Outcome, None, None]: ...

    @abstractmethod
    def _record(self, outcome: Outcome) -> tuple[Source, str | None]:
        """Returns the outcome's seed or plan, and the name of its finding if that fails the hunt."""

    @abstractmethod
    def _as_json(self, complete: bool) -> dict[str, object]: ...

    def _save(self, complete: bool = False) -> None:
        if self.json:
            started = time.monotonic()
            replace_json("results", self.json, self._as_json(complete))
            self.next_save = started + max(SAVE_SECONDS, 50 * (time.monotonic() - started))

    def _take(self, outcome: Outcome) -> Source:
        """A finding is announced and saved at once, so that it survives even SIGKILL."""
        self.last = outcome
        source, name = self._record(outcome)
        if name and name not in self.announced:
            self.announced.add(name)
            self.next_save = 0
            if not (self.arguments.plan or self.arguments.seed):
                with tqdm.external_write_mode(sys.stderr):
                    say(f"{'seed' if isinstance(source, int) else 'plan'} {source} fails: {name}")
        if self.json and time.monotonic() >= self.next_save and not is_stream(self.json):
            self._save()
        return source

    def search(self) -> None:
        total = None if len(self.seeds) == MAX_SEEDS else len(self.seeds)
        bar = tqdm(total=total, unit="seed", leave=False, disable=total == 1 or bool(self.arguments.plan) or None)
        with self._keeping_findings(), bar, closing(self._outcomes()) as outcomes:
            for outcome in outcomes:
                is_seed = isinstance(self._take(outcome), int)
                bar.update(is_seed)
                if (self.arguments.fail_fast and self.announced) or (is_seed and time.monotonic() > self.deadline):
                    break
        self._save(complete=not self.cut_short)
