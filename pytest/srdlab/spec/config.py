"""A run's options, checked before anything starts."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from srdlab._control import lib
from srdlab.spec import instances, profile, releases
from srdlab.spec.faults import Fault, check_count
from srdlab.util import values
from srdlab.util.errors import UsageError, located, unknown

DEFAULT_TRACE_SIZE = "128M"
MAX_RANKS_PER_NODE = 1024  # as many as can have a card open in one run

Settings = Sequence[str] | Mapping[str, object]
PerNode = str | Path | Sequence[str | Path | None] | None


@dataclass(frozen=True)
class NodeConfig:
    profile: profile.Profile
    libfabric: Path | None  # the folder that holds libfabric.so.1
    env: dict[str, str]


@dataclass(frozen=True)
class Config:
    """The options of `srdlab run`, under the same names. `set` and `env` take "[NODE:]KEY=VALUE" strings or a dict."""

    nodes: int = 2
    nics: int = 1
    accel: int = 0
    device: PerNode = profile.DEFAULT
    instance: str | None = None
    set: Settings = ()
    libfabric: PerNode = None
    env: Settings = ()
    faults: Sequence[Fault | str] = ()
    seed: int = field(default_factory=lambda: int.from_bytes(os.urandom(4)))
    trace_size: int | str = 0
    name: str | None = None
    ssh_stand_in: bool = False
    tap: bool = False
    deterministic: bool = False
    switches: str | None = None
    wire: bool = False
    ranks_per_node: int | None = None
    srd_as_efa: bool = False

    joins_scheduler = False  # not an option: only the hunt's workload driver can

    def __post_init__(self) -> None:
        limits = {
            "nodes": (1, lib.SRDLAB_MAX_NODES),
            "nics": (1, lib.SRDLAB_MAX_NICS),
            "accel": (0, lib.SRDLAB_MAX_ACCELS),
            "seed": (0, values.U64_MAX),
        }
        for option, (low, high) in limits.items():
            with located(f"--{option}"):
                object.__setattr__(self, option, values.integer(getattr(self, option), low, high))
        with located("--srd-as-efa"):
            object.__setattr__(self, "srd_as_efa", values.boolean(self.srd_as_efa))
        if self.ranks_per_node is not None:
            with located("--ranks-per-node"):
                object.__setattr__(self, "ranks_per_node", values.integer(self.ranks_per_node, 1, MAX_RANKS_PER_NODE))
        with located("--wire"):
            object.__setattr__(self, "wire", values.boolean(self.wire) or self.deterministic)
        for option in ("nics", "accel") if self.topology else ():
            if getattr(self, option) != (fixed := instance_options({"instance": self.instance})[option]):
                raise UsageError(f"--instance {self.instance} means --{option} {fixed}; leave --{option} out")
        if self.nodes * self.nics > lib.SRDLAB_MAX_CARDS:
            raise UsageError(f"{self.nodes} nodes of {self.nics} cards are more than {lib.SRDLAB_MAX_CARDS} cards")
        if self.name is not None:
            check_name(self.name)
        check_count(len(self.faults))
        for rule in self.rules:
            rule.check_nodes(self.nodes, self.nics)
        _ = self.by_node, self.trace_bytes, self.switch_range  # computing them checks the remaining options

    @property
    def virtual_clock(self) -> bool:
        return self.deterministic or self.joins_scheduler

    @cached_property
    def switch_range(self) -> tuple[int, int] | None:
        """The first and the last switch that the supervisor carries out, counting from 1; None for all."""
        if self.switches is None:
            return None
        if not self.deterministic:
            raise UsageError("--switches needs --deterministic")
        if self.switches == "none":
            return 1, 0
        first, dots, last = str(self.switches).partition("..")
        with located("--switches"):
            if not dots:
                raise UsageError(f"'{self.switches}' is neither FIRST..LAST nor none")
            return values.integer(first, low=1), values.integer(last, low=values.integer(first))

    @cached_property
    def topology(self) -> instances.Instance | None:
        return None if self.instance is None else instances.named(self.instance)

    @cached_property
    def rules(self) -> list[Fault]:
        return [Fault(fault) if isinstance(fault, str) else fault for fault in self.faults]

    @cached_property
    def trace_bytes(self) -> int:
        # A deterministic run's digest is taken from its trace.
        size = self.trace_size or (DEFAULT_TRACE_SIZE if self.deterministic else 0)
        with located("--trace-size"):
            return values.size(size, 16 * 2**10, 16 * 2**30) if size else 0

    @cached_property
    def by_node(self) -> list[NodeConfig]:
        devices = [device or profile.DEFAULT for device in spread("--device", self.device, self.nodes)]
        loaded = {device: profile.load(device) for device in devices}
        profiles = [loaded[device] for device in devices]
        for nodes, key, value in self._assignments("--set", self.set):
            with located("--set"):
                for node in nodes:
                    profiles[node] = profiles[node].with_value(key, value)

        envs: list[dict[str, str]] = [{"FI_SRD_AS_EFA": "1"} if self.srd_as_efa else {} for _ in range(self.nodes)]
        for nodes, key, value in self._assignments("--env", self.env):
            for node in nodes:
                envs[node][key] = value

        libraries = [
            libfabric_in(prefix) if prefix else None for prefix in spread("--libfabric", self.libfabric, self.nodes)
        ]
        return [NodeConfig(*parts) for parts in zip(profiles, libraries, envs, strict=True)]

    def _assignments(self, option: str, given: Settings) -> list[tuple[Sequence[int], str, str]]:
        """Parses settings into (nodes, key, value). Settings for one node come last, and so override general ones."""
        general: list[tuple[Sequence[int], str, str]] = []
        specific: list[tuple[Sequence[int], str, str]] = []
        for text in as_assignments(given):
            match = re.fullmatch(r"(?:(\d+):)?([^=:]+)=(.*)", text, re.DOTALL)
            if not match:
                raise UsageError(f"{option} '{text}' is not of the form [NODE:]NAME=VALUE")
            if match[1] is None:
                general.append((range(self.nodes), match[2], match[3]))
            else:
                with located(f"{option} '{text}'"):
                    specific.append(([check_node(match[1], self.nodes)], match[2], match[3]))
        return general + specific

    @classmethod
    def of(cls, options: Mapping[str, object]) -> "Config":
        """Like Config(**options), with what an instance implies, and a helpful error for a wrong name."""
        for name in options.keys() - cls.__dataclass_fields__.keys():
            raise unknown("option", name, cls.__dataclass_fields__)
        return cls(**instance_options(options) | dict(options))  # type: ignore[arg-type]


def instance_options(options: Mapping[str, object]) -> dict[str, object]:
    """The options that the `instance` option implies, if it is given."""
    return {} if options.get("instance") is None else instances.named(options["instance"]).options


def as_assignments(given: Settings) -> list[str]:
    if isinstance(given, Mapping):
        return [f"{key}={value}" for key, value in given.items()]
    return [given] if isinstance(given, str) else list(given)


def spread(option: str, given: PerNode, nodes: int) -> list[str | Path | None]:
    """One entry for each node. A shorter list repeats, and an empty entry means the default."""
    entries: list[str | Path | None]
    if isinstance(given, str) and not os.path.exists(given):
        entries = [entry.strip() for entry in given.split(",")]
    else:
        entries = [given] if given is None or isinstance(given, str | Path) else list(given) or [None]
    if len(entries) > nodes:
        raise UsageError(f"{option} has {len(entries)} entries for {values.plural(nodes, 'node')}")
    return [entries[node % len(entries)] for node in range(nodes)]


def check_node(node: object, nodes: int) -> int:
    number = values.integer(node)
    if number >= nodes:
        raise UsageError(f"there is no node {number}; they are 0 to {nodes - 1}")
    return number


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise UsageError(f"--name '{name}' must be up to 64 letters, digits, dots, dashes and underscores")


def libfabric_in(prefix: str | Path, option: str = "--libfabric") -> Path:
    """The folder with libfabric.so.1, of a prefix, a build tree, or a release, which this fetches if need be."""
    root = releases.prefix_of(str(prefix), option) if releases.is_release(prefix) else Path(prefix).absolute()
    for folder in (root / "lib", root / "lib64", *root.glob("lib/*-linux-gnu"), root / "src/.libs", root):
        if (folder / "libfabric.so.1").exists():
            return folder
    if root.is_file():
        raise UsageError(f"{option}: {prefix} is a file; name the folder that has libfabric.so.1, or its prefix")
    if (root / "include/rdma/fabric.h").exists() and (root / "configure.ac").exists():
        raise UsageError(
            f"{option}: {prefix} has libfabric's sources, but no build; build it, or name the build's folder"
        )
    hint = "" if root.exists() else ": that folder does not exist, and a release is written as 2.6 or 2.6.0"
    raise UsageError(f"{option}: there is no libfabric.so.1 in {prefix} or its lib folder{hint}")
