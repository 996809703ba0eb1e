"""What sets off each known bug, written as the smallest edit that takes the trigger out of a plan.

An edit returns an equal plan if there is no trigger. It keeps all else, and the schedule too where it can, so that
a failure which has another cause survives the edit.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from srdlab.hunt.history import Finding
from srdlab.hunt.plan import ATOMICS, RMA, TRANSMITS, Plan, Step
from srdlab.spec.faults import Fault

Edit = Callable[[Plan], Plan]
Test = Callable[[Step], object]

ANYTHING = ""  # the symptoms of a bug that corrupts memory
CRASH = r"^SIG|^a spin|Sanitizer"
STALL = r"never ends|later traffic|hangs|for ever"
NO_EQ = r"^SIGABRT.*internal error"
EARLY_END = r"mr-destroyed|buffer-changed"


class Cause(NamedTuple):
    symptoms: str  # a regular expression, for a finding's `what` followed by its detail
    avoid: Edit

    def can_give(self, finding: Finding) -> bool:
        return bool(re.search(self.symptoms, f"{finding.what}\n{finding.detail}", re.DOTALL))


def _changed(plan: Plan, test: Test, **fields: Any) -> Plan:
    return plan.with_steps(replace(step, **fields) if test(step) else step for step in plan.steps)


def _change(test: Test, **fields: Any) -> Edit:
    return lambda plan: _changed(plan, test, **fields)


def _drop(test: Test) -> Edit:
    return lambda plan: plan.with_steps(step for step in plan.steps if not test(step))


def _drop_tunable(setting: str) -> Edit:
    return lambda plan: replace(plan, tunables=tuple(each for each in plan.tunables if not re.search(setting, each)))


def _fault(step: Step) -> str:
    return step.spec and Fault(step.spec).kind


def _no_directed_behind_wildcard(tagged: bool) -> Edit:
    def avoid(plan: Plan) -> Plan:
        receives = [step for step in plan.steps if step.do == "recv" and (step.tag is not None) == tagged]
        wildcards = [step for step in receives if step.peer is None]
        behind = {step for step in receives if any(each.node == step.node for each in wildcards)}
        return _changed(plan, behind.__contains__, peer=None)

    return avoid


def _no_cancel_of_directed(plan: Plan) -> Plan:
    """The last phase cancels every receive that is left, so a plan needs no cancel step for this."""
    return _changed(plan, lambda step: step.do == "recv" and step.tag is None, peer=None)


def _no_truncation(plan: Plan) -> Plan:
    def roomy(step: Step) -> Step:
        sizes = [each.size for each in plan.steps if step.do == "recv" and each.do == "send" and step.accepts(each)]
        return replace(step, size=max([step.size, *sizes]))

    return plan.with_steps(map(roomy, plan.steps))


def _no_batch(is_trigger: Callable[[Step, Step], bool]) -> Edit:
    """is_trigger is given an FI_MORE transmit and the node's next step."""

    def avoid(plan: Plan) -> Plan:
        following: dict[int, Step] = {}
        triggers = set()
        for step in reversed(plan.steps):
            after = following.get(step.node)
            if step.more and step.do in TRANSMITS and after and after.do in TRANSMITS and is_trigger(step, after):
                triggers.add(step)
            following[step.node] = step
        return _changed(plan, triggers.__contains__, more=False)

    return avoid


def _no_closing(is_trigger: Callable[[Step, Step], bool]) -> Edit:
    """is_trigger is given a close-mr step and the operation that loses its MR."""

    def avoid(plan: Plan) -> Plan:
        by_id: dict[int | None, Step] = {step.id: step for step in plan.steps}
        return _drop(lambda step: step.do == "close-mr" and is_trigger(step, by_id[step.of]))(plan)

    return avoid


def _where(test: Test, edit: Edit) -> Edit:
    """An edit for a trigger of two parts. The test looks for the part that the edit leaves."""
    return lambda plan: edit(plan) if any(map(test, plan.steps)) else plan


def _no_answer_after_receiving(plan: Plan) -> Plan:
    """A receiver sends a RECEIPT for FI_DELIVERY_COMPLETE, and an EOR for a message that it has read."""
    plan = _changed(plan, lambda step: step.do == "send", delivery=False)
    return _drop_tunable("INTER_MIN_READ_MESSAGE_SIZE")(plan)


def _no_arrival_of_failed(plan: Plan) -> Plan:
    return plan.with_steps(replace(step, spec=step.spec.replace(",delivered=1", "")) for step in plan.steps)


def _rma_for_atomics(plan: Plan) -> Plan:
    plan = _changed(plan, lambda step: step.do == "add", do="write", shared=False)
    return _changed(plan, lambda step: step.do in ATOMICS, do="read", shared=False)


