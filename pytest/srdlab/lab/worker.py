"""A worker process. It makes progress on its endpoints whenever it is not answering a call."""

import signal
import tempfile
import time
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any, NoReturn

from srdlab.control import backtrace
from srdlab.process import link
from srdlab.targets.testbed import Testbed
from srdlab.util import installation, sanitizer

ENDING_SECONDS = 5
STACK_SECONDS = 0.2
OUTPUT_TAIL_SIZE = 4000


class Worker:
    def __init__(
        self, testbed: Testbed, node: int, env: Mapping[str, str], timeout: float, fail: Callable[[str], NoReturn]
    ) -> None:
        self.node, self.timeout, self.may_die, self._fail = node, timeout, False, fail
        self._is_local = testbed.is_local
        self._link, self._output = link.Link(timeout, lambda: not self.alive), tempfile.TemporaryFile()  # noqa: SIM115
        streams = {"stdin": self._link.server_stdin, "stdout": self._link.server_stdout, "stderr": self._output}
        try:
            self.process = testbed.start(installation.link_server_command(testbed.python), node, env, **streams)
        except BaseException:
            self.close()
            raise
        self._link.connect()

    def __str__(self) -> str:
        return f"the worker on node {self.node} (pid {self.process.pid})"

    @property
    def alive(self) -> bool:
        return self.process.status is None

    def output(self) -> str:
        """The end of what it has written to standard error and output."""
        return sanitizer.tail_with_report(self._output, OUTPUT_TAIL_SIZE)

    def check_sanitizer(self) -> None:
        """A sanitizer's report fails the test, even if the worker was meant to die."""
        __tracebackhide__ = True
        if report := sanitizer.report_in(self.output()):
            self._fail(
                f"{self} has a report of {report.kind}" + "".join(f" in {each}" for each in report.functions[:1])
            )

    def report_end(self, reason: object = "") -> NoReturn:
        __tracebackhide__ = True
        status, number = self.process.wait(0 if str(reason) else ENDING_SECONDS), self.process.signal
        self.check_sanitizer()
        if number:
            self._fail(f"{self} was ended by signal {number} ({signal.strsignal(number)})")
        self._fail(f"{self} stopped working: {reason}" if status is None else f"{self} exited with status {status}")

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        __tracebackhide__ = True
        self._doing = (arguments[0] if function is link.keep else function).__qualname__  # type: ignore[attr-defined]
        try:
            self._link.submit(function, *arguments)
        except link.Disconnected as error:
            self._lost(error)

    def result(self, extra_seconds: float = 0) -> Any:
        __tracebackhide__ = True
        try:
            return self._link.result(self.timeout + extra_seconds)
        except link.Disconnected as error:
            self._lost(error)
        except link.TimedOut:
            self.process.send_signal(link.STACK_SIGNAL)
            time.sleep(STACK_SECONDS)
        headline = f"{self} hangs: {self._doing} has not returned after {self.timeout + extra_seconds:g} s"
        self._fail("\n".join([headline, *self._native_frames()]))

    def _native_frames(self) -> list[str]:
        """The main thread's, up to the interpreter, whose own stack is in the output."""
        try:
            frames = backtrace.threads_of(self.process.pid)[0].frames if self._is_local else ()
        except backtrace.NoBacktrace as error:
            return [f"    no backtrace: {error}"]
        return [f"    {frame}" for frame in takewhile(lambda frame: "python" not in frame.library, frames)]

    def _lost(self, error: link.Disconnected) -> NoReturn:
        __tracebackhide__ = True
        if self.may_die:
            gone = f"{self} is dead, and its endpoints and buffers with it; bytes(buffer) keeps a copy beforehand"
            raise link.Disconnected(gone) from None
        self.report_end(error)

    def call(self, function: Callable[..., object], *arguments: object) -> Any:
        __tracebackhide__ = True
        self.submit(function, *arguments)
        return self.result()

    def make(self, function: Callable[..., object], *arguments: object) -> link.Handle:
        __tracebackhide__ = True
        return link.Handle(self.call(link.keep, function, *arguments))

    def kill(self) -> None:
        self.may_die = True
        self.process.send_signal(signal.SIGKILL)
        self.process.wait(ENDING_SECONDS)

    def close(self) -> None:
        self._link.close()
        self._output.close()
