"""Playing a plan: a deterministic run of the model, with a workload driver on each node.

Each node is one process with one endpoint and no threads, and only one node runs at a time. A seeded scheduler switches
nodes between steps and at empty polls of the card, including those inside `fi_close`. Clocks, sleeps and `getrandom`
are virtual, and the clock jumps ahead while nothing happens. A run has four phases, each of which ends after 20 virtual
seconds without activity:

1. The plan's steps run under its faults.
2. The faults are removed, and a receive is posted for every message that is left.
3. Each node sends to every other, to show that they can still communicate.
4. Receives that are left are cancelled, and everything is closed.

Before closing, nodes 0 and 2 remove the addresses of endpoints that a peer has replaced. The packet pools are made
small. A spin ends after a second of CPU time, and a deadlock after a second asleep. Each run has its own abstract
sockets and shared memory objects, so that runs can go side by side.
"""

import re
import signal
import subprocess
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO

from srdlab.control.trace import reader
from srdlab.hunt.deadlock import DeadlockWatch
from srdlab.hunt.enums import Kind
from srdlab.hunt.plan import Plan
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.record import DriverResult, Event, Record
from srdlab.hunt.shared_state import SharedState
from srdlab.process.spawn import Process, wait_for_any
from srdlab.spec.config import Config, spread
from srdlab.spec.faults import Fault
from srdlab.targets.model.run import Run
from srdlab.util import installation, memfd, sanitizer
from srdlab.util.errors import SrdlabError, Unavailable, UsageError

# A driver ends its own waits and spins, and a DeadlockWatch finds it blocked. This limit is for what escapes both.
TIMEOUT_SECONDS = 60
LOOK_SECONDS = 0.5
TRACE_SIZE = "16M"
OUTPUT_TAIL_SIZE = 2000


class _ScheduledConfig(Config):
    joins_scheduler = True


def _memory_file() -> IO[bytes]:
    return open(memfd.create("srdlab-hunt"), "r+b")


def _wait_for_drivers(state: SharedState, processes: list[Process]) -> None:
    deadline, running, watch = time.monotonic() + TIMEOUT_SECONDS, processes, DeadlockWatch()
    while running and time.monotonic() < deadline:
        if not wait_for_any(running, LOOK_SECONDS):
            by_pid = {process.pid: process for process in running}
            for pid in watch.look(by_pid):
                by_pid[pid].send_signal(signal.SIGALRM)  # the driver leaves a backtrace, and dies
        running = [process for process in processes if process.status is None]
        for node, process in enumerate(processes):
            if process not in running and process.status and not state.has_opened_endpoint(node):
                return  # the other drivers may be waiting for this one to join the scheduler


def _check_setup(plan: Plan, state: SharedState, drivers: list[DriverResult], events: list[Event]) -> None:
    """Raises if the plan never began, which is no finding against the provider."""
    for node, driver in enumerate(drivers):
        has_crashed = driver.signal or sanitizer.report_in(driver.output)
        if driver.status and not has_crashed and not state.has_opened_endpoint(node):
            raise SrdlabError(f"node {node} could not start: {driver.output}")
    for event in events[: plan.nodes]:
        if event.kind == Kind.CALL_FAILED and event.call == "fi_getinfo":
            driver = drivers[event.node]
            message = "libfabric {}.{} offers no {} endpoint of a provider '{}'"
            raise Unavailable(message.format(*driver.version, plan.path, driver.provider))


def _on_one_node(config: Config) -> Config:
    """Only node 0 of that configuration, with the variables that all nodes have. Each driver is given the others."""
    first, *others = config.by_node
    if any(each.libfabric != first.libfabric for each in others):
        raise UsageError("on one node, --libfabric takes one folder")
    return replace(
        config,
        nodes=1,
        device=spread("device", config.device, config.nodes)[:1],
        set=[each for each in config.set if not re.match(r"0*[1-9]\d*:", each)],
        libfabric=[first.libfabric],
        env={name: value for name, value in first.env.items() if all(each.env.get(name) == value for each in others)},
    )


def _own_variables(config: Config, run: Run, node: int) -> dict[str, str]:
    return {name: value for name, value in config.by_node[node].env.items() if name not in run.config.by_node[0].env}


def _traced_packets(run: Run) -> list[reader.Event]:
    with _memory_file() as file:
        path = Path(f"/proc/self/fd/{file.fileno()}")
        run.fabric.write_trace(path)
        return [each for each in reader.read(path).events if each.kind == reader.Kind.PACKET]


def play(plan: Plan, choice: ProviderChoice, trace: Path | None = None) -> Record:
    needs_deliveries = not plan.one_node and any(step.fails_packets for step in plan.steps)
    config = _ScheduledConfig(
        nodes=plan.nodes,
        device=plan.device,
        set=plan.set,
        seed=plan.seed,
        accel=int(plan.has_accel),
        libfabric=choice.prefixes(plan.nodes),
        env=choice.variables(plan),
        trace_size=TRACE_SIZE if trace or needs_deliveries else 0,
    )
    with ExitStack() as stack:
        file = stack.enter_context(_memory_file())
        state = SharedState(file, plan, choice.providers(plan.nodes))
        outputs = [stack.enter_context(_memory_file()) for _ in range(plan.nodes)]
        run = stack.enter_context(Run(_on_one_node(config) if plan.one_node else config, reuse_folder=True))
        command = [str(installation.HUNT_DRIVER), str(file.fileno())]
        processes = [
            run.start(
                [*command, str(node)],
                node=0 if plan.one_node else node,
                env=_own_variables(config, run, node) if plan.one_node else None,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                inherit=[file.fileno()],
            )
            for node, output in enumerate(outputs)
        ]
        _wait_for_drivers(state, processes)

        tails = [sanitizer.tail_with_report(output, OUTPUT_TAIL_SIZE) for output in outputs]
        drivers = [state.driver_result(node, processes[node], tails[node]) for node in range(plan.nodes)]
        steps = state.steps()
        events = state.events(steps)
        _check_setup(plan, state, drivers, events)
        if trace:
            run.fabric.write_trace(trace)
        return Record(
            plan=plan,
            steps=steps,
            events=events,
            drivers=drivers,
            fired=[Fault(fault.spec) for fault in run.fabric.faults() if fault.fired],
            misuse=run.fabric.misuse(),
            packets=run.fabric.packets(),
            statuses=run.fabric.statuses(),
            retries=state.retries,
            stats=state.stats(),
            traced=_traced_packets(run) if needs_deliveries else [],
            resilient=choice.resilient,
        )
