"""What a finished run has to say: its warnings, and the JSON report."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from srdlab.fabric import Fabric
from srdlab.run import Run
from srdlab.testbed import Outcome, Testbed
from srdlab.values import plural

FORMAT_VERSION = 1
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


def failed_commands(run: Testbed) -> Iterator[str]:
    for node in range(run.nodes):
        counters = run.controls.counters(node)
        if failed := [f"{verb} x{counters[f'{verb}_err']}" for verb in COUNTED_VERBS if counters[f"{verb}_err"]]:
            yield f"control commands that failed on node {node}: {', '.join(failed)}"


def objections(run: Testbed, outcome: Outcome) -> Iterator[str]:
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
        yield from _objections_of_the_model(run)


def _objections_of_the_model(run: Run) -> Iterator[str]:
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
