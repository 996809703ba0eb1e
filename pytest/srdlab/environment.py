"""The environment that puts a process on a node. sim/preload/run.c is its reader."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from srdlab import hwloc, installation
from srdlab.config import Config, NodeConfig

TAP_FILE = "tap"
RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")


def _joined(*parts: object) -> str:
    return ":".join(str(part) for part in parts if part)


def _preload(env: dict[str, str], library: Path, directory: Path) -> None:
    # LD_PRELOAD has no way to quote a space or a colon.
    if {" ", ":"} & set(str(library)):
        link = directory / library.name
        if not link.is_symlink():
            link.symlink_to(library)
        library = link
    theirs = env.get("LD_PRELOAD", "").replace(" ", ":").split(":")
    env["LD_PRELOAD"] = _joined(*(entry for entry in theirs if not entry.endswith(library.name)), library)
    # AddressSanitizer refuses to start behind any preloaded library; ours do not replace malloc.
    env["ASAN_OPTIONS"] = _joined("verify_asan_link_order=0", env.get("ASAN_OPTIONS"))


def for_any_node(own: Mapping[str, str], libfabric: Path | None, tap: Path | None) -> dict[str, str]:
    """What the model and hardware have in common: this process's variables, the tools, the run-time and the tap."""
    env = {**os.environ, **own}
    runtime_tools = libfabric and libfabric.parent / "bin"
    env["PATH"] = _joined(env.get("PATH", os.defpath), runtime_tools, *installation.tool_folders())
    # The variable replaces libfabric's own folder of providers, so that is named too.
    own_providers = [
        path
        for folder in (libfabric, *installation.library_folders())
        if folder and (path := folder / "libfabric").is_dir()
    ]
    env["FI_PROVIDER_PATH"] = _joined(
        env.get("FI_PROVIDER_PATH") or _joined(*own_providers[:1]), installation.PROVIDERS
    )
    if libfabric:
        env["LD_LIBRARY_PATH"] = _joined(libfabric, env.get("LD_LIBRARY_PATH"))
    if tap:
        _preload(env, installation.TAP, tap.parent)
        # Otherwise newer releases of libfabric drive the rings themselves, past the tap.
        env |= {"SRDLAB_TAP": str(tap), "FI_EFA_USE_DATA_PATH_DIRECT": "0"}
    return env


def _for_node(directory: Path, config: Config, number: int, node: NodeConfig) -> dict[str, str]:
    env = for_any_node(node.env, node.libfabric, directory / f"node{number}" / TAP_FILE if config.tap else None)
    env |= {"SRDLAB_RUN": str(directory), "SRDLAB_NODES": str(config.nodes)}
    env.pop("SYSFS_PATH", None)
    _preload(env, installation.SCHEDULER if config.lockstep else installation.PRELOAD, directory)
    if config.instance and "HWLOC_XMLFILE" not in node.env:
        env["HWLOC_XMLFILE"] = str(directory / f"node{number}" / hwloc.FILE)
    if config.ssh_stand_in:
        env["PATH"] = _joined(installation.STAND_INS, env["PATH"])
    if config.accel:
        env["LD_LIBRARY_PATH"] = _joined(installation.ACCEL_LIBRARIES, env.get("LD_LIBRARY_PATH"))
    return env


def encode(entries: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(entry) + b"\0" for entry in entries)


def prepare(directory: Path, config: Config) -> dict[str, str]:
    """Returns node 0's environment, and leaves in each node's folder the variables in which nodes differ."""
    envs = [_for_node(directory, config, number, node) for number, node in enumerate(config.by_node)]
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
