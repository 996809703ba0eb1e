"""What a test may say that it needs. A need that cannot be met skips the test."""

from collections.abc import Iterable

from srdlab.targets.model.run import Run
from srdlab.targets.testbed import Testbed
from srdlab.util import values
from srdlab.util.errors import Unavailable, UsageError

OF_CARDS = {"rdma-read": "rdma_read", "rdma-write": "rdma_write", "unsolicited-write-recv": "unsolicited_write_recv"}
NEEDS = ("model", "hardware", "tap", "accelerator", *OF_CARDS)


def canonical(needs: Iterable[str]) -> set[str]:
    return {values.choice("need", need, {name: name for name in NEEDS}) for need in needs}


def model_options(needs: set[str]) -> dict[str, object]:
    """What the model can simply be given."""
    return ({"tap": True} if "tap" in needs else {}) | ({"accel": 1} if "accelerator" in needs else {})


def refuse_late(testbed: Testbed, needs: set[str]) -> None:
    """The model could have met these had it known in time. To skip would hide that the test never runs."""
    if isinstance(testbed, Run):
        for need, met in (("tap", testbed.tapped), ("accelerator", testbed.config.accel)):
            if need in needs and not met:
                raise UsageError(f'the nodes came up with no {need}; mark the test with srdlab_needs("{need}")')


def check(testbed: Testbed, needs: set[str]) -> None:
    """A real accelerator is looked for only by the worker that asks for its memory."""
    on_model = isinstance(testbed, Run)
    if "model" in needs and not on_model:
        lack = ": rxe cannot be made to hold back, reorder or fail packets" if testbed.target == "rxe" else ""
        raise Unavailable(f"needs the model{lack}")
    if "hardware" in needs and on_model:
        raise Unavailable("needs hardware")
    if "tap" in needs and not testbed.tapped:
        raise Unavailable("needs the tap, which is turned off")
    for need in sorted(needs & OF_CARDS.keys()):
        for node in range(testbed.nodes):
            if not getattr(testbed.cards(node)[0], OF_CARDS[need]):
                raise Unavailable(f"needs {need}, which the card of node {node} lacks")
