"""Generates the Wireshark dissector: the tables come from the model, and the logic from dissector.lua."""

import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

from srdlab.control.trace import reader
from srdlab.spec import protocol


def _names(by_number: Mapping[int, str]) -> str:
    return "{ " + ", ".join(f'[{number}] = "{name}"' for number, name in by_number.items()) + " }"


def _fields(fields: Iterable[protocol.Field]) -> str:
    return "{ " + ", ".join(f'{{ "{field.name}", {field.offset}, {field.size} }}' for field in fields) + " }"


def _header() -> Iterable[protocol.Field]:
    offset = 0
    for name, code in reader.HEADER_FIELDS:
        if name != "reserved":
            yield protocol.Field(name, offset, struct.calcsize(code))
        offset += struct.calcsize(code)


def source() -> str:
    packets = "".join(
        f'  [{each.id}] = {{ name = "{each.name}", size = {each.header_size}, fields = {_fields(each.fields)} }},\n'
        for each in protocol.packet_types().values()
    )
    tables = {
        "HEADER": _fields(_header()),
        "HEADER_SIZE": reader.HEADER.size,
        "DATAGRAM_FLAG": reader.Flag.DATAGRAM.value,
        "USER_DATA_FLAG": reader.Flag.USER_DATA.value,
        "PROTOCOL_VERSION": protocol.VERSION,
        "KINDS": _names({kind.value: kind.name.lower() for kind in reader.Kind}),
        "OPS": _names(dict(enumerate(protocol.OPS))),
        "STATUSES": _names({0: "ok", **protocol.STATUSES}),
        "PACKETS": f"{{\n{packets}}}",
    }
    definitions = "".join(f"local {name} = {value}\n" for name, value in tables.items())
    logic = Path(__file__).with_suffix(".lua").read_text()
    return f"-- Wireshark dissector for srdlab traces, written by `srdlab trace --dissector`.\n\n{definitions}\n{logic}"
