"""What only the whole session can tell. Under pytest-xdist, this is in the controller, and has only the reports."""

import pytest


class Summary:
    """A pytest plugin."""

    def __init__(self) -> None:
        self._fired: dict[str, bool] = {}
        self._strict = False
        self._lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if facts := vars(report).get("srdlab"):
            self._fired |= {spec: fired or self._fired.get(spec, False) for spec, fired in facts["fired"].items()}
            self._strict |= facts["strict"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for spec in (spec for spec, fired in self._fired.items() if not fired):
            self._lines.append(f"{'error' if self._strict else 'warning'}: fault '{spec}' never fired, in any test")
            if self._strict and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for line in self._lines:
            terminalreporter.line(f"srdlab: {line}", yellow=True)
