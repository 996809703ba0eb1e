"""The run folder of the model: a folder for each node, with its sysfs, and the link to the fabric."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from srdlab.control.fabric import CardInfo, Fabric
from srdlab.rundir import RunDirectory
from srdlab.spec.config import Config
from srdlab.targets.model import sysfs


class RunFolder(NamedTuple):
    name: str
    path: Path
    keepalive_fd: int  # the folder is removed once every process has closed this descriptor


def _cards_by_node(fabric: Fabric) -> list[list[CardInfo]]:
    return [[fabric.card(node, nic) for nic in range(fabric.nics)] for node in range(fabric.nodes)]


def _write_sysfs(path: Path, fabric: Fabric, config: Config) -> None:
    profiles, cards = [node.profile for node in config.by_node], _cards_by_node(fabric)
    for first, profile in enumerate(profiles):
        if profiles.index(profile) == first:
            alike = {path / f"node{node}": cards[node] for node, each in enumerate(profiles) if each == profile}
            sysfs.build(alike, profile, config.accel > 0, config.topology)


@contextmanager
def temporary(fabric: Fabric, config: Config) -> Iterator[RunFolder]:
    """A folder that is removed when the run ends."""
    directory = RunDirectory(fabric, config.name)
    try:
        _write_sysfs(directory.path, fabric, config)
        yield RunFolder(directory.name, directory.path, directory.keepalive_fd)
    finally:
        directory.remove()


@cache
def _cache_of(_pid: int) -> tuple[RunDirectory, dict[str, Path]]:
    """The cached folders and their parent. The process id keeps a forked child out of its parent's cache."""
    directory = RunDirectory(None, None)
    atexit.register(directory.remove)
    return directory, {}


def cached(fabric: Fabric, config: Config) -> RunFolder:
    """A folder that this process keeps for its next run with the same cards. It serves one run at a time.

    Writing sysfs would be half of a short run's time. Only deterministic runs repeat their cards' addresses.
    """
    directory, paths = _cache_of(os.getpid())
    key = repr((_cards_by_node(fabric), [node.profile for node in config.by_node], config.accel, config.instance))
    if key not in paths:
        path = directory.path / str(len(paths))
        _write_sysfs(path, fabric, config)
        paths[key] = path
    for left_by_the_killed in paths[key].glob("node*/shm-object.*"):
        left_by_the_killed.unlink()
    link = paths[key] / "fabric"
    link.unlink(missing_ok=True)
    link.symlink_to(fabric.path)
    return RunFolder(directory.name, paths[key], directory.keepalive_fd)
