"""A record's events by step, and the disruptions between each pair of nodes, which may excuse a failure."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations

from srdlab.hunt.enums import Kind, Phase
from srdlab.hunt.plan import Step
from srdlab.hunt.record import Event, Record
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


class History:
    def __init__(self, record: Record) -> None:
        self.record, self.nodes = record, range(record.plan.nodes)
        self._by_kind: dict[int, list[Event]] = defaultdict(list)
        for event in record.events:
            self._by_kind[event.kind].append(event)
        self.started, self.completed, self.refused = map(self._first_of, (Kind.STARTED, Kind.COMPLETED, Kind.REFUSED))
        self.finished = {event.node for event in self.events(Kind.FINISHED)}
        self.is_reckless = any(step.is_reckless for step in self.started)
        self.fired = {fault.kind for fault in record.fired}
        # For each pair of nodes, the position in the log from which each disruption may have had an effect.
        self._disruptions: dict[frozenset[int], dict[str, int]] = {
            frozenset(pair): {} for pair in combinations(self.nodes, 2)
        }
        for step, event in self.started.items():
            for disruption, node, peer in self._disruptions_by(step):
                for pair in self._between(node, peer):
                    self._disruptions[pair].setdefault(disruption, event.position)

    def events(self, kind: int) -> list[Event]:
        return self._by_kind[kind]

    def _first_of(self, kind: int) -> dict[Step, Event]:
        first: dict[Step, Event] = {}
        for event in self.events(kind):
            if event.step:
                first.setdefault(event.step, event)
        return first

    def _between(self, node: int | None, peer: int | None) -> list[frozenset[int]]:
        return [pair for pair in self._disruptions if {node, peer} <= {None, *pair}]

    def _disruptions_by(self, step: Step) -> list[tuple[str, int | None, int | None]]:
        if step.do in BY_ACTION:
            return [(RECKLESS_REMOVAL if step.reckless else BY_ACTION[step.do], step.node, step.peer)]
        fault = step.spec and Fault(step.spec)
        if not fault or fault.spec not in {each.spec for each in self.record.fired}:
            return []
        if fault.kind == "kill":
            return [(DEATH, node, None) for node in self.nodes if node not in self.finished]
        return [(DEVICE_ERROR, *fault.source_and_target)] * (fault.kind in ("error", "partition"))

    def disruptions(self, node: int | None, peer: int | None, before: float = math.inf) -> set[str]:
        """The disruptions between two nodes that started before a position. None means any node."""
        pairs = (self._disruptions[pair] for pair in self._between(node, peer))
        return {disruption for pair in pairs for disruption, position in pair.items() if position < before}

    def is_resilient(self, node: int, peer: int | None) -> bool:
        pairs = [pair for pair in self._between(node, peer) if self._disruptions[pair]]
        return all(self.record.drivers[each].provider in RESILIENT for pair in pairs for each in pair)

    def may_fail(self, step: Step, at: float = math.inf) -> bool:
        """Whether a disruption before that position excuses an error of the step, or a lost message."""
        disruptions, resilient = self.disruptions(step.node, step.peer, at), self.is_resilient(step.node, step.peer)
        if resilient and step in self.record.pings:
            return DEATH in disruptions
        # A card refuses RDMA from a host that it has no address handle for.
        return bool(disruptions - {REMOVAL} if resilient and step.do not in ("read", "write") else disruptions)

    def last_reopened_at(self, node: int) -> int:
        """The position of the node's last reopen step, or 0. Later events belong to its last endpoint."""
        reopenings = [
            event.position for step, event in self.started.items() if (step.do, step.node) == ("reopen", node)
        ]
        return max(reopenings, default=0)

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
