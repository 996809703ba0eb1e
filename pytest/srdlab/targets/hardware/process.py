"""A command on a host, with its standard streams brought here. agent.run_command is the far end."""

import contextlib
import os
import pickle
import queue
import select
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from srdlab.process import link
from srdlab.process.spawn import Process, Stream
from srdlab.targets.hardware import agent
from srdlab.targets.hardware.host import ANSWER_SECONDS, Host
from srdlab.util.errors import EXIT_FAILURE, SrdlabError


def _own_copy(stream: Stream, default: int) -> int:
    if stream == subprocess.DEVNULL:
        return os.open(os.devnull, os.O_RDWR)
    return os.dup(default if stream is None else stream if isinstance(stream, int) else stream.fileno())


class RemoteProcess(Process):
    def __init__(
        self,
        host: Host,
        visit: link.Handle,
        command: Sequence[str],
        env: Mapping[str, str],
        stdin: Stream = subprocess.DEVNULL,
        stdout: Stream = None,
        stderr: Stream = None,
    ) -> None:
        super().__init__(command)
        self._host, self._finished, self._refusal = host, threading.Event(), ""
        self._code: int | None = None
        self._channel = host.stream_to(agent.run_command)
        merged = stderr == subprocess.STDOUT or (stderr is not None and stderr == stdout)
        self._outputs = {"stdout": _own_copy(stdout, 1)} | ({} if merged else {"stderr": _own_copy(stderr, 2)})
        self._ended, self._announce_end = os.pipe()
        self._pids = queue.SimpleQueue[int]()
        self._channel.setcallback(self._hear, endmarker=("finished", None))
        self._tell(pickle.dumps((visit, self.command, dict(env), merged)))
        self.pid = 0
        with contextlib.suppress(queue.Empty):
            self.pid = self._pids.get(timeout=ANSWER_SECONDS)
        if not self.pid:
            problem = SrdlabError(f"{host.name}: {self._refusal}") if self._refusal else host.loss()
            self.close()
            raise problem
        threading.Thread(target=self._feed, args=(_own_copy(stdin, 0), os.dup(self._ended)), daemon=True).start()

    def _tell(self, message: object) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(message)

    def _feed(self, stdin: int, ended: int) -> None:
        poller, chunk = select.poll(), b"."
        for fd in (stdin, ended):
            poller.register(fd, select.POLLIN)
        while chunk and ended not in dict(poller.poll()):
            chunk = os.read(stdin, agent.CHUNK_SIZE)
            self._tell(("stdin", chunk))
        os.close(stdin)
        os.close(ended)

    def _hear(self, news: tuple[str, Any]) -> None:
        kind, value = news
        if kind == "pid":
            self._pids.put(value)
        elif kind == "refused":
            self._refusal = os.fsdecode(value)
        elif kind == "exit":
            self._code = value
            self._end()
        elif kind == "finished":
            self._pids.put(0)
            self._end()
            self._finished.set()
        elif kind in self._outputs:
            with contextlib.suppress(OSError):
                while value:
                    value = value[os.write(self._outputs[kind], value) :]

    def _end(self) -> None:
        outputs, self._outputs = self._outputs, {}
        for fd in (*outputs.values(), self._announce_end) if outputs else ():
            os.close(fd)

    def fileno(self) -> int:
        return self._ended

    def _exit_code(self) -> int:
        if self._code is None:  # the connection ended, and not the command
            raise self._host.loss()
        return self._code

    def send_signal(self, number: int) -> None:
        self._tell(("signal", int(number)))

    def listens(self, port: int | None = None) -> bool:
        return bool(self._host.call(agent.listens, self.pid, port))

    def begin_close(self) -> None:
        self._tell(("close", 0))

    def close(self) -> None:
        if self._ended >= 0:
            self.begin_close()
            if not self._finished.wait(0 if self._host.lost else ANSWER_SECONDS):
                self._end()
            if self._code is None:
                self._code = EXIT_FAILURE
            self.wait()
            os.close(self._ended)
            self._ended = -1
