"""The steps of a scenario at which a provider may lack a feature, or meet a bug, that the expected failures list."""

from collections.abc import Iterable, Iterator

import pytest

from srdlab.lab import Lab
from srdlab.lab.endpoint import Endpoint
from srdlab.scenarios import expectations
from srdlab.spec import expected
from srdlab.spec.expected import Rule
from srdlab.util.errors import unknown


def _holding(rules: Iterable[Rule], name: str, endpoint: Endpoint) -> Iterator[tuple[Rule, str]]:
    """Each rule of that name for the endpoint's provider and release, with a sentence that says so."""
    if name not in (names := [rule.name for shipped in expected.shipped() for rule in shipped]):
        raise unknown("bug or lack", name, names)
    granted = endpoint.granted
    for rule in rules:
        if rule.name == name and expected.matches(rule.provider, granted.provider) and rule.covers(granted.version):
            yield rule, "{} on libfabric {}.{} {}".format(granted.provider, *granted.version, rule.reason or name)


class Upstream:
    def __init__(self, item: pytest.Item, lab: Lab) -> None:
        """Asking for the lab is what gives a test its expectations."""
        self._expectations = item.stash[expectations.OF_ITEM]

    def lacks(self, feature: str, endpoint: Endpoint) -> None:
        __tracebackhide__ = True
        for _, sentence in _holding(self._expectations.rules.lacks, feature, endpoint):
            pytest.skip(sentence)

    def has_bug(self, bug: str, endpoint: Endpoint) -> None:
        """Call it just before the step that goes wrong, so that it excuses no earlier failure."""
        for rule, sentence in _holding(self._expectations.rules.failures, bug, endpoint):
            if not rule.tests:
                self._expectations.named.append(expectations.Expectation(rule, "", sentence))
