"""A command of a run."""

import contextlib
import os
import select
import socket
import struct
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import IO, Any

from srdlab.process import environment
from srdlab.util import installation
from srdlab.util.errors import EXIT_FAILURE, SrdlabError

Stream = IO[Any] | int | None
_INT = struct.Struct("i")


class Process(ABC):
    """A command that was started, here or on another host."""

    pid: int

    def __init__(self, command: Sequence[str]) -> None:
        self.command = list(command)
        self.ended_at = float("inf")
        self.signal: int | None = None  # that ended it
        self._status: int | None = None

    @abstractmethod
    def fileno(self) -> int:
        """Readable once the command has ended."""

    @abstractmethod
    def _exit_code(self) -> int:
        """Of a command that has ended; negative for a signal."""

    @abstractmethod
    def send_signal(self, number: int) -> None: ...

    @abstractmethod
    def listens(self, port: int | None = None) -> bool:
        """Whether it, or something that it started, listens on that TCP port, or on any."""

    @abstractmethod
    def begin_close(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Ends the command and everything that it started."""

    def wait(self, timeout: float | None = None) -> int | None:
        """Its exit status, with 128 added to a signal's number; None if it is still running."""
        if self._status is None and wait_for_any([self], timeout):
            code = self._exit_code()
            self.signal = -code if code < 0 else None
            self._status, self.ended_at = code if code >= 0 else 128 - code, time.monotonic()
        return self._status

    @property
    def status(self) -> int | None:
        return self.wait(0)


class LocalProcess(Process):
    """Runs under a reaper (programs/reaper.c), which ends it and its descendants even if we are killed."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        lifeline: int,
        stdin: Stream = None,
        stdout: Stream = None,
        stderr: Stream = None,
        inherit: Sequence[int] = (),
    ) -> None:
        super().__init__(command)
        self._line, theirs = socket.socketpair()
        with theirs, open(os.memfd_create("environment"), "w+b") as variables:
            variables.write(environment.encode(f"{name}={value}" for name, value in env.items()))
            variables.seek(0)
            descriptors = (theirs.fileno(), variables.fileno(), lifeline)
            try:
                self._start_reaper(env, descriptors, (stdin, stdout, stderr), inherit)
            except (OSError, ValueError) as error:
                self._line.close()
                raise SrdlabError(f"cannot start {command[0]}: {error}") from None
        pid = self._receive()
        if pid is None:
            self.close()
            raise SrdlabError(f"cannot start {command[0]}")
        self.pid = pid

    def _start_reaper(
        self, env: Mapping[str, str], own: Sequence[int], streams: Sequence[Stream], inherit: Sequence[int]
    ) -> None:
        self._reaper = subprocess.Popen(
            [installation.REAPER, *map(str, own), *self.command],
            env={},
            pass_fds=(*own, *inherit),
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
        )

    def _tree_root_pid(self) -> int:
        return self._reaper.pid

    def _await_reaper(self) -> None:
        self._reaper.wait()

    def _receive(self) -> int | None:
        data = self._line.recv(_INT.size, socket.MSG_WAITALL)
        return _INT.unpack(data)[0] if len(data) == _INT.size else None

    def fileno(self) -> int:
        return self._line.fileno()

    def _exit_code(self) -> int:
        raw = self._receive()
        return EXIT_FAILURE if raw is None else os.waitstatus_to_exitcode(raw)

    def send_signal(self, number: int) -> None:
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def begin_close(self) -> None:
        if self._line.fileno() >= 0:
            self._line.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.begin_close()
        self._await_reaper()
        self.wait()
        self._line.close()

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
