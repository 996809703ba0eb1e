"""What a finished run has to say: its warnings, and the JSON report.

The report has `version` 1, and later releases may add fields.

- `seed`, `target`, `exit`, `timed_out`; for a deterministic run also `digest` and `virtual_seconds`.
- `commands[]`: the `argv` and `exit` of each.
- `nodes[]`: `node`, `hostname`, `device`, `counters`, the `packets` that it sent, and `nics[]` with `name`, `gid` and
  `counters`. Also what it loaded: the paths `libfabric` and `libefa`, and the release `rdma_core`. Of several
  rdma-cores the oldest is given, and on hardware the last two are null.
- `packets`: the packets of protocol v4 that arrived, by type. A type with none is left out. A send counts as a packet,
  here and for a fault's `pkt=`, only if its header has the sender's Q_Key as its connid.
- `faults[]`: `id`, `spec`, `active`, and how often it `matched` and `fired`.
- `misuse[]`: `kind`, `node`, `nic`, `pid`, `qp`, `queue`, `request`, `count`, `detail`. Excused kinds are here too.
- `warnings[]`: as printed.
- `failed_commands[]`: `node`, `verb`, `error`, `request`, `reason`, `count`.
- `hang`: null, or `kind`, `cause`, `quiet_seconds`, `qps[]`, and `processes[]` with every frame of their backtraces.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import asdict
from typing import Any

from srdlab.spec.warnings import NO_TRAFFIC, UNFIRED_FAULT, RunWarning
from srdlab.targets.testbed import Outcome, Testbed
from srdlab.util.values import plural

FORMAT_VERSION = 1
FAULTS_SHOWN = 8
FAILED_COMMANDS_SHOWN = 12


def _failed_commands(run: Testbed) -> Iterator[str]:
    nodes_by_failure = defaultdict(list)
    for failure in run.failed_commands():
        nodes_by_failure[str(failure)].append(failure.node)
    for text, nodes in list(nodes_by_failure.items())[:FAILED_COMMANDS_SHOWN]:
        where = f"node {nodes[0]}" if len(nodes) == 1 else f"each of nodes {', '.join(map(str, sorted(nodes)))}"
        yield f"control commands that failed on {where}: {text}"
    if (more := len(nodes_by_failure) - FAILED_COMMANDS_SHOWN) > 0:
        yield f"... and {more} more, which the JSON report lists"


def circumstances(run: Testbed) -> Iterator[str]:
    """What the cards saw that may explain a failure."""
    yield from _failed_commands(run)
    fired = [f"{fault.spec} x{fault.fired}" for fault in run.controls.faults() if fault.fired]
    if fired:
        yield f"faults that fired: {'; '.join(fired[:FAULTS_SHOWN])}" + "; ..." * (len(fired) > FAULTS_SHOWN)
    yield from run.circumstances()


def no_traffic(guess: str | None) -> RunWarning:
    return RunWarning(NO_TRAFFIC, "the device carried no traffic" + (f": {guess}" if guess else ""))


def _warnings(run: Testbed, failed: bool) -> Iterator[RunWarning]:
    cards = [card for node in range(run.nodes) for card in run.counters_by_card(node)]
    # Without its tap, soft-RoCE has no counters at all.
    if any(cards) and not any(card.get(name) for card in cards for name in ("tx_pkts", "rdma_write_wrs")):
        # A program that failed has its own reason, and a guess would only mislead.
        yield no_traffic(None if failed else run.why_no_traffic())
    for fault in run.controls.faults():
        if not fault.fired:
            matches = f"its triggers spared {plural(fault.matched, 'match')}" if fault.matched else "nothing matched it"
            yield RunWarning(UNFIRED_FAULT, f"fault '{fault.spec}' never fired: {matches}", fault.spec)
    yield from run.warnings()


def warnings(run: Testbed, allowed: Collection[str] = (), failed: bool = False) -> list[RunWarning]:
    """The reasons why a pass may prove nothing. --strict makes each a failure."""
    return [each for each in _warnings(run, failed) if each.kind not in allowed]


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
        "failed_commands": [asdict(failure) for failure in run.failed_commands()],
        "misuse": [asdict(misuse) for misuse in run.misuse()],
        "warnings": warnings,
        **run.determinism(),
        "hang": outcome.hang and asdict(outcome.hang),
    }
