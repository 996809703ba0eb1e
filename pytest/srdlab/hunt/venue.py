"""A run folder that serves one fabric after another, since writing the nodes' sysfs would be half of a seed's time."""

import atexit
import ctypes
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path
from typing import IO

from srdlab.control.fabric import Fabric
from srdlab.process.spawn import LocalProcess, Process
from srdlab.rundir import RunDirectory
from srdlab.spec.config import Config
from srdlab.targets.model import environment, sysfs
from srdlab.util.errors import SrdlabError

QUERY_PERSONALITY, ADDR_NO_RANDOMIZE = 0xFFFFFFFF, 0x40000


class LockstepConfig(Config):
    lockstep = True


class _Venue:
    def __init__(self) -> None:
        self.directory = RunDirectory(None, None)
        atexit.register(self.directory.remove)
        self._folders: dict[str, Path] = {}

    def folder_for(self, fabric: Fabric, config: Config) -> Path:
        """In lockstep a card's address is always the same, so its files depend on the profiles alone."""
        cards = repr([node.profile for node in config.by_node])
        if cards not in self._folders:
            folder = self.directory.path / str(len(self._folders))
            for number, node in enumerate(config.by_node):
                sysfs.build(folder / f"node{number}", [fabric.card(number)], node.profile, accel=False)
            self._folders[cards] = folder
        link = self._folders[cards] / "fabric"
        link.unlink(missing_ok=True)
        link.symlink_to(fabric.path)
        return self._folders[cards]


@cache
def _venue_of(_pid: int) -> _Venue:
    return _Venue()


@contextmanager
def fixed_addresses() -> Iterator[bool]:
    """For what is started meanwhile; false where seccomp forbids it. Stale pointers can get into a packet's padding."""
    personality = ctypes.CDLL(None).personality
    before = personality(QUERY_PERSONALITY)
    try:
        yield personality(before | ADDR_NO_RANDOMIZE) >= 0
    finally:
        personality(before)


@contextmanager
def running(
    config: LockstepConfig, command: Sequence[str], inherit: int, outputs: Sequence[IO[bytes]]
) -> Iterator[tuple[Fabric, list[Process]]]:
    """A fresh fabric, with that command on each node."""
    with ExitStack() as stack:
        fabric = stack.enter_context(closing(Fabric.create(config)))
        try:
            venue = _venue_of(os.getpid())
            env = environment.prepare(venue.folder_for(fabric, config), config)
        except OSError as error:
            raise SrdlabError(f"cannot set up the run's folder: {error}") from None
        processes: list[Process] = []
        for node, output in enumerate(outputs):
            on_node, lifeline = environment.on_node(env, node), venue.directory.lifeline
            with fixed_addresses():
                process = LocalProcess(command, on_node, lifeline, subprocess.DEVNULL, output, output, [inherit])
            processes.append(stack.enter_context(closing(process)))
        yield fabric, processes
