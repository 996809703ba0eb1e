"""srdlab hunt -- CMD."""

import os
import re
import shlex
import textwrap
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tqdm import tqdm

from srdlab.cli import launch
from srdlab.cli.hunt_report import seed_list
from srdlab.cli.hunt_search import Search, check_options, given, is_replay
from srdlab.cli.output import output_path, refuse_overlap, write_json
from srdlab.cli.targets import flag
from srdlab.hunt.programs.shrink import shrink
from srdlab.hunt.programs.side_by_side import try_seeds
from srdlab.hunt.programs.trial import Choices, Program, Trial
from srdlab.hunt.results import FORMAT_VERSION
from srdlab.hunt.search import in_parallel
from srdlab.process import pairing
from srdlab.spec import warnings
from srdlab.util import values
from srdlab.util.errors import EXIT_FAILURE, UsageError, located, say

DEFAULT_TIMEOUT_SECONDS = 120
# The options that a replay is given as the hunt was.
PASSED_ON = (
    *("nodes", "nics", "accel", "device", "instance", "set", "libfabric", "env", "ssh_stand_in"),
    *("timeout", "trace_size", "allow", "ranks_per_node", "srd_as_efa"),
)


@dataclass(frozen=True)
class Case:
    """A group of failing seeds, and the run that is shown for them."""

    seeds: list[int]
    found: Trial
    shown: Trial
    again: Trial  # a second run of `shown`


def _program(arguments: Namespace) -> Program:
    if arguments.no_faults and (arguments.fault or arguments.faults):
        raise UsageError("--no-faults does not go with --fault or --faults")
    options = launch.run_options(Namespace(**vars(arguments) | {"name": None, "seed": None, "trace": True}))
    specs = tuple(fault.spec for fault in options.pop("faults"))
    with located("--timeout"):
        timeout = values.seconds(arguments.timeout or DEFAULT_TIMEOUT_SECONDS)
    with located("--allow"):
        allowed = warnings.kinds(arguments.allow)
    command, client = pairing.split_pair(arguments.command)
    faults = specs if specs or arguments.no_faults else None
    is_pair = arguments.pair or client is not None or pairing.has_placeholders(command)
    program = Program(command, client, is_pair, options, faults, timeout, allowed, os.sched_getaffinity(0))
    program.config(program.choices(0))  # checks the options
    return program


def _signature(trial: Trial) -> str:
    assert trial.failure
    return trial.failure.signature


def _size(trial: Trial) -> str:
    switches = len(trial.switches)
    return f"{values.plural(trial.decisions, 'fault decision')} and {switches} switch{'es' * (switches != 1)}"


def _case(program: Program, shrinks: bool, repeats: bool, group: list[Trial]) -> Case:
    found = shown = min(group, key=lambda trial: (trial.decisions, len(trial.switches)))
    if shrinks and not found.timed_out:
        shown = shrink(found, program.play)
        shown = found if shown is found else program.locate(shown)
    again = program.play(shown.choices) if repeats and not shown.timed_out else shown
    return Case([trial.choices.seed for trial in group], found, shown, again)


