"""Judging a record by libfabric's rules. The checker sees the drivers' events, and no provider's internals.

A disruption excuses only operations between the nodes concerned, and none that was over before it began. An operation
is over when it has completed, and its target has polled for long enough to have the data.

By libfabric's rules, from the disruption on, a transmit or receive may fail or never end, and a send or write may
succeed and not arrive. Order and source may be lost after a reopened endpoint or a removed address. Counters may count
peeks and cancelled receives. The resilient rules are stricter:

- Every operation ends.
- A transmit may fail if it is in flight when the card fails a work request, or if its endpoint or its peer's is gone. A
  read or write may also fail if the target has removed the initiator's address.
- A transmit must fail if the card fails a packet with its data. It must also fail, and have no effect, if its peer's
  endpoint was gone when it was posted.
- A receive may fail along with a message that may fail, one receive for each message.
- A send or write may succeed and not arrive in three cases: the target's endpoint is gone; a receive fails in its
  place, unless it arrived in one packet; or it is a write of over 4 KiB, and the target's card fails a work request.
- A message whose send fails or is cut off must still be received if the card has delivered all of its bytes and its
  sender cannot have withdrawn it. A sender can withdraw it after a device error, or by closing while the message lacks
  its receipt or is ahead of an earlier one.
- Order is never lost, and the source only while the sender is not in the AV.
- Counters count no peek, and count a cancelled receive as an error.

What the card has delivered or failed is read from the run's trace, where a payload is known by its bytes in any
protocol.

An operation is fully checked if no disruption could have excused its loss or its place in the order. One that fails or
is cut off counts only if the rules still decide what becomes of its data: it must fail, it must be received, or it is a
receive that no message could have completed. Plans with undefined use are counted apart.
"""

import errno
import signal
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from srdlab.hunt import atomics, counters, crash, peeks
from srdlab.hunt.enums import Content, Kind, Phase
from srdlab.hunt.history import Finding, History
from srdlab.hunt.matching import Matching
from srdlab.hunt.plan import ATOMICS, RMA, Step
from srdlab.hunt.record import Event, Record
from srdlab.libfabric.terms import Flag, error_name

FLAGS = {
    "send": Flag.SEND,
    "recv": Flag.RECV,
    "write": Flag.RMA | Flag.WRITE,
    "read": Flag.RMA | Flag.READ,
    "add": Flag.ATOMIC | Flag.WRITE,
    "fetch": Flag.ATOMIC | Flag.READ,
    "swap": Flag.ATOMIC | Flag.READ,
}
DIRECTIONS = Flag.SEND | Flag.RECV | Flag.READ | Flag.WRITE
REMOTE_WRITE_FLAGS = Flag.REMOTE_WRITE | Flag.REMOTE_CQ_DATA
NOUNS = {"send": "a send", "recv": "a receive", "write": "a write", "read": "a read"} | dict.fromkeys(
    ATOMICS, "an atomic"
)
STRAY_WRITES = {
    Kind.OVERRUN: "memory beside a buffer is overwritten",
    Kind.LATE_WRITE: "a buffer is written after it was given back",
    Kind.SOURCE_CHANGED: "a source buffer is written to",
    Kind.ERR_DATA_OVERRUN: "fi_cq_readerr writes beyond err_data",
}


def _drivers_survive(history: History) -> Iterator[Finding]:
    drivers = list(enumerate(history.record.drivers))
    for node, driver in sorted(drivers, key=lambda each: (each[1].status is None, not each[1].call)):
        was_killed = "kill" in history.fired or any((step.do, step.node) == ("die", node) for step in history.started)
        if driver.status != 0 and not (driver.signal == signal.SIGKILL and was_killed):
            yield crash.describe(node, driver)
    for event in history.events(Kind.CALL_HUNG):
        yield Finding(history.provider(event.node), f"{event.call} never returns", f"on node {event.node}")
    for event in history.events(Kind.CALL_FAILED):
        yield history.finding(event.node, f"{event.call} fails with {error_name(event.error)}", f"on node {event.node}")


def _memory_is_respected(history: History) -> Iterator[Finding]:
    for kind, what in STRAY_WRITES.items():
        for event in history.events(kind):
            detail = f"on node {event.node}" + f", for {event.step}" * bool(event.step)
            yield Finding(history.provider(event.node), what, detail)


