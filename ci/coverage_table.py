"""coverage_table.py LCOV-FILE: the share of lines that ran in each file of sim/ and prov/, and those that did not."""

import sys
from collections.abc import Collection
from itertools import groupby
from pathlib import Path

from srdlab.util import tables

PARTS = ("sim", "prov")


def read(path: Path) -> dict[Path, dict[int, bool]]:
    """Whether each line of each file ran."""
    files: dict[Path, dict[int, bool]] = {}
    for record in path.read_text().splitlines():
        kind, _, value = record.partition(":")
        if kind == "SF":
            lines = files.setdefault(Path(value).resolve(), {})
        elif kind == "DA":
            number, count = map(int, value.split(","))
            lines[number] = count > 0
    return files


def unreached(lines: dict[int, bool]) -> str:
    runs = [list(run) for ran, run in groupby(sorted(lines), lines.__getitem__) if not ran]
    return " ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def row(name: object, lines: Collection[bool]) -> list[object]:
    return [name, sum(lines), "of", len(lines), f"{sum(lines) / len(lines):.1%}"]


def main() -> None:
    files, root = read(Path(sys.argv[1])), Path.cwd()
    rows = []
    totals: dict[str, list[bool]] = {part: [] for part in PARTS}
    for part in PARTS:
        for path, lines in sorted(files.items()):
            if lines and path.is_relative_to(root / part) and path.parent.name != "test":
                rows.append([*row(path.relative_to(root), lines.values()), unreached(lines)])
                totals[part] += lines.values()
    rows += [[], *(row(f"{part}/", lines) for part, lines in totals.items())]
    print(tables.aligned(rows, ["left", "right", "left", "right", "right"]))


if __name__ == "__main__":
    main()
