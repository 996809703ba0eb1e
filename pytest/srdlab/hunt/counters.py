"""Counters and error counters, against the CQ entries and the inject calls of their endpoint."""

import errno
from collections import Counter
from collections.abc import Iterator

from srdlab.hunt.enums import Kind, Phase
from srdlab.hunt.history import Finding, History
from srdlab.hunt.plan import Step
from srdlab.hunt.record import Event
from srdlab.libfabric.terms import Flag

COUNTER_OF = {"send": Flag.SEND, "recv": Flag.RECV, "write": Flag.WRITE, "add": Flag.WRITE} | dict.fromkeys(
    ("read", "fetch", "swap"), Flag.READ
)
SUCCESSES, ERRORS, BOTH = "successes", "errors", "both"


def _shares(step: Step, reading: Event, history: History) -> tuple[list[str], list[str]]:
    """The totals that must include an operation at that reading, and those that may."""
    is_resilient = history.is_resilient(step.node)
    if history.is_inject(step):
        totals = [SUCCESSES] * history.has_succeeded(step) + [ERRORS] * history.must_fail(step) + [BOTH]
        counted = history.counted.get(step)
        has_ended = counted.position < reading.since if counted else reading.phase == Phase.CLOSING
        is_due = has_ended and (counted or history.has_succeeded(step) or not history.need_not_end(step))
        return totals if is_due else [], [SUCCESSES, ERRORS, BOTH] if totals == [BOTH] else totals
    end = history.completed.get(step)
    if not end or end.position > reading.position or (step.multi and not end.error):
        return [], []
    totals = [ERRORS if end.error else SUCCESSES, BOTH]
    # libfabric does not say whether a peek or a cancelled receive counts.
    if step.only_looks or step.discard or end.error == errno.ENOMSG:
        return [], [] if is_resilient else totals
    is_optional = step.do == "recv" and end.error == errno.ECANCELED and not is_resilient
    return totals if end.position < reading.since and not is_optional else [], totals


def findings(history: History) -> Iterator[Finding]:
    for reading in history.events(Kind.COUNTER):
        node, name = reading.node, f"FI_{Flag(reading.flags).name}"
        steps = [
            step
            for step, start in history.started.items()
            if step.node == node and COUNTER_OF.get(step.do) == reading.flags
            if start.position < reading.since and start.generations[node] == reading.generations[node]
        ]
        shares = [_shares(step, reading, history) for step in steps]
        least, most = (Counter(total for share in shares for total in share[which]) for which in (0, 1))
        injects = [step for step in steps if history.is_inject(step) and step not in history.counted]
        for total, value, counter in (
            (SUCCESSES, reading.length, f"{name} counter"),
            (ERRORS, reading.data, f"{name} error counter"),
            (BOTH, reading.length + reading.data, f"sum of the {name} counter and its errors"),
        ):
            if least[total] <= value <= most[total]:
                continue
            expected = f"{least[total]}" + f" to {most[total]}" * (most[total] > least[total])
            detail = f"on node {node} it is {value}, and not {expected}"
            if injects and total != ERRORS and 0 < least[total] - value <= len(injects):
                yield history.blame(injects[0], f"the {name} counter misses an inject", detail)
            else:
                yield history.finding(node, f"the {counter} is wrong", detail)