def _longer_queue(plan: Plan) -> Plan:
    return replace(plan, set=tuple(each for each in plan.set if "max_sq_wr" not in each))


def _rdm_path(plan: Plan) -> Plan:
    return replace(plan, path="rdm")


_no_failing_packets = _drop(lambda step: step.fails_packets)
_no_closing_at_source = _no_closing(lambda step, operation: step.node == operation.node)

# By the names in known.py. The bugs that can look like anything come last.
CAUSES = {
    "read-without-mr": Cause("while registrations fail", _drop(lambda step: _fault(step) == "mr-exhausted")),
    "window-overflow": Cause("^SIGABRT", _drop_tunable("RECVWIN_SIZE")),
    "multi-recv-option": Cause("^SIGSEGV.*was in fi_setopt", _drop(lambda step: step.multi)),
    "one-sided-removal": Cause(f"{NO_EQ}|never received", _drop(lambda step: step.do == "forget")),
    "unreadable-source": Cause(
        rf"^a write never ends|bad-key|{NO_EQ}: \(7\)", _change(lambda step: step.do == "write", registered=False)
    ),
    "handshake-to-the-dead": Cause(NO_EQ, _no_failing_packets),
    "answer-to-the-dead": Cause(NO_EQ, _no_failing_packets),
    "receipt-to-the-dead": Cause(
        "^a receive ends twice", _where(lambda step: step.fails_packets, _no_answer_after_receiving)
    ),
    "cts-after-failure": Cause(f"^a (send|write|receive) ends twice|{CRASH}", _no_arrival_of_failed),
    "errors-of-one-send": Cause("ends twice", _no_failing_packets),
    "writedata-mismatch": Cause("^a write .* with EOPNOTSUPP", _drop_tunable("USE_UNSOLICITED_WRITE_RECV")),
    "queue-full-in-a-write": Cause(f"ends twice|{CRASH}", _where(lambda step: step.do in RMA, _longer_queue)),
    "batch-closed-by-a-read": Cause(STALL, _no_batch(lambda step, after: step.do == "send" and after.do != "send")),
    "stale-fi-more": Cause(STALL, _no_batch(lambda step, after: True)),
    "write-around-a-batch": Cause("^a (spin|deadlock)", _no_batch(lambda step, after: True)),
    "read-of-three-pieces": Cause(
        "^SIGABRT in efa_rdm_ope_post_.*iov_limit", _change(lambda step: True, pieces=1, far_pieces=1)
    ),
    "removal-without-cache": Cause("^a deadlock in fi_av_remove", _drop(lambda step: step.reckless)),
    "inject-write-uncounted": Cause("FI_WRITE counter", _change(lambda step: step.do == "write", completion=True)),
    "atomic-error-uncounted": Cause("FI_(READ|WRITE) (error counter|counter and its errors)", _rma_for_atomics),
    "inject-of-two-pieces": Cause(
        f"{CRASH}|^a write (leaves wrong data|ends without its data)|told of a write too early",
        _change(lambda step: step.do == "write" and step.pieces + step.far_pieces > 2, inject=False),
    ),
    "peek-without-source": Cause(
        "^a peek reports the wrong source", _change(lambda step: step.is_peek, peek=False, claim=False, discard=False)
    ),
    "discarded-send": Cause(
        "^a send never ends", _change(lambda step: step.discard, peek=True, claim=False, discard=False)
    ),
    "long-error-text": Cause("beyond err_data", _rdm_path),
    "read-with-one-credit": Cause(f"^a read ({STALL})", _drop_tunable("TX_MIN_CREDITS=1$")),
    "truncated-read": Cause(f"^a truncated send ({STALL})", _no_truncation),
    "receipt-before-completion": Cause(EARLY_END, _change(lambda step: True, delivery=False)),
    "error-before-completion": Cause(EARLY_END, _no_failing_packets),
    "result-after-failure": Cause(r"after it was given back.*\((fetch|swap) on", _no_failing_packets),
    "source-mr-closed": Cause(STALL, _no_closing_at_source),
    "descriptor-after-close": Cause(CRASH, _no_closing_at_source),
    "write-to-a-closed-mr": Cause(
        f"{CRASH}|^a write never ends", _no_closing(lambda step, operation: step.node != operation.node)
    ),
    "removal-under-rdma": Cause(CRASH, _drop(lambda step: step.reckless)),
    "directed-behind-wildcard-tag": Cause(ANYTHING, _no_directed_behind_wildcard(tagged=True)),
    "cancel-directed": Cause(f"({CRASH}).*was in fi_cancel", _no_cancel_of_directed),
    "directed-behind-wildcard": Cause(ANYTHING, _no_directed_behind_wildcard(tagged=False)),
}
