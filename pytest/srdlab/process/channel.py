"""Channels of pickled messages to another process, multiplexed over one pair of pipes.

    frame := kind (1 byte) | channel ID (4) | payload size (4) | payload

The client opens a channel by naming a handler. The server runs the handler in a new thread, and closes the channel
when the handler returns. Only the main channel needs no opening.
"""

import contextlib
import enum
import io
import itertools
import math
import pickle
import queue
import select
import signal
import struct
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

LIVENESS_POLL_SECONDS = 0.02
_HEADER = struct.Struct("!BII")

# Called in the receiver thread with each message, and with None when the channel closes. A listener that blocks stops
# the whole connection, which is how back-pressure reaches the sender.
Listener = Callable[[Any], None]


class _Frame(enum.IntEnum):
    OPEN = 1  # the payload is a pickled handler
    DATA = 2  # a pickled message
    CLOSE = 3  # nothing, or the traceback of the handler's failure


class Disconnected(Exception):
    """The peer has ended, or the channel is closed. The text gives the reason, if one is known."""


class TimedOut(Exception):
    """The peer sent nothing in time."""


def start_thread(target: Callable[..., object], *arguments: object, daemon: bool = True) -> None:
    """The thread blocks every signal, so that a signal always interrupts the main thread's wait."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        threading.Thread(target=target, args=arguments, daemon=daemon).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def is_ready(file: io.FileIO, event: int, timeout: float) -> bool:
    poller = select.poll()
    poller.register(file, event)
    return bool(poller.poll(max(timeout, 0) * 1000))


class Writer:
    """Writes whole frames, for any thread. The timeout and has_ended apply only to a non-blocking descriptor."""

    def __init__(self, fd: int, timeout: float = math.inf, has_ended: Callable[[], bool] = lambda: False) -> None:
        self._file, self._timeout, self._has_ended = io.FileIO(fd, "w"), timeout, has_ended
        self._lock, self._failure = threading.Lock(), ""

    def write(self, kind: _Frame, channel_id: int, payload: bytes) -> None:
        rest = memoryview(_HEADER.pack(kind, channel_id, len(payload)) + payload)
        try:
            with self._lock:
                while rest := rest[self._file.write(rest) or 0 :]:
                    self._wait_for_room()
        except (OSError, ValueError):  # a closed file raises ValueError
            raise Disconnected(self._failure) from None

    def _wait_for_room(self) -> None:
        deadline = time.monotonic() + self._timeout
        while not is_ready(self._file, select.POLLOUT, LIVENESS_POLL_SECONDS):
            if time.monotonic() > deadline:
                self._failure = f"it has taken no input for {self._timeout:g} s"
            if self._failure or self._has_ended():
                self.close()  # the peer could parse nothing that followed half a frame
                raise BrokenPipeError

    def close(self) -> None:
        self._file.close()


class Channel:
    def __init__(self, writer: Writer, channel_id: int, listener: Listener | None = None) -> None:
        self.id, self._writer, self._listener = channel_id, writer, listener
        self._payloads = queue.Queue[bytes | None]()  # None marks the end
        self._close_reason = ""

    def send(self, message: object) -> None:
        self._writer.write(_Frame.DATA, self.id, pickle.dumps(message))

    def receive(self, timeout: float | None = None) -> Any:
        """The next message of a channel that has no listener."""
        __tracebackhide__ = True
        try:
            payload = self._payloads.get(timeout=timeout)
        except queue.Empty:
            raise TimedOut from None
        if payload is None:
            self._payloads.put(None)  # for the next caller
            raise Disconnected(self._close_reason)
        return pickle.loads(payload)

    def on_data(self, payload: bytes) -> None:
        if self._listener:
            self._listener(pickle.loads(payload))
        else:
            self._payloads.put(payload)

    def on_close(self, reason: str) -> None:
        self._close_reason = reason
        self._payloads.put(None)
        listener, self._listener = self._listener, None
        if listener:
            listener(None)


Handler = Callable[[Channel], None]


class Multiplexer:
    """One end of the connection. Some thread must be in `dispatch` for any channel to receive."""

    def __init__(self, reader: io.FileIO, writer: Writer) -> None:
        self._reader, self._writer = reader, writer
        self._ids = itertools.count()
        self.main_channel = Channel(writer, next(self._ids))
        self._channels = {self.main_channel.id: self.main_channel}
        self._at_eof = False

    def open(self, handler: Handler, listener: Listener | None = None) -> Channel:
        """Starts an importable function in the peer. On a broken connection, the channel comes back closed."""
        channel = Channel(self._writer, next(self._ids), listener)
        self._channels[channel.id] = channel
        try:
            self._writer.write(_Frame.OPEN, channel.id, pickle.dumps(handler))
        except Disconnected as error:
            self._remove(channel.id, str(error))
        if self._at_eof:  # dispatch() may have closed the channels before this one was added
            self._remove(channel.id)
        return channel

    def serve(self, channel: Channel, handler: Handler) -> None:
        """Runs the handler in this thread, and then closes both ends of its channel."""
        failure = ""
        try:
            handler(channel)
        except Disconnected:
            pass
        except BaseException:
            failure = traceback.format_exc()
        self._remove(channel.id)
        with contextlib.suppress(Disconnected):
            self._writer.write(_Frame.CLOSE, channel.id, failure.encode(errors="replace"))

    def dispatch(self) -> None:
        """Hands each frame to its channel until the input ends, and then closes every channel."""
        try:
            with contextlib.suppress(OSError), io.BufferedReader(self._reader) as reader:
                while len(header := reader.read(_HEADER.size)) == _HEADER.size:
                    kind, channel_id, size = _HEADER.unpack(header)
                    if kind > max(_Frame) or len(payload := reader.read(size)) < size:
                        break  # stray text on the pipe, or a frame that was cut short
                    self._on_frame(kind, channel_id, payload)
        finally:
            self._at_eof = True
            for channel_id in list(self._channels):
                self._remove(channel_id)

    def _on_frame(self, kind: int, channel_id: int, payload: bytes) -> None:
        if kind == _Frame.OPEN:
            self._accept(channel_id, payload)
        elif kind == _Frame.CLOSE:
            self._remove(channel_id, payload.decode())
        elif channel := self._channels.get(channel_id):
            channel.on_data(payload)

    def _accept(self, channel_id: int, pickled_handler: bytes) -> None:
        self._channels[channel_id] = channel = Channel(self._writer, channel_id)
        # Unpickling imports modules and can fail, so the new thread does it. The interpreter's exit awaits that thread.
        start_thread(self.serve, channel, lambda channel: pickle.loads(pickled_handler)(channel), daemon=False)

    def _remove(self, channel_id: int, reason: str = "") -> None:
        if channel := self._channels.pop(channel_id, None):
            channel.on_close(reason)
