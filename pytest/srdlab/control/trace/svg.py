"""A ladder diagram as SVG."""

from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, SubElement

from srdlab.control.trace.ladder import Row, lanes_of
from srdlab.control.trace.reader import Kind
from srdlab.util import markup

ROW_HEIGHT, CHAR_WIDTH, LEFT, TOP = 20, 7.3, 130, 46
END = "</svg>\n"
STYLE = """
text { font: 12px monospace; fill: currentColor }
.lane { stroke: #bbb } .time, .note { color: #777 } .packet { color: #14508c } .failed { color: #b3261e }
path { stroke: currentColor; fill: none; stroke-width: 1.4 } circle { fill: currentColor }
"""


def _text(parent: Element, x: float, y: float, content: str, **attributes: str) -> None:
    SubElement(parent, "text", {"x": f"{x:g}", "y": f"{y + 4:g}", **attributes}).text = content


def _arrow(start: int, end: int, y: int, failed: bool) -> str:
    shaft = f"M{start} {y}H{end}" if start != end else f"M{start} {y - 8}h20v8h-20"
    back = -7 if end > start else 7
    head = f"M{end + back} {y - 4}L{end} {y}L{end + back} {y + 4}"
    cross = f"M{end + back - 4} {y - 4}l8 8m0 -8l-8 8"
    return shaft + (cross if failed else head)


def svg_parts(diagram: Iterable[Row], origin_ns: int) -> Iterator[str]:
    """The file's text, a row at a time. Goes through the diagram more than once."""
    lanes = lanes_of(diagram)
    spacing = 160 if len(lanes) <= 4 else 70
    column = {node: LEFT + index * spacing for index, node in enumerate(lanes)}
    label_x = max(column.values(), default=LEFT) + 36
    width = round(label_x + CHAR_WIDTH * max((len(row.label) for row in diagram), default=0) + 20)
    height = TOP + ROW_HEIGHT * sum(1 for _ in diagram)

    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", width=str(width), height=str(height))
    SubElement(svg, "style").text = STYLE
    SubElement(svg, "rect", width="100%", height="100%", fill="white")
    _text(svg, LEFT - 40, 16, "ms", **{"class": "time", "text-anchor": "end"})
    for node, x in column.items():
        _text(svg, x, 16, f"node {node}", **{"text-anchor": "middle"})
        SubElement(svg, "line", {"class": "lane", "x1": str(x), "x2": str(x), "y1": "28", "y2": str(height)})
    yield markup.as_xml(svg).replace(END, "\n")

    for index, row in enumerate(diagram):
        y = TOP + index * ROW_HEIGHT
        group = Element("g", {"class": "failed" if row.failed else "packet" if row.kind == Kind.PACKET else "note"})
        _text(group, LEFT - 40, y, f"{(row.time_ns - origin_ns) / 1e6:.3f}", **{"class": "time", "text-anchor": "end"})
        if row.kind == Kind.PACKET:
            SubElement(group, "path", d=_arrow(column[row.node], column[row.to_node], y, row.failed))
        elif row.kind != Kind.GAP:
            SubElement(group, "circle", cx=str(column[row.node]), cy=str(y), r="3.5")
        _text(group, label_x, y, row.label)
        yield markup.as_xml(group)
    yield END


def as_svg(diagram: Iterable[Row], origin_ns: int) -> str:
    return "".join(svg_parts(diagram, origin_ns))
