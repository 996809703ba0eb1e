"""What releases of libfabric's own efa provider lack, and what they get wrong. Other providers get no such excuse.

A lack skips the scenario. A bug makes it a strict xfail, so a release that fixes the bug fails here until the rule
says so. A bug that shows only on some runs cannot be held to that, and counts as a lack. The rules come from runs of
2.1 and 2.6.
"""

from dataclasses import dataclass

import pytest

from srdlab.lab import Lab
from srdlab.lab.endpoint import Endpoint

# The wait for a bug that is a hang. Without the bug, the scenario takes a hundredth of this time.
BUG_PATIENCE_SECONDS = 2
Version = tuple[int, int]


@dataclass(frozen=True)
class Rule:
    reason: str
    since: Version = (0, 0)
    through: Version = (2, 6)  # the newest release that has been tried

    def covers(self, endpoint: Endpoint) -> bool:
        return endpoint.granted.provider == "efa" and self.since <= endpoint.granted.version <= self.through

    def explained(self, endpoint: Endpoint) -> str:
        return "efa on libfabric {}.{} {}".format(*endpoint.granted.version, self.reason)


LACKS = {
    "zero-copy": Rule("has no zero-copy receive on the rdm path; 2.6 removed it", since=(2, 6), through=(99, 0)),
    "shm-truncation": Rule("gives shm a receive buffer that is too short, on which that may crash"),
    "small-addresses": Rule("spends more than 128 bytes on each address"),
    "lnx": Rule("imports no receive queue, so lnx cannot link it"),
    "dmabuf-fallback": Rule("leaves the choice of a dmabuf to the application"),
    "key-check": Rule(
        "follows an uninitialised pointer when an emulated request has a bad key, and crashes on some runs"
    ),
    "unregistered-mr": Rule(
        "fails fi_mr_reg when the card has no registration left, so a write never meets such a target", through=(99, 0)
    ),
}
BUGS = {
    "discard": Rule("never tells the sender of a long message that it was discarded, so the send never completes"),
    "truncated-read": Rule("never completes the send of a message that is read into too small a buffer"),
    "error-per-packet": Rule("reports a failed send once for each of its packets, from freed state", through=(2, 1)),
    "stale-context": Rule("leaves an earlier operation's context in the completion of a peer's emulated write"),
    "no-back-off": Rule("forgets that a packet was refused when it sends it again, so it never backs off"),
    "unflushed-batch": Rule("keeps FI_MORE receives back after -FI_EAGAIN, when nothing can be posted to flush them"),
}


class Upstream:
    def __init__(self, item: pytest.Item, lab: Lab) -> None:
        self._item, self._lab = item, lab

    def lacks(self, feature: str, endpoint: Endpoint) -> None:
        __tracebackhide__ = True
        if LACKS[feature].covers(endpoint):
            pytest.skip(LACKS[feature].explained(endpoint))

    def has_bug(self, bug: str, endpoint: Endpoint) -> None:
        """Call it just before the step that goes wrong, so that it excuses no earlier failure."""
        if BUGS[bug].covers(endpoint):
            self._item.add_marker(pytest.mark.xfail(reason=BUGS[bug].explained(endpoint), strict=True))
            self._lab.pool.timeout = BUG_PATIENCE_SECONDS
