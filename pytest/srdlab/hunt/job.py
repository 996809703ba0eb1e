"""What a hunt does with each seed or stored plan, in whichever process or on whichever host."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from srdlab.hunt import labels, reproducer, search
from srdlab.hunt import plan as plans
from srdlab.hunt.causes import CAUSES
from srdlab.hunt.gate import Comparison, Gate
from srdlab.hunt.history import Finding
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.search import Verdict
from srdlab.util.errors import Unavailable

Source = int | str  # a seed, or a stored plan's name or path


@dataclass(frozen=True)
class Outcome:
    source: Source
    verdict: Verdict  # on the source's own plan; but if a steered plan has a new failure, on that plan
    known: str | None = None
    comparison: Comparison = field(default_factory=Comparison)
    host: str | None = None


@dataclass(frozen=True)
class Job:
    choice: ProviderChoice
    base: ProviderChoice | None = None
    without: Sequence[str] = ()
    one_node: bool = False

    def run(self, source: Source) -> Outcome:
        if isinstance(source, int):
            verdict = search.try_seed(self.choice, self.without, source, self.one_node)
        else:
            stored = plans.load(source)
            verdict = search.try_plan(self.choice, replace(stored, one_node=stored.one_node or self.one_node))
        if not self.base:
            return Outcome(source, verdict, labels.known_bug(self.choice, verdict))
        comparison = Gate(self.choice, self.base).compare(verdict)
        verdict = comparison.new or verdict
        known = labels.known_bug(self.choice, verdict)
        if known and comparison.new and labels.has_bug(self.base, known):
            known = None  # the base has that bug too, and passes
        return Outcome(source, verdict, known, comparison)

    def run_known_bug(self, name: str) -> Outcome | None:
        """Shows whether a bug has come back. Its plan has nothing to steer to, and an old release may not play it."""
        assert self.base
        stored = replace(plans.load(name), one_node=self.one_node)
        try:
            verdict = labels.try_plan(self.choice, stored)
            if not verdict.finding:
                return Outcome(name, verdict)
            if old := labels.try_plan(self.base, stored).finding:
                known = name if CAUSES[name].can_give(verdict.finding) else None
                return Outcome(name, verdict, known, Comparison(old))
            return self.run(name)
        except Unavailable:
            return None

    def counts(self, outcome: Outcome) -> Finding | None:
        """The finding that fails the hunt."""
        return outcome.verdict.finding if outcome.comparison.new or not self.base else None

    def shrunk(self, verdict: Verdict) -> Verdict:
        return search.shrunk(self.choice, verdict, self.base)

    def replay(self, outcome: Outcome, *options: str) -> list[str]:
        """The command that gives the outcome again."""
        words = [*["--one-node"] * self.one_node, *options]
        if self.base and outcome.comparison.new and outcome.comparison.steered:
            words += ["--against", self.base.libfabric]
        if isinstance(outcome.source, str):
            return reproducer.command(self.choice, *words, "--plan", outcome.source)
        without = [f"--without={','.join(self.without)}"] * bool(self.without)
        return reproducer.command(self.choice, *words, *without, "--seed", outcome.source)
