"""Calls and channels to a link server, with no node behind it."""

import atexit
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import pytest

from srdlab.process import link_server
from srdlab.process.link import Disconnected, Handle, Link, TimedOut, keep
from srdlab.util import installation
from support import TESTS, eventually

TIMEOUT = 30
sent_chunks = []


@contextmanager
def serving(login="echo ready", stderr=None):
    with closing(Link(TIMEOUT)) as link:
        server = subprocess.Popen(
            ["sh", "-c", f'{login}; exec "$@"', "sh", *installation.link_server_command(sys.executable)],
            stdin=link.server_stdin,
            stdout=link.server_stdout,
            stderr=stderr,
            env={**os.environ, "PYTHONPATH": str(TESTS)},
        )
        try:
            link.connect(b"ready\n")
            yield link, server
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def link():
    with serving() as (link, _):
        yield link


def call(link, function, *arguments):
    link.submit(function, *arguments)
    return link.result(TIMEOUT)


def thread_state():
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    return threading.current_thread() is threading.main_thread(), signal.SIGTERM in blocked


def send_thread_state(channel):
    channel.send(thread_state())


def send_chunks(channel):
    for number in range(64):
        channel.send(bytes([number]) * 2**16)
        sent_chunks.append(number)


def count_sent_chunks():
    return len(sent_chunks)


def print_at_exit(text):
    atexit.register(print, text)


def set_exit_grace(seconds):
    link_server.EXIT_GRACE_SECONDS = seconds


def test_handles_stand_for_objects_in_the_server(link):
    items = Handle(call(link, keep, list, "ab"))
    call(link, list.append, items, "c")
    assert call(link, tuple, items) == ("a", "b", "c")


def test_exception_comes_back_and_the_server_goes_on(link):
    with pytest.raises(ValueError, match="In the other process"):
        call(link, int, "x")
    assert call(link, int, "1") == 1


def test_late_reply_is_not_taken_for_the_next_one(link):
    link.submit(time.sleep, 0.5)
    with pytest.raises(TimedOut):
        link.result(0)
    assert call(link, abs, -2) == 2


def test_main_thread_runs_the_calls_and_takes_the_signals(link):
    assert call(link, thread_state) == (True, False)
    assert link.open_channel(send_thread_state).receive(TIMEOUT) == (False, True)
    call(link, signal.raise_signal, signal.SIGINT)


def test_failed_handler_closes_only_its_channel_and_says_why(link):
    with pytest.raises(Disconnected, match="TypeError"):
        link.open_channel(abs).receive(TIMEOUT)
    assert call(link, abs, -2) == 2


def test_blocked_listener_holds_the_sender_back(link):
    received = queue.Queue(maxsize=1)
    link.open_channel(send_chunks, received.put)
    eventually(lambda: received.full() and link.has_unread())
    link.submit(count_sent_chunks)
    time.sleep(0.5)
    assert [chunk[0] for chunk in iter(lambda: received.get(timeout=TIMEOUT), None)] == list(range(64))
    assert link.result(TIMEOUT) < 64


def test_login_banner_and_the_servers_own_output_stay_off_the_link(tmp_path):
    with (tmp_path / "output").open("w") as output, serving("echo welcome; echo ready", output) as (link, _):
        call(link, print, "printed")
        assert call(link, os.read, 0, 1) == b""
        assert (tmp_path / "output").read_text() == "printed\n"


def test_stray_text_after_the_preamble_disconnects():
    with serving("echo ready; echo not a frame at all") as (link, _), pytest.raises(Disconnected):
        call(link, abs, -2)


def test_server_exits_cleanly_at_the_end_of_its_input(tmp_path):
    with (tmp_path / "output").open("w") as output, serving(stderr=output) as (link, server):
        call(link, print_at_exit, "cleaned up")
        link.close()
        assert (server.wait(TIMEOUT), (tmp_path / "output").read_text()) == (0, "cleaned up\n")


def test_stuck_call_does_not_outlast_the_input():
    with serving() as (link, server):
        call(link, set_exit_grace, 0.1)
        link.submit(time.sleep, 600)
        link.close()
        assert server.wait(TIMEOUT) == 1


def test_servers_death_closes_every_channel(link):
    with pytest.raises(Disconnected):
        call(link, os._exit, 0)
    with pytest.raises(Disconnected):
        link.open_channel(send_thread_state).receive(TIMEOUT)
