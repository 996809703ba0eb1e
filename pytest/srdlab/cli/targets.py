"""The options by which several commands choose their target."""

from argparse import Namespace

from srdlab.targets.testbed import HARDWARE_OPTIONS
from srdlab.util.errors import UsageError

MODEL_OPTIONS = ("device", "set", "trace", "accel", "name", "ssh_stand_in")
OPTIONS = {"model": MODEL_OPTIONS, "rxe": (), "hw": HARDWARE_OPTIONS}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def lab_options(arguments: Namespace) -> dict[str, object]:
    """For Lab(**options). Options of the other target are refused, since to ignore them would mislead."""
    target = arguments.target or ("hw" if arguments.hosts else "model")
    own = OPTIONS[target]
    for name in (*MODEL_OPTIONS, *HARDWARE_OPTIONS):
        if name not in own and getattr(arguments, name, None):
            raise UsageError(f"{flag(name)} does not go with the target '{target}'")
    if target == "hw" and not arguments.hosts:
        raise UsageError("--target hw needs --hosts, as in --hosts gpu-1,gpu-2")
    return {"target": target, **{name: getattr(arguments, name) for name in own if getattr(arguments, name, None)}}
