"""The reference model of messages: which receive may get which send, what it must report, and in what order."""

import errno
import math
from collections.abc import Iterator
from itertools import combinations

from srdlab._control import lib
from srdlab.hunt.enums import Content, Phase
from srdlab.hunt.history import DEATH, DEVICE_ERROR, Finding, History
from srdlab.hunt.plan import Step
from srdlab.hunt.record import ETRUNC, Event
from srdlab.libfabric.terms import Flag


class Matching:
    """Pairs each receive with its message. A multi-receive has a step for each of its parts, which does that."""

    def __init__(self, history: History) -> None:
        self._history = history
        posted = sorted(
            history.started.keys() - history.refused.keys(), key=lambda step: (self.posted_at(step), step.id)
        )
        self.sends = [step for step in posted if step.do == "send"]
        self._receives = [step for step in posted if step.do == "recv" and not step.only_looks]
        self.taken_by: dict[Step, Step] = {}
        self.ambiguous: set[Step] = set()  # messages of which a receive has taken one, with nothing to tell which
        self._mismatches = list(self._pair_up())
        self.got = {receive: message for message, receive in self.taken_by.items()}

    def findings(self) -> Iterator[Finding]:
        yield from self._mismatches
        yield from self._parts_are_apart()
        if self._history.record.plan.path == "rdm":
            yield from self._messages_keep_their_order()
            yield from self._receives_keep_their_order()

    def posted_at(self, step: Step) -> int:
        return self._history.started[step].position

    def reaches(self, message: Step, receive: Step) -> bool:
        """Whether the receive matches the message, on the endpoint that the message was sent to."""
        if not receive.accepts(message):
            return False
        theirs, ours = self._history.started[message].generations, self._history.started[receive].generations
        return all(theirs[node] == ours[node] for node in (receive.node, receive.peer) if node is not None)

    def _pair_up(self) -> Iterator[Finding]:
        history = self._history
        ends = [(step, history.completed[step]) for step in self._receives if step in history.completed]
        for receive, end in sorted(ends, key=lambda each: not each[1].payload_of):
            if end.error in (0, ETRUNC) and not receive.multi:
                yield from self._identify(receive, history.peeked.get(receive, end) if receive.discard else end)

    def _identify(self, receive: Step, end: Event) -> Iterator[Finding]:
        history, message = self._history, end.payload_of
        if not message and (end.error or not end.length or receive.discard):
            # No payload identifies the message, so accept any send that fits the CQ entry.
            alike = [each for each in self.described_by(receive, end) if each not in self.taken_by]
            is_certain = not end.error and end.source is not None
            is_certain &= not any(history.may_fail(each) or history.overlapping(each, end.position) for each in alike)
            if len(alike) > 1 and not is_certain:
                self.ambiguous.update(alike)
                return
            if history.record.plan.path == "direct":  # which has no order, so the first to end is the first to arrive
                alike.sort(key=lambda each: history.completed[each].position if each in history.completed else math.inf)
            message = alike[0] if alike else self.resembled_by(receive, end)
        if not message or message not in self.sends or self.posted_at(message) > end.position:
            yield history.blame(receive, "a receive gets what was never sent", f"{end.length} bytes")
        elif message in self.taken_by:
            yield history.blame(
                receive, "a message arrives twice", f"it got {message}, as did {self.taken_by[message]}"
            )
        else:
            self.taken_by[message] = receive
            peeked = history.peeked.get(receive)
            if problem := self.mismatch(receive, message, end) or (peeked and self.mismatch(receive, message, peeked)):
                yield history.finding(receive.node, problem[0], f"{receive} got {message}: {problem[1]}", message.node)

    def described_by(self, receive: Step, end: Event) -> list[Step]:
        """The messages that the receive's CQ entry could be about."""
        earlier = (each for each in self.sends if self.posted_at(each) < end.position)
        return [each for each in earlier if not self.mismatch(receive, each, end)]

    def resembled_by(self, receive: Step, end: Event) -> Step | None:
        """For a CQ entry that describes no message: one of its length that was still to be had."""
        return next(
            (
                each
                for each in self.sends
                if each.size == end.length and not end.error and receive.accepts(each)
                if self.posted_at(each) < end.position and self.is_left_for(receive, each)
                if receive.only_looks or each not in self.taken_by
            ),
            None,
        )

    def is_left_for(self, receive: Step, message: Step) -> bool:
        """Whether no earlier receive is known to have taken the message."""
        taker = self.taken_by.get(message, receive)
        return message in self.ambiguous or self.posted_at(taker) >= self.posted_at(receive)

    def _may_lack_source(self, message: Step, end: Event) -> bool:
        """Whether the sender was not in the receiver's AV, under one fi_addr_t, for all of the message's way."""
        history, start = self._history, self._history.started[message]
        return (
            end.generations[message.node] != start.generations[message.node]
            or self._crosses_a_new_address(message, end.position)
            or any(
                (step.do, step.node, step.peer) == ("meet", end.node, message.node)
                and start.position < event.position < end.position
                for step, event in history.started.items()
            )
        )

    def mismatch(self, receive: Step, message: Step, end: Event) -> tuple[str, str] | None:
        history = self._history
        if not self.reaches(message, receive) and not (
            receive.accepts(message) and self._crosses_a_new_address(message)
        ):
            return "a receive gets a message that it does not match", f"tag {message.tag}"
        is_peek = receive.only_looks or receive.discard or end is history.peeked.get(receive)
        if (message.size > receive.size and not is_peek) != bool(end.error):
            return "truncation is misreported", f"{message.size} bytes into {receive.size}"
        if end.error:
            return None
        has_data = bool(end.flags & Flag.REMOTE_CQ_DATA)
        data = lib.HUNT_DATA_BASE + history.record.steps.index(message) if message.data else None
        source = message.node if end.source is None and self._may_lack_source(message, end) else end.source
        for what, reported, expected in (
            ("length", end.length, message.size),
            ("tag", None if message.tag is None else end.tag, message.tag),
            ("CQ data", end.data if has_data else None, data),
            ("source", source, message.node),
        ):
            if reported != expected:
                return (
                    f"a {'peek' if is_peek else 'receive'} reports the wrong {what}",
                    f"{reported}, and not {expected}",
                )
        if end.content in (Content.CORRUPT, Content.PARTIAL):
            return "a receive gets wrong data", f"from byte {end.wrong_offset} of {message.size}"
        return None

    def _crosses_a_new_address(self, message: Step, until: float = math.inf) -> bool:
        """libfabric promises no order and no source across a reopened endpoint or a reinserted address."""
        assert message.peer is not None
        return not self._history.is_resilient(message.node, message.peer) and any(
            each.kind not in (DEVICE_ERROR, DEATH) for each in self._history.overlapping(message, until)
        )

    def is_ordered(self, message: Step) -> bool:
        """For a message that was received: whether the rules of order apply to it."""
        end = self._history.completed[self.taken_by[message]]
        return message not in self.ambiguous and not self._crosses_a_new_address(message, end.position)

    def _precedes(self, one: Step, other: Step) -> bool:
        """Whether one receive was to be matched before the other. The parts of a multi-receive are in memory order."""
        if one.of is None or one.of != other.of:
            return self.posted_at(one) < self.posted_at(other)
        first, second = self._history.completed[one], self._history.completed[other]
        return bool(first.length and second.length) and first.buffer_offset < second.buffer_offset

    def _parts_are_apart(self) -> Iterator[Finding]:
        history = self._history
        parts = [part for part in self.got if part.of is not None and history.completed[part].length]
        for one, other in combinations(parts, 2):
            first, second = sorted(map(history.completed.__getitem__, (one, other)), key=lambda end: end.buffer_offset)
            if one.of == other.of and first.buffer_offset + first.length > second.buffer_offset:
                detail = f"{self.got[one]} and {self.got[other]}, in step {one.of}"
                yield history.finding(one.node, "two messages overlap in a multi-receive", detail)

    def _messages_keep_their_order(self) -> Iterator[Finding]:
        history = self._history
        delivered = [message for message in self.sends if message in self.taken_by and self.is_ordered(message)]
        for earlier, later in combinations(delivered, 2):
            receive = self.taken_by[later]
            if (
                self._precedes(receive, self.taken_by[earlier])
                and receive.accepts(earlier)
                and history.route(earlier) == history.route(later)
            ):
                detail = f"{receive} got {later}, although it matches {earlier}"
                yield history.finding(receive.node, "a message overtakes another", detail, later.node)

    def _free_until(self, receive: Step) -> float:
        """The position before which the receive cannot have been matched or cancelled."""
        history, end = self._history, self._history.completed.get(receive)
        if receive in self.got:
            return 0 if self.got[receive] in self.ambiguous else self.posted_at(self.got[receive])
        if not end or end.error != errno.ECANCELED or self.may_fail(receive):
            return 0
        asked = [
            event.position for step, event in history.started.items() if (step.do, step.of) == ("cancel", receive.id)
        ]
        return end.position if end.phase >= Phase.CANCELLING else min(asked, default=0)

    def _receives_keep_their_order(self) -> Iterator[Finding]:
        for earlier in self._receives:
            free_until = self._free_until(earlier)
            for later, message in self.got.items():
                if (
                    self._history.completed[later].position < free_until
                    and self._precedes(earlier, later)
                    and self.reaches(message, earlier)
                    and self.is_ordered(message)
                ):
                    detail = f"{later} got {message}, while {earlier} was waiting for such a one"
                    yield self._history.finding(later.node, "a receive overtakes another", detail, message.node)

    def _untaken_for(self, receive: Step) -> list[Step]:
        untaken = (each for each in self.sends if each not in self.taken_by or each in self.ambiguous)
        return [each for each in untaken if self.reaches(each, receive) and not self._history.is_for_nobody(each)]

    def may_have_met(self, receive: Step) -> list[Step]:
        """For a receive that got no message: those that it may have been matched with all the same."""
        end = self._history.end_of(receive)
        return [each for each in self._untaken_for(receive) if not end or self.posted_at(each) < end.position]

    def may_fail(self, step: Step) -> bool:
        """As History.may_fail(). A receive may also fail along with a message that it may have been matched with."""
        history, end = self._history, self._history.end_of(step)
        if history.may_fail(step) or step.do != "recv":
            return history.may_fail(step)
        messages = self.may_have_met(step)
        is_disrupted = any(history.overlapping(each, end.position if end else math.inf) for each in messages)
        return is_disrupted and len(self._failed_for(messages)) <= len(messages)

    def _failed_for(self, messages: list[Step]) -> list[Step]:
        """The failed receives that only those messages can explain. Each message explains one."""
        history = self._history
        failed = (each for each in self._receives if each in history.completed and history.completed[each].error)
        return [
            each
            for each in failed
            if not (each.multi or history.ends_as_asked(each) or history.may_fail(each))
            and set(self.may_have_met(each)) <= set(messages)
        ]

    def _due_in_a_receive(self, message: Step) -> float:
        """The position by which a receive that never ended, and had no other message to take, should have had it."""
        history = self._history
        waiting = [
            history.started[receive].polled_by[receive.node] or math.inf
            for receive in self._receives
            if receive not in history.completed or history.completed[receive].phase >= Phase.CANCELLING
            if not receive.is_peek and self._untaken_for(receive) == [message]
        ]
        return max(min(waiting, default=math.inf), history.due(message))

    def may_be_lost(self, message: Step) -> bool:
        """Whether a disruption would excuse that a send succeeds, and no receive completes with its message."""
        history, receive = self._history, self.taken_by.get(message)
        if not history.overlapping(message):
            return message in self.ambiguous
        until = history.completed[receive].position if receive else self._due_in_a_receive(message)
        failed_instead = any(
            end.error
            and not history.ends_as_asked(step)
            and self.reaches(message, step)
            and history.overlapping(message, min(end.position, until))
            for step, end in history.completed.items()
            if step.do == "recv"
        )
        failed_instead = failed_instead and not history.delivery(message).is_one_packet
        return message in self.ambiguous or failed_instead or history.may_be_lost(message, until)

    def is_owed(self, message: Step) -> bool:
        """Whether the sender's CQ or the card says that the message has left."""
        return self._history.has_succeeded(message) or self._history.is_delivered(message)

    def lost_messages(self) -> Iterator[Finding]:
        for message in self.sends:
            is_missing = message not in self.taken_by and self.is_owed(message)
            if is_missing and not self.may_be_lost(message) and not self.lacks_a_receive(message):
                yield self._history.blame(message, "a message is sent and never received")

    def lacks_a_receive(self, message: Step) -> bool:
        """Whether a send is unmatched because the receive that would take it is stuck with another message."""
        stuck = [step for step in self._history.outstanding_at_close() if step.do == "recv"]
        is_waiting = message.do == "send" and message not in self.taken_by and self._history.record.plan.path == "rdm"
        return is_waiting and any(receive.accepts(message) for receive in stuck)

    def is_refused_for_length(self, step: Step) -> bool:
        """On the direct path the card does not truncate. It fails both a message and the receive that is too short."""
        history = self._history
        failed = [each for each, end in history.completed.items() if end.error and not history.ends_as_asked(each)]
        return history.record.plan.path == "direct" and any(
            step in (message, receive) and message.size > receive.size and receive.accepts(message)
            for message in failed
            if message.do == "send"
            for receive in failed
            if receive.do == "recv"
        )

    def is_truncated(self, message: Step) -> bool:
        if receive := self.taken_by.get(message):
            return self._history.completed[receive].error == ETRUNC
        return message in self.ambiguous and any(
            end.error == ETRUNC and step not in self.got and step.accepts(message)
            for step, end in self._history.completed.items()
        )
