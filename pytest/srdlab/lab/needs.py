"""What a test may say that it needs. A need that cannot be met skips the test."""

from collections.abc import Iterable

from srdlab.targets.testbed import Testbed
from srdlab.util import values
from srdlab.util.errors import Unavailable

OF_CARDS = {"rdma-read": "rdma_read", "rdma-write": "rdma_write", "unsolicited-write-recv": "unsolicited_write_recv"}
NEEDS = ("model", "hardware", "tap", "accelerator", "two-nodes", *OF_CARDS)
OF_NODES = {"tap", "two-nodes", *OF_CARDS}  # those that only the nodes can answer


def canonical(needs: Iterable[str]) -> set[str]:
    return {values.choice("need", need, {name: name for name in NEEDS}) for need in needs}


def check_target(target: type[Testbed], needs: set[str]) -> None:
    for need in sorted(needs & target.unmet_needs.keys()):
        raise Unavailable(target.unmet_needs[need])


def check(testbed: Testbed, needs: set[str]) -> None:
    """A real accelerator is looked for only by the worker that asks for its memory."""
    check_target(type(testbed), needs)
    if "two-nodes" in needs and testbed.nodes < 2:
        raise Unavailable("needs two nodes")
    if "tap" in needs and not testbed.tapped:
        raise Unavailable("needs the tap, which is turned off")
    for need in sorted(needs & OF_CARDS.keys()):
        for node in range(testbed.nodes):
            if not getattr(testbed.cards(node)[0], OF_CARDS[need]):
                raise Unavailable(f"needs {need}, which the card of node {node} lacks")
