"""A record by operation, and what may have come between each two nodes."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations

from srdlab.hunt.plan import Step
from srdlab.hunt.record import Event, Kind, Phase, Record
from srdlab.spec.faults import Fault

DEATH = "a peer's death"
NEW_ENDPOINT = "a peer's new endpoint"
DEVICE_ERROR = "a device error"
REMOVAL = "an address's removal"
RECKLESS_REMOVAL = "an address's removal in flight"
CLOSED_MR = "an MR's closing in flight"
UPSETS = (DEATH, CLOSED_MR, RECKLESS_REMOVAL, NEW_ENDPOINT, DEVICE_ERROR, REMOVAL)  # the gravest first
BY_ACTION = {"die": DEATH, "reopen": NEW_ENDPOINT, "forget": REMOVAL, "close-mr": CLOSED_MR}

# libfabric does not say that operations end when their peer fails, or that traffic resumes. These providers do.
RESILIENT = {"srd"}


@dataclass(frozen=True)
class Finding:
    provider: str
    what: str
    detail: str
    upset: str = ""
    undefined: bool = False  # the plan did what libfabric leaves undefined

    @property
    def signature(self) -> str:
        """The same for each occurrence of one bug, as far as can be told."""
        return (
            f"{'[undefined use] ' * self.undefined}{self.provider}: {self.what}{self.upset and ', after '}{self.upset}"
        )


class History:
    def __init__(self, record: Record) -> None:
        self.record, self.nodes = record, range(record.plan.nodes)
        self._by_kind: dict[int, list[Event]] = defaultdict(list)
        for event in record.events:
            self._by_kind[event.kind].append(event)
        self.began, self.ended, self.refused = map(self._first_of, (Kind.BEGAN, Kind.ENDED, Kind.REFUSED))
        self.finished = {event.node for event in self.events(Kind.FINISHED)}
        self.is_reckless = any(step.is_reckless for step in self.began)
        self.fired = {fault.kind for fault in record.fired}
        # For each two nodes, the position from which each upset may have been at work.
        self._upsets: dict[frozenset[int], dict[str, int]] = {
            frozenset(pair): {} for pair in combinations(self.nodes, 2)
        }
        for step, event in self.began.items():
            for upset, node, peer in self._upsets_by(step):
                for pair in self._between(node, peer):
                    self._upsets[pair].setdefault(upset, event.position)

    def events(self, kind: int) -> list[Event]:
        return self._by_kind[kind]

    def _first_of(self, kind: int) -> dict[Step, Event]:
        first: dict[Step, Event] = {}
        for event in self.events(kind):
            if event.step:
                first.setdefault(event.step, event)
        return first

    def _between(self, node: int | None, peer: int | None) -> list[frozenset[int]]:
        return [pair for pair in self._upsets if {node, peer} <= {None, *pair}]

    def _upsets_by(self, step: Step) -> list[tuple[str, int | None, int | None]]:
        if step.do in BY_ACTION:
            return [(RECKLESS_REMOVAL if step.reckless else BY_ACTION[step.do], step.node, step.peer)]
        fault = step.spec and Fault(step.spec)
        if not fault or fault.spec not in {each.spec for each in self.record.fired}:
            return []
        if fault.kind == "kill":
            return [(DEATH, node, None) for node in self.nodes if node not in self.finished]
        return [(DEVICE_ERROR, *fault.route)] * (fault.kind in ("error", "partition"))

    def upsets(self, node: int, peer: int | None, before: float = math.inf) -> set[str]:
        """With no peer, between that node and any."""
        pairs = (self._upsets[pair] for pair in self._between(node, peer))
        return {upset for pair in pairs for upset, position in pair.items() if position < before}

    def is_resilient(self, node: int, peer: int | None) -> bool:
        pairs = [pair for pair in self._between(node, peer) if self._upsets[pair]]
        return all(self.record.fates[each].provider in RESILIENT for pair in pairs for each in pair)

    def may_fail(self, step: Step, at: float = math.inf) -> bool:
        """Whether something has happened that explains an error, or a loss."""
        upsets, resilient = self.upsets(step.node, step.peer, at), self.is_resilient(step.node, step.peer)
        if resilient and step in self.record.farewells:
            return DEATH in upsets
        # A card refuses RDMA from a host that it has no address handle for.
        return bool(upsets - {REMOVAL} if resilient and step.do not in ("read", "write") else upsets)

    def last_life_began(self, node: int) -> int:
        """The position from which events are of the node's last endpoint."""
        reopenings = [event.position for step, event in self.began.items() if (step.do, step.node) == ("reopen", node)]
        return max(reopenings, default=0)

    def left_open(self) -> list[Step]:
        """The operations that had not ended when everything was closed."""
        return [event.step for event in self.events(Kind.DROPPED) if event.step and event.phase == Phase.CLOSING]

    def provider(self, node: int) -> str:
        return self.record.fates[node].provider + "-direct" * (self.record.plan.path == "direct")

    def finding(self, node: int, what: str, detail: str = "", peer: int | None = None) -> Finding:
        upsets = self.upsets(node, peer)
        return Finding(self.provider(node), what, detail, next((each for each in UPSETS if each in upsets), ""))

    def blame(self, step: Step, what: str, detail: str = "") -> Finding:
        return self.finding(step.node, what, f"{step}: {detail}" if detail else str(step), step.peer)