def _operations_end_once(history: History) -> Iterator[Finding]:
    for event in history.events(Kind.BAD_CONTEXT):
        yield history.finding(event.node, "a completion has a context that was never given", f"flags {event.flags:#x}")
    discarded = {event.step: event.position for event in history.events(Kind.DISCARDED)}
    for event in history.events(Kind.COMPLETED):
        step = event.step
        if step and (event is not history.completed[step] or discarded.get(step, event.position) < event.position):
            yield history.blame(step, f"{NOUNS[step.do]} ends twice", f"again with {_outcome(event)}")
        elif step in history.refused and step:
            yield history.blame(step, f"{NOUNS[step.do]} is refused, and yet ends")


def _operations_end(history: History, matching: Matching) -> Iterator[Finding]:
    never_posted = [
        step for step, event in history.refused.items() if event.error == errno.EAGAIN and step.do != "recv"
    ]
    for step in (*never_posted, *history.outstanding_at_close()):
        is_excused = history.need_not_end(step) or history.is_inject(step)  # the counters' rules judge an inject
        if is_excused or matching.lacks_a_receive(step) or (step.do, history.record.plan.path) == ("recv", "direct"):
            continue
        noun = "a truncated send" if matching.is_truncated(step) else NOUNS[step.do]
        yield history.blame(step, f"{noun} {'gets -FI_EAGAIN for ever' if step in never_posted else 'never ends'}")


def _operations_need_no_push(history: History, matching: Matching) -> Iterator[Finding]:
    """An operation that ends in a later phase than it could have would hang a program that waits for it."""
    may_wait = bool(history.fired & {"hold", "delay", "stall", "rnr", "partition"} or history.record.retries)
    partners = matching.taken_by | matching.got
    # A counter does not say which inject it waits for.
    counted = {step: end for step, end in history.counted.items() if not history.disruptions(step.node, None)}
    for step, end in sorted((history.completed | counted).items(), key=lambda each: each[0].do == "recv"):
        if end.phase == Phase.FAULTY or (step.do not in RMA and step not in partners):
            continue
        if history.overlapping(matching.got.get(step, step), end.position):
            continue
        could_end_in = max(history.started[each].phase for each in (step, partners.get(step, step)))
        if end.phase > max(could_end_in, Phase.HEALED):
            yield history.blame(step, f"{NOUNS[step.do]} ends only when later traffic pushes it")
        elif end.phase > could_end_in and step in partners and not may_wait:
            what = "while registrations fail" if "mr-exhausted" in history.fired else "although it is matched"
            yield history.blame(step, f"{NOUNS[step.do]} hangs {what}")


def _outcome(event: Event) -> str:
    return f"{error_name(event.error)}, prov_errno {event.prov_errno}" if event.error else "success"


def _errors_are_explained(history: History, matching: Matching) -> Iterator[Finding]:
    for step, event in chain(history.refused.items(), history.completed.items()):
        is_explained = history.ends_as_asked(step) or matching.is_truncated(step)
        is_explained |= event.kind == Kind.REFUSED and event.error == errno.EAGAIN
        if event.error and not (is_explained or matching.may_fail(step) or matching.is_refused_for_length(step)):
            how = "is refused" if event.kind == Kind.REFUSED else "fails"
            yield history.blame(step, f"{NOUNS[step.do]} {how} with {error_name(event.error)}", _outcome(event))


def _holds_payload(event: Event, step: Step) -> bool:
    return event.content == Content.UNCHECKED or (event.content, event.payload_of) == (Content.INTACT, step)


def _wrong_data(event: Event) -> str:
    return (
        "the buffer holds only zeros"
        if event.content == Content.ZEROS
        else f"the data is wrong from byte {event.wrong_offset}"
    )


def _successes_are_true(history: History) -> Iterator[Finding]:
    for step, event in history.completed.items():
        if event.error or step.multi:
            continue
        if history.must_fail(step):
            why = "its peer is gone" if history.is_for_nobody(step) else "the card has failed it"
            yield history.blame(step, f"{NOUNS[step.do]} succeeds although {why}")
        flags = FLAGS[step.do] | (0 if step.do in RMA else Flag.MSG if step.tag is None else Flag.TAGGED)
        if event.flags & (flags | DIRECTIONS) != flags:
            yield history.blame(step, f"{NOUNS[step.do]} ends with the wrong flags", f"{Flag(event.flags)!r}")
        if step.shared:
            continue
        if step.do in ("fetch", "swap") and event.content != Content.ZEROS:
            yield history.blame(step, "an atomic fetches the wrong values")
        if step.do in ("read", "write", "add") and not _holds_payload(event, step):
            yield history.blame(step, f"{NOUNS[step.do]} ends without its data in place", _wrong_data(event))


