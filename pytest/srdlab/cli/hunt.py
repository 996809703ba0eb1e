"""srdlab hunt."""

import os
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Generator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from srdlab.cli import hunt_report
from srdlab.cli.hunt_search import Search, check_options
from srdlab.cli.output import refuse_overlap
from srdlab.hunt import draw, known, search
from srdlab.hunt.gate import Gate
from srdlab.hunt.job import Job, Outcome, Source
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.results import Results, grouped
from srdlab.hunt.runner import play
from srdlab.targets.options import host_names
from srdlab.util import values
from srdlab.util.errors import EXIT_FAILURE, SrdlabError, UsageError, located, say

Case = tuple[Outcome, list[Outcome]]  # a group of failures, after the one that is shown for it


def _check_options(arguments: Namespace) -> None:
    check_options(arguments)
    for option in ("ssh_command", "python"):
        if getattr(arguments, option) and not arguments.hosts:
            raise UsageError(f"--{option.replace('_', '-')} needs --hosts")
    if arguments.hosts and not find_spec("xdist"):
        raise SrdlabError("--hosts needs pytest-xdist, here and on each host")
    if arguments.signature and (arguments.against or not (arguments.seed or arguments.plan)):
        raise UsageError("--signature needs --plan or --seed, and does not go with --against")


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
        except SrdlabError as error:
            raise type(error)(str(error).replace("--libfabric", "--against", 1)) from None
        if base.folders() == choice.folders():
            say("warning: --libfabric and --against name the same build, so no failure can be new")
    return Job(choice, base, without, arguments.one_node)


class _Hunt(Search[Outcome]):
    def __init__(self, arguments: Namespace) -> None:
        self.job = _job(arguments)
        super().__init__(arguments)
        refuse_overlap([self.trace, self.json], [arguments.plan or ""])
        self.results = Results(self.job)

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

    def _record(self, outcome: Outcome) -> tuple[Source, str | None]:
        self.results.add(outcome)
        finding = self.job.counts(outcome)
        return outcome.source, (outcome.known or finding.signature) if finding else None

    def _as_json(self, complete: bool) -> dict[str, object]:
        return self.results.as_json(complete)

    def search(self) -> None:
        super().search()
        if self.trace and (traced := next(iter(self.results.failures), self.last)):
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
