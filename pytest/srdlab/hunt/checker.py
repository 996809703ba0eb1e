"""Judging a record by libfabric's rules. It knows the actors' events, and nothing of any provider's inside."""

import errno
import signal
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from srdlab.hunt import crash
from srdlab.hunt.history import CLOSED_MR, Finding, History
from srdlab.hunt.matching import Matching
from srdlab.hunt.plan import ATOMICS, RMA, Step
from srdlab.hunt.record import ETRUNC, Content, Event, Kind, Phase, Record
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
NOTICE = Flag.REMOTE_WRITE | Flag.REMOTE_CQ_DATA
NOUNS = {"send": "a send", "recv": "a receive", "write": "a write", "read": "a read"} | dict.fromkeys(
    ATOMICS, "an atomic"
)
STRAY_WRITES = {
    Kind.OVERRUN: "memory beside a buffer is overwritten",
    Kind.LATE_WRITE: "a buffer is written after it was given back",
    Kind.SOURCE_CHANGED: "a source buffer is written to",
    Kind.ERROR_TEXT: "fi_cq_readerr writes beyond err_data",
}


def _processes_live(history: History) -> Iterator[Finding]:
    fates = list(enumerate(history.record.fates))
    for node, fate in sorted(fates, key=lambda each: (each[1].status is None, not each[1].call)):
        was_killed = "kill" in history.fired or any((step.do, step.node) == ("die", node) for step in history.began)
        if fate.status != 0 and not (fate.signal == signal.SIGKILL and was_killed):
            yield crash.describe(node, fate)
    for event in history.events(Kind.SPUN):
        yield Finding(history.provider(event.node), f"{event.call} never returns", f"on node {event.node}")
    for event in history.events(Kind.FAILED):
        yield history.finding(event.node, f"{event.call} fails with {error_name(event.error)}", f"on node {event.node}")


def _memory_is_respected(history: History) -> Iterator[Finding]:
    for kind, what in STRAY_WRITES.items():
        for event in history.events(kind):
            detail = f"on node {event.node}" + f", for {event.step}" * bool(event.step)
            yield Finding(history.provider(event.node), what, detail)


def _operations_end_once(history: History) -> Iterator[Finding]:
    for event in history.events(Kind.FOREIGN):
        yield history.finding(event.node, "a completion has a context that was never given", f"flags {event.flags:#x}")
    dropped = {event.step: event.position for event in history.events(Kind.DROPPED)}
    for event in history.events(Kind.ENDED):
        step = event.step
        if step and (event is not history.ended[step] or dropped.get(step, event.position) < event.position):
            yield history.blame(step, f"{NOUNS[step.do]} ends twice", f"again with {_outcome(event)}")
        elif step in history.refused and step:
            yield history.blame(step, f"{NOUNS[step.do]} is refused, and yet ends")


def _operations_end(history: History, matching: Matching) -> Iterator[Finding]:
    never_posted = [
        step for step, event in history.refused.items() if event.error == errno.EAGAIN and step.do != "recv"
    ]
    for step in (*never_posted, *history.left_open()):
        is_excused = history.upsets(step.node, step.peer) - {CLOSED_MR} and not history.is_resilient(
            step.node, step.peer
        )
        if is_excused or matching.lacks_a_receive(step) or (step.do, history.record.plan.path) == ("recv", "direct"):
            continue
        noun = "a truncated send" if matching.is_truncated(step) else NOUNS[step.do]
        yield history.blame(step, f"{noun} {'gets -FI_EAGAIN for ever' if step in never_posted else 'never ends'}")


def _operations_need_no_push(history: History, matching: Matching) -> Iterator[Finding]:
    """A program would have waited for ever, where the run went on to its next phase."""
    may_wait = bool(history.fired & {"hold", "delay", "stall", "rnr"} or history.record.retries)
    partners = matching.taken_by | {receive: message for message, receive in matching.taken_by.items()}
    for step, end in sorted(history.ended.items(), key=lambda each: each[0].do == "recv"):
        if history.upsets(step.node, step.peer) or (step.do not in RMA and step not in partners):
            continue
        could_end_in = max(history.began[each].phase for each in (step, partners.get(step, step)))
        if end.phase > max(could_end_in, Phase.HEALED):
            yield history.blame(step, f"{NOUNS[step.do]} ends only when later traffic pushes it")
        elif end.phase > could_end_in and step in partners and not may_wait:
            what = "while registrations fail" if "mr-exhausted" in history.fired else "although it is matched"
            yield history.blame(step, f"{NOUNS[step.do]} hangs {what}")


def _outcome(event: Event) -> str:
    return f"{error_name(event.error)}, prov_errno {event.provider_error}" if event.error else "success"


def _errors_have_causes(history: History, matching: Matching) -> Iterator[Finding]:
    cancelled = {step.of for step in history.began if step.do == "cancel"}
    for step, event in chain(history.refused.items(), history.ended.items()):
        if step.do == "recv":
            was_asked = step.id in cancelled or event.phase >= Phase.TIDYING
            has_cause = event.error == ETRUNC or (event.error == errno.ECANCELED and was_asked)
            has_cause |= event.error == errno.EAGAIN
        else:
            has_cause = matching.is_truncated(step) or (step.do in RMA and "mr-exhausted" in history.fired)
            has_cause |= event.kind == Kind.REFUSED and event.error == errno.EAGAIN
        if event.error and not has_cause and not history.may_fail(step, event.position):
            how = "is refused" if event.kind == Kind.REFUSED else "fails"
            yield history.blame(step, f"{NOUNS[step.do]} {how} with {error_name(event.error)}", _outcome(event))


