"""What `srdlab hunt` prints at its end."""

import shlex
from collections import Counter
from pathlib import Path

from srdlab.hunt import known, reproducer
from srdlab.hunt.job import Job, Outcome
from srdlab.hunt.results import Results, grouped
from srdlab.hunt.search import Verdict
from srdlab.util import values
from srdlab.util.errors import say

SEEDS_SHOWN = 8


def seed_list(seeds: list[int]) -> str:
    shown = ", ".join(map(str, sorted(seeds)[:SEEDS_SHOWN])) + ", ..." * (len(seeds) > SEEDS_SHOWN)
    return f"{values.plural(len(seeds), 'seed')}: {shown}"


def _sources(group: list[Outcome]) -> str:
    seeds = [each.source for each in group if isinstance(each.source, int)]
    plans = [f"the plan {each.source}" for each in group if isinstance(each.source, str)]
    return "; ".join([*[seed_list(seeds)] * bool(seeds), *plans])


def _signature(verdict: Verdict) -> str:
    assert verdict.finding
    return verdict.finding.signature


def finding(job: Job, case: Outcome, group: list[Outcome], out: Path | None) -> None:
    """Prints a group's smallest case. With a folder, also writes its reproducers there."""
    verdict = case.verdict
    assert verdict.finding
    print(f"FINDING  {verdict.finding.signature}")
    if case.known:
        fixed_in = known.BUGS[case.known].fixed_in
        print(f"    the known bug {case.known}" + f", which libfabric {fixed_in} has fixed" * bool(fixed_in))
        for signature, count in Counter(_signature(each.verdict) for each in group).most_common():
            if signature != verdict.finding.signature:
                print(f"    also as {signature} ({count})")
    if out:
        print(f"    {_sources(group)}")
    print(reproducer.explain(verdict.finding, verdict.plan, job.choice))
    if out:
        ways = {"whole seed:": shlex.join(job.replay(case))} if isinstance(case.source, int) else {}
        try:
            plan_file, test_file = reproducer.write(out, verdict.finding, verdict.plan, job.choice)
            replay = shlex.join(reproducer.command(job.choice, "--plan", plan_file))
            ways = {"replay:": replay, **ways, "as a test:": str(test_file)}
        except OSError as error:
            say(f"cannot write the reproducer to {out}: {error.strerror}")
        print("", *(f"    {label:12}{way}" for label, way in ways.items()), sep="\n")
    print(flush=True)


def summary(results: Results, findings: int, seconds: float) -> None:
    old = results.old_failures
    if old_seeds := [each for each in old if isinstance(each.source, int)]:
        steered = sum(each.comparison.steered for each in old_seeds)
        print(f"the base's bugs fail {values.plural(len(old_seeds), 'seed')}; steered past them, {steered} passed")
        for group in grouped(old_seeds):
            print(f"    {group[0].known or _signature(group[0].verdict)}: {_sources(group)}")
    print(results.coverage)

    counts = {"seed": len(results.seeds), "plan": len(results.plans)}
    tried = " and ".join(values.plural(count, noun) for noun, count in counts.items() if count) or "0 seeds"
    failed, labelled = len(results.failures), sum(bool(each.known) for each in results.failures)
    parts = [f"{sum(counts.values()) - failed - len(old)} passed"]
    if results.job.base:
        parts += [f"{len(old)} failed by the base's bugs", f"{failed} failed only here"]
    else:
        parts += [f"{failed} failed" + f" ({labelled} by known bugs)" * bool(labelled)]
    print(f"{tried} in {seconds:.1f} s: {', '.join(parts)}, {values.plural(findings, 'finding')}")
