"""Names for what crosses the wire: operations, device statuses, and the packets of libfabric's EFA protocol v4."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from itertools import count, takewhile

from srdlab._control import ffi, lib
from srdlab.util.errors import unknown

VERSION = 4
BASE_HEADER_SIZE = 4
OPS = ("send", "read", "write", "write-imm")

STATUSES = {
    1: "flushed",
    2: "qp-error",
    3: "unsupported-op",
    4: "invalid-ah",
    5: "invalid-lkey",
    6: "too-long",
    7: "bad-address",
    8: "remote-abort",
    9: "bad-dest-qp",
    10: "rnr",
    11: "short-receive",
    12: "bad-response",
    13: "unresponsive",
    14: "unknown-peer",
    15: "unreachable",
    18: "feature-mismatch",
}


@dataclass(frozen=True)
class Field:
    name: str
    offset: int
    size: int


@dataclass(frozen=True)
class PacketType:
    id: int
    name: str
    header_size: int
    fields: tuple[Field, ...]

    def decode(self, payload: bytes) -> dict[str, int]:
        return {
            field.name: int.from_bytes(payload[field.offset : field.offset + field.size], "little")
            for field in self.fields
        }


def _parse_fields(text: str) -> tuple[Field, ...]:
    fields, offset = [], BASE_HEADER_SIZE
    for name, _, size in (word.partition(":") for word in text.split()):
        fields.append(Field(name, offset, int(size)))
        offset += int(size)
    return tuple(field for field in fields if field.name != "-")


@cache
def packet_types() -> dict[int, PacketType]:
    """The model's table, by id."""
    return {
        entry.id: PacketType(
            entry.id,
            ffi.string(entry.name).decode(),
            entry.header_size,
            _parse_fields(ffi.string(entry.fields).decode()),
        )
        for entry in takewhile(bool, map(lib.srdlab_packet_type, count()))
    }


def packet_type_of(payload: bytes) -> PacketType | None:
    found = packet_types().get(payload[0]) if len(payload) >= 2 and payload[1] == VERSION else None
    return found if found and len(payload) >= found.header_size else None


def packet_types_matching(pattern: str) -> set[int]:
    """The ids for a name, a number, or a pattern such as LONGREAD_*."""
    wanted = pattern.strip().upper().replace("-", "_")
    found = {each.id for each in packet_types().values() if fnmatchcase(each.name, wanted) or str(each.id) == wanted}
    # Brackets could hide anything, such as a comma, which would not survive in a spec.
    if not found or not re.fullmatch(r"[A-Z0-9_*?!\[\]]+", wanted):
        raise unknown("packet type", pattern, [each.name for each in packet_types().values()])
    return found


def status_text(status: int) -> str:
    return f"status {status} ({STATUSES[status]})" if status in STATUSES else f"status {status}"
