"""From events to the rows of a ladder diagram, and from those to text."""

import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from srdlab.control.trace.reader import NO_QP, Event, Flag, Kind
from srdlab.spec import protocol
from srdlab.util.values import plural, show_size

# Fewer similar events than this are clearer one by one.
MIN_FOLD = 3
# Folding looks this many events ahead at most, so that a trace of any length takes the same memory.
LOOKAHEAD = 20_000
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
        if not (self.nodes or self.qps or self.names):
            return True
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


@dataclass(slots=True)
class _Group:
    """The events that share a row."""

    first: Event
    length: int
    count: int = 1
    cts_count: int = 0  # of the CTS packets for the same transfer that lie between the events

    def row(self) -> Row:
        return self._packet_row() if self.first.kind == Kind.PACKET else _note_row(self.first, self.count)

    def _packet_row(self) -> Row:
        first, outcome = self.first, _outcome(self.first)
        name = f"RDMA {first.name}" if first.op else "datagram" if first.flags & Flag.DATAGRAM else first.name
        parts = [
            name if self.count == 1 else f"{name} x{self.count}",
            show_size(self.length),
            f"qp {_qp_name(first.nic, first.qp)}>{_qp_name(first.to_nic, first.to_qp)}",
            " ".join(_details(first)) if self.count == 1 else "",
            f"with {self.cts_count} more CTS" if self.cts_count else "",
            outcome and f"[{outcome}]",
        ]
        label = "  ".join(filter(None, parts))
        return Row(first.number, first.time_ns, Kind.PACKET, first.node, first.to_node, label, bool(outcome))


class _Spell:
    """One path's RNR NAKs until it gets a packet through, whatever lies between; or the notes of one rnr fault."""

    def __init__(self, first: Event) -> None:
        self.first, self.last_ns = first, first.time_ns
        self.names: Counter[str] = Counter()
        self.count = self.failed = 0
        self.is_open = True

    def add(self, event: Event) -> None:
        self.last_ns = event.time_ns
        self.names[event.name] += 1
        self.count += 1
        self.failed += not event.flags & Flag.WILL_RETRY

    def row(self) -> Row:
        first = self.first
        if first.kind != Kind.PACKET:
            return _note_row(first, self.count)
        parts = [
            ", ".join(f"{name} x{number}" for name, number in self.names.items()),
            f"qp {_qp_name(first.nic, first.qp)}>{_qp_name(first.to_nic, first.to_qp)}",
            f"[RNR for {(self.last_ns - first.time_ns) / 1e6:.3f} ms, "
            + (f"{self.failed} with {protocol.status_text(STATUS_RNR)}]" if self.failed else "will be sent again]"),
        ]
        return Row(first.number, first.time_ns, Kind.PACKET, first.node, first.to_node, "  ".join(parts), failed=True)


def _note_row(first: Event, count: int) -> Row:
    prefix = {Kind.FAULT: "fault ", Kind.MISUSE: "misuse "}.get(Kind(first.kind), "")
    qp = f" of qp {_qp_name(first.nic, first.qp)}" if first.kind == Kind.FAULT and first.qp != NO_QP else ""
    more = f"  (and {plural(count - 1, 'other')} like it)" if count > 1 else ""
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


class _OpenSpells:
    def __init__(self) -> None:
        self._by_path: dict[tuple[int, ...], dict[str, _Spell]] = {}

    @staticmethod
    def _rule(event: Event) -> str:
        return event.text.partition(" ")[0] if event.kind == Kind.FAULT else ""

    def follow(self, event: Event) -> _Spell | None:
        """Adds the event to its spell, if it has one; or else closes the spells that it ends."""
        if _is_rnr(event):
            by_rule, rule = self._by_path.setdefault(_path(event), {}), self._rule(event)
            spell = by_rule[rule] = by_rule.get(rule) or _Spell(event)
            spell.add(event)
            return spell
        if self._by_path and event.kind in (Kind.PACKET, Kind.GAP):
            paths = self._by_path if event.kind == Kind.GAP else (_path(event), (event.node, event.nic, event.qp))
            for spell in [each for path in paths for each in self._by_path.get(path, {}).values()]:
                self.close(spell)
        return None

    def close(self, spell: _Spell) -> None:
        if spell.is_open:
            spell.is_open, path = False, _path(spell.first)
            del self._by_path[path][self._rule(spell.first)]
            if not self._by_path[path]:
                del self._by_path[path]


