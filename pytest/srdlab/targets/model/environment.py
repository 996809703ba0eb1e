"""The environment that puts a process on a node of the model. The preloaded library reads these variables."""

import os
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from srdlab.control.tap import TAP_FILE
from srdlab.process.environment import encode, for_any_node, joined, preload
from srdlab.spec.config import Config, NodeConfig
from srdlab.targets.model import hwloc, launchers, numa
from srdlab.util import installation

# As in sim/preload/placement.c.
RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "RANK")
HOP = "SRDLAB_HOP"


def _for_node(directory: Path, config: Config, number: int, node: NodeConfig) -> dict[str, str]:
    tap = directory / f"node{number}" / TAP_FILE if config.tap else None
    overrides = node.env if config.joins_scheduler else launchers.variables(directory, config, node.env)
    env = for_any_node(overrides, node.libfabric, tap, directory)
    env = {name: value for name, value in env.items() if not name.startswith(HOP)}  # those of an enclosing run
    env |= {"SRDLAB_RUN": str(directory), "SRDLAB_NODES": str(config.nodes)}
    env["SRDLAB_RANKS_PER_NODE"] = str(config.ranks_per_node or 1)
    launchers.lend_libfabric_to_intel_mpi(env)
    env.pop("SYSFS_PATH", None)
    if config.deterministic:
        preload(env, installation.SUPERVISED, directory)
        # LeakSanitizer stops the other threads by ptrace, which the supervisor holds.
        env["ASAN_OPTIONS"] = joined(env["ASAN_OPTIONS"], "detect_leaks=0")
    else:
        preload(env, installation.SCHEDULER if config.joins_scheduler else installation.PRELOAD, directory)
    if config.instance and "HWLOC_XMLFILE" not in node.env:
        env["HWLOC_XMLFILE"] = str(directory / f"node{number}" / hwloc.FILE)
        if numa.can_bind():
            env.setdefault("HWLOC_THISSYSTEM", "1")  # without it, hwloc only pretends to bind
    if config.ssh_stand_in:
        env["PATH"] = joined(installation.STAND_INS, env["PATH"])
    if config.accel:
        env["PATH"] = joined(installation.ACCEL_LIBRARIES, env["PATH"])  # for nvidia-smi
        env["LD_LIBRARY_PATH"] = joined(installation.ACCEL_LIBRARIES, env.get("LD_LIBRARY_PATH"))
    return env


def prepare(directory: Path, config: Config) -> dict[str, str]:
    """Returns node 0's environment, and leaves in each node's folder the variables in which nodes differ."""
    envs = [_for_node(directory, config, number, node) for number, node in enumerate(config.by_node)]
    differing = sorted(name for name in set().union(*envs) if len({env.get(name) for env in envs}) > 1)
    for number, env in enumerate(envs):
        entries = (f"{name}={env[name]}" if name in env else name for name in differing)
        (directory / f"node{number}/environment").write_bytes(encode(entries))
        (directory / f"node{number}/boot_id").write_text(f"5d1ab000-0000-4000-8000-{number:012x}\n")
    if not config.joins_scheduler:
        launchers.write_files(directory, config)
    return envs[0]


def staying_on(node: int, env: Mapping[str, str]) -> dict[str, str]:
    """The variable to add so that ranks stay on the node, unless their launcher sends them to another host."""
    return {next(name for hop in count(1) if (name := f"{HOP}{hop}") not in env): str(node)}


def on_node(env: Mapping[str, str], node: int) -> dict[str, str]:
    """Moves an environment of the run to a node. A process stays there unless a launcher gives it a new rank."""
    moved = dict(env)
    for entry in Path(env["SRDLAB_RUN"], f"node{node}/environment").read_bytes().split(b"\0")[:-1]:
        name, is_set, value = os.fsdecode(entry).partition("=")
        if is_set:
            moved[name] = value
        else:
            moved.pop(name, None)
    moved["SRDLAB_NODE"] = str(node)
    moved["SRDLAB_RANK"] = "".join(f" {name}={env[name]} " for name in RANK_VARIABLES if name in env)
    return moved
