"""Names for what crosses the wire: operations, device statuses, and the packets of libfabric's EFA protocol v4."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from itertools import count, takewhile
from typing import Any

from srdlab._control import ffi, lib
from srdlab.util.errors import unknown


def names_from(name_of: Callable[[int], Any]) -> tuple[str, ...]:
    """All that one of the control API's name functions knows, in order."""
    return tuple(ffi.string(name).decode() for name in takewhile(bool, map(name_of, count())))


VERSION: int = lib.SRDLAB_PROTOCOL_VERSION
BASE_HEADER_SIZE = 4
OPS = names_from(lib.srdlab_op_name)
# The errors, by number.
STATUSES = {status: ffi.string(name).decode() for status in range(1, 256) if (name := lib.srdlab_status_name(status))}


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


def packet_name(type_id: int) -> str | None:
    return packet_types()[type_id].name if type_id else None


def packet_type_of(payload: bytes) -> PacketType | None:
    """For a payload that is not known to be user data."""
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
