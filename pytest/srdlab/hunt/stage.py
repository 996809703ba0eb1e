"""Playing a plan: a fresh fabric in lockstep, and an actor on each node."""

import mmap
import os
import re
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, permutations
from pathlib import Path
from typing import IO, Any

from srdlab._control import ffi, lib
from srdlab.control.state import text_of
from srdlab.hunt.plan import ACTIONS, Plan, Step
from srdlab.hunt.record import Event, Fate, Kind, Phase, Record
from srdlab.process.spawn import Process, wait_for_any
from srdlab.spec import profile
from srdlab.spec.config import Config, check_node, libfabric_in, spread
from srdlab.spec.faults import Fault
from srdlab.targets.model.run import Run
from srdlab.util import installation
from srdlab.util.errors import SrdlabError, Unavailable, UsageError

# Actors end any wait by themselves, in virtual time. This is for a provider that blocks in the kernel.
TIMEOUT_SECONDS = 60
TRACE_SIZE = "16M"
OUTPUT_TAIL_SIZE = 2000
TUNABLES = (
    "ENABLE_SHM_TRANSFER=0",  # shm would not take turns
    "USE_DATA_PATH_DIRECT=0",  # nor would a provider that polls the rings itself
    "USE_HUGE_PAGE=0",
    "RX_SIZE=256",  # touching the usual pools would be most of a seed's time
    "TX_SIZE=256",
)


class _DeterministicConfig(Config):
    deterministic = True


@dataclass(frozen=True)
class Cast:
    """Who plays. The providers and run-times are comma lists by node, which repeat."""

    provider: str = "efa"
    libfabric: str = ""
    env: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"\w{1,63}", name) for name in self.providers(lib.HUNT_MAX_NODES)):
            raise UsageError(f"--provider '{self.provider}' is not a name, or a comma list of names")
        for prefix in filter(None, self.prefixes(lib.HUNT_MAX_NODES)):
            libfabric_in(str(prefix))
        Config(nodes=2, env=self.env)

    def providers(self, nodes: int) -> list[str]:
        return [str(name) for name in spread("--provider", self.provider.split(","), lib.HUNT_MAX_NODES)[:nodes]]

    def prefixes(self, nodes: int) -> list[str | Path | None]:
        return spread("--libfabric", self.libfabric, lib.HUNT_MAX_NODES)[:nodes]


