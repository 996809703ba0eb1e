"""The reference model of messages: which receive may get which send, what it must report, and in what order."""

import errno
from collections.abc import Iterator
from itertools import combinations

from srdlab._control import lib
from srdlab.hunt.enums import Content, Phase
from srdlab.hunt.history import DEATH, DEVICE_ERROR, Finding, History
from srdlab.hunt.plan import Step
from srdlab.hunt.record import ETRUNC, Event
from srdlab.libfabric.terms import Flag


class Matching:
    def __init__(self, history: History) -> None:
        self._history = history
        self._sends = [step for step in history.started if step.do == "send" and step not in history.refused]
        self._receives = [step for step in history.started if step.do == "recv" and step not in history.refused]
        self.taken_by: dict[Step, Step] = {}
        self._ambiguous_nodes: set[int] = set()  # where a receive's message could not be identified

    def findings(self) -> Iterator[Finding]:
        yield from self.pair_up()
        if self._history.record.plan.path == "rdm":
            yield from self._messages_keep_their_order()
            yield from self._receives_keep_their_order()

    def pair_up(self) -> Iterator[Finding]:
        for receive in self._receives:
            end = self._history.completed.get(receive)
            if end and end.error in (0, ETRUNC):
                yield from self._identify(receive, end)

    def _identify(self, receive: Step, end: Event) -> Iterator[Finding]:
        history, message = self._history, end.payload_of
        if not message and (end.error or not end.length):
            # No payload identifies the message, so accept any send that fits the CQ entry.
            earlier = [each for each in self._sends if history.started[each].position < end.position]
            alike = [each for each in earlier if each not in self.taken_by and not self._mismatch(receive, each, end)]
            if alike and (end.error or history.disruptions(receive.node, end.source)):
                self._ambiguous_nodes.add(receive.node)
                return
            message = next(iter(alike), None)
        if not message or message not in self._sends or history.started[message].position > end.position:
            yield history.blame(receive, "a receive gets what was never sent", f"{end.length} bytes")
        elif message in self.taken_by:
            yield history.blame(
                receive, "a message arrives twice", f"it got {message}, as did {self.taken_by[message]}"
            )
        else:
            self.taken_by[message] = receive
            if problem := self._mismatch(receive, message, end):
                yield history.finding(receive.node, problem[0], f"{receive} got {message}: {problem[1]}", message.node)

    def _mismatch(self, receive: Step, message: Step, end: Event) -> tuple[str, str] | None:
        if not receive.accepts(message):
            return "a receive gets a message that it does not match", f"tag {message.tag}"
        if (message.size > receive.size) != bool(end.error):
            return "truncation is misreported", f"{message.size} bytes into {receive.size}"
        if end.error:
            return None
        has_data = bool(end.flags & Flag.REMOTE_CQ_DATA)
        data = lib.HUNT_DATA_BASE + self._history.record.steps.index(message) if message.data else None
        may_be_unknown = end.source is None and self._history.disruptions(receive.node, message.node) - {
            DEVICE_ERROR,
            DEATH,
        }
        for what, reported, expected in (
            ("length", end.length, message.size),
            ("tag", None if message.tag is None else end.tag, message.tag),
            ("CQ data", end.data if has_data else None, data),
            ("source", message.node if may_be_unknown else end.source, message.node),
        ):
            if reported != expected:
                return f"a receive reports the wrong {what}", f"{reported}, and not {expected}"
        if end.content == Content.CORRUPT:
            return "a receive gets wrong data", f"from byte {end.wrong_offset} of {message.size}"
        return None

    def _is_ordered(self, message: Step) -> bool:
        """libfabric promises no order across a reopened endpoint or a reinserted address."""
        return (
            self._history.disruptions(message.node, message.peer) <= {DEVICE_ERROR, DEATH}
            and message.peer not in self._ambiguous_nodes
        )

    def _posted_at(self, step: Step) -> int:
        return self._history.started[step].position

    def _messages_keep_their_order(self) -> Iterator[Finding]:
        delivered = [message for message in self._sends if message in self.taken_by and self._is_ordered(message)]
        for earlier, later in combinations(delivered, 2):
            receive = self.taken_by[later]
            if (
                earlier.node == later.node
                and receive.accepts(earlier)
                and self._posted_at(receive) < self._posted_at(self.taken_by[earlier])
            ):
                detail = f"{receive} got {later}, although it matches {earlier}"
                yield self._history.finding(receive.node, "a message overtakes another", detail, later.node)

    def _free_until(self, receive: Step, got: dict[Step, Step]) -> float:
        """The position before which the receive cannot have been matched or cancelled."""
        history, end = self._history, self._history.completed.get(receive)
        if receive in got:
            return self._posted_at(got[receive])
        if not end or end.error != errno.ECANCELED or history.may_fail(receive):
            return 0
        asked = [
            event.position for step, event in history.started.items() if (step.do, step.of) == ("cancel", receive.id)
        ]
        return end.position if end.phase >= Phase.CANCELLING else min(asked, default=0)

    def _receives_keep_their_order(self) -> Iterator[Finding]:
        got = {receive: message for message, receive in self.taken_by.items()}
        for earlier in self._receives:
            free_until = self._free_until(earlier, got)
            for later, message in got.items():
                if (
                    earlier.accepts(message)
                    and self._posted_at(earlier) < self._posted_at(later)
                    and self._history.completed[later].position < free_until
                    and self._is_ordered(message)
                ):
                    detail = f"{later} got {message}, while {earlier} was waiting for such a one"
                    yield self._history.finding(later.node, "a receive overtakes another", detail, message.node)

    def lost_messages(self) -> Iterator[Finding]:
        history = self._history
        for message in self._sends:
            end = history.completed.get(message)
            must_arrive = (
                end and not end.error and not history.may_fail(message) and message.peer not in self._ambiguous_nodes
            )
            if must_arrive and message not in self.taken_by and not self.lacks_a_receive(message):
                yield history.blame(message, "a message is sent and never received")

    def lacks_a_receive(self, message: Step) -> bool:
        """Whether a send is unmatched because the receive that would take it is stuck with another message."""
        stuck = [step for step in self._history.outstanding_at_close() if step.do == "recv"]
        is_waiting = message.do == "send" and message not in self.taken_by and self._history.record.plan.path == "rdm"
        return is_waiting and any(receive.accepts(message) for receive in stuck)

    def is_truncated(self, message: Step) -> bool:
        receive = self.taken_by.get(message)
        return (
            message.size > receive.size if receive else message.do == "send" and message.peer in self._ambiguous_nodes
        )
