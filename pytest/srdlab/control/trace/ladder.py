"""From events to the rows of a ladder diagram, and from those to text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from srdlab.control.trace.reader import NO_QP, Event, Flag, Kind
from srdlab.spec import protocol
from srdlab.util.values import plural, show_size

# Fewer similar events than this are clearer one by one.
MIN_FOLD = 3
STATUS_RNR = 10
UNINTERESTING_FIELDS = ("connid", "nextra_p3", "credit_request")
NOTE_MARKS = {Kind.COMMAND: "o", Kind.FAULT: "!", Kind.MISUSE: "?", Kind.GAP: ":"}


@dataclass(frozen=True)
class Filter:
    """Empty sets let everything through. A QP is (node or None, number)."""

    nodes: frozenset[int] = frozenset()
    qps: frozenset[tuple[int | None, int]] = frozenset()
    names: frozenset[str] = frozenset()
    commands: bool = True

    def admits(self, event: Event) -> bool:
        if event.kind == Kind.GAP:
            return True
        if event.kind == Kind.COMMAND and not self.commands and " failed: " not in event.text:
            return False
        is_packet = event.kind == Kind.PACKET
        ends = [(event.node, event.qp), (event.to_node, event.to_qp)] if is_packet else [(event.node, event.qp)]
        return (
            (not self.nodes or any(node in self.nodes for node, _ in ends))
            and (not self.qps or any(end in self.qps or (None, end[1]) in self.qps for end in ends))
            and (not self.names or (is_packet and event.name in self.names))
        )


@dataclass(frozen=True)
class Row:
    number: int  # of its first record
    time_ns: int
    kind: Kind
    node: int
    to_node: int
    label: str
    failed: bool = False


def _qp_name(nic: int, qp: int) -> str:
    return f"{nic}/{qp}" if nic else str(qp)


def _outcome(event: Event) -> str:
    if event.flags & Flag.LOST:
        return "lost"
    if event.flags & Flag.WILL_RETRY:
        return "RNR, will be sent again"
    return protocol.status_text(event.status) if event.status else ""


def _details(event: Event) -> Iterator[str]:
    if packet_type := event.packet_type:
        for name, value in packet_type.decode(event.data).items():
            if name not in UNINTERESTING_FIELDS:
                yield f"{name}={value:#x}" if name == "tag" else f"{name}={value}"
    if event.flags & Flag.HAS_IMMEDIATE:
        yield f"imm={event.immediate:#x}"


def _packet_row(events: Sequence[Event], cts_count: int) -> Row:
    first, outcome = events[0], _outcome(events[0])
    name = f"RDMA {first.name}" if first.op else "datagram" if first.flags & Flag.DATAGRAM else first.name
    parts = [
        name if len(events) == 1 else f"{name} x{len(events)}",
        show_size(sum(event.length for event in events)),
        f"qp {_qp_name(first.nic, first.qp)}>{_qp_name(first.to_nic, first.to_qp)}",
        " ".join(_details(first)) if len(events) == 1 else "",
        f"with {cts_count} more CTS" if cts_count else "",
        outcome and f"[{outcome}]",
    ]
    return Row(
        first.number,
        first.time_ns,
        Kind.PACKET,
        first.node,
        first.to_node,
        "  ".join(filter(None, parts)),
        bool(outcome),
    )


def _rnr_row(naks: Sequence[Event]) -> Row:
    first, failed = naks[0], sum(not event.flags & Flag.WILL_RETRY for event in naks)
    parts = [
        ", ".join(f"{name} x{number}" for name, number in Counter(event.name for event in naks).items()),
        f"qp {_qp_name(first.nic, first.qp)}>{_qp_name(first.to_nic, first.to_qp)}",
        f"[RNR for {(naks[-1].time_ns - first.time_ns) / 1e6:.3f} ms, "
        + (f"{failed} with {protocol.status_text(STATUS_RNR)}]" if failed else "will be sent again]"),
    ]
    return Row(first.number, first.time_ns, Kind.PACKET, first.node, first.to_node, "  ".join(parts), failed=True)


def _note_row(events: Sequence[Event]) -> Row:
    first = events[0]
    prefix = {Kind.FAULT: "fault ", Kind.MISUSE: "misuse "}.get(Kind(first.kind), "")
    qp = f" of qp {_qp_name(first.nic, first.qp)}" if first.kind == Kind.FAULT and first.qp != NO_QP else ""
    more = f"  (and {plural(len(events) - 1, 'other')} like it)" if len(events) > 1 else ""
    failed = first.kind != Kind.COMMAND or " failed: " in first.text
    return Row(
        first.number, first.time_ns, Kind(first.kind), first.node, first.node, prefix + first.text + qp + more, failed
    )


def _path(event: Event) -> tuple[int, ...]:
    """The sending QP, and for a packet its target."""
    sender = event.node, event.nic, event.qp
    return (*sender, event.to_node, event.to_nic, event.to_qp) if event.kind == Kind.PACKET else sender


def _is_rnr(event: Event) -> bool:
    """Whether it is an RNR NAK, or the note of an rnr fault."""
    if event.kind == Kind.FAULT:
        return event.text.startswith(("rnr:", "rnr "))
    return event.kind == Kind.PACKET and event.status == STATUS_RNR


def _rnr_spells(events: Sequence[Event]) -> list[list[int]]:
    """The indices of each path's NAKs until it gets a packet through, whatever lies between; likewise of the notes."""
    spells: list[list[int]] = []
    going_on: dict[tuple[int, ...], dict[str, list[int]]] = {}
    for index, event in enumerate(events):
        if _is_rnr(event):
            rule = event.text.partition(" ")[0] if event.kind == Kind.FAULT else ""
            spell = going_on.setdefault(_path(event), {}).setdefault(rule, [])
            if not spell:
                spells.append(spell)
            spell.append(index)
        elif event.kind == Kind.PACKET:
            going_on.pop(_path(event), None)
            going_on.pop((event.node, event.nic, event.qp), None)
        elif event.kind == Kind.GAP:
            going_on.clear()
    return [spell for spell in spells if len(spell) >= MIN_FOLD]


