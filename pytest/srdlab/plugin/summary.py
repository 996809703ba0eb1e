"""What only the whole session can tell. Under pytest-xdist, this is in the controller, and has only the reports."""

from pathlib import Path

import pytest

from srdlab.spec import expected
from srdlab.util.errors import SrdlabError
from srdlab.util.values import plural


class Summary:
    """A pytest plugin. LabTest puts the facts into the reports."""

    def __init__(self, to_update: Path | None) -> None:
        self._to_update = to_update
        self._fired: dict[str, bool] = {}  # of the faults that every test has
        self._strict = False
        self._passed: set[tuple[int, str]] = set()  # expected failures, as expected.update() takes them
        self._failed: set[tuple[int, str]] = set()
        self._new: set[expected.NewFailure] = set()
        self._lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        facts = vars(report).get("srdlab", {})
        self._fired |= {spec: fired or self._fired.get(spec, False) for spec, fired in facts.get("fired", {}).items()}
        self._strict |= facts.get("strict", False)
        self._passed.update(map(tuple, facts.get("passed", ())))
        self._failed.update(map(tuple, facts.get("failed", ())))
        self._new.update(map(expected.NewFailure._make, facts.get("new", ())))

    def _update(self, path: Path) -> None:
        fixed = self._passed - self._failed
        if fixed or self._new or not path.exists():
            expected.update(path, fixed, self._new)
        self._lines.append(f"{path}: {plural(len(self._new), 'failure')} added, and {len(fixed)} taken out")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            return
        for spec in (spec for spec, fired in self._fired.items() if not fired):
            self._lines.append(f"{'error' if self._strict else 'warning'}: fault '{spec}' never fired, in any test")
            if self._strict:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
        try:
            if self._to_update and not session.config.option.collectonly:
                self._update(self._to_update)
        except SrdlabError as error:
            self._lines.append(str(error))
            session.exitstatus = pytest.ExitCode.INTERNAL_ERROR

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for line in self._lines:
            terminalreporter.line(f"srdlab: {line}", yellow=True)
