"""Says when the model knows that it may have missed a stale MR, from the notes of sim/preload/memory_calls.c."""

import os
import platform
from collections.abc import Iterator
from pathlib import Path

from srdlab.spec.warnings import UNWATCHED_MEMORY, RunWarning
from srdlab.targets.model.shared_memory import NOTES


def warnings(directory: Path) -> Iterator[RunWarning]:
    for note in sorted((directory / NOTES).glob("unwatched.*"))[:1]:
        yield RunWarning(
            UNWATCHED_MEMORY, f"a stale MR may have gone unseen on node {note.suffix[1:]}: {os.readlink(note)}"
        )


def remarks() -> Iterator[str]:
    """No warning, which would fail every strict run on such a machine."""
    if platform.machine() != "x86_64":
        yield f"stale MRs go unseen on {platform.machine()}; the model finds them only on x86-64"
