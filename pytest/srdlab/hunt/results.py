"""The outcomes of a hunt so far, and their record as JSON."""

from collections import defaultdict
from collections.abc import Iterable

from srdlab.hunt.coverage import Coverage
from srdlab.hunt.job import Job, Outcome

FORMAT_VERSION = 1


def grouped(failures: Iterable[Outcome]) -> list[list[Outcome]]:
    """By known bug, or else by signature. The largest group comes first."""
    groups = defaultdict(list)
    for outcome in failures:
        assert outcome.verdict.finding
        groups[outcome.known or outcome.verdict.finding.signature].append(outcome)
    return sorted(groups.values(), key=len, reverse=True)


class Results:
    def __init__(self, job: Job) -> None:
        self.job, self.coverage = job, Coverage()
        self.failures: list[Outcome] = []  # that fail the hunt
        self.old_failures: list[Outcome] = []  # that a bug of the base explains
        self.last: Outcome | None = None
        self.seeds: dict[int, dict[str, object]] = {}
        self.plans: dict[str, dict[str, object]] = {}

    def add(self, outcome: Outcome) -> None:
        self.last = outcome
        self.coverage.add(outcome.verdict.coverage)
        finding, comparison = outcome.verdict.finding, outcome.comparison
        if finding:
            (self.failures if self.job.counts(outcome) else self.old_failures).append(outcome)
        entry: dict[str, object] = {
            "signature": finding and finding.signature,
            "known": outcome.known,
            "replay": self.job.replay(outcome, "--no-shrink"),
        }
        if self.job.base:
            entry |= {"new": bool(comparison.new), "base": comparison.base and comparison.base.signature}
        if outcome.host:
            entry["host"] = outcome.host
        if isinstance(outcome.source, int):
            self.seeds[outcome.source] = {"seed": outcome.source, **entry}
        else:
            self.plans[outcome.source] = {"plan": outcome.source, **entry}

    def as_json(self, complete: bool) -> dict[str, object]:
        return {
            "version": FORMAT_VERSION,
            "complete": complete,
            "seeds": [self.seeds[seed] for seed in sorted(self.seeds)],
            "plans": list(self.plans.values()),
        }
