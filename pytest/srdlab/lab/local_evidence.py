"""Evidence for endpoints that share a node. Their packets do not cross the card, so srd's statistics count them."""

from collections import Counter
from typing import TYPE_CHECKING

from srdlab.lab.evidence import Evidence, Packets
from srdlab.targets.testbed import Testbed
from srdlab.util.errors import Unavailable

if TYPE_CHECKING:
    from srdlab.lab.endpoint import Endpoint


def _by_type(stats: Counter[str], direction: str) -> Counter[str]:
    prefix = f"{direction}."
    return Counter({name.removeprefix(prefix): count for name, count in stats.items() if name.startswith(prefix)})


class LocalEvidence(Evidence):
    def __init__(self, testbed: Testbed) -> None:
        super().__init__(testbed)
        self._latest: dict[Endpoint, Counter[str]] = {}  # outlasts an endpoint that is closed or killed
        self._before: dict[Endpoint, Counter[str]] = {}
        self._total_before = Counter[str]()

    @property
    def sees_packets(self) -> bool:
        return True

    def sees_traffic(self, sender: "Endpoint", receiver: "Endpoint") -> bool:
        return True

    def sample(self, endpoint: "Endpoint") -> None:
        if endpoint.wishes.path != "rdm":
            raise Unavailable(f"needs two nodes: the {endpoint.wishes.path} path always crosses the card")
        if endpoint.is_open and endpoint.worker.alive:
            self._latest[endpoint] = Counter(endpoint.stats)

    def _total(self) -> Counter[str]:
        """A packet counts as soon as either side knows that it has arrived."""
        for endpoint in self._latest:
            self.sample(endpoint)
        stats = sum(self._latest.values(), Counter[str]())
        return _by_type(stats, "sent") | _by_type(stats, "received")

    def _since_reset(self, endpoint: "Endpoint") -> Counter[str]:
        self.sample(endpoint)
        return self._latest[endpoint] - self._before.get(endpoint, Counter())

    def reset(self) -> None:
        super().reset()
        self._total_before, self._before = self._total(), dict(self._latest)

    def packets(self, node: int | None = None) -> Counter[str]:
        return Packets(self._total() - self._total_before)

    def packets_of(self, endpoint: "Endpoint") -> Counter[str]:
        return Packets(_by_type(self._since_reset(endpoint), "sent"))

    def counters_of(self, endpoint: "Endpoint") -> dict[str, int]:
        """RMA goes through the card's loopback, so the node's counters still show it."""
        return super().counters_of(endpoint) | {"local_copies": self._since_reset(endpoint)["local.copies"]}

    def check_transport(self) -> None:
        """The card's loopback may carry the odd packet, such as one for a receiver that has long been paused."""
        __tracebackhide__ = True
        packets = self._total().total()
        if packets and not any(stats["local.sent"] + stats["local.received"] for stats in self._latest.values()):
            raise AssertionError(f"none of {packets} packets went by the local transport")
