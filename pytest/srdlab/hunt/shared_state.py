"""Python's side of struct hunt_shared_state: steps go in before a run, and events come out after it."""

import mmap
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from itertools import count, permutations
from typing import IO

from srdlab._control import ffi, lib
from srdlab.control.state import text_of
from srdlab.hunt.enums import ACTION_CODES, Phase
from srdlab.hunt.plan import Plan, Step
from srdlab.hunt.record import DriverResult, Event
from srdlab.process.spawn import Process
from srdlab.spec import protocol
from srdlab.spec.faults import Fault

_STEP_FIELDS = {field.name for field in fields(Step)} & dict(ffi.typeof("struct hunt_step").fields).keys()
_TIMEOUT_STATUSES = {status for status, name in protocol.STATUSES.items() if name in ("unresponsive", "unreachable")}


def _pings(plan: Plan) -> list[Step]:
    """Each node inserts every peer's current address, and then sends to every peer."""
    ids = count(max((step.id for step in plan.steps), default=0) + 1)
    pairs = list(permutations(range(plan.nodes), 2))
    return [Step(next(ids), node, do, peer, size=8 * (do == "send")) for do in ("meet", "send") for node, peer in pairs]


def _fault_statuses(plan: Plan) -> set[int]:
    """The device statuses with which the plan's faults can fail a work request."""
    faults = [Fault(step.spec) for step in plan.steps if step.spec and not plan.one_node]
    statuses = {fault.to_c().status for fault in faults if fault.kind == "error"}
    return statuses | (_TIMEOUT_STATUSES if any(fault.kind == "partition" for fault in faults) else set())


class SharedState:
    def __init__(self, file: IO[bytes], plan: Plan, providers: Sequence[str]) -> None:
        """Sizes and maps an empty file, which the workload drivers will map too, and writes the plan there."""
        file.truncate(ffi.sizeof("struct hunt_shared_state"))
        self._state = state = ffi.from_buffer("struct hunt_shared_state *", mmap.mmap(file.fileno(), 0))
        self._planned = [*plan.steps, *_pings(plan)]

        index_of = {step.id: index for index, step in enumerate(self._planned)}
        for index, step in enumerate(self._planned):
            state.steps[index] = {name: getattr(step, name) for name in _STEP_FIELDS} | {
                "action": ACTION_CODES[step.do],
                "phase": Phase.FAULTY if index < len(plan.steps) else Phase.PINGING,
                "peer": lib.HUNT_NONE if step.peer is None else step.peer,
                "of_index": lib.HUNT_NONE if step.of is None else index_of[step.of],
                "target_of": index,
                "tagged": step.tag is not None,
                "tag": step.tag or 0,
                "time_ns": step.us * 1000,
            }
            if step.spec:
                rule = Fault(step.spec).to_c()
                if plan.one_node:
                    rule.node = rule.to = lib.SRDLAB_ANY_NODE
                state.steps[index].fault = rule[0]
        for sharers in plan.sharers():
            for number, step in enumerate(sharers):
                state.steps[index_of[step.id]].target_of = index_of[sharers[0].id]
                state.steps[index_of[step.id]].sharer = number
        state.accel, state.fault_statuses = plan.has_accel, sorted(_fault_statuses(plan))
        state.direct, state.event_queue = plan.path == "direct", plan.event_queue
        state.one_node, state.remote_copies = plan.one_node, plan.remote_copies
        state.node_count, state.step_count = plan.nodes, len(self._planned)
        state.largest_message = max(step.size for step in self._planned if step.do == "send")
        for node, provider in enumerate(providers):
            state.nodes[node].provider, state.nodes[node].has_steps = provider.encode(), True

    @property
    def retries(self) -> int:
        return int(self._state.retries)

    def stats(self) -> Counter[str]:
        """srd's statistics, summed over all endpoints."""
        total: Counter[str] = Counter()
        for node in self._state.nodes[0 : self._state.node_count]:
            total.update({text_of(stat.name): stat.value for stat in node.stats if stat.value})
        return total

    def has_opened_endpoint(self, node: int) -> bool:
        return bool(self._state.nodes[node].ep_generation)

    def steps(self) -> list[Step]:
        """The steps that were written, and then the drivers' wildcard receives and parts of multi-receives."""
        added = self._state.steps[len(self._planned) : self._state.step_count]
        return self._planned + [
            Step(
                number,
                each.node,
                "recv",
                peer=None if each.peer == lib.HUNT_NONE else each.peer,
                of=None if each.of_index == lib.HUNT_NONE else self._planned[each.of_index].id,
                size=each.size,
                tag=0 if each.tagged else None,
                ignore=each.ignore,
            )
            for number, each in enumerate(added, self._planned[-1].id + 1)
        ]

    def events(self, steps: list[Step]) -> list[Event]:
        """The log. An event refers to its step by an object of that list, which steps() returned."""
        by_index = dict(enumerate(steps))
        return [
            Event(
                position=position,
                kind=event.kind,
                phase=event.phase,
                node=event.node,
                step=by_index.get(event.step),
                source=None if event.source == lib.HUNT_NONE else event.source,
                error=event.error,
                prov_errno=event.prov_errno,
                flags=event.flags,
                length=event.length,
                tag=event.tag,
                data=event.data,
                buffer_offset=event.buffer_offset,
                since=event.since,
                peer_is_gone=event.peer_is_gone,
                generations=bytes(event.generations),
                polled_by=list(event.polled_by),
                content=event.check.content,
                payload_of=by_index.get(event.check.step),
                wrong_offset=event.check.offset,
                value=event.check.value,
                call=text_of(event.call),
            )
            for position, event in enumerate(self._state.events[0 : self._state.event_count])
        ]

    def driver_result(self, node: int, process: Process, output: str) -> DriverResult:
        state = self._state.nodes[node]
        return DriverResult(
            provider=text_of(state.provider),
            version=divmod(state.version, 1 << 16),
            status=process.status,
            signal=process.signal,
            call=text_of(state.call),
            frames=[(int(offset, 16), path) for offset, path in re.findall(r"(0\w*) (.*)\n", text_of(state.frames))],
            output=output,
            own_rings=state.own_rings,
        )
