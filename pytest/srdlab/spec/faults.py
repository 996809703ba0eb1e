"""The fault grammar, KIND[:key=value,...], and fault files. sim/fault/ applies the rules."""

import errno
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from srdlab._control import ffi, lib
from srdlab.spec import protocol
from srdlab.util import tomlfile, values
from srdlab.util.errors import UsageError, located, unknown

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent / "fault_files"

LIST_KEYS = ("nic", "op", "pkt")  # these take several values, joined by +
TRIGGERS = ("after", "count", "every", "p")
ON_COMMANDS = ("node", "nic", "size", *TRIGGERS)
ON_REQUESTS = ("node", "nic", "to", "op", "size", "pkt", *TRIGGERS)


@dataclass(frozen=True)
class Kind:
    effect: str
    example: str
    selectors: tuple[str, ...] = ON_REQUESTS
    parameters: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    random: bool = False


KINDS = {
    "mr-exhausted": Kind("registration fails with ENOMEM", "mr-exhausted:node=0,size=2M..8M", ON_COMMANDS),
    "no-p2p": Kind("registering accelerator memory fails", "no-p2p:node=0", ON_COMMANDS),
    "fail": Kind(
        "a control command fails",
        "fail:verb=create_qp,errno=ENOMEM",
        (*ON_COMMANDS, "to"),
        ("verb", "errno"),
        required=("verb",),
    ),
    "rnr": Kind("the receiver has no buffer; the QP's rnr_retry applies", "rnr:to=1,p=0.1"),
    "reorder": Kind("later ones overtake it", "reorder:window=8", parameters=("window", "time", "what"), random=True),
    "delay": Kind("it comes late", "delay:time=2ms,every=10", parameters=("time", "what"), required=("time",)),
    "hold": Kind(
        "it is kept until released, for a time, or until later ones have gone by",
        "hold:count=1,passed=3",
        parameters=("time", "passed", "what"),
    ),
    "error": Kind(
        "a work request ends with a device status",
        "error:status=unresponsive,after=100,count=1",
        parameters=("status", "delivered"),
        required=("status",),
    ),
    "partition": Kind("packets get no answer", "partition:node=0,to=1,both=1", parameters=("both", "time")),
    "stall": Kind("the send queue stops draining", "stall:node=1,after=20,count=1,time=1s", parameters=("time",)),
    "kill": Kind("a process gets SIGKILL", "kill:node=1,victim=target,after=100", parameters=("victim",)),
    "drop": Kind("a datagram is lost", "drop:p=0.01"),
    "corrupt": Kind(
        "payload bytes are inverted", "corrupt:size=1K..,offset=64,count=1", parameters=("offset", "bytes"), random=True
    ),
    "chaos": Kind(
        "a mix of only what healthy hardware may do", "chaos", parameters=("window", "time", "tail"), random=True
    ),
    "recv-error": Kind(
        "the receiver's completion has a device status, and the sender's fails too",
        "recv-error:status=flushed,op=write-imm,count=1",
        parameters=("status",),
        required=("status",),
    ),
    "unknown-ah": Kind("the receiver's completion does not name the sender's AH", "unknown-ah:to=0,p=0.1"),
    "card-reset": Kind(
        "a card loses its contexts, and flushes their requests",
        "card-reset:node=1,after=100,count=1",
        parameters=("victim",),
    ),
    "card-removed": Kind(
        "a card loses its contexts, and falls silent", "card-removed:node=1,after=100", parameters=("victim", "time")
    ),
}
CHAOS_PROBABILITY = 0.2
OPEN_END = lib.SRDLAB_MAX_NODES  # of a range of nodes


def verb_names() -> list[str]:
    return [ffi.string(name).decode() for name in takewhile(bool, map(lib.srdlab_verb_name, count()))]


def _split_list(value: object) -> list[str]:
    return re.split(r"[+|]", str(value))


def _nodes(key: str, value: object) -> dict[str, Any]:
    """One node, or LO..HI with either end optional."""
    text, highest = values.fold(value), lib.SRDLAB_MAX_NODES - 1
    if re.fullmatch(r"\d+\s*[-:+]\s*\d+", text):
        raise UsageError(f"'{value}' is not a number or a range such as 2..5")
    low, dots, high = text.partition("..")
    first = values.integer(low, high=highest) if low or not dots else 0
    last = first if not dots else values.integer(high, high=highest) if high else OPEN_END
    if last < first:
        raise UsageError(f"the range '{value}' is empty; put the smaller number first")
    return {key: first, f"last_{key}": last if last > first else 0}


def _nics(value: object) -> dict[str, Any]:
    return {"nics": sum({1 << values.integer(nic, high=lib.SRDLAB_MAX_NICS - 1) for nic in _split_list(value)})}


