"""What the model can add to a run's warnings and to the account of a failure."""

from collections.abc import Iterator
from pathlib import Path

from srdlab.control.fabric import Fabric
from srdlab.control.state import Misuse
from srdlab.spec.config import Config
from srdlab.spec.protocol import status_text
from srdlab.spec.warnings import RunWarning
from srdlab.targets.model import loaded
from srdlab.targets.model.no_card import NoCardWatch
from srdlab.util import elf
from srdlab.util.values import plural

BAD_DESTINATION = 9


def nodes_that_opened_a_card(fabric: Fabric) -> list[int]:
    return [node for node in range(fabric.nodes) if fabric.node(node).processes]


def why_unusable(fabric: Fabric, no_card: NoCardWatch) -> Iterator[str]:
    """Each reason, with evidence behind it, why the programs could not use the card."""
    if not nodes_that_opened_a_card(fabric) and (cause := no_card.cause()):
        yield f"no process opened a card, probably because {cause}"
    infos = [fabric.node(node) for node in range(fabric.nodes)]
    for library in sorted({Path(info.libfabric) for info in infos if info.libfabric and info.uses_efa_provider}):
        if library.is_file() and elf.has_stub_data_path(library):
            yield elf.STUB_DATA_PATH.format(library)


def why_no_traffic(fabric: Fabric, no_card: NoCardWatch) -> str:
    users = nodes_that_opened_a_card(fabric)
    if reason := next(why_unusable(fabric, no_card), None):
        why = reason
    elif not users:
        why = (
            "no process opened a card; a libfabric without the efa provider, or Debian 12's MPICH, never does, "
            "nor can a static program, one with a cleared environment, or another user's"
        )
    elif len(users) == 1:
        why = f"only node {users[0]} opened a card, and within one node efa and srd use shared memory"
    else:
        why = "cards were opened, and then another provider or shared memory was used"
    return why


def first_death(fabric: Fabric) -> Iterator[str]:
    nodes = [fabric.node(node) for node in range(fabric.nodes)]
    for node, info in enumerate(nodes):
        if info.first_missed_by is not None:
            others = sum(each.lost_processes for each in nodes) - 1
            yield (
                f"a process on node {node} ended with its QP open, and a request of node {info.first_missed_by} was "
                f"the first to fail for it, with {status_text(BAD_DESTINATION)}"
            ) + f"; {plural(others, 'other')} also ended with a QP open" * (others > 0)


def _known_bug(fabric: Fabric, misuse: Misuse) -> str | None:
    """The listed bug of libfabric's efa provider that leaves this misuse behind."""
    is_early_reuse = misuse.kind in ("buffer-changed", "mr-destroyed") and misuse.queue == "send"
    if is_early_reuse and fabric.node(misuse.node).uses_efa_provider and fabric.packets()["RECEIPT"]:
        return "receipt-before-completion"
    return None


def warnings(fabric: Fabric, config: Config) -> Iterator[RunWarning]:
    yield from loaded.warnings(fabric, config)
    for misuse in fabric.misuse():
        bug = _known_bug(fabric, misuse)
        cause = f"; the likely cause is the efa provider's known bug '{bug}' (see 'srdlab list bugs')" if bug else ""
        if misuse.kind == "stale-mr" and "brk()" in misuse.detail and "inside libc" not in misuse.detail:
            cause += "; if UCX is loaded, it hides brk() from libfabric's MR cache: try UCX_MEM_EVENTS=no"
        yield RunWarning(misuse.kind, f"device misuse: {misuse}{cause}")
