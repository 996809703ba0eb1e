"""Remote procedure calls to another Python process: a node's worker, or a host's agent. link_server.py answers them.

Any importable function can be called. Arguments and results travel by value, except that `keep` leaves its result in
the server. A Handle stands for such an object, and turns back into the object when it is passed in a call.
"""

import io
import os
import pickle
import select
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from srdlab.process.channel import (
    LIVENESS_POLL_SECONDS,
    Channel,
    Disconnected,
    Handler,
    Listener,
    Multiplexer,
    TimedOut,
    Writer,
    is_ready,
    start_thread,
)

__all__ = ["STACK_SIGNAL", "Disconnected", "Handle", "Link", "TimedOut", "keep"]

STACK_SIGNAL = signal.SIGUSR2  # makes the server print its main thread's stack

_kept: list[object] = []  # in the server: the objects that handles stand for


@dataclass(frozen=True)
class Handle:
    index: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _kept_object, (self.index,)


def keep(function: Callable[..., object], *arguments: object) -> int:
    """To be called in the server. Keeps the function's result there, and returns the index for its Handle."""
    _kept.append(function(*arguments))
    return len(_kept) - 1


def _kept_object(index: int) -> object:
    return _kept[index]


class Link:
    """The client's end. Start the server on `server_stdin` and `server_stdout`, and then call `connect`.

    A server's reaper holds both pipes open, so the server's death shows only through `has_ended`. The timeout bounds
    `connect`, and each wait for the server to take input.
    """

    def __init__(self, timeout: float, has_ended: Callable[[], bool] = lambda: False) -> None:
        (server_stdin, write_fd), (read_fd, server_stdout) = os.pipe(), os.pipe()
        os.set_blocking(write_fd, False)
        self.server_stdin, self.server_stdout = io.FileIO(server_stdin), io.FileIO(server_stdout, "w")
        self._reader, self._writer = io.FileIO(read_fd), Writer(write_fd, timeout, has_ended)
        self._multiplexer = Multiplexer(self._reader, self._writer)
        self._timeout, self._has_ended = timeout, has_ended
        self._connected, self._last_call_id = False, 0
        self.login_output = b""  # what `connect` has read

    def connect(self, preamble: bytes = b"") -> None:
        """Skips the server's output up to the end of the preamble, since a login shell may print first."""
        self.server_stdin.close()
        self.server_stdout.close()
        deadline = time.monotonic() + self._timeout
        while not self.login_output.endswith(preamble):
            if not is_ready(self._reader, select.POLLIN, deadline - time.monotonic()):
                raise TimedOut
            if not (byte := self._reader.read(1)):
                raise Disconnected
            self.login_output += byte
        self._connected = True
        start_thread(self._receive)

    def _receive(self) -> None:
        self._multiplexer.dispatch()
        self._writer.close()

    def open_channel(self, handler: Handler, listener: Listener | None = None) -> Channel:
        """Runs the handler in a new thread of the server, and returns this end of the handler's channel."""
        return self._multiplexer.open(handler, listener)

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        """Starts a call and does not wait, so that several servers can work at once."""
        self._last_call_id += 1
        self._multiplexer.main_channel.send((self._last_call_id, pickle.dumps((function, arguments))))

    def result(self, timeout: float) -> Any:
        """Returns or raises what the latest call did. Late replies to earlier calls are dropped."""
        __tracebackhide__ = True
        deadline, call_id, reply = time.monotonic() + timeout, 0, b""
        while call_id != self._last_call_id:
            try:
                call_id, reply = self._multiplexer.main_channel.receive(LIVENESS_POLL_SECONDS)
            except TimedOut:
                if self._has_ended():
                    raise Disconnected from None
                if time.monotonic() > deadline:
                    raise
        failed, value = pickle.loads(reply)
        if failed:
            raise value
        return value

    def has_unread(self) -> bool:
        """Whether the server's output is waiting in the pipe, as it does while a listener blocks."""
        try:
            return is_ready(self._reader, select.POLLIN, 0)
        except ValueError:  # the receiver thread has closed the reader
            return False

    def close(self) -> None:
        """Ends the server's input, upon which the server exits."""
        for file in (self._writer, self.server_stdin, self.server_stdout):
            file.close()
        if not self._connected:  # otherwise the receiver thread owns the reader
            self._reader.close()
