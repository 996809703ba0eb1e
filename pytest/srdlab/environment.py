"""The environment that puts a process on a node. sim/preload/run.c is its reader."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from srdlab import installation
from srdlab.config import Config, NodeConfig

RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")


def _joined(*parts: object) -> str:
    return ":".join(str(part) for part in parts if part)


def _preload_path(directory: Path) -> Path:
    """LD_PRELOAD has no way to quote a space or a colon."""
    if not {" ", ":"} & set(str(installation.PRELOAD)):
        return installation.PRELOAD
    link = directory / installation.PRELOAD.name
    if not link.is_symlink():
        link.symlink_to(installation.PRELOAD)
    return link


def _for_node(directory: Path, config: Config, node: NodeConfig) -> dict[str, str]:
    env = {**os.environ, **node.env, "SRDLAB_RUN": str(directory), "SRDLAB_NODES": str(config.nodes)}
    env.pop("SYSFS_PATH", None)

    theirs = [entry for entry in env.get("LD_PRELOAD", "").replace(" ", ":").split(":") if entry]
    env["LD_PRELOAD"] = _joined(
        *(entry for entry in theirs if not entry.endswith(installation.PRELOAD.name)), _preload_path(directory)
    )
    # AddressSanitizer refuses to start behind any preloaded library; this one does not replace malloc.
    env["ASAN_OPTIONS"] = _joined("verify_asan_link_order=0", env.get("ASAN_OPTIONS"))

    runtime_tools = node.libfabric and node.libfabric.parent / "bin"
    env["PATH"] = _joined(env.get("PATH", os.defpath), runtime_tools, *installation.tool_folders())
    if config.ssh_stand_in:
        env |= {"PATH": _joined(installation.STAND_INS, env["PATH"]), "SRDLAB_PYTHON": sys.executable}
    libraries = _joined(config.accel and installation.ACCEL_LIBRARIES, node.libfabric, env.get("LD_LIBRARY_PATH"))
    if libraries:
        env["LD_LIBRARY_PATH"] = libraries
    return env


def encode(entries: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(entry) + b"\0" for entry in entries)


def prepare(directory: Path, config: Config) -> dict[str, str]:
    """Returns node 0's environment, and leaves in each node's folder the variables in which nodes differ."""
    envs = [_for_node(directory, config, node) for node in config.by_node]
    differing = sorted(name for name in set().union(*envs) if len({env.get(name) for env in envs}) > 1)
    for number, env in enumerate(envs):
        entries = (f"{name}={env[name]}" if name in env else name for name in differing)
        (directory / f"node{number}/environment").write_bytes(encode(entries))
    return envs[0]


def on_node(env: Mapping[str, str], node: int) -> dict[str, str]:
    """Moves an environment of the run to that node, where it stays unless an MPI launcher hands out a new rank."""
    moved = dict(env)
    for entry in Path(env["SRDLAB_RUN"], f"node{node}/environment").read_bytes().split(b"\0")[:-1]:
        name, is_set, value = os.fsdecode(entry).partition("=")
        if is_set:
            moved[name] = value
        else:
            moved.pop(name, None)
    moved["SRDLAB_NODE"] = str(node)
    moved["SRDLAB_RANK"] = next((env[name] for name in RANK_VARIABLES if name in env), "")
    return moved
