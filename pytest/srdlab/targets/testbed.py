"""Nodes to run commands on, and the evidence that they leave: what the model and hardware have in common."""

import subprocess
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from srdlab.control.hang import HangReport
from srdlab.control.state import FaultState
from srdlab.control.tap import Post
from srdlab.control.trace.reader import Event
from srdlab.process import pairing
from srdlab.process.spawn import Process, wait_for_any
from srdlab.spec.config import check_node
from srdlab.spec.faults import Fault
from srdlab.util.errors import EXIT_TIMEOUT, SrdlabError, UsageError

# How long one side of a pair may go on after the other has failed: enough to notice, and to say so.
GRACE_SECONDS = 5.0
TICK_SECONDS = 0.05
LISTEN_TICK_SECONDS = 0.01
HARDWARE_OPTIONS = ("hosts", "ssh_command", "python")


class HostLost(SrdlabError):
    """No later test can run either."""


@dataclass(frozen=True)
class CardFacts:
    name: str
    gid: str
    device_id: int
    mtu: int
    rdma_read: bool
    rdma_write: bool
    unsolicited_write_recv: bool
    is_efa: bool = True


class Controls(Protocol):
    """Faults go in, and counts come out. The model's Fabric says what each call means."""

    def counters(self, node: int, nic: int | None = None) -> dict[str, int]: ...
    def packets(self, node: int | None = None) -> Counter[str]: ...
    def add_fault(self, fault: Fault) -> int: ...
    def remove_fault(self, fault_id: int) -> None: ...
    def faults(self) -> list[FaultState]: ...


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


class Testbed(ABC):
    """A context manager. Leaving it ends every process on it and removes its files."""

    __test__ = False  # whatever pytest makes of the name
    target = "model"
    controls: Controls
    python: str  # the nodes' interpreter that has srdlab

    def __init__(self, nodes: int, seed: int, tapped: bool) -> None:
        self.nodes, self.seed, self.tapped = nodes, seed, tapped
        self.on_tick: Callable[[], None] = lambda: None  # called often during waits; it may raise to end them
        self._processes: list[Process] = []

    @abstractmethod
    def _launch(self, command: Sequence[str], node: int, env: Mapping[str, str], **streams: Any) -> Process: ...

    @abstractmethod
    def server_place(self) -> tuple[str, int]:
        """The address by which node 1 reaches node 0, and a free port there."""

    @abstractmethod
    def identity(self, node: int) -> dict[str, str | None]:
        """Its hostname, its device, and the libfabric that it has loaded if that is known."""

    @abstractmethod
    def cards(self, node: int) -> list[CardFacts]: ...

    @abstractmethod
    def posts(self, node: int, start: int) -> tuple[list[Post], int]:
        """What the node's tap has logged from that index on, and the index that comes next."""

    @abstractmethod
    def events(self) -> list[Event]:
        """The traffic so far, as far as it was recorded."""

    @abstractmethod
    def diagnose(self, known_cause: str | None = None) -> HangReport: ...

    @abstractmethod
    def remove_afterwards(self, node: int, paths: Sequence[str]) -> None:
        """Names shared memory objects that a process would leave behind if it were killed."""

    @abstractmethod
    def close(self) -> None: ...

    def counters_by_card(self, node: int) -> list[dict[str, int]]:
        return [self.controls.counters(node, nic) for nic in range(len(self.cards(node)))]

    def tick(self) -> None:
        """For whatever waits to call often."""
        self.on_tick()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(
        self, command: Sequence[str], node: int = 0, env: Mapping[str, str] | None = None, **streams: Any
    ) -> Process:
        if not command:
            raise UsageError("the command is empty")
        if subprocess.PIPE in streams.values():
            raise UsageError("a command's stream cannot be subprocess.PIPE; give a file, or an end of your own pipe")
        self._processes.append(self._launch(command, check_node(node, self.nodes), env or {}, **streams))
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
        started, plan = time.monotonic(), pairing.plan(server, client, *self.server_place())
        processes = [self.start(plan.server, 0, **(server_streams or {}))]
        while not processes[0].listens(plan.port):
            if processes[0].wait(LISTEN_TICK_SECONDS) == 0:
                raise SrdlabError(
                    f"the server, {plan.server[0]}, ended without listening on TCP, so no client was started"
                )
            if processes[0].status is not None or (timeout is not None and time.monotonic() - started > timeout):
                return self.wait(processes, 0, cause="the server never listened on TCP, so no client was started")
            self.tick()
        processes.append(self.start(plan.client, 1 % self.nodes, **(client_streams or {})))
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
            self.tick()
            wait_for_any(running, min(remaining, TICK_SECONDS))

        outcome = Outcome((failed[0].status or 0) if failed else EXIT_TIMEOUT if running else 0, processes, failed)
        if running:
            outcome.timed_out = time.monotonic() >= deadline
            outcome.hang = self.diagnose(cause)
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