def _may_get_an_error_entry(history: History, node: int) -> bool:
    """Whether an operation that has no context on that node may fail: its own inject, or a peer's RMA."""
    is_disrupted = any(
        history.disruptions(node, peer) and not history.is_resilient(node, peer) for peer in history.nodes
    )
    return is_disrupted or any(
        ((step.node == node and history.is_inject(step)) or (step.peer == node and step.do in RMA))
        and history.may_fail(step)
        for step in history.started
    )


def _is_right_in_target(history: History, step: Step, event: Event) -> bool:
    if history.is_for_nobody(step) and step.do != "read":
        return bool(event.content == Content.ZEROS)
    if _holds_payload(event, step):
        return True
    has_succeeded = history.has_succeeded(step)
    if step.do == "read" or (has_succeeded and not history.may_be_lost(step)):
        return False
    if event.content == Content.ZEROS:
        return True
    if step not in history.started or (step.do != "write" and step.far_pieces == 1):
        return False
    # On one node the driver overwrites the source of a failed write, which the target may have been copying.
    return event.content == Content.PARTIAL or (history.record.plan.one_node and not has_succeeded)


def _targets_are_right(history: History) -> Iterator[Finding]:
    remote_cqes: Counter[Step | None] = Counter()
    for event in history.events(Kind.REMOTE_CQE):
        remote_cqes[step := event.step] += not event.error
        if event.error:
            if not _may_get_an_error_entry(history, event.node):
                yield history.finding(event.node, "an error entry belongs to no operation", _outcome(event))
        elif event.flags & (Flag.SEND | Flag.WRITE):
            yield history.finding(event.node, "an inject has a completion", f"{Flag(event.flags)!r}")
        elif not step or not step.data or remote_cqes[step] > 1:
            yield history.finding(event.node, "a target is told of a write that was not made", f"data {event.data:#x}")
        elif (event.length, event.flags & REMOTE_WRITE_FLAGS) != (step.size, REMOTE_WRITE_FLAGS):
            detail = f"{step}: {event.length} bytes, {Flag(event.flags)!r}"
            yield history.finding(event.node, "a target is told the wrong length or flags", detail, step.node)
        elif not _holds_payload(event, step):
            yield history.finding(
                event.node, "a target is told of a write too early", f"{step}: {_wrong_data(event)}", step.node
            )

    for event in history.events(Kind.TARGET_DATA):
        step = event.step
        assert step
        if not step.shared and not _is_right_in_target(history, step, event):
            yield history.finding(
                event.node, f"{NOUNS[step.do]} leaves wrong data", f"{step}: {_wrong_data(event)}", step.node
            )
        if step.data and not remote_cqes[step] and history.has_succeeded(step) and not history.may_be_lost(step):
            yield history.finding(event.node, "a target is never told of a write with data", str(step), step.node)


def _card_is_respected(history: History) -> Iterator[Finding]:
    for event in history.events(Kind.LEAK):
        yield history.finding(
            event.node, f"closing everything leaves {event.call}", f"{event.length} on node {event.node}"
        )
    for misuse in history.record.misuse:
        # After a disruption a node may use an rkey before it can learn that the peer has closed that MR.
        culprit = None if history.record.plan.one_node else misuse.node
        if not (misuse.kind == "bad-key" and history.disruptions(culprit, None)):
            yield history.finding(misuse.node, f"the card is misused: {misuse.kind}", misuse.detail)


def _drivers_finish(history: History) -> Iterator[Finding]:
    """A driver exits early, with no other finding, only when the event log is full."""
    for node, driver in enumerate(history.record.drivers):
        if driver.status == 0 and node not in history.finished:
            yield Finding(history.provider(node), "completions come without end", f"on node {node}")


def judge(record: Record) -> Finding | None:
    """The most serious finding. Any others are mostly its consequences."""
    history = History(record)
    matching = Matching(history)
    rules = [_drivers_survive(history), _memory_is_respected(history)]
    if history.is_reckless:
        rules.append(_operations_end(history, matching))
    else:
        rules += [_operations_end_once(history), matching.findings(), _errors_are_explained(history, matching)]
        rules += [_successes_are_true(history), _operations_end(history, matching), matching.lost_messages()]
        rules += [
            _operations_need_no_push(history, matching),
            _targets_are_right(history),
            atomics.findings(history),
            peeks.findings(history, matching),
            counters.findings(history),
            _card_is_respected(history),
        ]
    finding = next(chain(*rules, _drivers_finish(history)), None)
    return finding and replace(finding, undefined=history.is_reckless)
