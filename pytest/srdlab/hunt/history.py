"""A record's events by step, and the disruptions, which may excuse the operations that they overlap."""

import errno
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from srdlab.hunt.delivery import Delivery, delivery
from srdlab.hunt.enums import Kind, Phase
from srdlab.hunt.plan import ATOMICS, RMA, Step
from srdlab.hunt.record import ETRUNC, Event, Record
from srdlab.libfabric.terms import Flag
from srdlab.spec.faults import Fault

DEATH = "a peer's death"
NEW_ENDPOINT = "a peer's new endpoint"
DEVICE_ERROR = "a device error"
REMOVAL = "an address's removal"
RECKLESS_REMOVAL = "an address's removal in flight"
CLOSED_MR = "an MR's closing in flight"
DISRUPTIONS = (DEATH, CLOSED_MR, RECKLESS_REMOVAL, NEW_ENDPOINT, DEVICE_ERROR, REMOVAL)  # worst first
BY_ACTION = {"die": DEATH, "reopen": NEW_ENDPOINT, "forget": REMOVAL, "close-mr": CLOSED_MR}

# libfabric does not say that operations end when their peer fails, or that traffic resumes. These providers do.
RESILIENT = {"srd"}
# A longer write may need answers from its target, which gives the write up if the card fails one of those.
ONE_PACKET = 4096


@dataclass(frozen=True)
class Finding:
    provider: str
    what: str
    detail: str
    disruption: str = ""
    undefined: bool = False  # the plan did what libfabric leaves undefined

    @property
    def signature(self) -> str:
        """The text by which findings are grouped. Occurrences of one bug should share it."""
        label = "[undefined use] " if self.undefined else ""
        return f"{label}{self.provider}: {self.what}" + (f", after {self.disruption}" if self.disruption else "")


@dataclass(frozen=True)
class Disruption:
    kind: str
    node: int  # where it happened
    peers: frozenset[int]  # whose traffic with that node it may affect
    start: int
    end: float = math.inf  # the position from which a resilient provider's new operations are safe from it
    generation: int = 0  # of the endpoint that was closed

    def pairs(self, node: int | None, peer: int | None) -> list[tuple[int, int]]:
        """The affected pairs that include those two nodes. None means any node."""
        return [(self.node, each) for each in self.peers if {node, peer} <= {None, self.node, each}]