def _variables(plan: Plan, cast: Cast) -> list[str]:
    # Freed memory is overwritten, and pools are touched a huge page at a time.
    variables = ["MALLOC_PERTURB_=165", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"]
    variables.append("IPATH_NO_BACKTRACE=1")  # or a library of Debian's build turns a crash into a file and an exit
    for node, provider in enumerate(cast.providers(plan.nodes)):
        variables.append(f"{node}:FI_PROVIDER={provider}")
        # Before 1.18, RDMA has to be asked for, and a card without it is then fatal.
        has_rdma = profile.load(str(spread("device", plan.device, plan.nodes)[node])).values["rdma_read"]
        for tunable in (f"USE_DEVICE_RDMA={int(has_rdma)}", *TUNABLES, *plan.tunables):
            only, _, setting = tunable.rpartition(":")
            if not only or check_node(only, plan.nodes) == node:
                variables.append(f"{node}:FI_{provider.upper()}_{setting}")
        variables += [f"{node}:{each}" for each in cast.env if not re.match(r"\d+:", each)]
    return variables + [each for each in cast.env if re.match(r"\d+:", each)]


def _farewells(plan: Plan) -> list[Step]:
    ids = count(max((step.id for step in plan.steps), default=0) + 1)
    routes = list(permutations(range(plan.nodes), 2))
    return [
        Step(next(ids), node, do, peer, size=8 * (do == "send")) for do in ("meet", "send") for node, peer in routes
    ]


def _or_none(number: int | None) -> int:
    return int(lib.HUNT_NONE) if number is None else number


def _write_script(board: Any, plan: Plan, cast: Cast, steps: list[Step]) -> None:
    index_of = {step.id: index for index, step in enumerate(steps)}
    for index, step in enumerate(steps):
        board.steps[index] = {
            **{name: getattr(step, name) for name in ("node", "size", "ignore", "pieces", "far_pieces")},
            **{name: getattr(step, name) for name in ("registered", "delivery", "more", "data", "inject", "reckless")},
            "action": list(ACTIONS).index(step.do),
            "phase": Phase.FAULTY if index < len(plan.steps) else Phase.FAREWELL,
            "peer": _or_none(step.peer),
            "subject": _or_none(None if step.of is None else index_of[step.of]),
            "tagged": step.tag is not None,
            "tag": step.tag or 0,
            "time_ns": step.us * 1000,
        }
        if step.spec:
            rule = Fault(step.spec).to_c()
            board.steps[index].fault = rule[0]
    board.direct, board.event_queue = plan.path == "direct", plan.event_queue
    board.node_count, board.step_count = plan.nodes, len(steps)
    board.largest_message = max(step.size for step in steps if step.do == "send")
    for node, provider in enumerate(cast.providers(plan.nodes)):
        board.nodes[node].provider, board.nodes[node].has_steps = provider.encode(), True


def _added_receives(board: Any, scripted: list[Step]) -> list[Step]:
    added = (board.steps[index] for index in range(len(scripted), board.step_count))
    return [
        Step(number, each.node, "recv", size=each.size, tag=0 if each.tagged else None, ignore=each.ignore)
        for number, each in enumerate(added, scripted[-1].id + 1)
    ]


def _events(board: Any, steps: list[Step]) -> list[Event]:
    by_index = dict(enumerate(steps))
    return [
        Event(
            position,
            *(each.kind, each.phase, each.node, by_index.get(each.step)),
            None if each.source == lib.HUNT_NONE else each.source,
            *(each.error, each.provider_error, each.flags, each.length, each.tag, each.data),
            *(each.sight.content, by_index.get(each.sight.step), each.sight.offset, text_of(each.call)),
        )
        for position, each in enumerate(board.events[0 : board.event_count])
    ]


def _fate(node: Any, process: Process, output: IO[bytes]) -> Fate:
    frames = [(int(offset, 16), path) for offset, path in re.findall(r"(0\w*) (.*)\n", text_of(node.frames))]
    output.seek(max(output.seek(0, os.SEEK_END) - OUTPUT_TAIL_SIZE, 0))
    tail = output.read().decode(errors="replace").strip()
    return Fate(
        text_of(node.provider),
        divmod(node.version, 1 << 16),
        process.status,
        process.signal,
        text_of(node.call),
        frames,
        tail,
    )


def _await_end(board: Any, actors: list[Process]) -> None:
    deadline, running = time.monotonic() + TIMEOUT_SECONDS, actors
    while running and wait_for_any(running, deadline - time.monotonic()):
        running = [actor for actor in actors if actor.status is None]
        if any(
            actor not in running and actor.status and not board.nodes[node].life for node, actor in enumerate(actors)
        ):
            return  # the others may be waiting for it to join


def _check_offer(plan: Plan, board: Any, fates: list[Fate]) -> None:
    for event in board.events[0 : min(board.event_count, plan.nodes)]:
        if event.kind == Kind.FAILED and text_of(event.call) == "fi_getinfo":
            fate = fates[event.node]
            message = "libfabric {}.{} offers no {} endpoint of a provider '{}'"
            raise Unavailable(message.format(*fate.version, plan.path, fate.provider))


def _memory_file() -> IO[bytes]:
    return open(os.memfd_create("srdlab-hunt"), "r+b")


def play(plan: Plan, cast: Cast, trace: Path | None = None) -> Record:
    config = _DeterministicConfig(
        nodes=plan.nodes,
        device=plan.device,
        set=plan.set,
        seed=plan.seed,
        libfabric=cast.prefixes(plan.nodes),
        env=_variables(plan, cast),
        trace_size=TRACE_SIZE if trace else 0,
    )
    farewells = _farewells(plan)
    steps = [*plan.steps, *farewells]
    with ExitStack() as stack:
        file = stack.enter_context(_memory_file())
        file.truncate(ffi.sizeof("struct hunt_board"))
        memory = mmap.mmap(file.fileno(), 0)
        board = ffi.from_buffer("struct hunt_board *", memory)
        _write_script(board, plan, cast, steps)

        outputs = [stack.enter_context(_memory_file()) for _ in range(plan.nodes)]
        command = [str(installation.HUNT_DRIVER), str(file.fileno())]
        run = stack.enter_context(Run(config, reuse_folder=True))
        fabric, actors = (
            run.fabric,
            [
                run.start(
                    command, node, stdin=subprocess.DEVNULL, stdout=output, stderr=output, inherit=[file.fileno()]
                )
                for node, output in enumerate(outputs)
            ],
        )
        _await_end(board, actors)
        fates = [_fate(board.nodes[node], actors[node], outputs[node]) for node in range(plan.nodes)]
        for node, fate in enumerate(fates):
            if fate.status and not fate.signal and not board.nodes[node].life:
                raise SrdlabError(f"node {node} could not start: {fate.output}")
        _check_offer(plan, board, fates)
        if trace:
            fabric.write_trace(trace)

        steps += _added_receives(board, steps)
        return Record(
            plan=plan,
            steps=steps,
            farewells=frozenset(farewells),
            events=_events(board, steps),
            fates=fates,
            fired=[Fault(state.spec) for state in fabric.faults() if state.fired],
            misuse=fabric.misuse(),
            packets=fabric.packets(),
            statuses=fabric.statuses(),
            retries=board.retries,
        )
