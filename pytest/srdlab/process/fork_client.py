"""Starting workers by fork, from an interpreter that has done their imports. Those would be half of a scenario's time.

A nursery serves the workers whose environments differ only in variables that nothing reads before libfabric is loaded.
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

MAX_NURSERIES = 12
READ_LATE = ("FI_", "SRDLAB_RUN", "SRDLAB_NODES", "SRDLAB_TAP", "PYTEST_CURRENT_TEST")
# SRDLAB_NODE is not among them: with one layout of memory on all nodes, a wrong address could work.

_nurseries: dict[object, tuple[socket.socket, "subprocess.Popen[bytes]"]] = {}  # the least recently used first
_lock = threading.Lock()


def _open(env: Mapping[str, str]) -> tuple[socket.socket, "subprocess.Popen[bytes]"]:
    """It ends when our end of the socket is closed."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, "-P", "-c", "from srdlab.process.fork_server import serve; serve()"]
    with theirs:
        nowhere = subprocess.DEVNULL
        return ours, subprocess.Popen(command, env=env, stdin=theirs.fileno(), stdout=nowhere, stderr=nowhere)


def _order(env: Mapping[str, str], descriptors: Sequence[int]) -> None:
    early = {name: value for name, value in env.items() if not name.startswith(READ_LATE)}
    key = os.getpid(), os.getcwd(), frozenset(os.sched_getaffinity(0)), frozenset(early.items())
    with _lock:
        _nurseries[key] = _nurseries.pop(key) if key in _nurseries else _open(early)
        if len(_nurseries) > MAX_NURSERIES:
            line, process = _nurseries.pop(next(iter(_nurseries)))
            line.shutdown(socket.SHUT_RDWR)
            line.close()
            process.wait()
        socket.send_fds(_nurseries[key][0], [b"."], descriptors)


class _ForkedWorker(LocalProcess):
    def _start_reaper(self, env: Mapping[str, str], own: Sequence[int], streams: Sequence[Stream], _: Any) -> None:
        _order(env, [*own, *(each if isinstance(each, int) else each.fileno() for each in streams if each is not None)])

    def _tree_root_pid(self) -> int:
        return self.pid

    def _await_reaper(self) -> None:
        self.wait()
        if self._line.fileno() >= 0:
            self._line.recv(1)


def _is_file(stream: object) -> bool:
    return stream >= 0 if isinstance(stream, int) else hasattr(stream, "fileno")


def launch(command: Sequence[str], env: Mapping[str, str], lifeline: int, **streams: Any) -> LocalProcess:
    """Any command. A worker that no nursery can give is started as others are, which also shows what is wrong."""
    if (
        list(command) == installation.link_server_command(sys.executable)
        and len(streams) == 3
        and all(map(_is_file, streams.values()))
    ):
        with contextlib.suppress(SrdlabError):
            return _ForkedWorker(command, env, lifeline, **streams)
    return LocalProcess(command, env, lifeline, **streams)
