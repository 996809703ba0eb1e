"""The processes of a run: their interface, and the local kind, which runs under a reaper."""

import contextlib
import os
import select
import socket
import struct
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

from srdlab.process import environment
from srdlab.util import installation, memfd
from srdlab.util.errors import EXIT_FAILURE, SrdlabError

Stream = IO[Any] | int | None
_INT = struct.Struct("i")


class Process(ABC):
    """A command that was started, here or on another host."""

    pid: int

    def __init__(self, command: Sequence[str]) -> None:
        self.command = list(command)
        self.ended_at = float("inf")
        self.signal: int | None = None  # the signal that ended the command
        self.read_output: Callable[[], bytes] = bytes  # set by a caller that keeps the output
        self._status: int | None = None

    @abstractmethod
    def fileno(self) -> int:
        """A descriptor that becomes readable when the command ends."""

    @abstractmethod
    def _exit_code(self) -> int:
        """The exit code of a command that has ended, or minus the number of the signal that ended it."""

    @abstractmethod
    def send_signal(self, number: int) -> None: ...

    @abstractmethod
    def listens(self, port: int | None = None) -> bool:
        """Whether the command or a descendant listens on that TCP port; with no port, on any."""

    @abstractmethod
    def begin_close(self) -> None:
        """Starts what `close` waits for, so that several commands can end at once."""

    @abstractmethod
    def close(self) -> None:
        """Ends the command and everything that it started."""

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit status as a shell gives it (128 + N for signal N), or None if the command is still running."""
        if self._status is None and wait_for_any([self], timeout):
            code = self._exit_code()
            self.signal = -code if code < 0 else None
            self._status, self.ended_at = code if code >= 0 else 128 - code, time.monotonic()
        return self._status

    @property
    def status(self) -> int | None:
        return self.wait(0)

    @property
    def output(self) -> str:
        """What the command has written so far."""
        return self.read_output().decode(errors="replace")


class LocalProcess(Process):
    """A command under a reaper (programs/reaper.c), which ends the command's process tree even if we are killed.

    The reaper holds keepalive_fd open until the whole tree has ended.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        keepalive_fd: int,
        stdin: Stream = None,
        stdout: Stream = None,
        stderr: Stream = None,
        inherit: Sequence[int] = (),
    ) -> None:
        super().__init__(command)
        self._control, reaper_end = socket.socketpair()
        with reaper_end, open(memfd.create("environment"), "w+b") as env_file:
            env_file.write(environment.encode(f"{name}={value}" for name, value in env.items()))
            env_file.seek(0)
            reaper_fds = (reaper_end.fileno(), env_file.fileno(), keepalive_fd)
            try:
                self._start_reaper(env, reaper_fds, (stdin, stdout, stderr), inherit)
            except (OSError, ValueError) as error:
                self._control.close()
                raise SrdlabError(f"cannot start {command[0]}: {error}") from None
        pid = self._receive_int()
        if pid is None:
            self.close()
            raise SrdlabError(f"cannot start {command[0]}")
        self.pid = pid

    def _start_reaper(
        self, env: Mapping[str, str], reaper_fds: Sequence[int], streams: Sequence[Stream], inherit: Sequence[int]
    ) -> None:
        self._reaper = subprocess.Popen(
            [installation.REAPER, *map(str, reaper_fds), *self.command],
            env={},
            pass_fds=(*reaper_fds, *inherit),
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
        )

    def _tree_root_pid(self) -> int:
        return self._reaper.pid

    def _wait_for_reaper(self) -> None:
        self._reaper.wait()

    def _receive_int(self) -> int | None:
        data = self._control.recv(_INT.size, socket.MSG_WAITALL)
        return _INT.unpack(data)[0] if len(data) == _INT.size else None

    def fileno(self) -> int:
        return self._control.fileno()

    def _exit_code(self) -> int:
        raw = self._receive_int()
        return EXIT_FAILURE if raw is None else os.waitstatus_to_exitcode(raw)

    def send_signal(self, number: int) -> None:
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def begin_close(self) -> None:
        if self._control.fileno() >= 0:
            self._control.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.begin_close()
        self._wait_for_reaper()
        self.wait()
        self._control.close()

    def listens(self, port: int | None = None) -> bool:
        import psutil  # here, since `srdlab run` should not pay for the import

        try:
            root = psutil.Process(self._tree_root_pid())
            tree = [root, *root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return False
        for process in tree:
            with contextlib.suppress(psutil.Error, OSError):
                for each in process.net_connections("tcp"):
                    if each.status == psutil.CONN_LISTEN and port in (None, each.laddr.port):
                        return True
        return False


def wait_for_any(processes: Sequence[Process], timeout: float | None) -> bool:
    poller = select.poll()
    for process in processes:
        poller.register(process, select.POLLIN)
    return bool(poller.poll(None if timeout is None else max(timeout, 0) * 1000))
