"""What a finished run has to say: its warnings, and the JSON report."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from srdlab.control.fabric import Fabric
from srdlab.spec.protocol import status_text
from srdlab.targets.model.run import Run
from srdlab.targets.testbed import Outcome, Testbed
from srdlab.util.values import plural

FORMAT_VERSION = 1
BAD_DESTINATION = 9
FAULTS_SHOWN = 8
COUNTED_VERBS = ("alloc_ucontext", "alloc_pd", "reg_mr", "create_cq", "create_qp", "create_ah")


def _why_no_traffic(fabric: Fabric) -> str:
    users = [node for node in range(fabric.nodes) if fabric.node(node).processes]
    if not users:
        why = "no process opened a card; a libfabric without the efa provider, or Debian 12's MPICH, never does"
    elif len(users) == 1:
        why = f"only node {users[0]} opened a card, and within one node libfabric's efa provider uses shm"
    else:
        why = (
            "cards were opened, and then another provider or shared memory was used; "
            "MPICH needs MPIR_CVAR_CH4_NETMOD=ofi and MPIR_CVAR_NOLOCAL=1"
        )
    return why


def _failed_commands(run: Testbed) -> Iterator[str]:
    nodes_by_failures = defaultdict(list)
    for node in range(run.nodes):
        counters = run.controls.counters(node)
        if failed := [f"{verb} x{counters[f'{verb}_err']}" for verb in COUNTED_VERBS if counters.get(f"{verb}_err")]:
            nodes_by_failures[", ".join(failed)].append(str(node))
    for failures, nodes in nodes_by_failures.items():
        where = f"node {nodes[0]}" if len(nodes) == 1 else f"each of nodes {', '.join(nodes)}"
        yield f"control commands that failed on {where}: {failures}"


def _first_death(fabric: Fabric) -> Iterator[str]:
    nodes = [fabric.node(node) for node in range(fabric.nodes)]
    for node, info in enumerate(nodes):
        if info.first_missed_by is not None:
            others = sum(each.lost_processes for each in nodes) - 1
            yield (
                f"a process on node {node} ended with its QP open, and a request of node {info.first_missed_by} was "
                f"the first to fail for it, with {status_text(BAD_DESTINATION)}"
            ) + f"; {plural(others, 'other')} also ended with a QP open" * (others > 0)


def circumstances(run: Testbed) -> Iterator[str]:
    """What the cards saw that may explain a failure."""
    yield from _failed_commands(run)
    fired = [f"{fault.spec} x{fault.fired}" for fault in run.controls.faults() if fault.fired]
    if fired:
        yield f"faults that fired: {'; '.join(fired[:FAULTS_SHOWN])}" + "; ..." * (len(fired) > FAULTS_SHOWN)
    if isinstance(run, Run):
        yield from _first_death(run.fabric)


def warnings(run: Testbed, outcome: Outcome) -> Iterator[str]:
    """The reasons why a pass may prove nothing. --strict makes each a failure."""
    by_node = [run.controls.counters(node) for node in range(run.nodes)]
    if not any(counters.get(name) for counters in by_node for name in ("tx_pkts", "rdma_write_wrs")):
        # A program that failed has its own reason, and a guess would only mislead.
        guess = f": {_why_no_traffic(run.fabric)}" if isinstance(run, Run) and not outcome.status else ""
        yield "the device carried no traffic" + guess
    for fault in run.controls.faults():
        if not fault.fired:
            matches = f"its triggers spared {plural(fault.matched, 'match')}" if fault.matched else "nothing matched it"
            yield f"fault '{fault.spec}' never fired: {matches}"
    if isinstance(run, Run):
        yield from _warnings_of_the_model(run)


def _warnings_of_the_model(run: Run) -> Iterator[str]:
    fabric = run.fabric
    for number, node in enumerate(run.config.by_node):
        loaded = fabric.node(number).libfabric
        if node.libfabric and loaded and Path(loaded).resolve() != (node.libfabric / "libfabric.so.1").resolve():
            yield f"node {number} used {loaded}, not the libfabric in {node.libfabric}; the program's RPATH comes first"
    for misuse in fabric.misuse():
        yield f"device misuse: {misuse}"


def build(run: Testbed, outcome: Outcome, exit_status: int, warnings: list[str]) -> dict[str, Any]:
    controls = run.controls
    return {
        "version": FORMAT_VERSION,
        "seed": run.seed,
        "target": run.target,
        "exit": exit_status,
        "timed_out": outcome.timed_out,
        "commands": [{"argv": process.command, "exit": process.status} for process in outcome.processes],
        "nodes": [
            {
                "node": node,
                **run.identity(node),
                "counters": controls.counters(node),
                "packets": dict(controls.packets(node)),
                "nics": [
                    {"name": card.name, "gid": card.gid, "counters": controls.counters(node, nic)}
                    for nic, card in enumerate(run.cards(node))
                ],
            }
            for node in range(run.nodes)
        ],
        "packets": dict(controls.packets()),
        "faults": [asdict(fault) for fault in controls.faults()],
        "misuse": [asdict(misuse) for misuse in run.fabric.misuse()] if isinstance(run, Run) else [],
        "warnings": warnings,
        "hang": outcome.hang and asdict(outcome.hang),
    }
