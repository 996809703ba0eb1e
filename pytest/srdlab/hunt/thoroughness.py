"""How much of a run the checker could judge in full, and how much a disruption has excused."""

from collections import Counter

from srdlab.hunt import atomics
from srdlab.hunt.enums import Kind
from srdlab.hunt.history import History
from srdlab.hunt.matching import Matching
from srdlab.hunt.plan import OPERATIONS, Step
from srdlab.hunt.record import ETRUNC, Record

CLASSES = CHECKED, EXCUSED, BROKEN_OFF, UNDEFINED = "checked", "excused", "broken off", "undefined"


def _is_checked(step: Step, history: History, matching: Matching) -> bool:
    """For an operation that has run its course: whether every rule applies to it, with no excuse at hand."""
    if step.do == "send":
        return not matching.may_be_lost(step) and (step not in matching.taken_by or matching.is_ordered(step))
    if step.do == "recv":
        if step in matching.got:
            return matching.is_ordered(matching.got[step])
        return step.multi or step.only_looks or history.completed[step].error not in (0, ETRUNC)
    if step.shared and step in atomics.judged_by_one_word(history):
        return False
    if step.do not in ("write", "add") or (step.delivery and not step.data):
        return True
    is_seen = any(event.node == step.peer for event in history.events(Kind.TARGET_DATA))
    return is_seen and not history.may_be_lost(step)


def _is_checked_though_broken_off(step: Step, history: History, matching: Matching) -> bool:
    """For an operation that has failed or was cut off: whether the rules still say what becomes of its data."""
    if step.do == "recv":
        return not history.may_fail(step) and all(map(history.must_fail, matching.may_have_met(step)))
    return history.must_fail(step) or (
        step.do == "send" and history.is_delivered(step) and _is_checked(step, history, matching)
    )


def _class_of(step: Step, history: History, matching: Matching) -> str:
    if history.is_reckless:
        return UNDEFINED
    if not history.has_succeeded(step) and not history.ends_as_asked(step):
        return CHECKED if _is_checked_though_broken_off(step, history, matching) else BROKEN_OFF
    return CHECKED if _is_checked(step, history, matching) else EXCUSED


def operations(record: Record) -> Counter[str]:
    """The plan's own operations, by class."""
    history = History(record)
    matching = Matching(history)
    posted = [step for step in record.plan.steps if step.do in OPERATIONS and step in history.started]
    return Counter(_class_of(step, history, matching) for step in posted)
