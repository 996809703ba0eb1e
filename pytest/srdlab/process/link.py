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
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import execnet
from execnet import gateway_base

IDLE_SECONDS = 0.0003
SLOWNESS = "SRDLAB_SLOWNESS"  # of an emulated CPU, which idle workers would otherwise keep busy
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


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread that is started meanwhile leaves every signal to the main one, which may be waiting for it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _is_ready(file: io.FileIO, event: int, timeout: float) -> bool:
    poller = select.poll()
    poller.register(file, event)
    return bool(poller.poll(max(timeout, 0) * 1000))


class _Outlet:
    """Our end of the far side's input. A reaper holds that pipe open, so a blocking write could wait for ever."""

    def __init__(self, fd: int, timeout: float, has_ended: Callable[[], bool]) -> None:
        os.set_blocking(fd, False)
        self._file, self._timeout, self._has_ended = io.FileIO(fd, "w"), timeout, has_ended
        self._lock, self.problem = threading.RLock(), ""
        self.flush, self.close = self._file.flush, self._file.close

    def write(self, data: bytes) -> None:
        with self._lock:
            rest = memoryview(data)
            while rest := rest[self._file.write(rest) or 0 :]:
                self._wait_for_room()

    def _wait_for_room(self) -> None:
        deadline = time.monotonic() + self._timeout
        while not _is_ready(self._file, select.POLLOUT, LIVENESS_SECONDS):
            if time.monotonic() > deadline:
                self.problem = f"it has taken no input for {self._timeout:g} s"
            if self.problem or self._has_ended():
                self.close()  # nothing can follow half a message
                raise BrokenPipeError


class Link:
    def __init__(self, timeout: float, has_ended: Callable[[], bool] = lambda: False) -> None:
        """The far side is to be started with `their_input` and `their_output`; then call `connect`."""
        (their_input, writing), (reading, their_output) = os.pipe(), os.pipe()
        self.their_input, self.their_output = io.FileIO(their_input), io.FileIO(their_output, "w")
        self._outlet, self._inlet = _Outlet(writing, timeout, has_ended), io.FileIO(reading)
        self._timeout, self._has_ended, self._calls = timeout, has_ended, 0
        self._gateway: execnet.Gateway | None = None
        self._channel: execnet.Channel | None = None

    def connect(self, preamble: bytes = b"") -> None:
        """Whatever comes up to the preamble, such as a login shell's chatter, is dropped."""
        self.their_input.close()
        self.their_output.close()
        seen, deadline = b"", time.monotonic() + self._timeout
        while not seen.endswith(preamble):
            if not _is_ready(self._inlet, select.POLLIN, deadline - time.monotonic()):
                raise Silent
            if not (byte := self._inlet.read(1)):
                raise Gone
            seen += byte
        model = gateway_base.get_execmodel("thread")
        stream: Any = gateway_base.Popen2IO(self._outlet, io.BufferedReader(self._inlet), model)
        with signals_blocked():
            self._gateway = execnet.Gateway(stream, execnet.XSpec("id=srdlab"))
        with contextlib.suppress(Gone):  # the first call says so
            self._channel = self.stream_to(_serve)

    def stream_to(self, function: Callable[[execnet.Channel], None]) -> execnet.Channel:
        """Runs the function over there, in a thread of its own, and returns our end of its channel."""
        assert self._gateway
        try:
            return self._gateway.remote_exec(
                f"from {function.__module__} import {function.__name__} as function; function(channel)"
            )
        except OSError:
            raise Gone from None

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        """The first half of a call, so that several processes can work at once."""
        if not self._channel:
            raise Gone
        self._calls += 1
        try:
            self._channel.send((self._calls, pickle.dumps((function, arguments))))
        except OSError:
            raise Gone(self._outlet.problem) from None

    def result(self, timeout: float) -> Any:
        """Of the latest call. The answers to earlier ones, which were given up on, are dropped."""
        __tracebackhide__ = True
        assert self._channel
        deadline, number, answer = time.monotonic() + timeout, 0, b""
        while number != self._calls:
            try:
                number, answer = self._channel.receive(LIVENESS_SECONDS)
            except execnet.TimeoutError:
                if self._has_ended():  # its reaper, or a child, may hold the pipe open
                    raise Gone from None
                if time.monotonic() > deadline:
                    raise Silent from None
            except (EOFError, execnet.RemoteError) as error:
                raise Gone(error if isinstance(error, execnet.RemoteError) else "") from None
        failed, value = pickle.loads(answer)
        if failed:
            raise value
        return value

    def has_unread(self) -> bool:
        """As when a command's output is waiting for a slow reader here."""
        try:
            return _is_ready(self._inlet, select.POLLIN, 0)
        except ValueError:  # the gateway's thread has closed it
            return False

    def close(self) -> None:
        for file in (self._outlet, self.their_input, self.their_output):
            file.close()
        if not self._gateway:  # whose thread closes it otherwise
            self._inlet.close()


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
    idle_seconds = IDLE_SECONDS * float(os.environ.get(SLOWNESS, "1"))
    while True:
        with contextlib.suppress(execnet.TimeoutError):
            number, request = channel.receive(idle_seconds if chores else None)
            channel.send((number, _answer(request)))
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
