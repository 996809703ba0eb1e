"""From options to a target. Only the chosen target's modules are imported, which keeps `srdlab run` quick."""

import importlib
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from srdlab.targets.options import HOST_OPTIONS, Options, refuse_foreign, target_name
from srdlab.targets.testbed import Testbed

if TYPE_CHECKING:
    from srdlab.targets.hardware.host import Host

CLASSES = {
    "model": ("srdlab.targets.model.run", "Run"),
    "rxe": ("srdlab.targets.rxe.run", "RxeRun"),
    "hw": ("srdlab.targets.hardware.run", "HardwareRun"),
}


def target_of(options: Options) -> type[Testbed]:
    module, name = CLASSES[target_name(options)]
    if options.get("deterministic") and target_name(options) == "model":
        module, name = "srdlab.targets.model.deterministic", "DeterministicRun"
    target: type[Testbed] = getattr(importlib.import_module(module), name)
    return target


def prepare(options: Options, needs: Collection[str] = ()) -> Callable[[], Testbed]:
    """Checks the options now. Nothing starts until the result is called."""
    target = target_of(options)
    refuse_foreign(target.target, filter(options.get, HOST_OPTIONS))
    return target.prepare({name: value for name, value in options.items() if name != "target"}, needs)


def hosts(options: Options) -> list["Host"]:
    """The hosts that the options name, each with its agent running; none if they name no host."""
    if not options.get("hosts"):
        return []
    from srdlab.targets.hardware.run import connect

    return connect(options)
