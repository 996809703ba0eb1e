"""The srdlab command. Each subcommand is a module with main(arguments), imported only when it runs."""

import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from srdlab.cli.parser import Parser, StrayWord, UnknownOption
from srdlab.cli.usage import build_parser
from srdlab.util.errors import SrdlabError, UsageError, say


def _parse(parser: Parser, words: list[str]) -> Namespace:
    """Adds to an error what only the whole command knows."""
    try:
        return parser.parse(words)
    except UnknownOption as error:
        owners = [name for name, other in build_parser().subcommands.items() if error.option in other.options]
        if not owners:
            raise
        raise UsageError(f"{error} ({error.option} belongs to: srdlab {', '.join(owners)})") from None
    except StrayWord as error:
        if words[0] != "hunt":
            raise
        raise UsageError(f"{error}, and a program to hunt in goes after --") from None


def _dispatch(words: list[str]) -> int:
    parser = build_parser(words[0] if words else "")
    own, command = (words[: words.index("--")], words[words.index("--") + 1 :]) if "--" in words else (words, [])
    arguments = _parse(parser, own)
    if arguments.version:
        from importlib.metadata import version

        print(f"srdlab {version('srdlab')}")
        return 0
    if not arguments.subcommand:
        parser.print_help(sys.stderr)
        return UsageError.exit_status

    # What follows -- is for pytest (`test`), or a program to run (`run`, `hunt` and others), or else positional.
    if "passes_on" in arguments:
        arguments.passes_on = command
    elif arguments.subcommand == "hunt" and "--" not in words:
        pass  # its own workload
    elif arguments.subcommand == "hunt" and command:
        arguments.command, arguments.module = command, "hunt_program"
    elif not arguments.takes_command and "command" not in arguments:
        arguments = parser.parse(words)
    elif arguments.command and command:
        raise UsageError(f"'{arguments.command[0]}' is not an option; the command goes after --")
    else:
        arguments.command = arguments.command or command
        if not arguments.command:
            raise UsageError(f"there is no command to run; see 'srdlab {arguments.subcommand} --help'")
    arguments.words = words
    status: int = importlib.import_module(f"srdlab.cli.{arguments.module}").main(arguments)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    # Fill closed standard streams with /dev/null, or the next file opened would take their descriptors.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        if sys.stdout:
            sys.stdout.flush()
    except SrdlabError as error:
        say(str(error))
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        say(str(error))
        return SrdlabError.exit_status
    return status
