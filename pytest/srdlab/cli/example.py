"""srdlab example."""

import shutil
from argparse import Namespace
from pathlib import Path

from srdlab.util import installation
from srdlab.util.errors import UsageError, say, unknown

FOLDER = installation.PACKAGE / "examples"


def main(arguments: Namespace) -> int:
    names = sorted(path.name for path in FOLDER.iterdir())
    if not arguments.name:
        print(*names, sep="\n")
        return 0
    if arguments.name not in names:
        raise unknown("example", arguments.name, names)
    copy = Path(arguments.name)
    if copy.exists():
        raise UsageError(f"./{copy} is there already; move it away, or go to another folder")
    shutil.copytree(FOLDER / arguments.name, copy, ignore=shutil.ignore_patterns("__pycache__"))
    say(f"wrote {', '.join(sorted(map(str, copy.iterdir())))}")
    return 0
