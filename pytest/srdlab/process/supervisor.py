"""The launcher's side of srdlab-supervisor, whose requests sim/supervisor/launcher.c lists."""

import os
import select
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from srdlab.process.spawn import LocalProcess
from srdlab.util import installation
from srdlab.util.errors import SrdlabError, Unavailable

NEVER = 2**64 - 1
TICK_SECONDS = 0.05
MAX_MESSAGE = 1024


class Supervisor:
    """The run stands still except in `run`."""

    def __init__(self, fabric_path: str, addresses_repeat: bool, tick: Callable[[], None]) -> None:
        if not installation.SUPERVISOR.exists():
            raise Unavailable(f"a deterministic run needs an x86-64 machine, and this is {os.uname().machine}")
        self.now_ns, self.digest = 0, ""
        self.switches = 0  # that the seed has drawn, whether or not they were carried out
        self.verdict = "paused"  # any other means that the run cannot go on
        self.has_seen_crash = False  # of any process
        self.warnings: list[str] = []
        self.exits: dict[int, int] = {}  # the virtual time at which each command ended
        self.stopped_thread: tuple[int, int] | None = None  # the pid and tid, after the verdict "break"
        self._tick = tick
        self._socket, other_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with other_end:
            command = [str(installation.SUPERVISOR), fabric_path, str(other_end.fileno()), *["1"] * addresses_repeat]
            self._process = subprocess.Popen(command, env={}, stdin=subprocess.DEVNULL, pass_fds=[other_end.fileno()])

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def can_run(self) -> bool:
        return self.verdict == "paused"

    def _receive(self) -> bool:
        """Takes one message, and returns whether it was a request's last."""
        kind, _, rest = self._socket.recv(MAX_MESSAGE).decode(errors="replace").partition(" ")
        if kind == "done":
            verdict, now_ns, self.digest, switches = rest.split()
            self.switches = int(switches)
            self.now_ns, self.verdict = int(now_ns), verdict if self.can_run else self.verdict
        elif kind == "warning":
            self.warnings.append(rest)
        elif kind == "crash":
            self.has_seen_crash = True
        elif kind == "error":
            self._receive()
            raise Unavailable(f"a deterministic run needs ptrace, which fails here: {rest}")
        elif kind:
            pid, number = map(int, rest.split())
            if kind == "exit":
                self.exits[pid] = number
            else:
                self.stopped_thread = pid, number
        else:
            self.verdict = "halted"
            raise SrdlabError(f"the supervisor ended with status {self._process.wait()}")
        return kind == "done"

    def request(self, *words: object) -> None:
        if self._process.poll() is None:
            self._socket.send(" ".join(map(str, words)).encode())
            while not self._receive():
                pass

    def run(self, until_ns: int = NEVER, deadline: float = float("inf")) -> None:
        """Returns at that virtual time, or sooner if a command ends or listens. The real deadline halts the run."""
        if not self.can_run:
            return
        self._socket.send(f"run {until_ns}".encode())
        is_over = False
        try:
            while not is_over and time.monotonic() < deadline:
                is_over = bool(select.select([self._socket], [], [], TICK_SECONDS)[0]) and self._receive()
                self._tick()
        finally:
            if not is_over and self.can_run:
                self.request("halt")
                self.verdict = "halted"

    def run_for(self, seconds: float, deadline: float = float("inf")) -> None:
        self.run(self.now_ns + round(seconds * 1e9), deadline)

    def close(self) -> None:
        self._socket.close()
        self._process.wait()


class SupervisedProcess(LocalProcess):
    """A command of a deterministic run. To wait for it lets the run go on, and timeouts are in virtual time."""

    def __init__(
        self, supervisor: Supervisor, command: Sequence[str], env: Mapping[str, str], keepalive_fd: int, **streams: Any
    ) -> None:
        self._supervisor, self._is_attached = supervisor, False
        # A terminal's input is ready whenever somebody types, and launchers watch for it.
        if streams.get("stdin") is None and os.isatty(0):
            streams["stdin"] = subprocess.DEVNULL
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                env = {**env, "SRDLAB_SUPERVISOR": f"{supervisor.pid} {theirs.fileno()}"}
                streams["inherit"] = [*streams.get("inherit", ()), theirs.fileno()]
                super().__init__(command, env, keepalive_fd, **streams)
            try:
                ours.recv(1)
                supervisor.request("attach", self.pid)
                ours.send(b".")
            except BaseException:
                ours.close()
                self.close()
                raise
        self._is_attached = True

    @property
    def has_ended(self) -> bool:
        return self.pid in self._supervisor.exits or not self._is_attached

    def wait(self, timeout: float | None = None) -> int | None:
        supervisor = self._supervisor
        until_ns = NEVER if timeout is None else supervisor.now_ns + round(timeout * 1e9)
        while not self.has_ended and supervisor.can_run and supervisor.now_ns < until_ns:
            supervisor.run(until_ns)
        if not self.has_ended:
            return None
        status = super().wait()
        self.ended_at = supervisor.exits.get(self.pid, supervisor.now_ns) / 1e9
        return status

    def send_signal(self, number: int) -> None:
        if not self.has_ended:
            self._supervisor.request("signal", self.pid, int(number))

    def begin_close(self) -> None:
        """SIGKILL, since a handler of SIGTERM would make the run go on."""
        if self._is_attached:
            self._supervisor.request("kill", self.pid)
            self._is_attached = False
        super().begin_close()
