"""Whether a failure is new: comparing a build with its base on one plan, and steering past the base's own bugs.

If the base passes a plan that the build fails, other schedules and stack addresses are tried on both, since a harmless
change can move one of the base's races, or its uninitialised reads, to another seed. The failure is new if the base
passes them all.

If the base fails too, the gate steers: it takes the base's known trigger, or else the steps that the base's finding
names, out of the plan, and compares again, up to four times. A seed is thus never excused because another seed gives
its signature on the base. A known bug that corrupts memory shows in one build and not in the next, so the gate steers
past it whenever the base has it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from srdlab.hunt.causes import ANYTHING, CAUSES
from srdlab.hunt.history import Finding
from srdlab.hunt.labels import has_bug, known_bug, try_plan
from srdlab.hunt.plan import Plan, Step
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.runner import play
from srdlab.hunt.search import Verdict
from srdlab.util.errors import Unavailable

MAX_PLANS = 5  # for one seed: its own, and those that steering makes of it
# A harmless change can shift the schedule, and so move a race of the base's to other seeds. A failure is new once it
# has come again under REPEATS other schedules, with none of them failing on the base.
REPEATS, MAX_SCHEDULES = 6, 30
STACK_ALIGNMENT = 16
_PROBE = Plan(device="p5", steps=(Step(1, 0, "send", peer=1, size=8),))


def _with_stack_moved(choice: ProviderChoice, steps: int) -> ProviderChoice:
    """What an uninitialised variable holds depends on the environment's size, and so on the length of a prefix."""
    return replace(choice, env=(*choice.env, f"PADDING={'x' * STACK_ALIGNMENT * steps}"))


class Comparison(NamedTuple):
    base: Finding | None = None  # how the base fails the seed's own plan, if it does
    new: Verdict | None = None  # a failure that the base does not have, perhaps of a steered plan
    steered: bool = False  # whether a steered plan gave the answer, which is then `new` or a pass


class Gate(NamedTuple):
    choice: ProviderChoice
    base: ProviderChoice

    def check_endpoints(self) -> None:
        """Seeds do without an endpoint that a build lacks, so they would not show that the build has lost one."""
        for plan in (_PROBE, replace(_PROBE, path="direct")):
            try:
                play(plan, self.base)
            except Unavailable as error:
                if plan is _PROBE:
                    raise Unavailable(f"the base: {error}") from None
                continue
            try:
                play(plan, self.choice)
            except Unavailable as error:
                raise Unavailable(f"{error}, and the base does") from None

    def compare(self, first: Verdict) -> Comparison:
        if not first.finding:
            return Comparison()
        verdict, base = first, try_plan(self.base, first.plan).finding
        for _ in range(MAX_PLANS):
            if not verdict.finding:
                return Comparison(base, None, steered=True)
            old = self._as_old_failure(verdict)
            if not old:
                return Comparison(base, verdict, steered=verdict is not first)
            plan = next((each for each in self._detours(verdict, *old) if each != verdict.plan and each.steps), None)
            if not plan:
                break
            verdict = try_plan(self.choice, plan)
        return Comparison(base)

    def _as_old_failure(self, verdict: Verdict) -> tuple[Verdict, str | None] | None:
        """A failure of the same steps that a bug of the base's explains, and that bug's name if it is known."""
        if (theirs := try_plan(self.base, verdict.plan)).finding:
            return theirs, known_bug(self.base, theirs)
        name = known_bug(self.choice, verdict)
        shared = (verdict, name) if name and has_bug(self.base, name) else None
        if name and shared and CAUSES[name].symptoms == ANYTHING:
            return shared  # whether corrupt memory shows depends on a build's layout
        repeats = 0
        for number in range(1, MAX_SCHEDULES + 1):
            plan = replace(verdict.plan, seed=verdict.plan.seed ^ number << 32)
            if (theirs := try_plan(_with_stack_moved(self.base, number), plan)).finding:
                return theirs, known_bug(self.base, theirs)
            repeats += try_plan(_with_stack_moved(self.choice, number), plan).fails_like(verdict)
            if repeats == REPEATS:
                return None
        return shared

    def _detours(self, verdict: Verdict, old: Verdict, name: str | None) -> Iterator[Plan]:
        """Plans that may get past the old failure, the least changed first."""
        assert old.finding
        plan = verdict.plan
        if name:
            yield CAUSES[name].avoid(plan)
        yield plan.with_steps(step for step in plan.steps if str(step) not in old.finding.detail)
        if not old.fails_like(verdict):
            middle = len(plan.steps) // 2
            halves = plan.with_steps(plan.steps[:middle]), plan.with_steps(plan.steps[middle:])
            yield from (half for half in halves if half.steps and try_plan(self.choice, half).fails_like(verdict))