def _fold_spells(events: Iterable[Event]) -> Iterator[Event | _Spell]:
    """Puts each spell in the place of its first event. The events after an open spell wait for it to end."""
    spells = _OpenSpells()
    waiting: deque[tuple[Event, _Spell | None]] = deque()

    def release() -> Iterator[Event | _Spell]:
        event, spell = waiting.popleft()
        if spell:
            spells.close(spell)
        if not spell or spell.count < MIN_FOLD:
            yield event
        elif event is spell.first:
            yield spell

    for event in events:
        spell = spells.follow(event)
        if not spell and not waiting:
            yield event
        elif not spell or spell.count < MIN_FOLD:
            waiting.append((event, spell))
        while waiting and (len(waiting) > LOOKAHEAD or not ((oldest := waiting[0][1]) and oldest.is_open)):
            yield from release()
    while waiting:
        yield from release()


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


def _fold_neighbours(items: Iterable[Event | _Spell]) -> Iterator[_Group | _Spell]:
    """Gathers each run of similar events, and the CTS packets for the same transfer that lie between them."""
    source = iter(items)
    again: deque[Event | _Spell] = deque()  # looked at, and in no group yet

    def take() -> Event | _Spell | None:
        return again.popleft() if again else next(source, None)

    while first := take():
        if isinstance(first, _Spell):
            yield first
            continue
        group, key, seen = _Group(first, first.length), _fold_key(first), list[Event]()
        while isinstance(item := take(), Event) and len(seen) < LOOKAHEAD:
            if _fold_key(item) == key:
                group.count += 1
                group.length += item.length
            elif _is_cts_for(item, first):
                group.cts_count += 1
            else:
                break
            if group.count < MIN_FOLD:
                seen.append(item)
        if item:
            again.appendleft(item)
        if group.count < MIN_FOLD and seen:
            again.extendleft(reversed(seen))
            group = _Group(first, first.length)
        yield group


def stream_rows(events: Iterable[Event], only: Filter | None = None, fold: bool = True, last: int = 0) -> Iterator[Row]:
    """All the rows, or that many of the last, in memory that does not grow with the number of events."""
    chosen = filter(only.admits, events) if only else events
    groups = _fold_neighbours(_fold_spells(chosen)) if fold else (_Group(event, event.length) for event in chosen)
    return (group.row() for group in (deque(groups, min(last, sys.maxsize)) if last else groups))


def rows(events: Iterable[Event], only: Filter | None = None, fold: bool = True) -> list[Row]:
    return list(stream_rows(events, only, fold))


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


def text_lines(diagram: Iterable[Row], origin_ns: int | None = None, numbered: bool = False) -> Iterator[str]:
    """Goes through the diagram more than once. Times count from origin_ns, or from the first row."""
    if not (first := next(iter(diagram), None)):
        yield "(nothing to show)"
        return
    lanes, origin = lanes_of(diagram), first.time_ns if origin_ns is None else origin_ns
    spacing = 14 if len(lanes) <= 3 else 9 if len(lanes) <= 8 else 4
    column = {node: index * spacing for index, node in enumerate(lanes)}
    width = max(column.values(), default=0) + 4
    heading = "".join((f"node {node}" if spacing > 8 else str(node)).ljust(spacing) for node in lanes)
    yield f"{'row':>7}" * numbered + f"{'ms':>10}  {heading}".rstrip()
    for row in diagram:
        number = f"{row.number:>7}" if numbered else ""
        yield f"{number}{(row.time_ns - origin) / 1e6:10.3f}  {_rungs(row, column, width)}{row.label}"


def as_text(diagram: Iterable[Row], origin_ns: int | None = None, numbered: bool = False) -> str:
    return "\n".join(text_lines(diagram, origin_ns, numbered))
