"""Fuzzes the trace reader. Whatever is not refused with a UsageError must draw: as printable text, and as valid XML."""

import struct
from collections.abc import Iterator
from xml.etree import ElementTree

import atheris

import harness

with atheris.instrument_imports(include=["srdlab.control.trace", "srdlab.spec.protocol"]):
    from srdlab.control.trace import capture, ladder, reader, svg
    from srdlab.spec import protocol

from srdlab.util.errors import UsageError

SOME = ladder.Filter(frozenset({0}), frozenset({(None, 0), (1, 1)}), frozenset({"CTS", "read"}), commands=False)


def try_input(data: bytes) -> None:
    try:
        trace = reader.read(harness.as_file(data))
    except UsageError:
        return
    assert trace.cut_at is None or 0 <= trace.cut_at <= len(data) or data.startswith(capture.GZIP_START)
    assert len(ladder.rows(trace.events, fold=False)) == len(trace.events)
    for diagram in ladder.rows(trace.events), ladder.rows(trace.events, SOME):
        lines = ladder.as_text(diagram).split("\n")
        assert len(lines) == len(diagram) + 1
        assert all(map(str.isprintable, lines))
        ElementTree.fromstring(svg.as_svg(diagram, 0))


def block(kind: int, body: bytes) -> bytes:
    body += bytes(-len(body) % 4)
    size = struct.pack("<I", len(body) + 12)
    return struct.pack("<I", kind) + size + body + size


def frame(data: bytes, **fields: int) -> bytes:
    fields = {"version": reader.FORMAT_VERSION, "length": len(data), **fields}
    content = reader.HEADER.pack(*(fields.get(name, 0) for name, _ in reader.HEADER_FIELDS)) + data
    return block(capture.BLOCK_PACKET, struct.pack("<5I", 0, 0, 1000, len(content), len(content)) + content)


def seeds() -> Iterator[bytes]:
    start = block(capture.BLOCK_SECTION, capture.LITTLE_ENDIAN + bytes(12))
    start += block(capture.BLOCK_INTERFACE, struct.pack("<II", capture.LINKTYPE_USER0, 0))
    end = block(capture.BLOCK_STATISTICS, bytes(12) + struct.pack("<HHQ", capture.OPTION_DROPPED, 8, 3))
    headers = {
        each.name: bytes([each.id, protocol.VERSION]).ljust(each.header_size, b"\0")
        for each in protocol.packet_types().values()
    }
    stories = [frame(header, to_node=1) for header in headers.values()]
    stories += [frame(b"reg_mr failed: ENOMEM", kind=kind) * ladder.MIN_FOLD for kind in reader.Kind]
    stories += [frame(b"", op=op, status=op, flags=1 << op, node=op) for op in range(len(protocol.OPS))]
    stories += [(frame(headers["CTSDATA"], to_node=1) * 2 + frame(headers["CTS"], node=1)) * 2]
    return (start + story + end for story in stories)


if __name__ == "__main__":
    harness.main(try_input, seeds())
