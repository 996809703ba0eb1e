"""Tables for a terminal."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate


def aligned(rows: Iterable[Sequence[object]], alignments: Sequence[str] | None = None) -> str:
    """Columns two spaces apart, each "left" (the default) or "right". Cells stay as given, and may span lines."""
    return tabulate(rows, tablefmt="plain", colalign=alignments, disable_numparse=True, preserve_whitespace=True)
