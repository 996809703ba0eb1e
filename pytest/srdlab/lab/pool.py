"""A lab's workers: opening their endpoints, waiting for their operations, and explaining what went wrong."""

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from srdlab.lab.endpoint import Endpoint
from srdlab.lab.evidence import Evidence
from srdlab.lab.operation import Operation
from srdlab.lab.worker import Worker
from srdlab.libfabric import library
from srdlab.libfabric.domain import AddressVector, Domain
from srdlab.libfabric.terms import Flag, Wishes
from srdlab.process import link
from srdlab.process.in_worker import report_leaks
from srdlab.targets.testbed import Testbed
from srdlab.util.values import plural

POLL_SECONDS = 0.0003
STARTING_SECONDS = 30  # beyond the usual timeout, which a test may have made short
EXPECTED_HANG_SECONDS = 2  # a hundred times what a scenario needs once the bug is fixed
UNTAPPED_HANDSHAKE_SECONDS = 0.02
MAX_OPERATIONS_SHOWN = 8


class WorkerPool:
    def __init__(
        self, testbed: Testbed, evidence: Evidence, timeout: float, expects_hang: Callable[[str], bool]
    ) -> None:
        self.testbed, self.evidence, self.timeout, self._expects_hang = testbed, evidence, timeout, expects_hang
        self._releases: dict[int, tuple[int, int]] = {}
        self.endpoints: list[Endpoint] = []
        self.workers: list[Worker] = []
        self._data_numbers = itertools.count()

    def next_data_seed(self) -> str:
        return f"{self.testbed.seed}/{next(self._data_numbers)}"

    def open(self, specs: Sequence[tuple[int, str, Mapping[str, str]]], wishes: Wishes) -> list[Endpoint]:
        """A new worker with one endpoint for each (node, provider, environment). They all work at once."""
        __tracebackhide__ = True
        for node, _, env in specs:
            self.workers.append(Worker(self.testbed, node, env, self.timeout, self.fail))
        workers = self.workers[-len(specs) :]
        for worker, (_, provider, _) in zip(workers, specs, strict=True):
            worker.submit(link.keep, Domain, provider, wishes)
        endpoints = []
        for worker in workers:
            domain = link.Handle(worker.result(STARTING_SECONDS))
            endpoints.append(Endpoint(self, worker, wishes, domain, worker.make(AddressVector, domain)))
        for endpoint in endpoints:
            endpoint.finish_opening()
        self.endpoints += endpoints
        return endpoints

    def libfabric_release(self, node: int) -> tuple[int, int]:
        self._releases |= {each.node: each.granted.version for each in self.endpoints}
        if node not in self._releases:
            self.workers.append(worker := Worker(self.testbed, node, {}, self.timeout + STARTING_SECONDS, self.fail))
            self._releases[node] = worker.call(library.load)
        return self._releases[node]

    def _send_to_each(self, pairs: Sequence[tuple[Endpoint, Endpoint]]) -> None:
        __tracebackhide__ = True
        for sender, receiver in pairs:
            tag = None if Flag.MSG in sender.granted.caps else 0
            inbox, message = (each.buffer(each.granted.prefix_size + 1) for each in (receiver, sender))
            received = receiver.recv(inbox, tag=tag, flags=Flag.COMPLETION)
            self.wait([received, sender.send(receiver, message, tag=tag, flags=Flag.COMPLETION)])

    def warm_up(self, pairs: Sequence[tuple[Endpoint, Endpoint]]) -> None:
        """Gets handshakes and first-use registrations over with, so that the next packet is the scenario's own."""
        __tracebackhide__ = True
        pairs = [pair for pair in pairs if pair[0].granted.caps & (Flag.MSG | Flag.TAGGED)]
        self.evidence.reset()
        self._send_to_each(pairs)
        if not self.evidence.sees_packets:
            time.sleep(UNTAPPED_HANDSHAKE_SECONDS)
        elif self.evidence.packets():
            expected = sum(self.evidence.sees_traffic(*pair) for pair in pairs)
            self.until(lambda: self.evidence.packets()["HANDSHAKE"] >= expected, "the handshakes")
        self._send_to_each(pairs)
        self.reset_counts()

    def reset_counts(self) -> None:
        self.evidence.reset()
        for endpoint in self._live_endpoints():
            if endpoint.wishes.counted:
                endpoint.reset_tallies()

    def _live_endpoints(self) -> list[Endpoint]:
        return [each for each in self.endpoints if each.is_open and each.worker.alive]

    def _poll_workers(self) -> None:
        __tracebackhide__ = True
        for worker in self.workers:
            if not worker.may_die and not worker.alive:
                worker.report_end()
        for endpoint in self._live_endpoints():
            with contextlib.suppress(link.Disconnected):
                endpoint.collect()

    def until(
        self, condition: Callable[[], object], what: str | Callable[[], str], timeout: float | None = None
    ) -> None:
        __tracebackhide__ = True
        timeout = self.timeout if timeout is None else timeout
        started = time.monotonic()
        while True:
            waited = time.monotonic() - started
            self.testbed.tick()
            self._poll_workers()
            if condition():
                return
            if waited > min(timeout, EXPECTED_HANG_SECONDS):
                headline = f"still waiting for {what() if callable(what) else what}"
                if waited > timeout or self._expects_hang(headline):
                    self.fail(f"after {timeout if waited > timeout else EXPECTED_HANG_SECONDS:g} s, {headline}")
            time.sleep(POLL_SECONDS)

    def wait(self, operations: Sequence[Operation], timeout: float | None = None, check: bool = True) -> None:
        __tracebackhide__ = True

        def settled() -> bool:
            __tracebackhide__ = True
            for operation in operations if check else ():
                for each in filter(lambda each: each.error, operation.completions):
                    self.fail(
                        f"{operation} failed with FI_{each.error} (provider error {each.provider_errno}): {each.text}"
                    )
            return all(operation.has_ended for operation in operations)

        def pending() -> str:
            left = [repr(operation) for operation in operations if not operation.has_ended]
            more = len(left) - MAX_OPERATIONS_SHOWN
            return ", ".join(left[:MAX_OPERATIONS_SHOWN]) + (f" and {plural(more, 'other')}" if more > 0 else "")

        self.until(settled, pending, timeout)

    def fail(self, headline: str) -> NoReturn:
        __tracebackhide__ = True
        parts = [headline, *(f"Output of {each}:\n{output}" for each in self.workers if (output := each.output()))]
        parts += [f"State of the cards:\n{self.testbed.diagnose()}", self.evidence.end_of_ladder()]
        raise AssertionError("\n\n".join(filter(None, parts)))

    def finish(self) -> None:
        """Closes everything in good order: a provider can also crash, hang or complete twice on the way out."""
        __tracebackhide__ = True
        self._poll_workers()
        survivors = [each for each in self.endpoints if each.worker.alive and not each.worker.may_die]
        for endpoint in survivors:
            if endpoint.is_open:
                endpoint.close()
        for worker, domain in {each.worker: each.domain for each in survivors}.items():
            worker.call(Domain.close, domain)
        for worker in self.workers:
            worker.check_sanitizer()
        for worker in {each.worker for each in survivors}:
            worker.call(report_leaks)

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
