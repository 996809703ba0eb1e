"""Nodes to run commands on, and the evidence that they leave: the interface of every target."""

import subprocess
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self

from srdlab.control.fabric import Fabric
from srdlab.control.hang import HangReport
from srdlab.control.state import FailedCommand, FaultState, Misuse
from srdlab.control.tap import Post
from srdlab.control.trace.reader import Event
from srdlab.process import pairing
from srdlab.process.spawn import Process, wait_for_any
from srdlab.spec.config import check_node
from srdlab.spec.faults import Fault
from srdlab.spec.warnings import RunWarning
from srdlab.targets.options import Options
from srdlab.util.errors import EXIT_TIMEOUT, SrdlabError, Unavailable, UsageError

# How long one side of a pair may go on after the other has failed: enough to notice, and to say so.
GRACE_SECONDS = 5.0
TICK_SECONDS = 0.05
LISTEN_TICK_SECONDS = 0.01
COUNTED_VERBS = ("alloc_ucontext", "alloc_pd", "reg_mr", "create_cq", "create_qp", "create_ah")


class HostLost(SrdlabError):
    """The connection to a host is gone, so no later test can run."""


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
    stuck: str | None = None  # why a deterministic run cannot go on
    hang: HangReport | None = None  # taken just before anything still running was ended


def _likely_cause_first(process: Process) -> tuple[bool, float]:
    """A process that a signal ended is more likely the cause of another's failure than its effect."""
    return process.signal is None, process.ended_at


def _failed(processes: Sequence[Process]) -> list[Process]:
    return sorted((process for process in processes if process.status), key=_likely_cause_first)


class Testbed(ABC):
    """One run on a target. Leaving its `with` block ends every process of the run and removes its files.

    The defaults are those of a real card, which shows nothing of its inside.
    """

    __test__ = False  # or pytest would collect a class of this name
    target: ClassVar[str]
    unmet_needs: ClassVar[Mapping[str, str]]  # for each need that the target never meets, the reason for the skip
    default_provider: ClassVar[str] = "efa"
    is_local: ClassVar[bool] = False  # commands are our children: they share the terminal, and can inherit descriptors
    slowness: ClassVar[int] = 1  # the factor by which an emulated CPU may stretch a program's time
    controls: Controls
    python: str  # the nodes' interpreter that has srdlab

    def __init__(self, nodes: int, seed: int, tapped: bool) -> None:
        self.nodes, self.seed, self.tapped = nodes, seed, tapped
        self.on_tick: Callable[[], None] = lambda: None  # called often during waits; it may raise to end them
        self.ends_at_diagnosis = False  # no command is to follow, so backtraces may end the run
        self._processes: list[Process] = []

    @classmethod
    @abstractmethod
    def prepare(cls, options: Options, needs: Collection[str]) -> Callable[[], Self]:
        """Returns the function that starts a run with these options, and with the needs that can be supplied."""

    @classmethod
    @abstractmethod
    def fixed_nodes(cls, options: Options) -> int | None:
        """How many nodes there are; None if each run gets as many as it asks for."""

    @classmethod
    def meets(cls, need: str) -> bool:
        return need not in cls.unmet_needs

    @abstractmethod
    def _launch(self, command: Sequence[str], node: int, env: Mapping[str, str], **streams: Any) -> Process: ...

    @abstractmethod
    def server_address(self) -> tuple[str, int]:
        """The address by which node 1 reaches node 0, and a free port there."""

    @abstractmethod
    def identity(self, node: int) -> dict[str, str | None]:
        """The node's hostname, its device, and the libfabric and rdma-core that it has loaded if those are known."""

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

    def diagnose_live(self) -> HangReport:
        """As `diagnose`, for a run that is to go on, and so must not be disturbed."""
        return self.diagnose()

    def counters_by_card(self, node: int) -> list[dict[str, int]]:
        return [self.controls.counters(node, nic) for nic in range(len(self.cards(node)))]

    @property
    def fabric(self) -> Fabric:
        raise Unavailable("needs the model: a card does not show its queues, and holds nothing back")

    @property
    def sees_packets(self) -> bool:
        return self.tapped

    @property
    def records_trace(self) -> bool:
        """Whether `fabric` has a trace to write."""
        return False

    def failed_commands(self) -> list[FailedCommand]:
        """A card only counts them."""
        return [
            FailedCommand(node, verb, "", "", "", count)
            for node in range(self.nodes)
            for counters in [self.controls.counters(node)]
            for verb in COUNTED_VERBS
            if (count := counters.get(f"{verb}_err"))
        ]

    def misuse(self) -> list[Misuse]:
        return []

    def warnings(self) -> Iterable[RunWarning]:
        """The reasons, known to this target alone, why a pass may prove nothing."""
        return ()

    def circumstances(self) -> Iterable[str]:
        """What this target alone saw that may explain a failure."""
        return ()

    def remarks(self) -> Iterable[str]:
        """What a user should know of this run, although it is no reason to doubt a pass."""
        return ()

    def determinism(self) -> dict[str, Any]:
        """The report's `digest` and `virtual_seconds`, if the run is deterministic."""
        return {}

    def why_no_traffic(self) -> str | None:
        return None

    def release_held(self) -> None:  # noqa: B027
        """Lets go of the requests that faults are keeping back."""

    def refuse_late(self, needs: Collection[str]) -> None:  # noqa: B027
        """Raises UsageError for a need that `prepare` would have supplied; a skip would hide that a test never runs."""

    def expect_card(self, node: int, nic: int) -> None:  # noqa: B027
        """Raises UsageError for a card that the run could have asked for and did not."""

    def tick(self) -> None:
        """Every loop that waits calls this often."""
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
        started, plan = time.monotonic(), pairing.plan(server, client, *self.server_address())
        processes = [self.start(plan.server, 0, **(server_streams or {}))]
        if not self._await_listening(processes[0], plan, timeout):
            if processes[0].status == 0:
                raise SrdlabError(
                    f"the server, {plan.server[0]}, ended without listening on TCP, so no client was started"
                )
            return self.wait(processes, 0, cause="the server never listened on TCP, so no client was started")
        processes.append(self.start(plan.client, 1 % self.nodes, **(client_streams or {})))
        return self.wait(processes, timeout and timeout - (time.monotonic() - started))

    def _await_listening(self, server: Process, plan: pairing.Pairing, timeout: float | None) -> bool:
        started = time.monotonic()
        while not server.listens(plan.port):
            has_ended = server.wait(LISTEN_TICK_SECONDS) is not None
            if has_ended or (timeout is not None and time.monotonic() - started > timeout):
                return False
            self.tick()
        return True

    def _await_all(self, processes: list[Process], timeout: float | None) -> bool:
        """Gives up a grace period after one has failed. Returns whether the timeout has passed."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        while running := [process for process in processes if process.status is None]:
            ends = (process.ended_at + GRACE_SECONDS for process in _failed(processes))
            if (remaining := min([deadline, *ends]) - time.monotonic()) <= 0:
                break
            self.tick()
            wait_for_any(running, min(remaining, TICK_SECONDS))
        return time.monotonic() >= deadline

    def wait(self, processes: list[Process], timeout: float | None = None, cause: str | None = None) -> Outcome:
        """Waits for all, then ends whatever they left running. The status is that of the first to fail."""
        timed_out = self._await_all(processes, timeout)
        running = [process for process in processes if process.status is None]
        failed = _failed([process for process in processes if process not in running])
        outcome = Outcome((failed[0].status or 0) if failed else EXIT_TIMEOUT if running else 0, processes, failed)
        if running:
            outcome.timed_out = timed_out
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
