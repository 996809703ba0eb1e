"""An argument parser whose errors name the mistake and suggest what was meant."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn

from srdlab.util.errors import EXIT_USAGE, SrdlabError, UsageError, unknown

SUBCOMMAND = "COMMAND"  # its metavar, which is also its name in argparse's errors


class _UnknownChoice(SrdlabError):
    """Not a UsageError: that is a ValueError, whose message argparse would replace with its own."""

    exit_status = EXIT_USAGE


class UnknownOption(UsageError):
    def __init__(self, option: str, choices: Iterable[str]) -> None:
        super().__init__(str(unknown("option", option, choices)))
        self.option = option


class StrayWord(UsageError):
    """A word that is no option or value, given to a subcommand that takes only options."""


def _check_choice(what: str, choices: Sequence[str], word: str) -> str:
    if word not in choices:
        raise _UnknownChoice(unknown(what, word, choices))
    return word


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # The base class's constructor already calls add_argument(), for --help.
        self.options: dict[str, argparse.Action] = {}
        self.subcommands: dict[str, Parser] = {}
        self._takes_operands = False
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, exit_on_error=False, formatter_class=formatter, **settings)

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        return self._register(super().add_argument(*names, **settings))

    def exclusive_options(self) -> Callable[..., argparse.Action]:
        """Returns an add_argument() for options of which at most one may be given."""
        group = self.add_mutually_exclusive_group()
        return lambda *names, **settings: self._register(group.add_argument(*names, **settings))

    def _register(self, action: argparse.Action) -> argparse.Action:
        self.options |= dict.fromkeys(action.option_strings, action)
        self._takes_operands |= not action.option_strings
        if action.choices:
            action.type = partial(_check_choice, action.dest, list(action.choices))
        return action

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        """Like parse_args(), but a subcommand's `names` may stand on both sides of an option."""
        parser = self._check_options(words)
        try:
            arguments, rest = self.parse_known_args(words)
        except argparse.ArgumentError as error:
            parser._explain(error, words)
        if "names" in arguments:
            arguments.names += rest
        elif rest:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        return arguments

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see '{self.prog} --help'")

    def _takes_value(self, option: str | None) -> bool:
        return option in self.options and self.options[option].nargs != 0

    def _check_options(self, words: Sequence[str]) -> "Parser":
        """Rejects an unknown option, and returns the subcommand's parser, or this one if there is no subcommand.

        argparse would skip the option, and then blame its value as a wrong positional argument.
        """
        rest = iter(words)
        for word in rest:
            option = word.partition("=")[0]
            if self._takes_value(word):
                next(rest, None)
            elif option in self.options:
                continue
            elif word == "--":
                break
            elif word.startswith("-"):
                raise UnknownOption(option, self.options)
            elif word in self.subcommands:
                return self.subcommands[word]._check_options(list(rest))
            elif self.subcommands or self.get_default("takes_command"):
                break
            elif not self._takes_operands:
                raise StrayWord(f"'{word}' is not an option of {self.prog}; a list is written with commas, as in a,b")
        return self

    def _explain(self, error: argparse.ArgumentError, words: Sequence[str]) -> NoReturn:
        name = error.argument_name
        if name == SUBCOMMAND:
            raise unknown("command", next(word for word in words if word not in self.options), self.subcommands)
        lack_values = [word for word, following in pairwise([*words, "--"]) if following.startswith("-")]
        if self._takes_value(name) and name in lack_values:
            self.error(f"{name} needs a value; one that begins with a dash is written {name}=VALUE")
        self.error(str(error))
