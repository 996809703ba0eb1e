"""Joining a named run from outside: from another terminal, or from a container that shares the run's folder.

The run hands out its fabric's descriptor on a socket, since a path in /proc means nothing in another PID namespace.
Whoever joins makes a run folder of their own inside the run's, with a link to that descriptor and with variables that
suit their own installation. The connection then stays open for as long as both go on.
"""

import json
import os
import select
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from srdlab import rundir
from srdlab.control.fabric import Fabric
from srdlab.spec.config import Config, check_node
from srdlab.targets.model import environment, shared_memory
from srdlab.targets.model.folder import RunFolder
from srdlab.util import installation
from srdlab.util.errors import SrdlabError, UsageError, located

FORMAT_VERSION = 1
SETTINGS = "settings.json"
PLAIN_OPTIONS = ("nodes", "nics", "accel", "instance", "ranks_per_node", "ssh_stand_in", "tap", "deterministic")
NOT_COPIED = shutil.ignore_patterns("environment", "boot_id", "shm.*", "libsrdlab-*")
LEAVING_SECONDS = 5  # longer than a reaper takes to end a command


def _settings(config: Config) -> dict[str, Any]:
    """The options that decide a process's variables."""
    options = {name: getattr(config, name) for name in PLAIN_OPTIONS}
    options["libfabric"] = [node.libfabric and str(node.libfabric) for node in config.by_node]
    options["env"] = [
        f"{number}:{name}={value}" for number, node in enumerate(config.by_node) for name, value in node.env.items()
    ]
    return {"version": FORMAT_VERSION, "build": installation.build_id(), "options": options}


def has_hung_up(connection: socket.socket, timeout: float = 0) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    return bool(poller.poll(max(timeout, 0) * 1000))


class JoinServer:
    """The run's side. It has a thread, since a test may be busy elsewhere."""

    def __init__(self, folder: RunFolder, fabric: Fabric, config: Config) -> None:
        (folder.path / SETTINGS).write_text(json.dumps(_settings(config)))
        self._fds = [int(fabric.path.name), folder.keepalive_fd]
        self._joined: list[socket.socket] = []
        self._lock = threading.Lock()
        self._listener = rundir.listen(folder.path)
        self._thread = threading.Thread(target=self._serve, name="srdlab-join", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with suppress(OSError):  # which is how close() ends this
            while True:
                self._admit(self._listener.accept()[0])

    def _admit(self, connection: socket.socket) -> None:
        # The folder's mode keeps out other users, but not root.
        if rundir.peer_of(connection).uid != os.getuid():
            connection.close()
            return
        with self._lock, suppress(OSError):
            for gone in filter(has_hung_up, list(self._joined)):
                self._joined.remove(gone)
                gone.close()
            self._joined.append(connection)
            socket.send_fds(connection, [b"."], self._fds)

    def pids(self) -> list[int]:
        """Of each `srdlab on` that has joined, and that this PID namespace can see."""
        with self._lock:
            return [pid for each in self._joined if not has_hung_up(each) and (pid := rundir.peer_of(each).pid)]

    def close(self) -> None:
        """Has the joined commands ended, and waits for that, because their folders are in ours."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        for connection in self._joined:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + LEAVING_SECONDS
        for connection in self._joined:
            has_hung_up(connection, deadline - time.monotonic())
            connection.close()


class Joined(NamedTuple):
    env: dict[str, str]
    keepalive_fd: int  # as a RunFolder's
    connection: socket.socket  # it hangs up when the run ends


def _config_for(node: object, name: str, path: Path) -> tuple[Config, int]:
    settings = json.loads((path / SETTINGS).read_text())
    if (settings["version"], settings["build"]) != (FORMAT_VERSION, installation.build_id()):
        raise SrdlabError(f"the run '{name}' belongs to another build of srdlab; use the same one on both sides")
    options = settings["options"]
    if options["deterministic"]:
        raise UsageError(f"the run '{name}' is deterministic, and a process from outside would not repeat")
    number = check_node(node, options["nodes"])
    # A container need not have the other nodes' libfabric.
    options["libfabric"] = [
        folder if folder and (each == number or os.path.isdir(folder)) else None
        for each, folder in enumerate(options["libfabric"])
    ]
    with located(f"node {number} of the run '{name}'"):
        return Config(**options), number


@contextmanager
def join(name: str, node: object) -> Iterator[Joined]:
    path = rundir.find(name)
    with ExitStack() as stack:
        connection = stack.enter_context(rundir.call(path))
        config, number = _config_for(node, name, path)
        fabric, keepalive_fd = rundir.receive_fabric(connection)
        stack.callback(os.close, keepalive_fd)
        own = rundir.RunDirectory(stack.enter_context(closing(fabric)), None, parent=path)
        stack.callback(own.remove)
        for folder in path.glob("node*"):
            shutil.copytree(folder, own.path / folder.name, symlinks=True, ignore=NOT_COPIED, copy_function=os.link)
        (own.path / shared_memory.NOTES).symlink_to(path / shared_memory.NOTES)
        env = environment.on_node(environment.prepare(own.path, config), number)
        yield Joined(env | environment.staying_on(number, env), own.keepalive_fd, connection)
