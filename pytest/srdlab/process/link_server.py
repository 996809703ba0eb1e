"""The server's end of a link: the main program of a worker, and of a host's agent."""

import contextlib
import faulthandler
import io
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable

from srdlab.process.channel import Channel, Multiplexer, TimedOut, Writer, start_thread
from srdlab.process.link import STACK_SIGNAL

IDLE_POLL_SECONDS = 0.0003
# A factor on IDLE_POLL_SECONDS. At the usual rate, idle workers would saturate an emulated CPU.
SLOWNESS_VARIABLE = "SRDLAB_SLOWNESS"
EXIT_GRACE_SECONDS = 15

# Run after each call, and every IDLE_POLL_SECONDS between calls.
progress_callbacks: list[Callable[[], None]] = []


def _execute(request: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(request)
        return pickle.dumps((False, function(*arguments)))
    except Exception as error:
        if not type(error).__module__.startswith("srdlab"):
            error.add_note("In the other process:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
        return pickle.dumps((True, error))


def _serve_calls(channel: Channel) -> None:
    poll_seconds = IDLE_POLL_SECONDS * float(os.environ.get(SLOWNESS_VARIABLE, "1"))
    while True:
        with contextlib.suppress(TimedOut):
            call_id, request = channel.receive(poll_seconds if progress_callbacks else None)
            channel.send((call_id, _execute(request)))
        for callback in progress_callbacks:
            callback()


def _take_standard_streams() -> Multiplexer:
    """Moves the link off descriptors 0 and 1, where a called function's own input and output would corrupt it."""
    multiplexer = Multiplexer(io.FileIO(os.dup(0)), Writer(os.dup(1)))
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    return multiplexer


def _receive(multiplexer: Multiplexer, input_ended: threading.Event) -> None:
    multiplexer.dispatch()
    input_ended.set()
    # The process exits during this sleep, unless a call or a handler is stuck.
    time.sleep(EXIT_GRACE_SECONDS)
    os._exit(1)


def main() -> None:
    """Runs the calls in the main thread, until standard input ends."""
    faulthandler.enable(all_threads=False)
    faulthandler.register(STACK_SIGNAL, all_threads=False)
    # Ctrl-C at a terminal reaches this process too, but the controller decides what ends.
    signal.signal(signal.SIGINT, lambda *_: None)
    multiplexer, input_ended = _take_standard_streams(), threading.Event()
    start_thread(_receive, multiplexer, input_ended)
    multiplexer.serve(multiplexer.main_channel, _serve_calls)
    input_ended.wait()
