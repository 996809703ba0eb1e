"""The errors that srdlab reports to its user, and their exit statuses."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

EXIT_USAGE = 2
EXIT_TIMEOUT = 124
EXIT_FAILURE = 125
EXIT_NOT_FOUND = 127


class SrdlabError(Exception):
    """srdlab could not do what was asked."""

    exit_status = EXIT_FAILURE


class UsageError(SrdlabError, ValueError):
    """An option, argument or input file is wrong."""

    exit_status = EXIT_USAGE


class Unavailable(SrdlabError):
    """This target, card or libfabric lacks what was asked for. A test that raises this error is skipped."""


class LabWarning(UserWarning):
    """A reason why a test's pass may prove nothing."""


def say(message: str) -> None:
    """Prints one of srdlab's own messages, on standard error."""
    # With standard error closed, print() would fall back on standard output, which is the program's.
    if sys.stderr:
        print(f"srdlab: {message}", file=sys.stderr, flush=True)


def unknown(what: str, word: str, choices: Iterable[str]) -> UsageError:
    """The error for a word that is not among the choices. It suggests the nearest choice."""
    import difflib

    by_folded = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_folded, n=1, cutoff=0.5)
    nearest = nearest or [folded for folded in by_folded if word and word.lower() in folded]
    hint = f"did you mean '{by_folded[nearest[0]]}'?" if nearest else f"choose from {', '.join(by_folded.values())}"
    return UsageError(f"unknown {what} '{word}'; {hint}")


def last_line(output: str, otherwise: str = "no output") -> str:
    """The last line of a program's output, which is where a failing program most likely says why."""
    return (output.strip().splitlines() or [otherwise])[-1]


@contextmanager
def located(place: str) -> Iterator[None]:
    """Prefixes any UsageError of the block with a place, such as an option's name."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