def _ops(value: object) -> dict[str, Any]:
    bits = {name: 1 << number for number, name in enumerate(protocol.OPS)}
    bits["write"] |= bits["write-imm"]
    mask = 0
    for name in _split_list(value):
        mask |= values.choice("operation", name, bits)
    return {"ops": mask}


def _packets(value: object) -> dict[str, Any]:
    words = [0] * 4
    for pattern in _split_list(value):
        for number in protocol.packet_types_matching(pattern):
            words[number // 64] |= 1 << number % 64
    return {"packets": words}


def _verb(value: object) -> int:
    name = re.sub(r"^(ibv|efadv)_", "", values.fold(value)).replace("get_context", "open_device")
    return values.choice("verb", name, {verb: number for number, verb in enumerate(verb_names())})


def _named_number(what: str, names: Mapping[str, int], high: int, value: object) -> int:
    return values.integer(value, 1, high) if values.fold(value)[:1].isdigit() else values.choice(what, value, names)


def _into(field: str, read: Callable[[object], object]) -> Callable[[object], dict[str, Any]]:
    """A reader for a key that sets one field."""
    return lambda value: {field: read(value)}


_positive = partial(values.size, low=1, high=2**32 - 1)
_ERRNOS = {name: getattr(errno, name) for name in dir(errno) if name.startswith("E")}
_STATUSES = {name: number for number, name in protocol.STATUSES.items()}
_WHAT = {"packet": False, "completion": True}
_VICTIMS = {"self": False, "source": False, "target": True}

# How each key's value becomes fields of struct srdlab_fault.
READERS: dict[str, Callable[[object], dict[str, Any]]] = {
    "node": partial(_nodes, "node"),
    "nic": _nics,
    "to": partial(_nodes, "to"),
    "op": _ops,
    "size": lambda value: dict(zip(("min_size", "max_size"), values.size_range(value), strict=True)),
    "pkt": _packets,
    "after": _into("after", values.size),
    "count": _into("count", partial(values.size, low=1)),
    "every": _into("every", partial(values.size, low=1)),
    "p": _into("probability", values.probability),
    "verb": _into("verb", _verb),
    "errno": _into("error", partial(_named_number, "errno", _ERRNOS, 4095)),
    "status": _into("status", partial(_named_number, "status", _STATUSES, 255)),
    "delivered": _into("delivered", values.boolean),
    "window": _into("window", partial(values.integer, low=2, high=65536)),
    "time": _into("time_ns", values.duration_ns),
    "tail": _into("tail_ns", values.duration_ns),
    "passed": _into("passed", _positive),
    "what": _into("on_completion", lambda value: values.choice("value", value, _WHAT)),
    "both": _into("both_ways", values.boolean),
    "victim": _into("kill_target", lambda value: values.choice("victim", value, _VICTIMS)),
    "offset": _into("offset", partial(values.size, high=2**32 - 1)),
    "bytes": _into("bytes", _positive),
}


def _as_text(value: object) -> str:
    """A value from Python or TOML, as it would be typed in a spec."""
    if isinstance(value, list | tuple):
        return "+".join(map(_as_text, value))
    if isinstance(value, range):
        if not value or value.step != 1:
            raise UsageError(f"{value} is empty or has gaps")
        return f"{value[0]}..{value[-1]}"
    if isinstance(value, timedelta):
        return f"{values.duration_ns(value)}ns"
    return str(int(value) if isinstance(value, bool) else value).strip()


class Fault:
    """One rule: Fault("rnr:to=1,p=0.1") and Fault("rnr", to=1, p=0.1) are the same."""

    def __init__(self, spec: str, /, **keys: object) -> None:
        kind, _, rest = spec.partition(":")
        self._settings: dict[str, str] = {}
        with located(f"fault '{spec}'" if rest or keys else "fault"):
            self._start(kind)
            for setting in filter(str.strip, rest.split(",")):
                key, equals, value = setting.partition("=")
                if not equals:
                    raise UsageError(
                        f"'{setting}' is not key=value; only nic, op and pkt take several values, joined by +"
                    )
                self._set(key, value)
            for key, given in keys.items():
                self._set(key, given)
            self._finish()

    def _start(self, kind: object) -> None:
        self.kind = values.choice("kind", kind, {name: name for name in KINDS})
        self._fields: dict[str, Any] = {"probability": CHAOS_PROBABILITY} if self.kind == "chaos" else {}
        self._fields["error"] = errno.EINVAL

    def _set(self, name: str, value: object) -> None:
        key, allowed = values.fold(name), KINDS[self.kind].selectors + KINDS[self.kind].parameters
        if key in READERS and key not in allowed:
            raise UsageError(f"{self.kind} takes no '{key}'; its keys are {', '.join(allowed)}")
        if key not in allowed:
            raise unknown("key", name.strip(), allowed)
        if key in self._settings:
            raise UsageError(f"'{key}' is given twice")
        with located(key):
            if isinstance(value, list | tuple) and key not in LIST_KEYS:
                or_range = " or a range such as 2..5" * (key in ("node", "to"))
                raise UsageError(f"it takes one value{or_range}; write a fault for each")
            if isinstance(value, bool) and key not in ("delivered", "both"):
                raise UsageError("it is not a switch, so true and false mean nothing here")
            self._settings[key] = _as_text(value)
            self._fields.update(READERS[key](self._settings[key]))

    def _finish(self) -> None:
        for key in KINDS[self.kind].required:
            if key not in self._settings:
                raise UsageError(f"{self.kind} needs '{key}', as in {KINDS[self.kind].example}")
        if self.kind == "fail" and "to" in self._settings and self._fields["verb"] != _verb("create_ah"):
            raise UsageError("'to' needs verb=create_ah, the only command that names a peer")
        if len(self.spec.encode()) >= lib.SRDLAB_MAX_SPEC:
            raise UsageError(f"it is longer than {lib.SRDLAB_MAX_SPEC - 1} characters")

    @property
    def spec(self) -> str:
        settings = ",".join(f"{key}={value}" for key, value in self._settings.items())
        return f"{self.kind}:{settings}" if settings else self.kind

    @property
    def is_random(self) -> bool:
        """Whether the rule's effect depends on the seed."""
        return KINDS[self.kind].random or 0 < self._fields.get("probability", 1) < 1

    @property
    def acts_on_traffic(self) -> bool:
        """Whether the rule acts on work requests, and not on control commands."""
        return KINDS[self.kind].selectors == ON_REQUESTS

    def nodes(self, key: str) -> range | None:
        """The nodes that `node` or `to` selects, or None if the rule lacks that key."""
        if key not in self._fields:
            return None
        return range(self._fields[key], max(self._fields[key], self._fields[f"last_{key}"]) + 1)

    def check_nodes(self, nodes: int, nics: int = lib.SRDLAB_MAX_NICS) -> None:
        if (highest := self._fields.get("nics", 0).bit_length() - 1) >= nics:
            raise UsageError(
                f"fault '{self.spec}': there is no card {highest}; a node has {values.plural(nics, 'card')}"
            )
        for key in ("node", "to"):
            for node in self._fields.get(key, 0), self._fields.get(f"last_{key}", 0):
                if nodes <= node != OPEN_END:
                    raise UsageError(f"fault '{self.spec}': there is no node {node}; they are 0 to {nodes - 1}")

    def to_c(self) -> Any:
        rule = ffi.new("struct srdlab_fault *")
        lib.srdlab_fault_init(rule, getattr(lib, "SRDLAB_FAULT_" + self.kind.upper().replace("-", "_")))
        for field, value in {**self._fields, "spec": self.spec.encode()}.items():
            setattr(rule, field, value)
        return rule

    def __repr__(self) -> str:
        return f"Fault({self.spec!r})"

    @classmethod
    def _from_table(cls, file: tomlfile.TomlFile, index: int, table: dict[str, Any], nodes: int) -> "Fault":
        fault = cls.__new__(cls)
        fault._settings = {}
        with file.at("kind", "fault", index):
            if "kind" not in table:
                raise UsageError(f"this [[fault]] has no 'kind'; its keys are {', '.join(table) or 'none'}")
            fault._start(table.pop("kind"))
        for key, value in table.items():
            with file.at(key, "fault", index):
                fault._set(key, value)
                fault.check_nodes(nodes)
        with file.at("", "fault", index):
            fault._finish()
        return fault


def check_count(number: int) -> None:
    if number > lib.SRDLAB_MAX_FAULTS:
        raise UsageError(f"{number} faults are more than the {lib.SRDLAB_MAX_FAULTS} that a run can have")


def load(name: str | Path, nodes: int = lib.SRDLAB_MAX_NODES) -> list[Fault]:
    """The rules of a shipped fault file by its name, or of the user's own."""
    file = tomlfile.TomlFile(tomlfile.find(name, SHIPPED, "fault file"), "fault file", FORMAT_VERSION)
    tables = file.top.pop("fault", [])
    for key in file.top:
        with file.at(key):
            if key in READERS or key == "kind":
                raise UsageError(f"'{key}' needs a [[fault]] line above it")
            raise unknown("key", key, ("version", "fault"))
    with file.at("fault"):
        tables = [tables] if isinstance(tables, dict) else tables
        if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise UsageError("there is no [[fault]] table")
        check_count(len(tables))
    return [
        Fault._from_table(file, index, file.folded(table, "fault", index), nodes) for index, table in enumerate(tables)
    ]
