"""Calling functions in another Python process, over execnet: a node's worker, or a host's agent.

Any importable function can be called. Arguments and results travel by value, except that `keep` leaves its result
where it is. A Handle stands for such an object, and turns back into it when it is passed in again.
"""

import contextlib
import faulthandler
import io
import os
import pickle
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import execnet
from execnet import gateway_base

IDLE_SECONDS = 0.0003
LIVENESS_SECONDS = 0.02
STACK_SIGNAL = signal.SIGUSR2

# The far side's: what it does between calls, and what handles stand for.
chores: list[Callable[[], None]] = []
_kept: list[object] = []


@dataclass(frozen=True)
class Handle:
    index: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _kept_object, (self.index,)


class Gone(Exception):
    """The process has ended, or the way to it is cut."""


class Silent(Exception):
    """The process did not answer in time."""


def command(python: str) -> list[str]:
    """Starts the far side. -P keeps modules of the working directory from standing in for ours."""
    return [python, "-P", "-c", "from srdlab.link import main; main()"]


class Link:
    def __init__(self) -> None:
        """The far side is to be started with `their_input` and `their_output`; then call `connect`."""
        self.their_input, writing = os.pipe()
        reading, self.their_output = os.pipe()
        self._files = io.BufferedWriter(io.FileIO(writing, "w")), io.BufferedReader(io.FileIO(reading))
        self._unanswered = 0

    def connect(self, preamble: bytes = b"", timeout: float = 0) -> None:
        """Whatever comes up to the preamble, such as a login shell's chatter, is dropped."""
        os.close(self.their_input)
        os.close(self.their_output)
        seen, deadline = b"", time.monotonic() + timeout
        while not seen.endswith(preamble):
            if not select.select([self._files[1]], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise Silent
            if not (byte := os.read(self._files[1].fileno(), 1)):
                raise Gone
            seen += byte
        stream: Any = gateway_base.Popen2IO(*self._files, gateway_base.get_execmodel("thread"))
        try:
            self._gateway = execnet.Gateway(stream, execnet.XSpec("id=srdlab"))
            self._channel = self.stream_to(_serve)
        except Gone:
            self._unanswered = -1

    def stream_to(self, function: Callable[[execnet.Channel], None]) -> execnet.Channel:
        """Runs the function over there, in a thread of its own, and returns our end of its channel."""
        try:
            return self._gateway.remote_exec(
                f"from {function.__module__} import {function.__name__} as function; function(channel)"
            )
        except OSError:
            raise Gone from None

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        """The first half of a call, so that several processes can work at once."""
        if self._unanswered < 0:
            raise Gone
        try:
            self._channel.send(pickle.dumps((function, arguments)))
        except OSError:
            raise Gone from None
        self._unanswered += 1

    def result(self, timeout: float, has_ended: Callable[[], bool] = lambda: False) -> Any:
        """Of the latest call. The answers to earlier ones, which were given up on, are dropped."""
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        while self._unanswered > 0:
            try:
                answer = self._channel.receive(LIVENESS_SECONDS)
            except execnet.TimeoutError:
                if has_ended():  # its keeper, or a child, may hold the pipe open
                    raise Gone from None
                if time.monotonic() > deadline:
                    raise Silent from None
                continue
            except (EOFError, execnet.RemoteError) as error:
                raise Gone(error if isinstance(error, execnet.RemoteError) else "") from None
            self._unanswered -= 1
        failed, value = pickle.loads(answer)
        if failed:
            raise value
        return value

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._files[0].close()


def keep(function: Callable[..., object], *arguments: object) -> int:
    """Called over there; gives the index for a Handle."""
    _kept.append(function(*arguments))
    return len(_kept) - 1


def _kept_object(index: int) -> object:
    return _kept[index]


def _answer(request: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(request)
        return pickle.dumps((False, function(*arguments)))
    except Exception as error:
        if not type(error).__module__.startswith("srdlab"):
            error.add_note("In the other process:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
        return pickle.dumps((True, error))


def _serve(channel: execnet.Channel) -> None:
    while True:
        with contextlib.suppress(execnet.TimeoutError):
            channel.send(_answer(channel.receive(IDLE_SECONDS if chores else None)))
        for chore in chores:
            chore()


def main() -> None:
    faulthandler.enable(all_threads=False)
    faulthandler.register(STACK_SIGNAL, all_threads=False)
    # Ctrl-C at a terminal reaches this process too, and it is for the controller to act on.
    signal.signal(signal.SIGINT, lambda *_: None)
    stream: Any = gateway_base.init_popen_io(gateway_base.get_execmodel("thread"))
    os.dup2(sys.stderr.fileno(), 1)
    gateway_base.serve(stream, "srdlab-worker")