def _fold_key(event: Event) -> tuple[object, ...]:
    if event.kind != Kind.PACKET:
        return event.kind, event.node, event.text.partition(" ")[0], event.text.partition(" failed: ")[2]
    return event.name, _path(event), event.status, event.flags


def _is_cts_for(event: Event, data: Event) -> bool:
    return (
        event.kind == data.kind == Kind.PACKET
        and (event.name, data.name) == ("CTS", "CTSDATA")
        and (event.node, event.qp, event.to_node, event.to_qp) == (data.to_node, data.to_qp, data.node, data.qp)
        and not _outcome(event)
    )


def _fold_from(events: Sequence[Event], start: int) -> tuple[list[Event], int]:
    """The similar events from start on, and how many CTS packets for the same transfer lie between them."""
    similar, key, cts_count = [events[start]], _fold_key(events[start]), 0
    for index in range(start + 1, len(events)):
        if _fold_key(events[index]) == key:
            similar.append(events[index])
        elif _is_cts_for(events[index], similar[0]):
            cts_count += 1
        else:
            break
    return (similar, cts_count) if len(similar) >= MIN_FOLD else (similar[:1], 0)


def _row(similar: Sequence[Event], cts_count: int = 0) -> Row:
    return _packet_row(similar, cts_count) if similar[0].kind == Kind.PACKET else _note_row(similar)


def _fold_neighbours(events: Sequence[Event]) -> Iterator[Row]:
    index = 0
    while index < len(events):
        similar, cts_count = _fold_from(events, index)
        yield _row(similar, cts_count)
        index += len(similar) + cts_count


def rows(events: Iterable[Event], only: Filter | None = None, fold: bool = True) -> list[Row]:
    chosen = list(filter(only.admits, events) if only else events)
    if not fold:
        return [_row([event]) for event in chosen]
    spells = _rnr_spells(chosen)
    in_spell = {index for spell in spells for index in spell}

    def others(start: int, end: int) -> Iterator[Row]:
        return _fold_neighbours([chosen[index] for index in range(start, end) if index not in in_spell])

    result: list[Row] = []
    start = 0
    for spell in spells:
        members = [chosen[index] for index in spell]
        result += [
            *others(start, spell[0]),
            _rnr_row(members) if members[0].kind == Kind.PACKET else _note_row(members),
        ]
        start = spell[0]
    return [*result, *others(start, len(chosen))]


def lanes_of(diagram: Iterable[Row]) -> list[int]:
    return sorted({node for row in diagram if row.kind != Kind.GAP for node in (row.node, row.to_node)})


def _rungs(row: Row, column: dict[int, int], width: int) -> str:
    line = [" "] * width
    for at in column.values():
        line[at] = ":" if row.kind == Kind.GAP else "|"
    if row.kind == Kind.GAP:
        return "".join(line)
    start, end = column[row.node], column[row.to_node]
    if row.kind != Kind.PACKET:
        line[start] = NOTE_MARKS[row.kind]
    elif start == end:
        line[start + 1 : start + 3] = "x'" if row.failed else "<'"
    else:
        low, high = sorted((start, end))
        line[low + 1 : high] = "-" * (high - low - 1)
        line[end - 1 if end > start else end + 1] = "x" if row.failed else ">" if end > start else "<"
    return "".join(line)


def as_text(diagram: Sequence[Row], origin_ns: int | None = None, numbered: bool = False) -> str:
    """Times count from origin_ns, or from the first row."""
    lanes = lanes_of(diagram)
    if not diagram:
        return "(nothing to show)"
    origin = diagram[0].time_ns if origin_ns is None else origin_ns
    spacing = 14 if len(lanes) <= 3 else 9 if len(lanes) <= 8 else 4
    column = {node: index * spacing for index, node in enumerate(lanes)}
    width = max(column.values(), default=0) + 4
    heading = "".join((f"node {node}" if spacing > 8 else str(node)).ljust(spacing) for node in lanes)
    lines = [f"{'ms':>10}  {heading}".rstrip()]
    lines += [f"{(row.time_ns - origin) / 1e6:10.3f}  {_rungs(row, column, width)}{row.label}" for row in diagram]
    if numbered:
        numbers = ["row", *(row.number for row in diagram)]
        lines = [f"{number:>7}{line}" for number, line in zip(numbers, lines, strict=True)]
    return "\n".join(lines)
