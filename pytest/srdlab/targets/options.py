"""Which options belong to which target. The command line, the plugin and the lab all go by this table."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from srdlab.util import values
from srdlab.util.errors import UsageError

# A test that sets one of these needs the model, and is skipped elsewhere.
CARD_OPTIONS = ("device", "instance", "set", "ssh_stand_in", "ranks_per_node", "deterministic", "switches", "wire")
HOST_OPTIONS = ("hosts", "ssh_command", "python")
BY_TARGET = {"model": (*CARD_OPTIONS, "trace", "accel", "name"), "rxe": (), "hw": HOST_OPTIONS}

Options = Mapping[str, Any]


def target_name(options: Options) -> str:
    default = "hw" if options.get("hosts") else "model"
    return values.choice("target", options.get("target") or default, {name: name for name in BY_TARGET})


def foreign(target: str, names: Iterable[str]) -> list[str]:
    """The names that only another target has."""
    others = {name for own in BY_TARGET.values() for name in own} - set(BY_TARGET[target])
    return [name for name in names if name in others]


def _as_option(name: str) -> str:
    return f"the option '{name.replace('_', '-')}'"


def refuse_foreign(target: str, names: Iterable[str], spell: Callable[[str], str] = _as_option) -> None:
    """To ignore another target's option would mislead."""
    for name in foreign(target, names):
        raise UsageError(f"{spell(name)} does not go with the target '{target}'")


def host_names(options: Options) -> list[str]:
    given = options.get("hosts") or ()
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else list(given)
    if not names or not all(names):
        raise UsageError(f"the hw target needs a list of hosts, such as gpu-1,gpu-2, and not '{given or ''}'")
    return names
