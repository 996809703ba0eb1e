"""What a testbed has counted since the last reset, and the end of its ladder diagram."""

from collections import Counter
from typing import TYPE_CHECKING

from srdlab.control.tap import Post
from srdlab.control.trace import ladder
from srdlab.spec import protocol
from srdlab.targets.testbed import Testbed
from srdlab.util.errors import unknown

if TYPE_CHECKING:
    from srdlab.lab.endpoint import Endpoint

LADDER_ROWS = 20


class Packets(Counter[str]):
    """Counts by type. A misspelt type is an error, or a check that it never came could not fail."""

    def __missing__(self, name: str) -> int:
        names = [each.name for each in protocol.packet_types().values()]
        if name not in names:
            raise unknown("packet type", str(name), names)
        return 0


class Evidence:
    def __init__(self, testbed: Testbed) -> None:
        self._testbed, self._controls = testbed, testbed.controls
        self._counters_before: dict[int, list[dict[str, int]]] = {}
        self._packets_before: dict[int, Counter[str]] = {}
        self._posts_before: dict[int, int] = {}

    @property
    def sees_packets(self) -> bool:
        return self._testbed.sees_packets

    def sees_traffic(self, sender: "Endpoint", receiver: "Endpoint") -> bool:
        return sender.node != receiver.node

    def sample(self, endpoint: "Endpoint") -> None:
        """Called when an endpoint has opened, and before it ends. A card's counts need neither."""

    def check_transport(self) -> None:
        """Fails a test whose traffic has gone another way than this evidence counts."""

    def reset(self) -> None:
        for node in range(self._testbed.nodes):
            self._counters_before[node] = self._testbed.counters_by_card(node)
            if self._testbed.sees_packets:
                self._packets_before[node] = self._controls.packets(node)
            if self._testbed.tapped:
                self._posts_before[node] = self._testbed.posts(node, -1)[1]

    def counters(self, node: int, nic: int | None = None) -> dict[str, int]:
        now = self._controls.counters(node, nic)
        before = [card for each, card in enumerate(self._counters_before.get(node, ())) if nic in (None, each)]
        return {name: value - sum(card.get(name, 0) for card in before) for name, value in now.items()}

    def packets(self, node: int | None = None) -> Counter[str]:
        before = (counts for sender, counts in self._packets_before.items() if node in (None, sender))
        return Packets(self._controls.packets(node) - sum(before, Counter()))

    def counters_of(self, endpoint: "Endpoint") -> dict[str, int]:
        return self.counters(endpoint.node, endpoint.wishes.nic)

    def packets_of(self, endpoint: "Endpoint") -> Counter[str]:
        return self.packets(endpoint.node)

    def posts(self, node: int) -> list[Post]:
        return self._testbed.posts(node, self._posts_before.get(node, 0))[0]

    def ladder(self, last_rows: int = 0) -> str:
        events = self._testbed.events()
        rows = ladder.rows(events, ladder.Filter(commands=False))[-last_rows:]
        return ladder.as_text(rows, events[0].time_ns) if rows else ""

    def end_of_ladder(self) -> str:
        diagram = self.ladder(LADDER_ROWS)
        return diagram and f"End of the ladder diagram:\n{diagram}"