class History:
    def __init__(self, record: Record) -> None:
        self.record, self.nodes = record, range(record.plan.nodes)
        self._by_kind: dict[int, list[Event]] = defaultdict(list)
        for event in record.events:
            self._by_kind[event.kind].append(event)
        self.started, self.completed, self.refused = map(self._first_of, (Kind.STARTED, Kind.COMPLETED, Kind.REFUSED))
        self.peeked, self.counted = map(self._first_of, (Kind.PEEKED, Kind.COUNTED))
        multis = {step.id: event for step, event in self.started.items() if step.multi}
        self.started |= {part: multis[part.of] for part in self.completed if part.of in multis}
        self.finished = {event.node for event in self.events(Kind.FINISHED)}
        self.is_reckless = any(step.is_reckless for step in self.started)
        self.fired = {fault.kind for fault in record.fired}
        self._disruptions = [*self._by_steps(), *self._kills(), *self._device_errors()]
        self._deliveries: dict[Step, Delivery] = {}

    def events(self, kind: int) -> list[Event]:
        return self._by_kind[kind]

    def _first_of(self, kind: int) -> dict[Step, Event]:
        first: dict[Step, Event] = {}
        for event in self.events(kind):
            if event.step:
                first.setdefault(event.step, event)
        return first

    def _others(self, node: int) -> frozenset[int]:
        return frozenset(self.nodes) - {node}

    def _by_steps(self) -> Iterator[Disruption]:
        for step, event in self.started.items():
            if step.do in BY_ACTION:
                kind = RECKLESS_REMOVAL if step.reckless else BY_ACTION[step.do]
                peers = self._others(step.node) if step.peer is None else frozenset({step.peer})
                end = self._inserted_again(step) if kind == REMOVAL else math.inf
                yield Disruption(kind, step.node, peers, event.position, end, event.generations[step.node])

    def _inserted_again(self, removal: Step) -> float:
        assert removal.peer is not None
        for event in self.record.events[self.started[removal].position + 1 :]:
            meets = event.step and (event.step.do, event.step.peer) == ("meet", removal.peer)
            if event.node == removal.node and (meets or event.generations[removal.peer]):
                return event.position
        return math.inf

    def _kills(self) -> Iterator[Disruption]:
        """A killed process leaves no event, but it was alive at its last one, and until the fault was added."""
        for node in sorted(set(self.nodes) - self.finished) if "kill" in self.fired else ():
            added = min(
                event.position for step, event in self.started.items() if step.spec and Fault(step.spec).kind == "kill"
            )
            last = max((event.position for event in self.record.events if event.node == node), default=0)
            yield Disruption(DEATH, node, self._others(node), max(added, last))

    def _device_errors(self) -> Iterator[Disruption]:
        selected = {
            frozenset((source, target))
            for fault in self.record.fired
            if fault.kind in ("error", "partition")
            for source, target in product(fault.nodes("node") or self.nodes, fault.nodes("to") or self.nodes)
        }
        for begin in self.events(Kind.ERRORS_BEGIN):
            node = begin.node
            peers = frozenset(peer for peer in self._others(node) if {node, peer} in selected)
            ends = (end.position for end in self.events(Kind.ERRORS_END) if end.node == node)
            end = next((position for position in ends if position > begin.position), math.inf)
            yield Disruption(DEVICE_ERROR, node, peers, begin.position, end)

    def disruptions(self, node: int | None, peer: int | None) -> set[str]:
        """The kinds of disruption between two nodes, at any time. None means any node."""
        return {each.kind for each in self._disruptions if each.pairs(node, peer)}

    def is_resilient(self, *nodes: int) -> bool:
        return self.record.resilient or all(self.record.drivers[node].provider in RESILIENT for node in nodes)

    def _reaches(self, disruption: Disruption, step: Step) -> bool:
        pairs, start = disruption.pairs(step.node, step.peer), self.started[step]
        if not all(self.is_resilient(*pair) for pair in pairs):
            return True  # libfabric does not say that traffic resumes
        if not pairs or step.do == "recv":
            return False  # only the message that a receive gets can make it fail
        if disruption.kind == NEW_ENDPOINT:
            return start.generations[disruption.node] == disruption.generation
        # A card refuses RDMA from a host that it has no address handle for.
        if disruption.kind == REMOVAL and (step.do not in ("read", "write") or step.peer != disruption.node):
            return False
        return start.position < disruption.end

    def overlapping(self, step: Step, until: float = math.inf) -> list[Disruption]:
        """The disruptions that overlap an operation, from its start until that position."""
        return [each for each in self._disruptions if each.start < until and self._reaches(each, step)]

    def need_not_end(self, step: Step) -> bool:
        pairs = (each.pairs(step.node, step.peer) for each in self._disruptions if each.kind != CLOSED_MR)
        return not all(self.is_resilient(*pair) for each in pairs for pair in each)

    def is_inject(self, step: Step) -> bool:
        """Whether an inject call has accepted the operation, which then has no CQ entry."""
        return not step.completion and not self.started[step].flags & Flag.COMPLETION and step not in self.refused

    def end_of(self, step: Step) -> Event | None:
        return self.completed.get(step) or self.counted.get(step) or self.refused.get(step)

    def ends_as_asked(self, receive: Step) -> bool:
        """Whether a receive's error is truncation, the answer to fi_cancel, or a peek's finding nothing."""
        end = self.completed.get(receive)
        if not end or receive.do != "recv":
            return False
        if end.error == errno.ECANCELED:
            return end.phase >= Phase.CANCELLING or any(
                (each.do, each.of) == ("cancel", receive.id) for each in self.started
            )
        return end.error == ETRUNC or (end.error == errno.ENOMSG and receive.is_peek and receive not in self.peeked)

    def may_fail(self, step: Step) -> bool:
        """Whether anything before the operation's end excuses an error."""
        end = self.end_of(step)
        lacks_mr = step.do in RMA and "mr-exhausted" in self.fired
        return lacks_mr or bool(self.overlapping(step, end.position if end else math.inf))

    def is_for_nobody(self, step: Step) -> bool:
        """Whether a transmit is for an endpoint that was gone when it was posted, so that it can have no effect."""
        if step.do == "recv" or step.peer is None or step not in self.started:
            return False
        return self.started[step].peer_is_gone and self.is_resilient(step.node, step.peer)

    def delivery(self, step: Step) -> Delivery:
        """Only the resilient rules go by it."""
        if step.do not in ("send", "write") or step.peer is None or not self.is_resilient(step.node, step.peer):
            return Delivery()
        if step not in self._deliveries:
            self._deliveries[step] = delivery(step, self.record.steps.index(step), self.record.traced)
        return self._deliveries[step]

    def is_delivered(self, message: Step) -> bool:
        """Whether a resilient provider has got the whole message, and its sender had no cause to withdraw it."""
        causes = {each.kind for each in self.overlapping(message)}
        if DEVICE_ERROR in causes or not self.delivery(message).is_whole:
            return False
        # Closing withdraws every send that has not ended, and the target skips those that it has not finished with.
        return NEW_ENDPOINT not in causes or (not message.delivery and self._arrived_in_order(message))

    def _arrived_in_order(self, message: Step) -> bool:
        def came_first(step: Step) -> bool:
            end, theirs = self.completed.get(step), self.delivery(step)
            if end and not end.error and end.position < self.started[message].position:
                return True
            return theirs.is_whole and theirs.number < self.delivery(message).number

        return all(map(came_first, self._ahead_of(message)))

    def _ahead_of(self, step: Step) -> list[Step]:
        """The messages and atomics that the target is to process first."""
        return [
            each
            for each, event in self.started.items()
            if step.do != "write" and each.do in ("send", *ATOMICS) and each not in self.refused
            if event.position < self.started[step].position and self.route(each) == self.route(step)
        ]

    def must_fail(self, step: Step) -> bool:
        """Whether a resilient provider's transmit is for nobody, or the card has failed a packet of its data."""
        return self.is_for_nobody(step) or (self.may_fail(step) and self.delivery(step).has_failed)

    def has_succeeded(self, step: Step) -> bool:
        if step in self.completed:
            return not self.completed[step].error
        return step in self.started and self.is_inject(step) and not self.may_fail(step)

    def route(self, step: Step) -> tuple[int, int, int, int]:
        """The two endpoints that a transmit is between, each as a node and a generation."""
        assert step.peer is not None
        generations = self.started[step].generations
        return step.node, generations[step.node], step.peer, generations[step.peer]

    def due(self, step: Step) -> float:
        """The position by which a transmit has surely been processed. Messages and atomics wait for earlier ones."""
        assert step.peer is not None
        ends = [self.end_of(each) if self.has_succeeded(each) else None for each in (*self._ahead_of(step), step)]
        return max((end and end.polled_by[step.peer]) or math.inf for end in ends)

    def may_be_lost(self, step: Step, until: float | None = None) -> bool:
        """Whether a transmit that has succeeded may yet not arrive, given that it was to by then, or else when due."""
        assert step.peer is not None
        excuses = self.overlapping(step)
        if self.is_resilient(step.node, step.peer):
            kinds = (DEATH, NEW_ENDPOINT, *[DEVICE_ERROR] * (step.do == "write" and step.size > ONE_PACKET))
            excuses = [each for each in excuses if each.node == step.peer and each.kind in kinds]
        return bool(excuses) and min(each.start for each in excuses) < (self.due(step) if until is None else until)

    def outstanding_at_close(self) -> list[Step]:
        """The operations that had not ended when everything was closed."""
        return [event.step for event in self.events(Kind.DISCARDED) if event.step and event.phase == Phase.CLOSING]

    def provider(self, node: int) -> str:
        return self.record.drivers[node].provider + "-direct" * (self.record.plan.path == "direct")

    def finding(self, node: int, what: str, detail: str = "", peer: int | None = None) -> Finding:
        """A finding against the node's provider, which names the worst disruption between node and peer."""
        disruptions = self.disruptions(node, peer)
        return Finding(
            self.provider(node), what, detail, next((each for each in DISRUPTIONS if each in disruptions), "")
        )

    def blame(self, step: Step, what: str, detail: str = "") -> Finding:
        return self.finding(step.node, what, f"{step}: {detail}" if detail else str(step), step.peer)
