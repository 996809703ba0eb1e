"""The fork server. For each request of fork_client.py it forks a reaper, whose child continues as a worker.

A request is six descriptors: the three that a reaper takes (programs/reaper.c), and the worker's standard streams.
"""

import ctypes
import gc
import os
import signal
import socket

import srdlab.process.in_worker  # noqa: F401 (imported once, for every worker)
from srdlab.process import link_server
from srdlab.util import installation

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
FDS_PER_REQUEST = 6


def _become_worker(env_fd: int, streams: list[int]) -> None:
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    with open(env_fd, "rb") as file:
        entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")[:-1]]
    os.environ.update((name, value) for name, _, value in entries)
    link_server.main()


def _fork_worker_and_become_reaper(control_fd: int, env_fd: int, keepalive_fd: int, *streams: int) -> None:
    prctl = ctypes.CDLL(None).prctl
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if worker := os.fork():
        for fd in (env_fd, *streams):
            os.close(fd)
        reaper = str(installation.REAPER)
        os.execve(reaper, [reaper, str(control_fd), "adopt", str(keepalive_fd), str(worker)], {})
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.close(control_fd)
    os.close(keepalive_fd)
    _become_worker(env_fd, list(streams))


def main() -> None:
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    gc.freeze()  # otherwise a worker's first collection writes to every shared page, and so copies it
    while fds := socket.recv_fds(requests, 1, FDS_PER_REQUEST)[1]:
        if not os.fork():
            requests.close()
            return _fork_worker_and_become_reaper(*fds)
        for fd in fds:
            os.close(fd)
    return None
