"""The sweeps as SVG: bandwidth over message size, on logarithmic axes."""

import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement

from srdlab.bench.figures import Row, Stats
from srdlab.util import markup
from srdlab.util.values import show_size

WIDTH, PANEL_HEIGHT, CAPTION_HEIGHT = 860, 300, 30
LEFT, RIGHT, TOP, BOTTOM = 70, 740, 40, 260
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")  # distinct also to colour-blind readers
STYLE = "text { font: 12px sans-serif } .title { font-weight: bold } .grid { stroke: #ddd }"


def _text(parent: Element, x: float, y: float, content: str, attributes: Mapping[str, str] | None = None) -> None:
    SubElement(parent, "text", {"x": f"{x:.1f}", "y": f"{y:.1f}", **(attributes or {})}).text = content


def _panel(panel: Element, title: str, rows: Sequence[Row]) -> None:
    sizes = [row.size or 1 for row in rows]
    stats = {name: [Stats.of(row.samples[name]) for row in rows] for name in rows[0].samples}
    lowest = math.floor(math.log10(min(each.least for line in stats.values() for each in line)))
    highest = math.floor(math.log10(max(each.most for line in stats.values() for each in line))) + 1

    def x_of(size: int) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(size / sizes[0]) / (math.log(sizes[-1] / sizes[0]) or 1)

    def y_of(value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (math.log10(value) - lowest) / (highest - lowest)

    def points(values: Sequence[float]) -> list[str]:
        return [f"{x_of(size):.1f},{y_of(value):.1f}" for size, value in zip(sizes, values, strict=True)]

    _text(panel, LEFT, TOP - 16, f"{title} ({rows[0].unit})", {"class": "title"})
    for value in (10.0**power for power in range(lowest, highest + 1)):
        SubElement(panel, "path", {"class": "grid", "d": f"M{LEFT} {y_of(value):.1f}H{RIGHT}"})
        _text(panel, LEFT - 8, y_of(value) + 4, f"{value:g}", {"text-anchor": "end"})
    for size in sizes[::2]:
        SubElement(panel, "path", {"class": "grid", "d": f"M{x_of(size):.1f} {TOP}V{BOTTOM}"})
        _text(panel, x_of(size), BOTTOM + 18, show_size(size), {"text-anchor": "middle"})

    for index, (name, line) in enumerate(stats.items()):
        colour = COLOURS[index % len(COLOURS)]
        band = points([each.least for each in line]) + points([each.most for each in line])[::-1]
        SubElement(panel, "polygon", points=" ".join(band), fill=colour, opacity="0.15")
        medians = " ".join(points([each.median for each in line]))
        SubElement(panel, "polyline", {"points": medians, "stroke": colour, "stroke-width": "2", "fill": "none"})
        _text(panel, RIGHT + 16, TOP + 12 + 18 * index, name, {"fill": colour})


def as_svg(sweeps: Mapping[str, Sequence[Row]], caption: str) -> str:
    """A panel for each title. A line is the median, and its band reaches from the minimum to the maximum."""
    height = PANEL_HEIGHT * len(sweeps) + CAPTION_HEIGHT
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", width=str(WIDTH), height=str(height))
    SubElement(svg, "style").text = STYLE
    SubElement(svg, "rect", width="100%", height="100%", fill="white")
    for index, (title, rows) in enumerate(sweeps.items()):
        _panel(SubElement(svg, "g", transform=f"translate(0 {index * PANEL_HEIGHT})"), title, rows)
    _text(svg, LEFT, height - 12, caption)
    return markup.as_xml(svg)
