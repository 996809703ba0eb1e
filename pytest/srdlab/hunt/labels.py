"""Naming the known bug behind a finding by its cause, since one bug has many signatures and many bugs share one.

A seed gets a bug's name if the build fails the bug's own plan, the bug can give that kind of finding, and the finding
is gone when the seed is played again without the bug's trigger.
"""

from dataclasses import replace
from functools import cache, lru_cache

from srdlab._control import lib
from srdlab.hunt import plan as plans
from srdlab.hunt import search
from srdlab.hunt.causes import CAUSES
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.search import Verdict

PROVIDER = "efa"  # whose bugs are known
# The gate goes on with the edited plans that labelling has just played.
try_plan = lru_cache(maxsize=32)(search.try_adapted)


@cache
def has_bug(choice: ProviderChoice, name: str) -> bool:
    """Plays the bug's own plan, which needs no list of releases, and is right for any build."""
    nodes = zip(choice.providers(lib.HUNT_MAX_NODES), choice.prefixes(lib.HUNT_MAX_NODES), strict=True)
    for prefix in {prefix for provider, prefix in nodes if provider == PROVIDER}:
        alone = replace(choice, provider=PROVIDER, libfabric=str(prefix or ""), resilient=False)
        finding = try_plan(alone, plans.load(name)).finding
        if finding and CAUSES[name].can_give(finding):
            return True
    return False


def known_bug(choice: ProviderChoice, verdict: Verdict) -> str | None:
    """A bug that the build has, that can give the finding, and without whose trigger the finding is gone.

    The edits add up, since a plan may set off two bugs that look alike.
    """
    plan, finding = verdict.plan, verdict.finding
    if not finding or finding.provider.removesuffix("-direct") != PROVIDER:
        return None
    for name, cause in CAUSES.items():
        if cause.can_give(finding) and (edited := cause.avoid(plan)) != plan and has_bug(choice, name):
            if not try_plan(choice, edited).fails_like(verdict):
                return name
            plan = edited
    return None
