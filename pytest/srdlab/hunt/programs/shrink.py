"""Leaving fault decisions and switches out of a failing run, while it still fails in the same way.

To leave out the later ones changes nothing before them, so a bisection finds the last that matters. To leave out an
earlier one moves all that follows, and succeeds only if the failure does not depend on that.
"""

from collections.abc import Callable
from dataclasses import replace

from srdlab.hunt.programs.trial import Choices, Firing, Trial
from srdlab.spec.faults import Fault

MAX_ATTEMPTS = 60


def _with_keys(spec: str, **keys: int) -> str:
    kind, _, rest = spec.partition(":")
    kept = [each for each in rest.split(",") if each and each.partition("=")[0] not in keys]
    return Fault(f"{kind}:{','.join(kept)}", **keys).spec


def _only(spec: str, firings: list[Firing]) -> str:
    """The rule for no more than those firings. Its triggers count on each node, so on several it may keep others."""
    nodes = [each.node for each in firings]
    every = next((int(each[6:]) for each in spec.partition(":")[2].split(",") if each.startswith("every=")), 1)
    keys = {"node": nodes[0]} if len(set(nodes)) == 1 and "both=" not in spec else {}
    keys["after"] = min(each.match for each in firings) - every
    return _with_keys(spec, **keys, count=max(map(nodes.count, nodes)))


class _Shrinking:
    def __init__(self, trial: Trial, play: Callable[[Choices], Trial]) -> None:
        self.best, self._play, self._results = trial, play, {trial.choices: True}

    def attempt(self, choices: Choices) -> bool:
        if choices not in self._results and len(self._results) <= MAX_ATTEMPTS:
            trial = self._play(choices)
            self._results[choices] = trial.fails_like(self.best)
            if self._results[choices]:
                self.best = trial
        return self._results.get(choices, False)

    def _narrow(self, count: int, keeping: Callable[[int, int], Choices]) -> None:
        """keeping(start, end) keeps that slice of `count` things, and no others."""
        low, end = 1, count
        while low < end:
            middle = (low + end) // 2
            low, end = (low, middle) if self.attempt(keeping(0, middle)) else (middle + 1, end)
        length = 1
        while length < end and not self.attempt(keeping(end - length, end)):
            length *= 2

    def drop_whole(self) -> None:
        self.attempt(replace(self.best.choices, switches="none"))
        if self.attempt(replace(self.best.choices, faults=())):
            return
        for spec in reversed(self.best.choices.faults):
            self.attempt(replace(self.best.choices, faults=tuple(f for f in self.best.choices.faults if f != spec)))

    def narrow_rule(self, index: int) -> None:
        choices = self.best.choices
        before, spec, after = choices.faults[:index], choices.faults[index], choices.faults[index + 1 :]
        firings = [each for each in self.best.firings if each.spec == spec]

        def keeping(kept: list[Firing]) -> Choices:
            return replace(choices, faults=(*before, _only(spec, kept), *after))

        by_node = [[each for each in firings if each.node == node] for node in sorted({each.node for each in firings})]
        firings = next((each for each in by_node if self.attempt(keeping(each))), firings)
        self._narrow(len(firings), lambda start, end: keeping(firings[start:end]))

    def narrow_switches(self) -> None:
        choices, made = self.best.choices, self.best.switches
        self._narrow(len(made), lambda start, end: replace(choices, switches=f"{made[start]}..{made[end - 1]}"))


def shrink(trial: Trial, play: Callable[[Choices], Trial]) -> Trial:
    shrinking = _Shrinking(trial, play)
    shrinking.drop_whole()
    for index in range(len(shrinking.best.choices.faults)):
        shrinking.narrow_rule(index)
    shrinking.attempt(replace(shrinking.best.choices, switches="none"))
    shrinking.narrow_switches()
    return shrinking.best
