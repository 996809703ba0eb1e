"""What a check finds."""

from collections.abc import Iterator

from srdlab.util.errors import SrdlabError

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"
Findings = Iterator[tuple[str, str]]


def guarded(check: Findings) -> Findings:
    """A check that breaks down has found a problem, and the others still run."""
    try:
        yield from check
    except (SrdlabError, OSError) as error:
        yield PROBLEM, str(error)
