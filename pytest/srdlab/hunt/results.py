"""The outcomes of a hunt so far, and their record as JSON.

The file is replaced at each new kind of finding and about once a second, so it outlasts even SIGKILL.

- `version`: 1.
- `complete`: false while the hunt runs, and if it was cut short.
- `seeds[]`: the `seed`; its `signature`, or null for a pass; `known`, a known bug's name or null; and `replay`, the
  command that plays the seed again, as a list of words.
- `plans[]`: the same for stored plans, with `plan` in place of `seed`.

With `--against`, a seed also has `new`, which says whether its failure is new, and `base`, the base's signature if both
builds fail. With `--hosts` it has the `host` that it ran on. In a hunt of a program it has its `digest` and `warnings`,
and `known` is null.
"""

from collections import defaultdict
from collections.abc import Iterable

from srdlab.hunt.coverage import Coverage
from srdlab.hunt.job import Job, Outcome
from srdlab.util.errors import SrdlabError

FORMAT_VERSION = 1
TOO_MANY_HIDDEN = 10  # fewer seeds may all fail on a sound base by chance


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

    def check_compared(self) -> None:
        """A base that fails everything would let any build pass."""
        hidden = [each for each in self.old_failures if isinstance(each.source, int) and not each.comparison.steered]
        if len(hidden) == len(self.seeds) >= TOO_MANY_HIDDEN:
            raise SrdlabError("the base fails every seed, so the hunt has shown nothing about the build")

    def as_json(self, complete: bool) -> dict[str, object]:
        return {
            "version": FORMAT_VERSION,
            "complete": complete,
            "seeds": [self.seeds[seed] for seed in sorted(self.seeds)],
            "plans": list(self.plans.values()),
        }
