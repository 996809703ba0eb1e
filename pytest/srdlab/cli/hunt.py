"""srdlab hunt."""

import os
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path

from tqdm import tqdm

from srdlab.cli.output import output_path, refuse_overlap
from srdlab.hunt import draw, plan, reproducer, search
from srdlab.hunt.coverage import Coverage
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.runner import play
from srdlab.hunt.search import Verdict
from srdlab.util import values
from srdlab.util.errors import SrdlabError, UsageError, located, say

DEFAULT_SEEDS = 200
SEEDS_SHOWN = 8
Groups = dict[str, list[Verdict]]  # by signature

tqdm.monitor_interval = 0  # tqdm's monitor is a thread, which is unsafe before forking workers


def _without(arguments: Namespace) -> list[str]:
    names = {name: name for name in draw.FEATURES}
    with located("--without"):
        return [values.choice("feature", word, names) for words in arguments.without for word in words.split(",")]


def _seeds(arguments: Namespace) -> tuple[Iterable[int], int | None]:
    """The seeds to try, and their number if it is known in advance."""
    for option in ("first", "time"):
        if getattr(arguments, option) and (arguments.seed or arguments.plan):
            raise UsageError(f"--{option} does not go with --seed or --plan")
    with located("--seed" if arguments.seed else "--first"):
        first = values.integer(arguments.seed or arguments.first or 0)
    with located("--seeds"):
        total = values.integer(arguments.seeds or (1 if arguments.seed else DEFAULT_SEEDS), 1, 2**40)
    seeds = range(first, min(first + total, values.U64_MAX + 1))
    if not arguments.time:
        return seeds, len(seeds)
    with located("--time"):
        deadline = time.monotonic() + values.seconds(arguments.time)
    timely = takewhile(
        lambda seed: seed == first or time.monotonic() < deadline, seeds if arguments.seeds else count(first)
    )
    return timely, len(seeds) if arguments.seeds else None


class _Results:
    def __init__(self) -> None:
        self.groups: Groups = defaultdict(list)
        self.coverage, self.runs = Coverage(), 0
        self.cut_short = 0  # the exit status if the hunt was cut short; its findings are still reported
        self.to_trace: Verdict | None = None  # the first failure, or else the last run

    @contextmanager
    def keeping_findings(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.cut_short = 130
        except SrdlabError as error:
            if not self.runs:
                raise
            say(str(error))
            self.cut_short = error.exit_status

    def take(self, verdicts: Iterator[Verdict], total: int | None) -> None:
        with self.keeping_findings(), tqdm(total=total, unit="seed", leave=False, disable=total == 1 or None) as bar:
            for verdict in verdicts:
                self.runs += 1
                self.coverage.add(verdict.coverage)
                self.to_trace = self.to_trace if self.groups else verdict
                if verdict.finding:
                    self.groups[verdict.finding.signature].append(verdict)
                    bar.set_postfix_str(values.plural(len(self.groups), "signature"), refresh=False)
                bar.update()


def _smallest(group: list[Verdict]) -> Verdict:
    return min(group, key=lambda verdict: len(verdict.plan.steps))


def _regrouped(groups: Groups, choice: ProviderChoice, jobs: int) -> list[tuple[Verdict, list[Verdict]]]:
    """One shrunk case for each signature. Shrinking can show that two groups are one."""
    cases: Groups = defaultdict(list)
    members: Groups = defaultdict(list)
    shrunk = search.in_parallel(partial(search.shrunk, choice), map(_smallest, groups.values()), jobs)
    for case, group in zip(tqdm(shrunk, "shrinking", len(groups), False, disable=None), groups.values(), strict=True):
        case = case if case.finding else _smallest(group)
        assert case.finding
        cases[case.finding.signature].append(case)
        members[case.finding.signature] += group
    return [(_smallest(cases[signature]), members[signature]) for signature in cases]


def _report(case: Verdict, group: list[Verdict], choice: ProviderChoice, arguments: Namespace) -> None:
    assert case.finding
    seeds = sorted(verdict.plan.seed for verdict in group)
    shown = ", ".join(map(str, seeds[:SEEDS_SHOWN])) + ", ..." * (len(seeds) > SEEDS_SHOWN)
    print(f"FINDING  {case.finding.signature}")
    if not arguments.plan:
        print(f"    {values.plural(len(seeds), 'seed')}: {shown}")
    print(reproducer.explain(case.finding, case.plan, choice))
    if not arguments.plan:
        without = [f"--without={words}" for words in arguments.without]
        one_node = ["--one-node"] * case.plan.one_node
        ways = {"whole seed:": reproducer.command(choice, *one_node, *without, "--seed", case.plan.seed)}
        try:
            plan_file, test_file = reproducer.write(Path(arguments.out), case.finding, case.plan, choice)
            ways = {"replay:": reproducer.command(choice, "--plan", plan_file), **ways, "as a test:": str(test_file)}
        except OSError as error:
            say(f"cannot write the reproducer to {arguments.out}: {error.strerror}")
        print("", *(f"    {label:12}{way}" for label, way in ways.items()), sep="\n")
    print(flush=True)


def _check_folder(path: Path) -> None:
    nearest = next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"--out: {nearest} is not a folder that can be written to")


def main(arguments: Namespace) -> int:
    for option in (name for name, value in vars(arguments).items() if value == "" and name != "libfabric"):
        raise UsageError(f"--{option} is empty")
    choice = ProviderChoice(arguments.provider or "efa", arguments.libfabric or "", arguments.env)
    without, (seeds, total), trace = _without(arguments), _seeds(arguments), output_path("--trace", arguments.trace)
    refuse_overlap([trace], [arguments.plan or ""])
    with located("--jobs"):
        jobs = min(values.integer(arguments.jobs or len(os.sched_getaffinity(0)), 1, 1024), total or 1024)

    results, started = _Results(), time.monotonic()
    if arguments.plan:
        stored = plan.load(arguments.plan)
        stored = replace(stored, one_node=stored.one_node or arguments.one_node)
        results.take(iter([search.try_plan(choice, stored)]), 1)
    else:
        _check_folder(Path(arguments.out))
        try_seed = partial(search.try_seed, choice, without, one_node=arguments.one_node)
        results.take(search.in_parallel(try_seed, seeds, jobs), total)
    seconds = time.monotonic() - started
    if trace and results.to_trace:
        play(results.to_trace.plan, choice, trace)

    cases = [(_smallest(group), group) for group in results.groups.values()]
    if cases and not (arguments.no_shrink or arguments.plan or results.cut_short):
        with results.keeping_findings():
            cases = _regrouped(results.groups, choice, jobs)
    for case, group in sorted(cases, key=lambda each: -len(each[1])):
        _report(case, group, choice, arguments)
    failed = sum(len(group) for _, group in cases)
    print(results.coverage)
    print(
        f"{values.plural(results.runs, 'plan' if arguments.plan else 'seed')} in {seconds:.1f} s: "
        f"{results.runs - failed} passed, {failed} failed, {values.plural(len(cases), 'finding')}"
    )
    return results.cut_short or int(bool(cases))