def _shows(event: Event, step: Step) -> bool:
    return event.content == Content.UNSEEN or (event.content, event.payload_of) == (Content.INTACT, step)


def _sight(event: Event) -> str:
    return "it is blank" if event.content == Content.BLANK else f"it is wrong from byte {event.wrong_offset}"


def _successes_are_true(history: History) -> Iterator[Finding]:
    for step, event in history.ended.items():
        if event.error:
            continue
        flags = FLAGS[step.do] | (0 if step.do in RMA else Flag.MSG if step.tag is None else Flag.TAGGED)
        if event.flags & (flags | DIRECTIONS) != flags:
            yield history.blame(step, f"{NOUNS[step.do]} ends with the wrong flags", f"{Flag(event.flags)!r}")
        if step.do in ("fetch", "swap") and event.content != Content.BLANK:
            yield history.blame(step, "an atomic fetches the wrong values")
        if step.do in ("read", "write", "add") and not _shows(event, step):
            yield history.blame(step, f"{NOUNS[step.do]} ends without its data in place", _sight(event))


def _targets_are_right(history: History) -> Iterator[Finding]:
    notices: Counter[Step | None] = Counter()
    for event in history.events(Kind.NOTIFIED):
        notices[step := event.step] += not event.error
        if event.error:
            if not history.upsets(event.node, None):
                yield history.finding(event.node, "an error entry belongs to no operation", _outcome(event))
        elif not step or not step.data or notices[step] > 1:
            yield history.finding(event.node, "a target is told of a write that was not made", f"data {event.data:#x}")
        elif (event.length, event.flags & NOTICE) != (step.size, NOTICE):
            detail = f"{step}: {event.length} bytes, {Flag(event.flags)!r}"
            yield history.finding(event.node, "a target is told the wrong length or flags", detail, step.node)
        elif not _shows(event, step):
            yield history.finding(
                event.node, "a target is told of a write too early", f"{step}: {_sight(event)}", step.node
            )

    for event in history.events(Kind.TARGET):
        step = event.step
        assert step
        end = history.ended.get(step)
        is_owed = bool(end and not end.error and not history.may_fail(step))
        may_be_partial = (step.do == "write" or step.far_pieces > 1) and step in history.began and not is_owed
        if not _shows(event, step) and not may_be_partial and (is_owed or event.content != Content.BLANK):
            yield history.finding(
                event.node, f"{NOUNS[step.do]} leaves wrong data", f"{step}: {_sight(event)}", step.node
            )
        if is_owed and step.data and not notices[step]:
            yield history.finding(event.node, "a target is never told of a write with data", str(step), step.node)


def _counters_agree(history: History) -> Iterator[Finding]:
    for event in history.events(Kind.COUNTED):
        since = history.last_life_began(event.node)
        right = sum(
            step.node == event.node and bool(FLAGS[step.do] & event.flags) and not end.error and end.position > since
            for step, end in history.ended.items()
        )
        if event.length != right:
            what = f"the FI_{Flag(event.flags).name} counter is wrong"
            yield history.finding(event.node, what, f"on node {event.node} it is {event.length}, and not {right}")


def _card_is_respected(history: History) -> Iterator[Finding]:
    for event in history.events(Kind.LEAKED):
        yield history.finding(
            event.node, f"closing everything leaves {event.call}", f"{event.length} on node {event.node}"
        )
    for misuse in history.record.misuse:
        # One side cannot know in time that the other has given a transfer up, and taken its key back.
        if not (misuse.kind == "bad-key" and history.upsets(misuse.node, None)):
            yield history.finding(misuse.node, f"the card is misused: {misuse.kind}", misuse.detail)


def _actors_finish(history: History) -> Iterator[Finding]:
    """One leaves early, with no other finding, only when the board is full."""
    for node, fate in enumerate(history.record.fates):
        if fate.status == 0 and node not in history.finished:
            yield Finding(history.provider(node), "completions come without end", f"on node {node}")


def judge(record: Record) -> Finding | None:
    """The gravest finding; those that follow are mostly its consequences."""
    history = History(record)
    matching = Matching(history)
    rules = [_processes_live(history), _memory_is_respected(history)]
    if history.is_reckless:
        list(matching.pair_up())
        rules.append(_operations_end(history, matching))
    else:
        rules += [_operations_end_once(history), matching.findings(), _errors_have_causes(history, matching)]
        rules += [_successes_are_true(history), _operations_end(history, matching), matching.lost_messages()]
        rules += [
            _operations_need_no_push(history, matching),
            _targets_are_right(history),
            _counters_agree(history),
            _card_is_respected(history),
        ]
    finding = next(chain(*rules, _actors_finish(history)), None)
    return finding and replace(finding, undefined=history.is_reckless)
