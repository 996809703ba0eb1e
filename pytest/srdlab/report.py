"""What a finished run has to say: its warnings, and the JSON report."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from srdlab.fabric import Fabric
from srdlab.run import Outcome, Run
from srdlab.values import plural

FORMAT_VERSION = 1
COUNTED_VERBS = ("alloc_ucontext", "alloc_pd", "reg_mr", "create_cq", "create_qp", "create_ah")


def hostname(node: int) -> str:
    return f"srdlab-node{node}"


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


def failed_commands(fabric: Fabric) -> Iterator[str]:
    for node in range(fabric.nodes):
        counters = fabric.counters(node)
        if failed := [f"{verb} x{counters[f'{verb}_err']}" for verb in COUNTED_VERBS if counters[f"{verb}_err"]]:
            yield f"control commands that failed on node {node}: {', '.join(failed)}"


def objections(run: Run, outcome: Outcome) -> Iterator[str]:
    """The reasons why a pass may prove nothing. --strict makes each a failure."""
    fabric = run.fabric
    if not any(fabric.counters(node)[name] for node in range(fabric.nodes) for name in ("tx_pkts", "rdma_write_wrs")):
        # A program that failed has its own reason, and a guess would only mislead.
        yield "the device carried no traffic" + ("" if outcome.status else f": {_why_no_traffic(fabric)}")
    for fault in fabric.faults():
        if not fault.fired:
            matches = f"its triggers spared {plural(fault.matched, 'match')}" if fault.matched else "nothing matched it"
            yield f"fault '{fault.spec}' never fired: {matches}"
    for number, node in enumerate(run.config.by_node):
        loaded = fabric.node(number).libfabric
        if node.libfabric and loaded and Path(loaded).resolve() != (node.libfabric / "libfabric.so.1").resolve():
            yield f"node {number} used {loaded}, not the libfabric in {node.libfabric}; the program's RPATH comes first"
    for misuse in fabric.misuse():
        yield f"device misuse: {misuse}"


def build(run: Run, outcome: Outcome, exit_status: int, warnings: list[str]) -> dict[str, Any]:
    fabric = run.fabric
    return {
        "version": FORMAT_VERSION,
        "seed": fabric.seed,
        "exit": exit_status,
        "timed_out": outcome.timed_out,
        "commands": [{"argv": process.command, "exit": process.status} for process in outcome.processes],
        "nodes": [
            {
                "node": number,
                "hostname": hostname(number),
                "device": node.profile.name,
                "libfabric": fabric.node(number).libfabric,
                "counters": fabric.counters(number),
                "packets": dict(fabric.packets(number)),
                "nics": [
                    {"name": card.name, "gid": card.gid, "counters": fabric.counters(number, nic)}
                    for nic in range(fabric.nics)
                    for card in [fabric.card(number, nic)]
                ],
            }
            for number, node in enumerate(run.config.by_node)
        ],
        "packets": dict(fabric.packets()),
        "faults": [asdict(fault) for fault in fabric.faults()],
        "misuse": [asdict(misuse) for misuse in fabric.misuse()],
        "warnings": warnings,
        "hang": outcome.hang and asdict(outcome.hang),
    }
