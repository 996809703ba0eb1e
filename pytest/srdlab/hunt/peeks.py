"""What a peek may see. One that claims or discards its message is a receive too, which Matching judges."""

import errno
from collections.abc import Iterator

from srdlab.hunt.history import Finding, History
from srdlab.hunt.matching import Matching
from srdlab.hunt.plan import Step


def _left_for(peek: Step, matching: Matching) -> list[Step]:
    """The messages that the peek matches, and that only a later receive has taken."""
    return [
        message
        for message, receive in matching.taken_by.items()
        if matching.posted_at(receive) > matching.posted_at(peek)
        if matching.reaches(message, peek) and matching.is_ordered(message)
    ]


def _follows(later: Step, earlier: Step, history: History, matching: Matching) -> bool:
    return history.route(later) == history.route(earlier) and matching.posted_at(later) > matching.posted_at(earlier)


def _had_arrived(message: Step, position: int, history: History, matching: Matching) -> bool:
    return history.due(message) <= position or any(
        history.completed[receive].position < position
        and _follows(later, message, history, matching)
        and matching.is_ordered(later)
        for later, receive in matching.taken_by.items()
    )


def findings(history: History, matching: Matching) -> Iterator[Finding]:
    for peek, end in history.completed.items():
        if peek.is_peek and end.error == errno.ENOMSG:
            for message in _left_for(peek, matching):
                if _had_arrived(message, matching.posted_at(peek), history, matching):
                    yield history.blame(peek, "a peek misses a message", f"{message} had arrived")
        elif peek.only_looks and not end.error:
            seen = [each for each in matching.described_by(peek, end) if matching.is_left_for(peek, each)]
            left, meant = _left_for(peek, matching), matching.resembled_by(peek, end)
            if not seen and meant and (problem := matching.mismatch(peek, meant, end)):
                yield history.finding(peek.node, problem[0], f"{peek} saw {meant}: {problem[1]}", meant.node)
            elif not seen:
                detail = f"{end.length} bytes with tag {end.tag} from node {end.source}"
                yield history.blame(peek, "a peek sees a message that is not there", detail)
            elif all(any(_follows(each, first, history, matching) for first in left) for each in seen):
                yield history.blame(peek, "a peek skips a message", f"it saw {seen[0]}")
