"""The suite's groups and scenarios by name, read from its files without running them."""

import ast
from dataclasses import dataclass
from pathlib import Path

from srdlab.util import values

FOLDER = Path(__file__).parent
SETTINGS = FOLDER / "suite.ini"


@dataclass(frozen=True)
class Group:
    name: str
    path: Path
    summary: str
    functions: list[str]


def _shown(identifier: str) -> str:
    return identifier.removeprefix("test_").replace("_", "-")


def groups() -> list[Group]:
    found = []
    for path in sorted(FOLDER.glob("test_*.py")):
        module = ast.parse(path.read_text())
        functions = [
            each.name for each in module.body if isinstance(each, ast.FunctionDef) and each.name[:5] == "test_"
        ]
        found.append(Group(_shown(path.stem), path, (ast.get_docstring(module) or "").partition("\n")[0], functions))
    return found


def scenario_names(group: Group) -> list[str]:
    return list(map(_shown, group.functions))


def case_name(test_name: str) -> str:
    """The reverse of node_id(), for pytest's name of one case."""
    function, bracket, case = test_name.partition("[")
    return _shown(function) + bracket + case


def node_id(name: str) -> str:
    """pytest's name for a group, for a scenario, or for one of its cases, as in `native-write[delivery]`."""
    known = {group.name: str(group.path) for group in groups()}
    known |= {_shown(function): f"{group.path}::{function}" for group in groups() for function in group.functions}
    name, bracket, case = name.partition("[")
    return values.choice("group or scenario", name.removeprefix("test_"), known) + bracket + case
