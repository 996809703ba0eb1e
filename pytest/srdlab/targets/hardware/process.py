"""A command on a host, with its standard streams forwarded here.

Each has a channel to agent.run_command. The first message says what to start, and the others are (kind, value):

    to the agent     stdin: bytes, empty at the end | signal: its number | close
    from the agent   pid, or error: why it cannot start | stdout, stderr: bytes | exit: the code, negative for a signal
"""

import contextlib
import os
import queue
import select
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from srdlab.process import link
from srdlab.process.channel import Disconnected
from srdlab.process.spawn import Process, Stream
from srdlab.targets.hardware import agent
from srdlab.targets.hardware.host import REPLY_SECONDS, Host
from srdlab.util.errors import EXIT_FAILURE, SrdlabError


def _duplicate(stream: Stream, default: int) -> int:
    if stream == subprocess.DEVNULL:
        return os.open(os.devnull, os.O_RDWR)
    return os.dup(default if stream is None else stream if isinstance(stream, int) else stream.fileno())


class RemoteProcess(Process):
    def __init__(
        self,
        host: Host,
        host_node: link.Handle,
        command: Sequence[str],
        env: Mapping[str, str],
        stdin: Stream = subprocess.DEVNULL,
        stdout: Stream = None,
        stderr: Stream = None,
    ) -> None:
        super().__init__(command)
        self._host, self._channel_closed, self._start_error = host, threading.Event(), ""
        self._code: int | None = None
        merged = stderr == subprocess.STDOUT or (stderr is not None and stderr == stdout)
        self._outputs = {"stdout": _duplicate(stdout, 1)} | ({} if merged else {"stderr": _duplicate(stderr, 2)})
        self._ended, self._ended_writer = os.pipe()
        self._pids = queue.SimpleQueue[int]()
        self._channel = host.open_channel(agent.run_command, self._on_message)
        self._send((host_node, self.command, dict(env), merged))
        self.pid = 0
        with contextlib.suppress(queue.Empty):
            self.pid = self._pids.get(timeout=REPLY_SECONDS)
        if not self.pid:
            problem = SrdlabError(f"{host.name}: {self._start_error}") if self._start_error else host.loss()
            self.close()
            raise problem
        fds = _duplicate(stdin, 0), os.dup(self._ended)
        threading.Thread(target=self._forward_stdin, args=fds, daemon=True).start()

    def _send(self, message: object) -> None:
        with contextlib.suppress(Disconnected):
            self._channel.send(message)

    def _forward_stdin(self, stdin: int, ended: int) -> None:
        poller, chunk = select.poll(), b"."
        for fd in (stdin, ended):
            poller.register(fd, select.POLLIN)
        while chunk and ended not in dict(poller.poll()):
            chunk = os.read(stdin, agent.CHUNK_SIZE)
            self._send(("stdin", chunk))
        os.close(stdin)
        os.close(ended)

    def _on_message(self, message: Any) -> None:
        match message:
            case "pid", pid:
                self._pids.put(pid)
            case "error", text:
                self._start_error = text
            case "exit", code:
                self._code = code
                self._mark_ended()
            case stream, data if stream in self._outputs:
                with contextlib.suppress(OSError):
                    while data:
                        data = data[os.write(self._outputs[stream], data) :]
            case None:
                self._pids.put(0)
                self._mark_ended()
                self._channel_closed.set()

    def _mark_ended(self) -> None:
        """Closes the outputs and makes fileno() readable, once."""
        outputs, self._outputs = self._outputs, {}
        for fd in (*outputs.values(), self._ended_writer) if outputs else ():
            os.close(fd)

    def fileno(self) -> int:
        return self._ended

    def _exit_code(self) -> int:
        if self._code is None:  # the channel closed before the command ended
            raise self._host.loss()
        return self._code

    def send_signal(self, number: int) -> None:
        self._send(("signal", int(number)))

    def listens(self, port: int | None = None) -> bool:
        return bool(self._host.call(agent.listens, self.pid, port))

    def begin_close(self) -> None:
        self._send(("close", None))

    def close(self) -> None:
        if self._ended >= 0:
            self.begin_close()
            if not self._channel_closed.wait(0 if self._host.lost else REPLY_SECONDS):
                self._mark_ended()
            if self._code is None:
                self._code = EXIT_FAILURE
            self.wait()
            os.close(self._ended)
            self._ended = -1
