"""coverage_table.py LCOV-FILE: the share of lines that ran in each file of sim/ and prov/, and those that did not."""

import sys
from itertools import groupby
from pathlib import Path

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


def row(name: object, lines: list[bool]) -> str:
    return f"{name!s:32}{sum(lines):6} of{len(lines):6}{sum(lines) / len(lines):8.1%}"


def main() -> None:
    files, root = read(Path(sys.argv[1])), Path.cwd()
    totals: dict[str, list[bool]] = {part: [] for part in PARTS}
    for part in PARTS:
        for path, lines in sorted(files.items()):
            if lines and path.is_relative_to(root / part) and path.parent.name != "test":
                print(f"{row(path.relative_to(root), list(lines.values()))}  {unreached(lines)}".rstrip())
                totals[part] += lines.values()
    print("", *(row(f"{part}/", lines) for part, lines in totals.items()), sep="\n")


if __name__ == "__main__":
    main()
