"""Spreading seeds over hosts. pytest-xdist runs remote_seeds.py there, and each test's report carries its outcomes."""

import json
import multiprocessing
import os
import pickle
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import pytest
from execnet.gateway_io import popen_bootstrapline

from srdlab.hunt import remote_seeds, search
from srdlab.hunt.job import Job, Outcome
from srdlab.spec import releases
from srdlab.targets.hardware.host import REPLY_SECONDS, shell_command
from srdlab.util.errors import SrdlabError, last_line

SEEDS_FOR_EACH_WORKER = 2000  # in one pytest session, which must collect all its tests before it starts
PYTEST_OPTIONS = ("--dist=load", "--maxschedchunk=1", "--max-worker-restart=0", "-p", "no:cacheprovider")

FETCH_SECONDS = 600  # for a host that has yet to fetch a release


@dataclass(frozen=True)
class Hosts:
    names: list[str]
    ssh_command: str
    python: str

    def command(self, name: str, *python_arguments: str) -> list[str]:
        return shell_command(name, self.ssh_command, shlex.join(["exec", self.python, "-P", *python_arguments]))

    def count_cores(self, name: str, job: Job) -> int:
        """Also checks that the host would give each seed the outcome that it has here."""
        prefixes = remote_seeds.prefixes(job)
        command = self.command(name, "-m", remote_seeds.__name__, *prefixes)
        seconds = FETCH_SECONDS if any(map(releases.is_release, prefixes)) else REPLY_SECONDS
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=seconds, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SrdlabError(f"cannot reach {name}: {error}") from None
        if done.returncode:
            raise SrdlabError(f"cannot hunt on {name} with {self.python}: {last_line(done.stderr)}")
        try:
            cores, builds = json.loads(done.stdout)
        except ValueError:
            raise SrdlabError(f"a login on {name} prints text, which pytest-xdist cannot skip") from None
        for what, digest in remote_seeds.builds(prefixes).items():
            if builds.get(what) != digest:
                raise SrdlabError(f"{what} on {name} is not the same build as here")
        return int(cores)


@dataclass
class _Controller:
    """A pytest plugin, which sends outcomes and errors down the pipe."""

    hosts: Hosts
    workers: list[str]  # the host of each
    work: tuple[Job, range, int]
    pipe: Connection

    def _host(self, node: Any) -> str:
        return self.workers[int(node.gateway.id.removeprefix("gw"))]

    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        """xdist's own ssh= cannot take --ssh-command, and would copy pytest into the host's home folder."""
        for spec, name in zip(specs, self.workers, strict=True):
            command = shlex.join(self.hosts.command(name, "-u", "-c", popen_bootstrapline))
            spec.python = shlex.join(["/bin/sh", "-c", f"exec {command}"])

    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        gateway.spec.popen = False  # or the worker would be given this machine's sys.path

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[remote_seeds.WORK] = pickle.dumps(self.work)

    def pytest_runtest_logreport(self, report: Any) -> None:
        host = self._host(report.node)
        if report.when == "call":
            for _, outcome in report.user_properties:
                self.pipe.send(replace(pickle.loads(outcome), host=host))
        if report.failed:
            self.pipe.send(f"the hunt failed on {host}: {last_line(report.longreprtext).removeprefix('E').strip()}")

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error:
            self.pipe.send(f"lost the host {self._host(node)}")

    def run(self) -> None:
        search.leave_signals_to_parent()
        os.setsid()
        os.chdir("/")
        for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
            os.environ.pop(name, None)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        words = [f"--tx={len(self.workers)}*popen", f"--config-file={os.devnull}", "--noconftest", *PYTEST_OPTIONS]
        pytest.main([*words, "--pyargs", remote_seeds.__name__], plugins=[self])


def _session(hosts: Hosts, workers: list[str], job: Job, seeds: range) -> Iterator[Outcome]:
    """pytest runs in a child process, which keeps xdist's threads and output away from the hunt."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    controller = context.Process(target=_Controller(hosts, workers, (job, seeds, len(workers)), sender).run)
    controller.start()
    sender.close()
    try:
        for _ in seeds:
            result = receiver.recv()
            if isinstance(result, str):
                raise SrdlabError(result)
            yield result
    except EOFError:
        raise SrdlabError("pytest-xdist ended before the hosts had tried every seed") from None
    finally:
        assert controller.pid
        with suppress(ProcessLookupError):
            os.killpg(controller.pid, signal.SIGKILL)  # a worker ends when its ssh does
        controller.kill()
        controller.join()
        receiver.close()


def spread(hosts: Hosts, job: Job, seeds: range, jobs: int | None) -> Iterator[Outcome]:
    """Yields the outcomes as they come. Each host runs that many seeds at a time, or one on each core."""
    cores = [hosts.count_cores(name, job) for name in hosts.names]
    workers = [name for name, count in zip(hosts.names, cores, strict=True) for _ in range(jobs or count)]
    while seeds:
        size = SEEDS_FOR_EACH_WORKER * len(workers)
        yield from _session(hosts, workers, job, seeds[:size])
        seeds = seeds[size:]
