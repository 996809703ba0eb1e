"""The pytest plugin's work for one test: making its lab, ending it, and adding to the test's reports."""

import inspect
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest

from srdlab.lab import Lab
from srdlab.scenarios import expectations
from srdlab.spec import expected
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
        if not re.match(r"(srdlab(?!\.scenarios)|contextlib|functools)\b", module):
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


@cache
def _rules(path: Path | None) -> expected.Rules:
    """A file that is still to be written starts as the shipped one."""
    return expected.load(path) if path and path.exists() else expected.shipped()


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


class StrictFailure(pytest.fail.Exception):  # type: ignore[name-defined, misc]
    def __init__(self, warnings: Sequence[RunWarning]) -> None:
        kinds = sorted({each.kind for each in warnings})
        advice = f"This test is strict. To excuse that, mark it with srdlab(allow={kinds})."
        super().__init__("\n".join([*(each.text for each in warnings), advice]), pytrace=False)
        self.warnings = warnings


@dataclass
class _Addition:
    """What a test's next report gets."""

    notes: list[str] = field(default_factory=list)
    properties: dict[str, object] = field(default_factory=dict)
    facts: dict[str, object] = field(default_factory=dict)  # for the Summary, in types that pytest-xdist can carry
    xfail: str | None = None
    excused: BaseException | None = None


class LabTest:
    """A test that has asked for the lab."""

    def __init__(self, item: pytest.Item, given: Mapping[str, Any], traces: Path, expected_file: Path | None) -> None:
        self.item, self.lab, self._traces = item, _marked_lab(item, given), traces
        self._expectations = expectations.Expectations(item, self.lab, _rules(expected_file), bool(expected_file))
        item.stash[expectations.OF_ITEM] = self._expectations
        self.lab.expects_hang = lambda headline: bool(self._expectations.explaining(expectations.symptom_in(headline)))
        self._common_faults = {Fault(spec).spec for spec in given.get("common_faults", ())}
        self._warned: set[RunWarning] = set()
        self._body_passed = False
        # Whether the teardown of a fixture, or a finalizer of the test, may still use the endpoints.
        self._has_late_users = "request" in inspect.signature(getattr(item, "function", lambda: None)).parameters
        self._next = _Addition()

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
        del self.item.stash[expectations.OF_ITEM]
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
        self._next.notes.append(f"to repeat this test's fault decisions: --srdlab-seed {self.lab.seed}")
        try:
            if trace := self._keep_trace():
                self._next.properties["trace"] = trace
                self._next.notes.append(f"its trace: {trace}")
        except (OSError, SrdlabError) as error:
            self._next.notes.append(f"its trace could not be kept: {error}")

    def _judge_failure(self, failure: BaseException) -> None:
        """In a strict test, each misuse must be expected too, or it could hide behind another failure."""
        misuses = [each.text for each in self.lab.warnings if each.kind in MISUSES and each not in self._warned]
        self._next.notes += misuses
        if isinstance(failure, StrictFailure):
            symptoms = [expectations.symptom_in(each.text) for each in failure.warnings]
        else:
            symptoms = [expectations.symptom_of(failure), *map(expectations.symptom_in, misuses * self.lab.strict)]
        held = self._expectations
        self._next.facts["failed"] = [(each.rule.index, each.entry) for each in held]
        causes = [cause for symptom in symptoms if (cause := held.explaining(symptom))]
        if len(causes) == len(symptoms):
            self._next.xfail, self._next.excused = causes[0].explanation, failure
        elif not isinstance(failure, UsageError):
            new = [symptom for symptom in symptoms if not held.explaining(symptom)]
            self._next.facts["new"] = [(held.providers, symptom, held.test) for symptom in new]
            for each in (each for each in held if not each.rule.flaky and each not in causes):
                self._next.notes.append(f"the expected failure is '{each.rule.symptom}', and this is '{new[0]}'")

    def _judge_pass(self) -> None:
        if fixed := [each for each in self._expectations if not each.rule.flaky]:
            self._next.facts["passed"] = [(each.rule.index, each.entry) for each in fixed]
            self._next.xfail = f"this build no longer fails with '{fixed[0].rule.symptom}'"

    def examine(self, failure: BaseException | None = None, passed: bool = False) -> None:
        """Gathers what the next report needs, while the nodes are still up."""
        if self.lab.seed is None:
            return
        self._next.properties = _properties(self.lab)
        with suppress(HostLost):  # the failure says so
            if failure:
                self._judge_failure(failure)
            elif passed:
                self._judge_pass()
            if self._common_faults:
                unfired = {each.fault for each in self.lab.warnings}
                fired = {spec: spec not in unfired for spec in self._common_faults}
                self._next.facts |= {"fired": fired, "strict": self.lab.strict}
        if failure and not self._next.excused:
            self._explain_failure()

    def annotate(self, report: pytest.TestReport, failure: BaseException | None) -> None:
        addition, self._next = self._next, _Addition()
        if addition.xfail and failure is addition.excused:
            report.outcome, report.wasxfail = "skipped" if failure else "passed", addition.xfail
        if addition.notes:
            report.sections.append(("srdlab", "\n".join(addition.notes)))
        added = {f"srdlab_{name}": str(value) for name, value in addition.properties.items()}
        kept = [(name, value) for name, value in self.item.user_properties if name not in added]
        self.item.user_properties[:] = report.user_properties = [*kept, *added.items()]
        if addition.facts:
            vars(report)["srdlab"] = addition.facts
