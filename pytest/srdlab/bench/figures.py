"""Samples, and the arithmetic that sets them against goals."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean, median
from typing import Self

RATES = ("M/s", "MB/s")  # the units in which more is better


@dataclass(frozen=True)
class Stats:
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        return cls(median(samples), min(samples), max(samples))


@dataclass(frozen=True)
class Comparison:
    """The ratio of the subject to its best rival or, without rivals, the subject's own value. A goal is optional."""

    subject: str
    rivals: tuple[str, ...] = ()
    at_most: float | None = None
    at_least: float | None = None
    beyond_noise: bool = False  # the goal is missed only if every round misses it

    def is_met_by(self, value: float) -> bool | None:
        if self.at_most is not None:
            return value <= self.at_most
        return None if self.at_least is None else value >= self.at_least


@dataclass(frozen=True)
class Verdict:
    comparison: Comparison
    lacking: tuple[str, ...]  # the comparison's contenders that have no samples
    rival: str | None = None  # the rival with the best median
    value: Stats | None = None  # None if there are no samples to compare

    @property
    def met(self) -> bool | None:
        if not self.value:
            return None
        if self.comparison.beyond_noise:
            return self.comparison.is_met_by(self.value.least) or self.comparison.is_met_by(self.value.most)
        return self.comparison.is_met_by(self.value.median)

    @property
    def word(self) -> str:
        return {True: "met", False: "missed", None: "no goal"}[self.met] if self.value else "skipped"


@dataclass(frozen=True)
class Row:
    """One quantity, for several contenders. Samples with the same index are of the same round."""

    what: str
    unit: str
    samples: dict[str, list[float]]
    comparisons: Sequence[Comparison] = ()
    size: int | None = None  # of the messages, in a sweep
    absent: dict[str, str] = field(default_factory=dict)  # why each other contender has no samples

    def judge(self, comparison: Comparison) -> Verdict:
        """A ratio is taken within each round, so that a slow spell of the machine affects both of its terms."""
        lacking = tuple(name for name in (comparison.subject, *comparison.rivals) if name not in self.samples)
        rivals = [name for name in comparison.rivals if name not in lacking]
        if comparison.subject in lacking or (comparison.rivals and not rivals):
            return Verdict(comparison, lacking)
        own = self.samples[comparison.subject]
        if not rivals:
            return Verdict(comparison, lacking, None, Stats.of(own))
        best = (max if self.unit in RATES else min)(rivals, key=lambda name: median(self.samples[name]))
        ratios = [ours / theirs for ours, theirs in zip(own, self.samples[best], strict=True) if theirs > 0]
        return Verdict(comparison, lacking, best, Stats.of(ratios) if ratios else None)

    @property
    def verdicts(self) -> list[Verdict]:
        return [self.judge(comparison) for comparison in self.comparisons]


def mean_of(sweep: Sequence[Row], comparison: Comparison) -> Row:
    """The geometric mean over a sweep's sizes, round by round."""
    samples = {
        name: [geometric_mean(sizes) for sizes in zip(*(row.samples[name] for row in sweep), strict=True)]
        for name in sweep[0].samples
    }
    return Row(f"geometric mean of {len(sweep)} sizes", sweep[0].unit, samples, [comparison], absent=sweep[0].absent)
