"""srdlab trace."""

import os
from argparse import Namespace
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Never

from tqdm import tqdm

from srdlab.cli.output import output_path, write_output
from srdlab.control.trace import dissector, ladder, reader, spool, svg
from srdlab.spec import protocol
from srdlab.util import values
from srdlab.util.errors import UsageError, located, say

PROGRESS_DELAY_S = 0.5


def _each(lists: Iterable[str]) -> list[str]:
    return [entry.strip() for text in lists for entry in text.replace("+", ",").split(",")]


def _qp(text: str) -> tuple[int | None, int]:
    node, colon, number = text.rpartition(":")
    return values.integer(node) if colon else None, values.integer(number)


def _names(pattern: str) -> set[str]:
    if operations := {op for op in protocol.OPS if pattern.lower() in (op, op.removesuffix("-imm"))}:
        return operations
    return {protocol.packet_types()[number].name for number in protocol.packet_types_matching(pattern)}


def _filter(arguments: Namespace) -> ladder.Filter:
    with located("--node"):
        nodes = frozenset(map(values.integer, _each(arguments.node)))
    with located("--qp"):
        qps = frozenset(map(_qp, _each(arguments.qp)))
    with located("--pkt"):
        names = frozenset(name for pattern in _each(arguments.pkt) for name in _names(pattern))
    return ladder.Filter(nodes, qps, names, commands=not arguments.no_commands)


def _progress_bar(path: str) -> "tqdm[Never]":
    """It shows on a terminal, once reading has taken a while."""
    size = os.path.getsize(path) if os.path.isfile(path) else 0
    return tqdm(
        desc="reading", total=size, unit="B", unit_scale=True, leave=False, delay=PROGRESS_DELAY_S, disable=None
    )


def main(arguments: Namespace) -> int:
    if arguments.dissector:
        print(dissector.source(), end="")
        return 0
    if not arguments.file:
        raise UsageError("there is no trace file to draw; 'srdlab run --trace FILE' records one")
    svg_path = output_path("--svg", arguments.svg)
    if svg_path and svg_path.resolve() == Path(arguments.file).resolve():
        raise UsageError("--svg would overwrite the trace")
    with located("--last"):
        last = values.integer(arguments.last, low=1) if arguments.last is not None else 0
    only = _filter(arguments)

    with ExitStack() as stack:
        with _progress_bar(arguments.file) as bar:
            trace = reader.Reader(arguments.file, lambda done: bar.update(done - bar.n))
            diagram = stack.enter_context(spool.spooled(ladder.stream_rows(trace, only, not arguments.no_fold, last)))
        if svg_path:
            write_output("diagram", svg_path, svg.svg_parts(diagram, trace.origin_ns))
        else:
            for line in ladder.text_lines(diagram, trace.origin_ns, arguments.numbers):
                print(line)
            print(end="", flush=True)
    if trace.dropped:
        say(f"warning: the trace dropped {values.plural(trace.dropped, 'record')} to keep within its size")
    if trace.cut_at is not None:
        say(f"warning: {arguments.file} is cut off or damaged at byte {trace.cut_at}; this is all that came before")
    return 0
