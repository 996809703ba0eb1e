"""Runs the contenders' trials, in interleaved rounds."""

import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from srdlab.bench.figures import Comparison, Row
from srdlab.lab import Lab
from srdlab.targets import factory
from srdlab.targets.testbed import HostLost
from srdlab.util.errors import SrdlabError, Unavailable, UsageError

Figures = Mapping[Any, float]  # what one trial measured, by name or by message size


@dataclass(frozen=True)
class Contender:
    """A provider in one configuration."""

    name: str
    provider: str
    on_newer: bool = False  # loads the build of --newer-libfabric
    env: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, object] = field(default_factory=dict)  # for its Lab
    args: tuple[object, ...] = ()  # for the program that it runs
    within_node: bool = False  # both ends are on one node, and share memory

    @property
    def uses_card(self) -> bool:
        return self.provider in ("efa", "srd") and not self.within_node

    def variant(self, what: str, *args: object, **options: object) -> Self:
        return replace(self, name=f"{self.name}, {what}", options=options, args=args)

    def with_env(self, env: Mapping[str, str]) -> Self:
        return replace(self, env={**self.env, **env})


THROUGH_LIBEFA = {"FI_EFA_USE_DATA_PATH_DIRECT": "0", "FI_SRD_USE_DATA_PATH_DIRECT": "0"}
SRD, EFA, TCP = (Contender(name, name) for name in ("srd", "efa", "tcp"))
SHM = Contender("shm", "shm", within_node=True)
SRD_RINGS = Contender("srd-rings", "srd", on_newer=True)
NEWER = Contender("newer", "efa", on_newer=True)
NEWER_LIBEFA = Contender("newer-libefa", "efa", on_newer=True, env=THROUGH_LIBEFA)
BASELINE = Contender("baseline", "efa")  # on the model of --baseline
CONTENDERS = {each.name: each for each in (SRD, SRD_RINGS, EFA, NEWER, NEWER_LIBEFA, BASELINE, TCP, SHM)}


@dataclass
class Results:
    """The figures of each contender, round by round."""

    trials: dict[str, list[Figures]] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # why each other contender has no figures

    def row(self, key: Hashable, what: str, unit: str, *comparisons: Comparison, size: int | None = None) -> Row:
        samples = {name: [figures[key] for figures in rounds] for name, rounds in self.trials.items()}
        return Row(what, unit, samples, comparisons, size, self.absent)


@dataclass
class Runner:
    options: Mapping[str, object]  # for every Lab
    env: Sequence[str] = ()
    newer_libfabric: str | None = None
    baseline: str | None = None  # another release's srdlab command
    rounds: int | None = None  # instead of each measure's own number
    excluded: Collection[str] = ()
    unavailable: dict[str, str] = field(default_factory=dict)  # why, by contender
    failures: list[str] = field(default_factory=list)
    on_trial: Callable[[str], None] = lambda _: None

    @property
    def on_model(self) -> bool:
        return factory.target_of(self.options).meets("model")

    def taskset_prefixes(self, separate_cores: bool = True) -> list[list[str]]:
        """Command prefixes that pin a server and a client. On hardware each has a host to itself, and is not pinned."""
        if not self.on_model:
            return [[], []]
        cores = sorted(os.sched_getaffinity(0))
        if separate_cores and len(cores) < 2:
            raise Unavailable("needs two cores")
        return [["taskset", "-c", str(core)] for core in (cores[0], cores[-1 if separate_cores else 0])]

    @contextmanager
    def lab(self, contender: Contender, nodes: int = 2) -> Iterator[Lab]:
        # The tap costs a system call for each send.
        options = {**self.options, "tap": False, "nodes": nodes, **contender.options}
        if contender.on_newer:
            options["libfabric"] = self.newer_libfabric
        with closing(Lab(**options, common_env=self.env, env=contender.env)) as lab:
            yield lab

    def _check_available(self, contender: Contender) -> None:
        name = contender.name.partition(",")[0]
        if name in self.excluded:
            raise Unavailable("is not among --contenders")
        if contender.on_newer and not self.newer_libfabric:
            raise Unavailable("needs --newer-libfabric")
        if name == BASELINE.name and not self.baseline:
            raise Unavailable("needs --baseline")
        if name in self.unavailable:
            raise Unavailable(self.unavailable[name])

    def run(
        self, contenders: Sequence[Contender], trial: Callable[[Contender], Figures], rounds: int | None
    ) -> Results:
        """Runs a trial of each contender in each round. A contender that fails drops out, and the others go on.

        `rounds` is None for an exact count, which is taken once whatever --rounds says.
        """
        results = Results({contender.name: [] for contender in contenders})
        total = (self.rounds or rounds) if rounds else 1
        for number in range(total):
            # Reverse every other round, so that no contender always follows the same one.
            for contender in reversed(contenders) if number % 2 else contenders:
                if contender.name in results.absent:
                    continue
                try:
                    self._check_available(contender)
                    self.on_trial(f"round {number + 1} of {total}: {contender.name}")
                    results.trials[contender.name].append(trial(contender))
                except (HostLost, UsageError):
                    raise
                except SrdlabError as error:
                    del results.trials[contender.name]
                    results.absent[contender.name] = str(error)
                    if not isinstance(error, Unavailable):
                        results.absent[contender.name] = f"failed: {error}"
                        self.failures.append(contender.name)
        return results
