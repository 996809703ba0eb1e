"""A run whose commands are under the supervisor, and so a function of its seed."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from srdlab.control.hang import HangReport, TrafficWatch
from srdlab.process import pairing
from srdlab.process.spawn import Process
from srdlab.process.supervisor import NEVER, SupervisedProcess, Supervisor
from srdlab.spec.config import Config
from srdlab.spec.warnings import NONDETERMINISM, RunWarning
from srdlab.targets.model import aslr
from srdlab.targets.model.run import Run
from srdlab.targets.testbed import GRACE_SECONDS, TICK_SECONDS, Outcome
from srdlab.util import installation
from srdlab.util.errors import UsageError

STUCK = {"deadlock": "every thread waits for ever", "livelock": "the threads only poll, and nothing is in flight"}
WARNINGS_SHOWN = 8


def _deadline(timeout: float | None) -> float:
    return float("inf") if timeout is None else time.monotonic() + timeout


class _StuckRunWatch(TrafficWatch):
    """A run that is known to be stuck is not slow, however recent its last packet is in real time."""

    def quiet_seconds(self) -> None:
        return None


class DeterministicRun(Run):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        try:
            with aslr.disabled() as self._addresses_repeat:
                supervisor = Supervisor(str(self.fabric.path), self._addresses_repeat, super().tick)
        except BaseException:
            self.close()
            raise
        self.supervisor = self._cleanup.enter_context(closing(supervisor))
        self._cleanup.callback(self.stop)
        if config.switch_range:
            supervisor.request("switches", *config.switch_range)
        self.on_stop: Callable[[], None] | None = None  # called at a breakpoint, or when the run is stuck
        self.more_warnings: list[str] = []

    def _spawn(self, command: Sequence[str], env: Mapping[str, str], **streams: Any) -> Process:
        if list(command) == installation.link_server_command(self.python):
            raise UsageError(
                "a deterministic lab runs commands; it has no endpoints, which the test drives in real time"
            )
        return SupervisedProcess(self.supervisor, command, env, self._directory.keepalive_fd, **streams)

    def tick(self) -> None:
        self.supervisor.run_for(TICK_SECONDS)

    def _await_listening(self, server: Process, plan: pairing.Pairing, timeout: float | None) -> bool:
        deadline = _deadline(timeout)
        while server.status is None and self.supervisor.can_run:
            self.supervisor.run(deadline=deadline)
            if server.listens(plan.port):
                return True
        return False

    def _await_all(self, processes: list[Process], timeout: float | None) -> bool:
        deadline = _deadline(timeout)
        while self.supervisor.can_run and any(process.status is None for process in processes):
            ends = [round((process.ended_at + GRACE_SECONDS) * 1e9) for process in processes if process.status]
            if self.supervisor.now_ns >= min(ends, default=NEVER):
                break
            self.supervisor.run(min(ends, default=NEVER), deadline)
        return self.supervisor.verdict == "halted"

    def wait(self, processes: list[Process], timeout: float | None = None, cause: str | None = None) -> Outcome:
        outcome = super().wait(processes, timeout, cause)
        return replace(outcome, stuck=STUCK.get(self.supervisor.verdict))

    def diagnose(self, known_cause: str | None = None) -> HangReport:
        # A debugger can look at a process only once the supervisor has let go of it.
        if self.ends_at_diagnosis or not self.supervisor.can_run:
            self.supervisor.request("detach")
        if self.on_stop and self.supervisor.verdict in (*STUCK, "break"):
            self.on_stop()
        if self.supervisor.verdict in STUCK:
            self._traffic = _StuckRunWatch(self.fabric)
        return super().diagnose(known_cause)

    def warnings(self) -> Iterable[RunWarning]:
        yield from super().warnings()
        for text in [*self.supervisor.warnings[:WARNINGS_SHOWN], *self.more_warnings]:
            yield RunWarning(NONDETERMINISM, f"this run may not repeat, because {text}")

    def command_pids(self) -> list[int]:
        return self._running()[0]

    def remarks(self) -> Iterable[str]:
        if not self._addresses_repeat:
            yield "address randomisation cannot be turned off here, so the digest leaves out the packets' bytes"

    def determinism(self) -> dict[str, Any]:
        return {"digest": self.supervisor.digest, "virtual_seconds": self.supervisor.now_ns / 1e9}
