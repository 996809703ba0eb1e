"""Which rules of a file of expected failures hold for one test, and whether they explain its failure."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import pytest

from srdlab.lab import Lab
from srdlab.scenarios import groups
from srdlab.spec.expected import Rule, Rules, matches

# What differs from run to run in a message, and what a symptom has in its place.
VARYING = {
    r"^after [\d.]+ s, | \(\d+ times; this was the first\)": "",
    r"\b(pid|QP|request|after) [\d.]+": r"\1 *",
    r"0x[0-9a-f]+|\d{5,}": "*",
}


class Expectation(NamedTuple):
    rule: Rule
    entry: str  # the one of the rule's tests that names this test; empty if the test named the rule
    explanation: str


def symptom_in(message: str) -> str:
    headline = message.strip().partition("\n")[0]
    for varying, replacement in VARYING.items():
        headline = re.sub(varying, replacement, headline)
    return headline


def symptom_of(failure: BaseException) -> str:
    """An assert statement's own text, since the values in its message vary; otherwise the message's first line."""
    if not isinstance(failure, AssertionError | pytest.fail.Exception):
        return symptom_in(f"{type(failure).__name__}: {failure}")
    last = pytest.ExceptionInfo.from_exception(failure).traceback[-1]
    statement = " ".join(str(last.statement).split()) if last.frame.code.fullsource else ""
    return statement if statement.startswith("assert ") else symptom_in(str(failure)) or type(failure).__name__


class Expectations:
    def __init__(self, item: pytest.Item, lab: Lab, rules: Rules, is_own_file: bool) -> None:
        """The shipped file's lists of tests are for the scenarios alone."""
        self.rules, self._lab = rules, lab
        self.named: list[Expectation] = []  # by the steps that the test has come to
        is_scenario = item.path.parent == groups.FOLDER
        self.test = groups.case_name(item.name) if is_scenario else item.nodeid
        self._listed = [
            (rule, entry)
            for rule in (rules.failures if is_scenario or is_own_file else ())
            for entry in rule.tests
            if matches(entry, self.test) or entry == self.test.partition("[")[0]
        ]

    @property
    def _by_node(self) -> list[str]:
        return [self._lab.provider(node) for node in range(self._lab.testbed.nodes)]

    @property
    def providers(self) -> str:
        """As --provider takes them."""
        return ",".join(self._by_node if len(set(self._by_node)) > 1 else self._by_node[:1])

    def _covers(self, rule: Rule) -> bool:
        if not any(matches(rule.provider, each) for each in (self.providers, ",".join(self._by_node))):
            return False
        releases = map(self._lab.pool.libfabric_release, range(self._lab.testbed.nodes))
        return not rule.names_releases or all(map(rule.covers, releases))

    def __iter__(self) -> Iterator[Expectation]:
        yield from self.named
        for rule, entry in self._listed:
            if self._covers(rule):
                yield Expectation(rule, entry, f"{rule.name or self.providers}: {rule.reason or rule.symptom}")

    def explaining(self, symptom: str) -> Expectation | None:
        return next((each for each in self if matches(each.rule.symptom, symptom)), None)


OF_ITEM = pytest.StashKey[Expectations]()
