"""srdlab completion."""

from argparse import Namespace

import shtab

from srdlab.cli.usage import build_parser
from srdlab.spec import faults, profile


def main(arguments: Namespace) -> int:
    parser = build_parser()
    suggestions = {"--fault": list(faults.KINDS), "--device": profile.shipped_names()}
    for subcommand in parser.subcommands.values():
        for option, action in subcommand.options.items():
            if option in suggestions:
                action.choices = suggestions[option]
            elif action.metavar in ("FILE", "DIR"):
                vars(action)["complete"] = shtab.FILE
    print(shtab.complete(parser, arguments.shell))
    return 0
