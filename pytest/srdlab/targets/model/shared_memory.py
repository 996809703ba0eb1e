"""Finds memory that processes of different nodes have shared, from the notes of sim/preload/shared_mappings.c."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from srdlab.spec.warnings import SHARED_MEMORY, RunWarning
from srdlab.util.values import plural

FABRIC = "/memfd:srdlab-fabric"
NOTES = "mapped"


def watch(directory: Path) -> None:
    """Processes take notes only if this folder exists."""
    (directory / NOTES).mkdir()


def warnings(directory: Path) -> Iterator[RunWarning]:
    """Memory that no node can write carries no data between them, and so does not count."""
    mappers: defaultdict[str, set[int]] = defaultdict(set)
    written: dict[str, Path] = {}
    for note in (directory / NOTES).glob("[0-9]*"):
        node, access, identity = note.name.split(".", 2)
        mappers[identity].add(int(node))
        if access == "w":
            written[identity] = note
    shared = sorted(
        (name.removesuffix(" (deleted)"), sorted(mappers[identity]))
        for identity, note in written.items()
        if len(mappers[identity]) > 1 and not (name := os.readlink(note)).startswith(FABRIC)
    )
    if shared:
        name, (*others, last) = shared[0]
        more = f" and {plural(len(shared) - 1, 'other object')}" * (len(shared) > 1)
        yield RunWarning(
            SHARED_MEMORY,
            f"processes of nodes {', '.join(map(str, others))} and {last} mapped the same shared memory, {name}{more}; "
            "real nodes cannot, and what passed through it did not cross the cards",
        )
