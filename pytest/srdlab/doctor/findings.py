"""What a check finds."""

from collections.abc import Iterator

from srdlab.util.errors import SrdlabError

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"
Findings = Iterator[tuple[str, str]]


def guarded(check: Findings) -> Findings:
    """Reports a check's exception as a problem, so that the other checks still run."""
    try:
        yield from check
    except (SrdlabError, OSError) as error:
        yield PROBLEM, str(error)
