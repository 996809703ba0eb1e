"""argparse, with errors that say what was meant."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from srdlab.util.errors import UsageError, unknown


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self.subcommands: dict[str, Parser] = {}

    def error(self, message: str) -> NoReturn:
        wrong = re.search(r"argument (\S+): invalid choice: '(.*)' \(choose from (.*)\)", message)
        if wrong:
            raise unknown(wrong[1].lower().lstrip("-"), wrong[2], re.findall(r"[\w-]+", wrong[3]))
        if lacking := re.fullmatch(r"argument (--\S+): expected one argument", message):
            message = f"{lacking[1]} needs a value; one that begins with a dash is written {lacking[1]}=VALUE"
        raise UsageError(f"{message}; see '{self.prog} --help'")

    def parse_all(self, words: Sequence[str]) -> argparse.Namespace:
        """Names may stand on both sides of an option, which argparse does not allow within a subcommand."""
        arguments, rest = self.parse_known_args(words)
        if "names" in arguments:
            arguments.names += rest
        elif rest:
            self.error(f"unrecognized arguments: {' '.join(rest)}")
        return arguments

    def check_options(self, words: Sequence[str]) -> None:
        """Names a misspelt option, which argparse would let derail the words after it."""
        known = list(self._option_string_actions)
        takes_value = False
        for word in words:
            option = word.partition("=")[0]
            if takes_value:
                takes_value = False
            elif option in known:
                takes_value = self._option_string_actions[option].nargs != 0 and "=" not in word
            elif word.startswith("-"):
                raise unknown("option", option, known)
            elif word in self.subcommands:
                return self.subcommands[word].check_options(words[words.index(word) + 1 :])
            elif self.get_default("takes_command") or self.subcommands:
                return None
        return None
