"""Fuzzes the fault grammar and fault files. Whatever is not refused with a UsageError must be a rule that the model
takes, and its spec must read back as the same rule.

The first byte says whether the rest is a spec or a file.
"""

from collections.abc import Iterator

import atheris

import harness

with atheris.instrument_imports(
    include=["srdlab.spec.faults", "srdlab.util.values", "srdlab.util.tomlfile", "tomllib"]
):
    from srdlab.spec import faults

from srdlab._control import ffi

from srdlab.control.fabric import Fabric
from srdlab.spec.config import Config
from srdlab.util.errors import UsageError

SPEC, FILE = b"\0", b"\1"
NODES = 4
RULES_PER_FABRIC = 4000


def fabrics() -> Iterator[Fabric]:
    while True:
        fabric = Fabric.create(Config(nodes=NODES))
        yield from [fabric] * RULES_PER_FABRIC
        fabric.close()


FABRICS = fabrics()


def parse(data: bytes) -> list[faults.Fault]:
    if data[:1] != FILE:
        fault = faults.Fault(data[1:].decode(errors="surrogateescape"))  # as sys.argv has it
        fault.check_nodes(NODES)
        return [fault]
    return faults.load(harness.as_file(data[1:]), NODES)


def try_input(data: bytes) -> None:
    try:
        rules = parse(data)
    except UsageError:
        return
    for rule in rules:
        first, second = rule.to_c(), faults.Fault(rule.spec).to_c()
        assert ffi.buffer(first) == ffi.buffer(second), f"{rule} reads back as another rule"
        next(FABRICS).add_fault(rule)


def seeds() -> Iterator[bytes]:
    specs = [kind.example for kind in faults.KINDS.values()]
    specs += ["error:status=0x9,delivered=yes,op=send+read,pkt=LONG*|3,p=5%", "hold:what=completion,time=1.5us"]
    for spec in specs:
        kind, _, settings = spec.partition(":")
        keys = "".join('{} = "{}"\n'.format(*each.split("=")) for each in settings.split(",") if each)
        yield SPEC + spec.encode()
        yield FILE + f'[[fault]]\nkind = "{kind}"\n{keys}'.encode()
    yield FILE + 'fault = [{kind = "error", op = ["send", "read"], status = 9, delivered = TRUE}]'.encode("utf-16")
    # Mutation alone never grows these.
    yield from (SPEC + b"delay:time=1s,size=0x" + b"1" * 4400, SPEC + b"rnr:pkt=[!a]TS", FILE + b"a=" + b"[" * 600)
    yield from (FILE + path.read_bytes() for path in sorted(faults.SHIPPED.glob("*.toml")))


if __name__ == "__main__":
    harness.main(try_input, seeds())
