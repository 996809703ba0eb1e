"""The far side of nursery.py: for each order it forks a reaper, whose child goes on as a worker."""

import ctypes
import gc
import os
import signal
import socket

import srdlab.process.in_worker  # noqa: F401
from srdlab.process import link_server
from srdlab.util import installation

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
DESCRIPTORS = 6


def _become_worker(variables: int, streams: list[int]) -> None:
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    with open(variables, "rb") as file:
        entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")[:-1]]
    os.environ.update((name, value) for name, _, value in entries)
    link_server.main()


def _give_birth(line: int, variables: int, lifeline: int, *streams: int) -> None:
    prctl = ctypes.CDLL(None).prctl
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if worker := os.fork():
        for fd in (variables, *streams):
            os.close(fd)
        os.execve(installation.REAPER, [str(installation.REAPER), str(line), "adopt", str(lifeline), str(worker)], {})
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.close(line)
    os.close(lifeline)
    _become_worker(variables, list(streams))


def serve() -> None:
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    orders = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    gc.freeze()  # or each worker's first collection would copy every page
    while descriptors := socket.recv_fds(orders, 1, DESCRIPTORS)[1]:
        if not os.fork():
            orders.close()
            return _give_birth(*descriptors)
        for fd in descriptors:
            os.close(fd)
    return None
