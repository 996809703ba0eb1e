"""A plan: the cards, and a list of steps and faults. Any subset of its steps still keeps to the API's rules.

A plan file has `version = 1` and these keys:

- `seed` (0): of the scheduler and of random faults.
- `nodes` (2): up to 4. With `one_node`, they are processes on one node.
- `remote_copies` (true): if false, a provider's `process_vm_readv` and `process_vm_writev` fail with EPERM.
- `device` (p5en), `set`: as for `srdlab run`.
- `tunables`: a list of `[NODE:]NAME=VALUE`, without the provider's prefix.
- `path` (rdm): or `direct`, for untagged messages.
- `event_queue` (true): whether one is bound.
- `steps`: each has an `id`, a `node` and what to `do`. Each node runs its own steps in order.

These steps are operations:

- `send`: to `peer`, with an optional `tag`. `delivery` sets FI_DELIVERY_COMPLETE, and `data` adds remote CQ data.
- `recv`: from `peer`, or from any source, with optional `tag` and `ignore`. `multi` sets FI_MULTI_RECV, untagged: the
  buffer is released once it holds more than `size` bytes, and has room for the longest message beyond that. `peek` sets
  FI_PEEK and needs a tag. `claim` and `discard` imply it, and receive or discard the message once the peek's entry is
  read.
- `write`, `read`: on memory that `peer` has registered for this step, in `far_pieces` RMA iovs, and with `far_accel` in
  accelerator memory. A write also takes `delivery` and `data`.
- `add`, `fetch`, `swap`: a sum, a fetching sum, and compare and swap, on up to 256 words of 64 bits at `peer`, in
  `far_pieces` iovs. Up to 16 `shared` ones with the same peer and size act on one target, which starts non-zero. Any
  other has zeroed memory of its own. `add` also takes `delivery`.

Every operation takes a `size` of up to 16M, in up to 4 iovs (`pieces`), which may be `registered`. `more` sets FI_MORE,
but only if the node's next step posts to the same queue. Except in an atomic, `accel` makes the local buffer registered
accelerator memory. For `send`, `write` and `add`, up to the provider's inject size, `inject` sets FI_INJECT. There
`completion` may also be false, which calls `fi_inject` or its like; the node then polls its counter too.

The other steps are:

- `wait`, `cancel`, `close-mr`: for the operation whose id is `of`. A wait lasts up to 20 ms.
- `poll`, `sleep`: wait for `us` microseconds, with progress or without.
- `count`: reads the node's counters and error counters, as the end of every run does.
- `fault`: adds the fault `spec`, of the kind rnr, reorder, delay, hold, stall, chaos, error, partition, kill,
  mr-exhausted, no-p2p or corrupt. `release` releases what faults hold.
- `forget`: `fi_av_remove` of `peer`. It is skipped while operations are in flight, unless it is `reckless`.
- `meet`: `fi_av_insert` of the current address of `peer`.
- `reopen`: closes the endpoint and opens another.
- `die`: SIGKILL.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from srdlab._control import lib
from srdlab.hunt.enums import ACTION_CODES
from srdlab.spec.config import Config, check_node
from srdlab.spec.faults import Fault
from srdlab.util import tomlfile, values
from srdlab.util.errors import UsageError, located, unknown

FORMAT_VERSION = 1
KNOWN_BUGS = Path(__file__).parent / "known_bugs"
MAX_STEPS = 200  # leaves room for the pings below HUNT_MAX_PLANNED
MAX_SIZE, MAX_ATOMIC_SIZE, MAX_DIRECT_SIZE = 16 * 2**20, 2048, 8192
# After a fault of another kind, the checker could not tell which operations must still complete.
FAULT_KINDS = (
    *("rnr", "reorder", "delay", "hold", "stall", "chaos", "error", "partition", "kill", "mr-exhausted", "no-p2p"),
    "corrupt",  # excuses nothing, and so shows what the checker does with wrong data
)

_MEMORY = ("size", "pieces", "registered", "more")
_RMA = ("peer", *_MEMORY, "far_pieces")
_INJECT = ("inject", "completion")
_PEEK = ("peek", "claim", "discard")
_KEYS = {
    "send": ("peer", *_MEMORY, "accel", "tag", "delivery", "data", *_INJECT),
    "write": (*_RMA, "accel", "far_accel", "delivery", "data", *_INJECT),
    "read": (*_RMA, "accel", "far_accel"),
    "add": (*_RMA, "shared", "delivery", *_INJECT),
    "fetch": (*_RMA, "shared"),
    "swap": (*_RMA, "shared"),
    "recv": ("peer", *_MEMORY, "accel", "tag", "ignore", "multi", *_PEEK),
    "cancel": ("of",),
    "wait": ("of",),
    "poll": ("us",),
    "sleep": ("us",),
    "fault": ("spec",),
    "forget": ("peer", "reckless"),
    "meet": ("peer",),
    "close-mr": ("of",),
}
# What a step can do, with the keys that it takes beside id, node and do.
ACTIONS = {name: _KEYS.get(name, ()) for name in ACTION_CODES}
ATOMICS = ("add", "fetch", "swap")
RMA = ("write", "read", *ATOMICS)
TRANSMITS = ("send", *RMA)
OPERATIONS = (*TRANSMITS, "recv")
# The keys that libfabric's call has no room for, once the first key is set.
_EXCLUDED_BY = {
    "completion": ("pieces", "far_pieces", "registered", "more", "accel", "delivery", "inject"),
    "multi": ("pieces", "tag", *_PEEK),
    **dict.fromkeys(_PEEK, ("more",)),
}


@dataclass(frozen=True)
class Step:
    id: int
    node: int
    do: str
    peer: int | None = None
    of: int | None = None  # the id of an operation; for a part of a multi-receive, of that receive
    size: int = 0
    tag: int | None = None
    ignore: int = 0
    pieces: int = 1  # the iov count
    far_pieces: int = 1  # the RMA iov count
    registered: bool = False
    delivery: bool = False
    data: bool = False
    inject: bool = False
    more: bool = False
    completion: bool = True  # False for fi_inject() and its like
    shared: bool = False
    multi: bool = False
    peek: bool = False
    claim: bool = False
    discard: bool = False
    accel: bool = False
    far_accel: bool = False
    reckless: bool = False
    us: int = 0
    spec: str = ""

    def __hash__(self) -> int:
        return self.id

    def __str__(self) -> str:
        return f"step {self.id} ({self.do} on node {self.node})"

    @property
    def is_reckless(self) -> bool:
        """Whether libfabric leaves the outcome undefined."""
        return self.reckless or self.do == "close-mr"

    @property
    def fails_packets(self) -> bool:
        kind = self.spec and Fault(self.spec).kind
        return self.do in ("die", "reopen", "forget") or kind in ("error", "partition", "kill")

    @property
    def is_peek(self) -> bool:
        return self.peek or self.claim or self.discard

    @property
    def only_looks(self) -> bool:
        """Whether this is a peek that leaves its message for another receive."""
        return self.peek and not self.claim and not self.discard

    def accepts(self, message: "Step") -> bool:
        """Whether this receive may take that send."""
        if message.peer != self.node or self.peer not in (None, message.node):
            return False
        if self.tag is None or message.tag is None:
            return self.tag is message.tag
        return not (self.tag ^ message.tag) & ~self.ignore


@dataclass(frozen=True)
class Plan:
    seed: int = 0  # of the scheduler, and of random faults
    nodes: int = 2
    one_node: bool = False  # the plan's nodes are processes on one node, and share its card
    remote_copies: bool = True  # whether a provider may use process_vm_readv() and process_vm_writev()
    device: str = "p5en"
    set: tuple[str, ...] = ()
    tunables: tuple[str, ...] = ()  # "[NODE:]NAME=VALUE", without the provider's prefix
    path: str = "rdm"
    event_queue: bool = True
    steps: tuple[Step, ...] = ()

    @property
    def has_accel(self) -> bool:
        return any(step.accel or step.far_accel for step in self.steps)

    def sharers(self) -> list[list[Step]]:
        """For each shared target, the atomics that act on it."""
        by_target = defaultdict(list)
        for step in self.steps:
            if step.shared:
                by_target[step.peer, step.size].append(step)
        return list(by_target.values())

    def with_steps(self, steps: Iterable[Step]) -> Self:
        """The plan with these steps, less any step that refers to an operation which is not among them."""
        steps = tuple(steps)
        ids = {None, *(step.id for step in steps)}
        return replace(self, steps=tuple(step for step in steps if step.of in ids))

    def as_toml(self) -> str:
        lines = [f"version = {FORMAT_VERSION}", *_assignments(replace(self, steps=()))]
        steps = [f"    {{ {', '.join(_assignments(step))} }}," for step in self.steps]
        return "\n".join([*lines, "steps = [", *steps, "]", ""])


def _assignments(item: Step | Plan) -> list[str]:
    """The fields that differ from their defaults. Booleans, integers, strings and lists read the same as in JSON."""
    given = ((field, getattr(item, field.name)) for field in fields(item))
    return [f"{field.name} = {json.dumps(value)}" for field, value in given if value != field.default]


def _texts(value: object) -> tuple[str, ...]:
    return tuple(map(str, value)) if isinstance(value, list) else (str(value),)


def _suits_direct_path(step: Step) -> bool:
    if step.do in RMA or step.tag is not None or step.size > MAX_DIRECT_SIZE or "mr-exhausted" in step.spec:
        return False
    if step.multi or step.accel or not step.completion:
        return False
    return step.do != "recv" or step.peer is None


def _read_step(table: object, plan: Plan) -> Step:
    if not isinstance(table, dict):
        raise UsageError('it is not a table, such as { id = 1, node = 0, do = "reopen" }')
    required = [field.name for field in fields(Step) if field.default is MISSING]
    do = values.choice("action", table.get("do", ""), {name: name for name in ACTIONS})
    required += [key for key in ACTIONS[do] if key in ("of", "spec", "us") or (key == "peer" and do != "recv")]
    for key in (key for key in required if key not in table):
        raise UsageError(f"it needs '{key}'")

    given: dict[str, Any] = {"do": do}
    for key in table.keys() - {"do"}:
        if key not in (*required, *ACTIONS[do]):
            raise unknown(f"key of a {do} step", key, ("id", "node", *ACTIONS[do]))
        with located(key):
            given[key] = _read_value(key, table[key], plan.nodes)
    step = Step(**given)
    if step.peer == step.node:
        raise UsageError("its peer is its own node")
    if do in ATOMICS and (step.size % 8 or not 0 < step.size <= MAX_ATOMIC_SIZE):
        raise UsageError(f"an atomic's size is a multiple of 8, from 8 to {MAX_ATOMIC_SIZE}")
    if plan.path == "direct" and not _suits_direct_path(step):
        raise UsageError(
            f"the direct path has only untagged messages of up to {MAX_DIRECT_SIZE} bytes, in registered host "
            "memory and with completions, and plain receives from any peer"
        )
    if step.is_peek and step.tag is None:
        raise UsageError("a peek needs a 'tag'")
    keys = {key for key in ACTIONS[do] if getattr(step, key) != getattr(Step, key)}
    for key in sorted(keys):
        for other in (other for other in _EXCLUDED_BY.get(key, ()) if other in keys):
            raise UsageError(f"{key} = {json.dumps(getattr(step, key))} does not go with '{other}'")
    return step


def _read_value(key: str, value: object, nodes: int) -> object:
    if key in ("node", "peer"):
        return check_node(value, nodes)
    if key == "size":
        return values.size(value, 0, MAX_SIZE)
    if key.endswith("pieces"):
        return values.integer(value, 1, lib.HUNT_MAX_IOV)
    if key == "spec":
        (fault := Fault(str(value))).check_nodes(nodes)
        if fault.kind not in FAULT_KINDS:
            raise UsageError(f"a plan can have these faults: {', '.join(FAULT_KINDS)}")
        return str(value)
    if key == "us":
        return values.integer(value, 1, 10**7)
    return values.boolean(value) if isinstance(getattr(Step, key, 0), bool) else values.integer(value)


def _check_references(steps: list[Step]) -> None:
    by_id = {step.id: step for step in steps}
    for step in steps:
        if by_id[step.id] is not step:
            raise UsageError(f"two steps have the id {step.id}")
        if step.of is not None:
            operation = by_id.get(step.of)
            if not operation or operation.do not in (("recv",) if step.do == "cancel" else OPERATIONS):
                raise UsageError(f"{step} cannot refer to step {step.of}, which is not such an operation")
            if step.node != operation.node and (step.do, step.node) != ("close-mr", operation.peer):
                raise UsageError(f"{step} cannot refer to {operation}, which is another node's")


def load(name: str | Path) -> Plan:
    """Reads a known bug's plan by its name, or a plan file by its path."""
    file = tomlfile.TomlFile(tomlfile.find(name, KNOWN_BUGS, "plan"), "plan", FORMAT_VERSION)
    readers: dict[str, Any] = {
        "seed": values.integer,
        "nodes": lambda value: values.integer(value, 2, lib.HUNT_MAX_NODES),
        "one_node": values.boolean,
        "remote_copies": values.boolean,
        "device": str,
        "set": _texts,
        "tunables": _texts,
        "path": lambda value: values.choice("path", value, {"rdm": "rdm", "direct": "direct"}),
        "event_queue": values.boolean,
    }
    tables, settings = file.top.pop("steps", []), {}
    for key, value in file.top.items():
        with file.at(key):
            if key not in readers:
                raise unknown("key", key, ("version", *readers, "steps"))
            settings[key] = readers[key](value)
    plan, steps = Plan(**settings), []
    with file.at("device"):
        Config(nodes=plan.nodes, device=plan.device)
    with file.at("set"):
        Config(nodes=plan.nodes, set=plan.set)
    with file.at("tunables"):
        for tunable in plan.tunables:
            if not (match := re.fullmatch(r"(?:(\d+):)?\w+=[^:]*", tunable)):
                raise UsageError(f"the tunable '{tunable}' is not of the form [NODE:]NAME=VALUE")
            check_node(match[1] or 0, plan.nodes)
    with file.at("steps"):
        if not isinstance(tables, list) or not 0 < len(tables) <= MAX_STEPS:
            raise UsageError(f"a plan needs a list of 1 to {MAX_STEPS} steps")
        for number, table in enumerate(tables, 1):
            with located(f"entry {number} of steps"):
                steps.append(_read_step(file.folded(table) if isinstance(table, dict) else table, plan))
        _check_references(steps)
        if any(len(sharers) > lib.HUNT_MAX_SHARERS for sharers in plan.with_steps(steps).sharers()):
            raise UsageError(f"at most {lib.HUNT_MAX_SHARERS} atomics of one size can share a target on one peer")
    return plan.with_steps(steps)
