"""Making a failing plan as small and simple as it can be, while it still fails in the same way."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from srdlab.hunt.plan import ATOMICS, Plan, Step

MAX_ATTEMPTS = 600
# The fields of a step that can be reset to their defaults. The others say what the step is.
RESETTABLE = (
    *("pieces", "far_pieces", "registered", "delivery", "data", "inject", "more", "reckless", "ignore"),
    *("completion", "shared", "multi", "peek", "claim", "discard", "accel", "far_accel"),
)


def _without_steps(plan: Plan, length: int, start: int) -> Plan:
    return plan.with_steps(plan.steps[:start] + plan.steps[start + length :])


def _simpler_steps(step: Step) -> Iterator[Step]:
    yield from (replace(step, **{name: getattr(Step, name)}) for name in RESETTABLE)
    if step.do == "recv":
        yield replace(step, peer=None)
    elif step.size > 8:
        yield replace(step, size=8)
        if step.do not in ATOMICS:
            yield replace(step, size=int(float(f"{step.size:.0e}")), inject=False)
    kind, _, keys = step.spec.partition(":")
    for key in keys.split(","):
        if key.startswith(("what=", "p=", "after=", "both=", "delivered=")):
            yield replace(step, spec=f"{kind}:{','.join(each for each in keys.split(',') if each != key)}".rstrip(":"))


def _simpler_plans(plan: Plan) -> Iterator[Plan]:
    for name in ("device", "set", "tunables", "event_queue", "remote_copies"):
        yield replace(plan, **{name: getattr(Plan, name)})
    for tunable in plan.tunables:
        yield replace(plan, tunables=tuple(each for each in plan.tunables if each != tunable))
    if not any(2 in (step.node, step.peer) or "=2" in step.spec for step in plan.steps):
        yield replace(plan, nodes=min(plan.nodes, 2), device=",".join(plan.device.split(",")[:2]))
    yield plan.with_steps(step if step.is_peek else replace(step, tag=None, ignore=0) for step in plan.steps)
    for index, step in enumerate(plan.steps):
        for simpler in _simpler_steps(step):
            yield plan.with_steps((*plan.steps[:index], simpler, *plan.steps[index + 1 :]))


class _Shrinking:
    def __init__(self, plan: Plan, fails: Callable[[Plan], bool]) -> None:
        self.best, self._fails, self._tried = plan, fails, {plan}

    def attempt(self, plan: Plan) -> bool:
        if plan in self._tried or not plan.steps or len(self._tried) > MAX_ATTEMPTS:
            return False
        self._tried.add(plan)
        if fails := self._fails(plan):
            self.best = plan
        return fails

    def drop_steps(self) -> None:
        length = len(self.best.steps)
        while length := length // 2:
            start = 0
            while start < len(self.best.steps):
                start += 0 if self.attempt(_without_steps(self.best, length, start)) else length

    def simplify(self) -> None:
        """One pass over the candidates. A candidate that failed is skipped, even after the plan has changed."""
        skipped = 0
        while candidates := [plan for plan in _simpler_plans(self.best) if plan != self.best][skipped:]:
            skipped += not self.attempt(candidates[0])


def shrink(plan: Plan, fails: Callable[[Plan], bool]) -> Plan:
    shrinking, before = _Shrinking(plan, fails), None
    while shrinking.best != before:
        before = shrinking.best
        shrinking.drop_steps()
        shrinking.simplify()
    numbers = {step.id: number for number, step in enumerate(shrinking.best.steps, 1)}
    return shrinking.best.with_steps(
        replace(step, id=numbers[step.id], of=None if step.of is None else numbers[step.of])
        for step in shrinking.best.steps
    )
