"""A measure's rows, as text and as Markdown."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from srdlab.bench.figures import Comparison, Row, Stats, Verdict
from srdlab.util import tables


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def _stats_cells(stats: Stats) -> list[str]:
    return [number(stats.median), f"({number(stats.least)} to {number(stats.most)})" * (stats.least != stats.most)]


def _goal(comparison: Comparison) -> str:
    if comparison.at_most is not None:
        return f"at most {comparison.at_most:g}"
    return "" if comparison.at_least is None else f"at least {comparison.at_least:g}"


def _verdict(verdict: Verdict) -> list[str]:
    comparison = verdict.comparison
    name = " / ".join(filter(None, (comparison.subject, verdict.rival or " or ".join(comparison.rivals))))
    word = {"missed": "MISSED", "no goal": ""}.get(verdict.word, verdict.word)
    if verdict.met and verdict.value and not comparison.is_met_by(verdict.value.median):
        word = "within the noise"
    lacking = f"without {' and '.join(verdict.lacking)}" if verdict.lacking else ""
    return [name, *(_stats_cells(verdict.value) if verdict.value else ["", ""]), _goal(comparison), word, lacking]


def _aligned(lines: Sequence[Sequence[str]], indent: int) -> list[str]:
    """Columns of figures are aligned to the right."""
    columns = zip_longest(*lines, fillvalue="")
    alignments = ["right" if any(cell[:1].isdigit() for cell in column) else "left" for column in columns]
    return textwrap.indent(tables.aligned(lines, alignments), " " * indent).splitlines()


def _row(row: Row) -> Iterator[str]:
    yield f"  {row.what} ({row.unit})"
    judged_alone = {comparison.subject for comparison in row.comparisons if not comparison.rivals}
    figures = [[name, *_stats_cells(Stats.of(each))] for name, each in row.samples.items() if name not in judged_alone]
    yield from _aligned([*figures, *map(_verdict, row.verdicts)], 4)


def _sweep(rows: Sequence[Row]) -> list[str]:
    lines = [[rows[0].unit, *(cell for name in rows[0].samples for cell in (name, ""))]]
    for row in rows:
        cells = [cell for samples in row.samples.values() for cell in _stats_cells(Stats.of(samples))]
        lines.append([row.what, *cells, *(cell for verdict in row.verdicts for cell in _verdict(verdict))])
    return _aligned(lines, 2)


def as_text(rows: Sequence[Row]) -> str:
    sizes = [row for row in rows if row.size]
    lines = [*(_sweep(sizes) if sizes else ()), *(line for row in rows if not row.size for line in _row(row))]
    absent = dict.fromkeys(entry for row in rows for entry in row.absent.items())
    return "\n".join([*lines, *(f"  {name} {why}" for name, why in absent)])


def _markdown_cells(row: Row, verdict: Verdict) -> list[str]:
    name, value, extremes, goal, word, lacking = _verdict(verdict)
    sides = [side for side in (verdict.comparison.subject, verdict.rival) if side in row.samples]
    medians = " / ".join(number(Stats.of(row.samples[side]).median) for side in sides)
    return [name, medians and f"{medians} {row.unit}", f"{value} {extremes}", goal, f"{word} {lacking}"]


def _worst_of(sweep: Sequence[Row]) -> tuple[str, Row]:
    """The size whose best round has the lowest ratio, which is the first to miss the goal beyond the noise."""
    judged = [(verdict.value.most, row) for row in sweep for verdict in row.verdicts if verdict.value]
    if not judged:
        return "every size", sweep[0]
    worst = min(judged, key=lambda entry: entry[0])[1]
    missed = sum(verdict.met is False for row in sweep for verdict in row.verdicts)
    return f"the worst of {len(sweep)} sizes, {worst.what} ({missed} missed)", worst


def as_markdown(measures: Mapping[str, Sequence[Row]]) -> str:
    """A line for each comparison."""
    lines = [["Measure", "Of", "Medians", "Result", "Goal", "Verdict"], ["---"] * 6]
    for name, rows in measures.items():
        sizes = [row for row in rows if row.size]
        for what, row in [*((row.what, row) for row in rows if not row.size), *([_worst_of(sizes)] if sizes else ())]:
            lines += [[f"`{name}`: {what}", *_markdown_cells(row, verdict)] for verdict in row.verdicts]
    return "".join(f"| {' | '.join(cell.strip() for cell in line)} |\n" for line in lines)


def goal_summary(rows: Sequence[Row]) -> str:
    words = Counter(verdict.word for row in rows for verdict in row.verdicts if _goal(verdict.comparison))
    return f"goals: {words['met']} met, {words['missed']} missed, {words['skipped']} skipped"
