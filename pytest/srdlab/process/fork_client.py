"""Starts workers through a fork server, which has done their imports. Importing would take half of a scenario's time.

Workers share a server if their environments differ only in variables that nothing reads before libfabric is loaded.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from srdlab.process.spawn import LocalProcess, Stream
from srdlab.util import installation
from srdlab.util.errors import SrdlabError

MAX_SERVERS = 12
# Prefixes of the variables that can be set after the fork. SRDLAB_NODE is left out so that each node has its own
# server: if all nodes had one memory layout, an address from the wrong node could work by accident.
SET_AFTER_FORK = (
    *("FI_", "PATH", "SRDLAB_RUN", "SRDLAB_NODES", "SRDLAB_TAP", "PYTEST_CURRENT_TEST"),
    *("HYDRA_", "I_MPI_", "OMPI_MCA_", "PRTE_MCA_"),
)


class _ForkServer:
    """A process that runs fork_server.py, and exits when its socket is closed."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._socket, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, "-P", "-c", "from srdlab.process.fork_server import main; main()"]
        with server_end:
            self._process = subprocess.Popen(
                command, env=env, stdin=server_end.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )

    def fork(self, fds: Sequence[int]) -> None:
        socket.send_fds(self._socket, [b"."], fds)

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._process.wait()


_servers: dict[object, _ForkServer] = {}  # the least recently used first
_lock = threading.Lock()


def _request_fork(env: Mapping[str, str], fds: Sequence[int]) -> None:
    server_env = {name: value for name, value in env.items() if not name.startswith(SET_AFTER_FORK)}
    key = os.getpid(), os.getcwd(), frozenset(os.sched_getaffinity(0)), frozenset(server_env.items())
    with _lock:
        _servers[key] = _servers.pop(key) if key in _servers else _ForkServer(server_env)
        if len(_servers) > MAX_SERVERS:
            _servers.pop(next(iter(_servers))).close()
        _servers[key].fork(fds)


class _ForkedWorker(LocalProcess):
    """The reaper is the fork server's child and not ours, so only the control socket shows the reaper's exit."""

    def _start_reaper(
        self, env: Mapping[str, str], reaper_fds: Sequence[int], streams: Sequence[Stream], _: Any
    ) -> None:
        stream_fds = [each if isinstance(each, int) else each.fileno() for each in streams if each is not None]
        _request_fork(env, [*reaper_fds, *stream_fds])

    def _tree_root_pid(self) -> int:
        return self.pid

    def _wait_for_reaper(self) -> None:
        self.wait()
        if self._control.fileno() >= 0:
            self._control.recv(1)


def _is_file(stream: object) -> bool:
    return stream >= 0 if isinstance(stream, int) else hasattr(stream, "fileno")


def launch(command: Sequence[str], env: Mapping[str, str], keepalive_fd: int, **streams: Any) -> LocalProcess:
    """Starts any command, and forks it if it is a worker.

    If the fork server fails, the worker starts as an ordinary command, whose standard error then shows the cause.
    """
    if (
        list(command) == installation.link_server_command(sys.executable)
        and len(streams) == 3
        and all(map(_is_file, streams.values()))
    ):
        with contextlib.suppress(SrdlabError):
            return _ForkedWorker(command, env, keepalive_fd, **streams)
    return LocalProcess(command, env, keepalive_fd, **streams)
