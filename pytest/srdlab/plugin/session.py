"""The pytest plugin's work for one test: making its lab, ending it, and adding to the test's reports."""

import inspect
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest

from srdlab.lab import Lab
from srdlab.spec.faults import Fault
from srdlab.spec.warnings import MISUSES, RunWarning
from srdlab.targets.testbed import HostLost
from srdlab.util.errors import LabWarning, SrdlabError, Unavailable, UsageError

TRACE_SIZE = "16M"
MAX_NAME_LENGTH = 120


def _marked_lab(item: pytest.Item, given: Mapping[str, Any]) -> Lab:
    try:
        lab = Lab(**{"trace_size": TRACE_SIZE, **given})
        for marker in reversed(list(item.iter_markers("srdlab"))):
            if marker.args:
                raise UsageError(
                    f"the srdlab marker takes only named options, such as device='p5', and not {marker.args}"
                )
            lab.configure(**marker.kwargs)
        for marker in item.iter_markers("srdlab_needs"):
            lab.require(*marker.args)
    except UsageError as error:
        raise pytest.fail.Exception(f"a marker of {item.name}: {error}", pytrace=False) from None
    return lab


def check_needs(item: pytest.Item, given: Mapping[str, Any]) -> None:
    """For a test that has needs and no lab."""
    _marked_lab(item, given).check_needs()


def _cut_traceback(error: UsageError) -> None:
    """The mistake is in the test, so its report ends where it called srdlab."""
    entry = error.__traceback__
    last_outside = None
    while entry:
        module = entry.tb_frame.f_globals.get("__name__", "")
        if not re.match(r"(srdlab(?!\.scenarios)|contextlib)\b", module):
            last_outside = entry
        entry = entry.tb_next
    if last_outside:
        last_outside.tb_next = None


def react_to(item: pytest.Item, error: Exception) -> None:
    __tracebackhide__ = True
    if isinstance(error, Unavailable):
        raise pytest.skip.Exception(str(error), _use_item_location=True) from None
    if isinstance(error, UsageError):
        _cut_traceback(error)
    if isinstance(error, HostLost):
        item.session.shouldfail = f"srdlab: {error}"


@cache
def _version() -> str:
    return version("srdlab")


def _properties(lab: Lab) -> dict[str, object]:
    testbed = lab.testbed
    nodes = range(testbed.nodes)
    properties: dict[str, object] = {"version": _version(), "seed": lab.seed, "target": lab.target}
    properties["devices"] = ",".join(str(testbed.identity(node)["device"]) for node in nodes)
    by_node = {each.node: each.granted for each in lab.pool.endpoints}
    if by_node:
        properties["providers"] = ",".join(by_node[node].provider for node in sorted(by_node))
        properties["libfabric"] = ",".join("{}.{}".format(*by_node[node].version) for node in sorted(by_node))
    elif any(loaded := [testbed.identity(node)["libfabric"] for node in nodes]):
        properties["libfabric"] = ",".join(path or "" for path in loaded)
    return properties


class StrictFailure(pytest.fail.Exception):
    def __init__(self, warnings: Sequence[RunWarning]) -> None:
        kinds = sorted({each.kind for each in warnings})
        advice = f"This test is strict. To excuse that, mark it with srdlab(allow={kinds})."
        super().__init__("\n".join([*(each.text for each in warnings), advice]), pytrace=False)
        self.warnings = warnings


class LabTest:
    """A test that has asked for the lab."""

    def __init__(self, item: pytest.Item, given: Mapping[str, Any], traces: Path) -> None:
        self.item, self.lab, self._traces = item, _marked_lab(item, given), traces
        self._common_faults = {Fault(spec).spec for spec in given.get("common_faults", ())}
        self._warned: set[RunWarning] = set()
        self._body_passed = False
        # Whether the teardown of a fixture, or a finalizer of the test, may still use the endpoints.
        self._has_late_users = "request" in inspect.signature(getattr(item, "function", lambda: None)).parameters
        self._notes: list[str] = []  # for the next report, as are the next two
        self._properties: dict[str, object] = {}
        self._fired: dict[str, bool] = {}

    def note_fixture(self, function: Callable[..., object], arguments: Sequence[str]) -> None:
        """Called for each fixture that is set up after the lab, and so torn down before it."""
        if not function.__module__.startswith(("_pytest.", "srdlab.")):
            self._has_late_users |= inspect.isgeneratorfunction(function) or "request" in arguments

    def after_body(self) -> None:
        """Ends the lab's work now if it can, since pytest counts a later failure as an error of a passed test."""
        __tracebackhide__ = True
        self.lab.check_needs()
        if not self._has_late_users:
            self.lab.finish()
        self._warn()
        self._body_passed = True

    def tear_down(self) -> None:
        __tracebackhide__ = True
        with closing(self.lab):
            try:
                if self._body_passed and self._has_late_users:
                    self.lab.finish()
                    self._warn()
            except (Exception, StrictFailure) as error:
                self.examine(error)
                raise

    def _warn(self) -> None:
        """A fault that every test has need not fire in each, so the session judges those."""
        __tracebackhide__ = True
        new = [each for each in self.lab.warnings if each not in self._warned and each.fault not in self._common_faults]
        self._warned.update(new)
        if new and self.lab.strict:
            raise StrictFailure(new)
        for each in new:
            self.item.warn(LabWarning(each.text))

    def _keep_trace(self) -> Path | None:
        name = re.sub(r"[^\w.-]+", "-", self.item.name)[:MAX_NAME_LENGTH].rstrip("-")
        path = self._traces / f"{name}-{zlib.crc32(self.item.nodeid.encode()):08x}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.lab.testbed.records_trace:
            self.lab.write_trace(path := path.with_name(f"{path.name}.pcapng"))
        elif diagram := self.lab.evidence.ladder():
            (path := path.with_name(f"{path.name}.txt")).write_text(diagram + "\n")
        else:
            return None
        return path

    def _explain_failure(self) -> None:
        self._notes.append(f"to repeat this test's fault decisions: --srdlab-seed {self.lab.seed}")
        try:
            if trace := self._keep_trace():
                self._properties["trace"] = trace
                self._notes.append(f"its trace: {trace}")
        except (OSError, SrdlabError) as error:
            self._notes.append(f"its trace could not be kept: {error}")

    def examine(self, failure: BaseException | None) -> None:
        """Gathers what the next report needs, while the nodes are still up."""
        if self.lab.seed is None:
            return
        self._properties = _properties(self.lab)
        if failure:
            self._explain_failure()
        try:
            if failure:
                unseen = [each for each in self.lab.warnings if each not in self._warned]
                self._notes += [each.text for each in unseen if each.kind in MISUSES]
            if self._common_faults:
                self._fired = dict.fromkeys(self._common_faults, True)
                self._fired |= {each.fault: False for each in self.lab.warnings if each.fault in self._common_faults}
        except HostLost:
            pass  # the failure says so

    def annotate(self, report: pytest.TestReport) -> None:
        if self._notes:
            report.sections.append(("srdlab", "\n".join(self._notes)))
        added = {f"srdlab_{name}": str(value) for name, value in self._properties.items()}
        kept = [(name, value) for name, value in self.item.user_properties if name not in added]
        self.item.user_properties[:] = report.user_properties = [*kept, *added.items()]
        if self._fired:
            vars(report)["srdlab"] = {"fired": self._fired, "strict": self.lab.strict}
        self._notes, self._properties, self._fired = [], {}, {}
