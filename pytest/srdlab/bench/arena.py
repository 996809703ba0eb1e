"""Where contenders run, in interleaved rounds."""

import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from srdlab.bench.figures import Comparison, Row
from srdlab.lab import Lab
from srdlab.targets.testbed import HostLost
from srdlab.util.errors import SrdlabError, Unavailable, UsageError

Figures = Mapping[Any, float]  # what one trial found


@dataclass(frozen=True)
class Contender:
    name: str
    provider: str
    on_newer: bool = False  # the second libfabric
    env: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, object] = field(default_factory=dict)  # of its lab
    words: tuple[object, ...] = ()  # for its program

    @property
    def uses_card(self) -> bool:
        return self.provider in ("efa", "srd")

    def variant(self, what: str, *words: object, **options: object) -> Self:
        return replace(self, name=f"{self.name}, {what}", options=options, words=words)

    def with_env(self, env: Mapping[str, str]) -> Self:
        return replace(self, env={**self.env, **env})


THROUGH_LIBEFA = {"FI_EFA_USE_DATA_PATH_DIRECT": "0"}
SRD, EFA, TCP, SHM = (Contender(name, name) for name in ("srd", "efa", "tcp", "shm"))
NEWER = Contender("newer", "efa", on_newer=True)
NEWER_LIBEFA = Contender("newer-libefa", "efa", on_newer=True, env=THROUGH_LIBEFA)
CONTENDERS = {each.name: each for each in (SRD, EFA, NEWER, NEWER_LIBEFA, TCP, SHM)}


@dataclass
class Heat:
    """What some contenders' trials found, round by round."""

    trials: dict[str, list[Figures]] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)

    def row(self, key: Hashable, what: str, unit: str, *comparisons: Comparison, size: int | None = None) -> Row:
        samples = {name: [figures[key] for figures in rounds] for name, rounds in self.trials.items()}
        return Row(what, unit, samples, comparisons, size, self.absent)


@dataclass
class Arena:
    options: Mapping[str, object]  # of every lab
    env: Sequence[str] = ()
    newer_libfabric: str | None = None
    rounds: int | None = None  # instead of each measure's own number
    left_out: Collection[str] = ()
    failures: list[str] = field(default_factory=list)
    on_trial: Callable[[str], None] = lambda _: None

    @property
    def on_model(self) -> bool:
        return self.options["target"] == "model"

    def pins(self, apart: bool = True) -> list[list[str]]:
        """Prefixes for a server and a client. Hosts have their cores to themselves."""
        if not self.on_model:
            return [[], []]
        cores = sorted(os.sched_getaffinity(0))
        if apart and len(cores) < 2:
            raise Unavailable("needs two cores")
        return [["taskset", "-c", str(core)] for core in (cores[0], cores[-1 if apart else 0])]

    @contextmanager
    def lab(self, contender: Contender, nodes: int = 2) -> Iterator[Lab]:
        # The tap costs a system call for each send.
        options = {**self.options, "tap": False, "nodes": nodes, **contender.options}
        if contender.on_newer:
            options["libfabric"] = self.newer_libfabric
        with closing(Lab(**options, common_env=self.env, env=contender.env)) as lab:
            yield lab

    def _check_entry(self, contender: Contender) -> None:
        if contender.name.partition(",")[0] in self.left_out:
            raise Unavailable("is not among --contenders")
        if contender.on_newer and not self.newer_libfabric:
            raise Unavailable("needs --newer-libfabric")

    def heat(self, contenders: Sequence[Contender], trial: Callable[[Contender], Figures], rounds: int | None) -> Heat:
        """Without a number of rounds there is just one, as for a count. Who fails drops out, and the rest go on."""
        heat = Heat({contender.name: [] for contender in contenders})
        total = (self.rounds or rounds) if rounds else 1
        for number in range(total):
            # Nobody always runs in the wake of the same other.
            for contender in reversed(contenders) if number % 2 else contenders:
                if contender.name in heat.absent:
                    continue
                try:
                    self._check_entry(contender)
                    self.on_trial(f"round {number + 1} of {total}: {contender.name}")
                    heat.trials[contender.name].append(trial(contender))
                except (HostLost, UsageError):
                    raise
                except SrdlabError as error:
                    del heat.trials[contender.name]
                    heat.absent[contender.name] = str(error)
                    if not isinstance(error, Unavailable):
                        heat.absent[contender.name] = f"failed: {error}"
                        self.failures.append(contender.name)
        return heat
