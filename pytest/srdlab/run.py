"""A run: a fresh fabric, and the commands on it."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

from srdlab import environment, pairing, sysfs
from srdlab.config import Config, check_node
from srdlab.errors import EXIT_TIMEOUT, SrdlabError, UsageError
from srdlab.fabric import Fabric
from srdlab.hang import HangReport, diagnose
from srdlab.process import Process, wait_for_any
from srdlab.rundir import RunDirectory

# How long one side of a pair may go on after the other has failed: enough to notice, and to say so.
GRACE_SECONDS = 5.0
TICK_SECONDS = 0.05
LISTEN_TICK_SECONDS = 0.01


@dataclass
class Outcome:
    status: int = 0
    processes: list[Process] = field(default_factory=list)
    failed: list[Process] = field(default_factory=list)  # by themselves, and not because the run was ended
    timed_out: bool = False
    hang: HangReport | None = None  # taken just before anything still running was ended


def _blame(process: Process) -> tuple[bool, float]:
    """One that a signal ended is more likely the cause of another's failure than its effect."""
    return process.signal is None, process.ended_at


class Run:
    """A context manager. Leaving it ends every process of the run and removes its files."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.on_tick: Callable[[], None] = lambda: None  # called often during waits; it may raise to end them
        self._processes: list[Process] = []
        with ExitStack() as stack:
            self.fabric = Fabric.create(config)
            stack.callback(self.fabric.close)
            for rule in config.rules:
                self.fabric.add_fault(rule)
            try:
                self._directory = RunDirectory(self.fabric, config.name)
                stack.callback(self._directory.remove)
                self._lay_out_nodes()
            except OSError as error:
                raise SrdlabError(f"cannot set up the run's folder: {error}") from None
            stack.callback(self.stop)
            self._cleanup = stack.pop_all()

    def _lay_out_nodes(self) -> None:
        for number, node in enumerate(self.config.by_node):
            cards = [self.fabric.card(number, nic) for nic in range(self.config.nics)]
            sysfs.build(self._directory.path / f"node{number}", cards, node.profile, self.config.accel > 0)
        self._env = environment.prepare(self._directory.path, self.config)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        return self._directory.name

    def start(self, command: Sequence[str], node: int = 0, **streams: Any) -> Process:
        if not command:
            raise UsageError("the command is empty")
        env = environment.on_node(self._env, check_node(node, self.config.nodes))
        self._processes.append(Process(command, env, self._directory.lifeline, **streams))
        return self._processes[-1]

    def run(self, command: Sequence[str], node: int = 0, timeout: float | None = None, **streams: Any) -> Outcome:
        return self.wait([self.start(command, node, **streams)], timeout)

    def pair(
        self,
        server: Sequence[str],
        client: Sequence[str] | None = None,
        timeout: float | None = None,
        server_streams: dict[str, Any] | None = None,
        client_streams: dict[str, Any] | None = None,
    ) -> Outcome:
        """Runs a server on node 0 and, once it listens, a client on node 1 (or on 0, if that is the only one)."""
        started, plan = time.monotonic(), pairing.plan(server, client)
        processes = [self.start(plan.server, 0, **(server_streams or {}))]
        while not processes[0].listens(plan.port):
            if processes[0].wait(LISTEN_TICK_SECONDS) == 0:
                raise SrdlabError(
                    f"the server, {plan.server[0]}, ended without listening on TCP, so no client was started"
                )
            if processes[0].status is not None or (timeout is not None and time.monotonic() - started > timeout):
                return self.wait(processes, 0, cause="the server never listened on TCP, so no client was started")
            self.on_tick()
        processes.append(self.start(plan.client, 1 % self.config.nodes, **(client_streams or {})))
        return self.wait(processes, timeout and timeout - (time.monotonic() - started))

    def wait(self, processes: list[Process], timeout: float | None = None, cause: str | None = None) -> Outcome:
        """Waits for all, then ends whatever they left running. The status is that of the first to fail."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        while True:
            running = [process for process in processes if process.status is None]
            failed = sorted((process for process in processes if process not in running and process.status), key=_blame)
            remaining = min([deadline, *(process.ended_at + GRACE_SECONDS for process in failed)]) - time.monotonic()
            if not running or remaining <= 0:
                break
            self.on_tick()
            wait_for_any(running, min(remaining, TICK_SECONDS))

        outcome = Outcome((failed[0].status or 0) if failed else EXIT_TIMEOUT if running else 0, processes, failed)
        if running:
            outcome.timed_out = time.monotonic() >= deadline
            outcome.hang = diagnose(self.fabric, cause)
        self.stop(processes)
        return outcome

    def stop(self, processes: Sequence[Process] | None = None) -> None:
        """Ends these commands, or all, with everything that they started."""
        chosen = list(self._processes if processes is None else processes)
        for process in chosen:
            process.begin_close()
        for process in chosen:
            process.close()
        self._processes = [process for process in self._processes if process not in chosen]

    def close(self) -> None:
        self._cleanup.close()
