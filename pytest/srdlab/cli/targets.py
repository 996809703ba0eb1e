"""The options by which several commands choose their target."""

from argparse import Namespace

from srdlab.targets.options import BY_TARGET, refuse_foreign, target_name
from srdlab.util.errors import UsageError


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def lab_options(arguments: Namespace) -> dict[str, object]:
    """For Lab(**options): the target, and those of its own options that were given."""
    given = {name: value for name, value in vars(arguments).items() if value}
    target = target_name(given)
    refuse_foreign(target, given, flag)
    if target == "hw" and "hosts" not in given:
        raise UsageError("--target hw needs --hosts, as in --hosts gpu-1,gpu-2")
    return {"target": target, **{name: given[name] for name in BY_TARGET[target] if name in given}}