class ProgramHunt(Search[Trial]):
    def __init__(self, arguments: Namespace) -> None:
        self.program = _program(arguments)
        super().__init__(arguments)
        self.report = output_path("--report", arguments.report)
        refuse_overlap([self.trace, self.json, self.report], [*arguments.faults, *(arguments.device or "").split(",")])
        self.is_replay = is_replay(arguments)
        self.trials: list[Trial] = []
        self.unrepeated: list[int] = []  # seeds whose second run differed
        self.clash: Trial | None = None  # it failed beside other runs, and not alone
        self._passed_on: list[str] = []
        for name in given(arguments, PASSED_ON):
            value = getattr(arguments, name)
            for each in value if isinstance(value, list) else [value]:
                self._passed_on.append(flag(name) if each is True else f"{flag(name)}={each}")

    @property
    def failures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.failure]

    def _words(self, choices: Choices) -> list[str]:
        words = [*self._passed_on, "--seed", str(choices.seed), *(f"--fault={spec}" for spec in choices.faults)]
        return [*words, *[f"--switches={choices.switches}"] * bool(choices.switches), "--", *self.arguments.command]

    def replay(self, choices: Choices) -> list[str]:
        own = ["--no-shrink", *["--pair"] * self.arguments.pair, *["--no-faults"] * (not choices.faults)]
        return ["srdlab", "hunt", *own, *self._words(choices)]

    def _debug(self, choices: Choices) -> list[str]:
        subcommand = "pair" if self.program.is_pair else "run"
        return ["srdlab", subcommand, "--deterministic", "--stop-at", "failure", *self._words(choices)]

    def _outcomes(self) -> Generator[Trial, None, None]:
        yield from try_seeds(self.program, self.seeds, min(self.jobs, len(self.seeds)), self._note_clash)

    def _note_clash(self, trial: Trial) -> None:
        self.clash, self.jobs = trial, 1

    def _record(self, outcome: Trial) -> tuple[int, str | None]:
        self.trials.append(outcome)
        return outcome.choices.seed, outcome.failure.signature if outcome.failure else None

    def _as_json(self, complete: bool) -> dict[str, object]:
        seeds = [
            {
                "seed": trial.choices.seed,
                "signature": trial.failure and trial.failure.signature,
                "known": None,
                "replay": self.replay(trial.choices),
                "digest": trial.digest,
                "warnings": [each.text for each in trial.warnings],
            }
            for trial in self.trials
        ]
        return {"version": FORMAT_VERSION, "complete": complete, "seeds": seeds, "plans": []}

    def _compare(self, trial: Trial, again: Trial) -> None:
        is_same = again.digest == trial.digest and (again.fails_like(trial) or not (trial.failure or again.failure))
        if not is_same and not trial.timed_out and trial.choices.seed not in self.unrepeated:
            self.unrepeated.append(trial.choices.seed)

    def run_one_again(self) -> None:
        """Writes the trace and the report. In a hunt with no finding, it is the only check that runs repeat."""
        if not self.last or self.cut_short or (self.failures and not self.trace and not self.report):
            return
        trial, reports = next(iter(self.failures), self.last), list[object]()
        with self._keeping_findings():
            play = partial(self.program.play, trace=self.trace, reports=reports)
            self._compare(trial, play(trial.choices))
            if self.report:
                write_json("report", self.report, reports[0])

    def cases(self) -> list[Case]:
        by_signature = defaultdict(list)
        for trial in self.failures:
            by_signature[_signature(trial)].append(trial)
        groups = sorted(by_signature.values(), key=len, reverse=True)
        cases = [Case([each.choices.seed for each in group], group[0], group[0], group[0]) for group in groups]
        if groups and not self.cut_short:
            with self._keeping_findings():
                make_case = partial(_case, self.program, not self.arguments.no_shrink, not self.is_replay)
                work = in_parallel(make_case, groups, self.jobs)
                for index, case in enumerate(tqdm(work, "shrinking", len(groups), False, disable=None)):
                    cases[index] = case
                    self._compare(case.shown, case.again)
        return cases

    def show(self, case: Case, out: Path | None) -> None:
        """Prints a finding. With a folder, also writes it there."""
        shown, found = case.shown, case.found
        assert shown.failure
        size = _size(shown) + f", shrunk from {found.decisions} and {len(found.switches)}" * (shown is not found)
        ways = {"replay:": self.replay(shown.choices), "in gdb:": self._debug(shown.choices)}
        parts = [
            f"{seed_list(case.seeds)}\nseed {shown.choices.seed} fails with {size}",
            "a second run did not fail in this way, so a replay may not" * (not case.again.fails_like(shown)),
            shown.failure.detail,
            shown.account,
            "\n".join(f"{label:12}{shlex.join(words)}" for label, words in ways.items()),
        ]
        text = f"FINDING  {_signature(shown)}\n" + textwrap.indent("\n\n".join(filter(None, parts)), "    ") + "\n"
        print(text, flush=True)
        if out:
            name = re.sub(r"\W+", "_", f"{shown.failure.what[:50]} {shown.choices.seed}", flags=re.ASCII).lower()
            try:
                out.mkdir(parents=True, exist_ok=True)
                (out / f"{name}.txt").write_text(text, errors="replace")
            except OSError as error:
                say(f"cannot write the finding to {out}: {error.strerror}")

    def doubts(self) -> list[str]:
        """The reasons why the hunt may have proved less than it seems to."""
        seeds_by_warning, texts = defaultdict(set), {}
        for trial in self.trials:
            for warning in trial.warnings:
                seeds_by_warning[warning.kind, warning.fault].add(trial.choices.seed)
                texts[warning.kind, warning.fault] = warning.text
        doubts = []
        for (kind, fault), seeds in seeds_by_warning.items():
            # A random fault need not fire in every run, and a failure may come before any traffic.
            is_everywhere = len(seeds) == len(self.trials)
            if kind == warnings.UNFIRED_FAULT and not (self.program.faults and is_everywhere):
                continue
            if kind != warnings.NO_TRAFFIC or is_everywhere or seeds - {each.choices.seed for each in self.failures}:
                doubts.append(f"{texts[kind, fault]} ({seed_list(list(seeds))})")
        if self.clash and warnings.NONDETERMINISM not in self.program.allowed:
            doubts.append(
                f"seed {self.clash.choices.seed} failed beside other runs but not alone ({_signature(self.clash)}), "
                "so the hunt went on with one job; give --jobs 1 to a program with a fixed port or file"
            )
        if self.unrepeated and warnings.NONDETERMINISM not in self.program.allowed:
            doubts.append(
                f"runs do not repeat: a second run differed for {seed_list(self.unrepeated)}; "
                "'srdlab run --deterministic --self-check' shows where"
            )
        return doubts


def main(arguments: Namespace) -> int:
    check_options(arguments)
    hunt, started = ProgramHunt(arguments), time.monotonic()
    hunt.search()
    seconds = time.monotonic() - started
    hunt.run_one_again()
    cases = hunt.cases()
    for case in cases:
        hunt.show(case, None if hunt.is_replay else Path(arguments.out))
    for remark in sorted({remark for trial in hunt.trials for remark in trial.remarks}):
        say(remark)
    doubts = hunt.doubts()
    for doubt in doubts:
        say(f"{'error' if arguments.strict else 'warning'}: {doubt}")
    trials, failed = hunt.trials, len(hunt.failures)
    decisions, switches = sum(each.decisions for each in trials), sum(len(each.switches) for each in trials)
    print(
        f"different runs: {len({each.digest for each in trials})}; fault decisions: {decisions}; switches: {switches}"
    )
    counts = f"{len(trials) - failed} passed, {failed} failed, {values.plural(len(cases), 'finding')}"
    print(f"{values.plural(len(trials), 'seed')} in {seconds:.1f} s: {counts}")
    return hunt.cut_short or (1 if cases else EXIT_FAILURE if doubts and arguments.strict else 0)
