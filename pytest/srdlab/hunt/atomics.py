"""Atomics on a shared target. Each adds its own power of 4, so a value tells which of them had been applied."""

from collections.abc import Iterator
from itertools import pairwise

from srdlab._control import lib
from srdlab.hunt.enums import Content, Kind
from srdlab.hunt.history import Finding, History
from srdlab.hunt.plan import Step
from srdlab.hunt.record import Event


class _Target:
    def __init__(self, history: History, sharers: list[Step]) -> None:
        self._history, self._sharers = history, sharers
        self._succeeded = [step for step in sharers if history.has_succeeded(step)]
        self._refuted = {
            step
            for step in self._succeeded
            if step.do == "swap" and history.completed[step].value != history.started[step].data
        }
        self.may_be_torn = any(map(self._may_tear, sharers))

    def _may_tear(self, swap: Step) -> bool:
        """libfabric's atomicity is by word. A swap of several RMA iovs that fails, or races, may change only some."""
        history = self._history
        if swap.do != "swap" or swap.far_pieces == 1 or swap not in history.started:
            return False
        if swap not in self._succeeded:
            return True
        earlier = self._applied_before(history.started[swap].position, is_final=False)
        rivals = (step for step in self._sharers if step.node != swap.node and step in history.started)
        return any(
            step not in earlier and history.started[step].position < history.completed[swap].position for step in rivals
        )

    def _applied_in(self, sight: Event) -> set[Step] | None:
        """The atomics that make up a value. None if it is no sum of atomics that may have been applied by then."""
        history, total = self._history, (sight.value - lib.HUNT_SHARED_START) % 2**64
        applied = {
            step: 4**number
            for number, step in enumerate(self._sharers)
            if total & 4**number and step not in self._refuted and step not in history.refused
            if step in history.started and history.started[step].position < sight.position
            if not history.is_for_nobody(step)
        }
        # A sight's value is that of the first word, to which the rules apply in any case.
        is_whole = sight.content == Content.INTACT or self.may_be_torn
        return set(applied) if is_whole and total == sum(applied.values()) else None

    def _applied_before(self, position: int, is_final: bool) -> set[Step]:
        history = self._history

        def is_applied(step: Step) -> bool:
            if step.do != "add" or step.delivery:
                return history.completed[step].position <= position
            return (is_final or history.due(step) <= position) and not history.may_be_lost(step)

        return set(filter(is_applied, self._succeeded)) - self._refuted

    def findings(self) -> Iterator[Finding]:
        history, first = self._history, self._sharers[0]
        sights = [history.completed[step] for step in self._succeeded if step in history.completed]
        sights += [event for event in history.events(Kind.TARGET_DATA) if event.step == first]
        states = []
        for sight in (each for each in sights if each.content != Content.UNCHECKED):
            step, applied, is_final = sight.step, self._applied_in(sight), sight.kind == Kind.TARGET_DATA
            assert step
            fetches = not is_final and step.do != "add"
            required = self._applied_before((history.started[step] if fetches else sight).position, is_final)
            if applied is None or not required <= applied or (fetches and step in applied):
                missing = ", ".join(map(str, sorted(required - (applied or required), key=hash)))
                detail = f"{step}: " + (f"it lacks {missing}" if missing else f"no atomics add up to {sight.value:#x}")
                what = "an atomic fetches the wrong values" if fetches else "an atomic leaves wrong data"
                yield history.finding(sight.node, what, detail, step.node if is_final else step.peer)
            else:
                states += [applied, *[applied | {step}] * (fetches and step not in self._refuted)]
        for earlier, later in pairwise(sorted(states, key=len)):
            if not earlier <= later:
                one, other = min(earlier - later, key=hash), min(later - earlier, key=hash)
                yield history.blame(one, "two atomics each come before the other", f"the other is {other}")


def judged_by_one_word(history: History) -> set[Step]:
    return {step for each in history.record.plan.sharers() if _Target(history, each).may_be_torn for step in each}


def findings(history: History) -> Iterator[Finding]:
    for sharers in history.record.plan.sharers():
        yield from _Target(history, sharers).findings()
