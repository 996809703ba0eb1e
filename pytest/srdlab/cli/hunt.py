"""srdlab hunt."""

import math
import os
import signal
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from srdlab.cli import hunt_report
from srdlab.cli.output import is_stream, output_path, refuse_overlap, replace_json
from srdlab.hunt import draw, known, search
from srdlab.hunt.gate import Gate
from srdlab.hunt.job import Job, Outcome
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.results import Results, grouped
from srdlab.hunt.runner import play
from srdlab.targets.options import host_names
from srdlab.util import values
from srdlab.util.errors import EXIT_FAILURE, SrdlabError, UsageError, located, say

DEFAULT_SEEDS, MAX_SEEDS = 200, 2**40
SAVE_SECONDS = 1
Case = tuple[Outcome, list[Outcome]]  # a group of failures, after the one that is shown for it

tqdm.monitor_interval = 0  # tqdm's monitor is a thread, which is unsafe before forking workers


def _check_options(arguments: Namespace) -> None:
    for option in (name for name, value in vars(arguments).items() if value == "" and name != "libfabric"):
        raise UsageError(f"--{option.replace('_', '-')} is empty")
    is_single = arguments.seed or arguments.plan
    for option in ("first", "time", "hosts"):
        if getattr(arguments, option) and is_single:
            raise UsageError(f"--{option} does not go with --seed or --plan")
    for option in ("ssh_command", "python"):
        if getattr(arguments, option) and not arguments.hosts:
            raise UsageError(f"--{option.replace('_', '-')} needs --hosts")
    if arguments.hosts and not find_spec("xdist"):
        raise SrdlabError("--hosts needs pytest-xdist, here and on each host")
    if arguments.signature and (arguments.against or not is_single):
        raise UsageError("--signature needs --plan or --seed, and does not go with --against")
    if not arguments.plan:
        out = Path(arguments.out).absolute()
        nearest = next(each for each in (out, *out.parents) if each.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UsageError(f"--out: {nearest} is not a folder that can be written to")


def _absolute(prefixes: str) -> str:
    """A command that replays a seed, and a host, may start in another folder."""
    return ",".join(os.path.abspath(each) if os.path.isdir(each) else each for each in prefixes.split(","))


def _job(arguments: Namespace) -> Job:
    names = {name: name for name in draw.FEATURES}
    with located("--without"):
        without = [values.choice("feature", word, names) for words in arguments.without for word in words.split(",")]
    choice, base = ProviderChoice(arguments.provider or "efa", "", tuple(arguments.env), arguments.resilient), None
    try:
        choice = replace(choice, libfabric=_absolute(arguments.libfabric or ""))
    except UsageError as error:
        # To `git bisect run`, the status of bad usage would mean that a commit which did not build is bad.
        raise SrdlabError(str(error)) if arguments.signature else error from None
    if arguments.against:
        try:
            base = replace(choice, libfabric=_absolute(arguments.against))
        except UsageError as error:
            raise UsageError(str(error).replace("--libfabric", "--against", 1)) from None
    return Job(choice, base, without, arguments.one_node)


def _seeds(arguments: Namespace) -> range:
    with located("--seed" if arguments.seed else "--first"):
        first = values.integer(arguments.seed or arguments.first or 0)
    with located("--seeds"):
        default = 1 if arguments.seed else MAX_SEEDS if arguments.time else DEFAULT_SEEDS
        total = values.integer(arguments.seeds or default, 1, MAX_SEEDS)
    return range(first, min(first + total, values.U64_MAX + 1))


class _Hunt:
    def __init__(self, arguments: Namespace) -> None:
        self.arguments, self.job, self.seeds = arguments, _job(arguments), _seeds(arguments)
        self.trace, self.json = output_path("--trace", arguments.trace), output_path("--json", arguments.json)
        refuse_overlap([self.trace, self.json], [arguments.plan or ""])
        with located("--jobs"):
            self.jobs = values.integer(arguments.jobs or len(os.sched_getaffinity(0)), 1, 1024)
        with located("--time"):
            self.deadline = time.monotonic() + (values.seconds(arguments.time) if arguments.time else math.inf)
        self.results, self.next_save = Results(self.job), 0.0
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
            if not self.results.last:
                raise
            say(str(error))
            self.cut_short = error.exit_status

    def _outcomes(self) -> Generator[Outcome, None, None]:
        arguments, job = self.arguments, self.job
        if job.base:
            Gate(job.choice, job.base).check_endpoints()
        if arguments.plan:
            yield job.run(arguments.plan)
            return
        if job.base and not arguments.seed:
            yield from filter(None, search.in_parallel(job.run_known_bug, known.BUGS, self.jobs))
        if not arguments.hosts:
            yield from search.in_parallel(job.run, self.seeds, min(self.jobs, len(self.seeds)))
            return
        from srdlab.hunt import hosts  # here, since only this needs xdist

        names = host_names({"hosts": arguments.hosts})
        where = hosts.Hosts(names, arguments.ssh_command or "ssh", arguments.python or sys.executable)
        yield from hosts.spread(where, job, self.seeds, self.jobs if arguments.jobs else None)

    def _save(self, complete: bool = False) -> None:
        if self.json:
            started = time.monotonic()
            replace_json("results", self.json, self.results.as_json(complete))
            self.next_save = started + max(SAVE_SECONDS, 50 * (time.monotonic() - started))

    def _take(self, outcome: Outcome) -> None:
        """A finding is announced and saved at once, so that it survives even SIGKILL."""
        self.results.add(outcome)
        finding = self.job.counts(outcome)
        if finding and (name := outcome.known or finding.signature) not in self.announced:
            self.announced.add(name)
            self.next_save = 0
            if not (self.arguments.plan or self.arguments.seed):
                with tqdm.external_write_mode(sys.stderr):
                    say(f"{'seed' if isinstance(outcome.source, int) else 'plan'} {outcome.source} fails: {name}")
        if self.json and time.monotonic() >= self.next_save and not is_stream(self.json):
            self._save()

    def search(self) -> None:
        total = None if len(self.seeds) == MAX_SEEDS else len(self.seeds)
        bar = tqdm(total=total, unit="seed", leave=False, disable=total == 1 or bool(self.arguments.plan) or None)
        with self._keeping_findings(), bar, closing(self._outcomes()) as outcomes:
            for outcome in outcomes:
                self._take(outcome)
                bar.update(isinstance(outcome.source, int))
                if self.arguments.fail_fast and self.results.failures:
                    break
                if self.results.seeds and time.monotonic() > self.deadline:
                    break
        self._save(complete=not self.cut_short)
        if self.trace and (traced := next(iter(self.results.failures), self.results.last)):
            play(traced.verdict.plan, self.job.choice, self.trace)

    def _shrunk(self, cases: list[Case]) -> list[Case]:
        """Shrinking can show that two signatures are one."""
        merged: dict[str, list[Case]] = defaultdict(list)
        shrunk = search.in_parallel(self.job.shrunk, [case.verdict for case, _ in cases], self.jobs)
        for verdict, (case, group) in zip(
            tqdm(shrunk, "shrinking", len(cases), False, disable=None), cases, strict=True
        ):
            case = replace(case, verdict=verdict) if verdict.finding else case
            assert case.verdict.finding
            merged[case.known or case.verdict.finding.signature].append((case, group))
        return [
            (_smallest([case for case, _ in each]), [outcome for _, group in each for outcome in group])
            for each in merged.values()
        ]

    def cases(self) -> list[Case]:
        """Those with no known cause come last, nearest to the summary."""
        cases = [(_smallest(group), group) for group in grouped(self.results.failures)]
        if cases and not (
            self.arguments.no_shrink or self.arguments.plan or self.arguments.signature or self.cut_short
        ):
            with self._keeping_findings():
                cases = self._shrunk(cases)
        return sorted(cases, key=lambda each: (not each[0].known, -len(each[1])))


def _smallest(group: list[Outcome]) -> Outcome:
    return min(group, key=lambda outcome: len(outcome.verdict.plan.steps))


def _status_for(text: str, failure: Outcome) -> int:
    """For `git bisect run`: another failure may hide the wanted one, so that commit cannot be judged."""
    assert failure.verdict.finding
    if text in failure.verdict.finding.signature or text == failure.known:
        return 1
    say(f"the finding is not '{text}', and may hide it")
    return EXIT_FAILURE


def main(arguments: Namespace) -> int:
    _check_options(arguments)
    hunt, started = _Hunt(arguments), time.monotonic()
    hunt.search()
    seconds, cases = time.monotonic() - started, hunt.cases()
    for case, group in cases:
        hunt_report.finding(hunt.job, case, group, None if arguments.plan else Path(arguments.out))
    hunt_report.summary(hunt.results, len(cases), seconds)
    if hunt.cut_short:
        return hunt.cut_short
    if not cases:
        hunt.results.check_compared()
        return 0
    return _status_for(arguments.signature, hunt.results.failures[0]) if arguments.signature else 1
