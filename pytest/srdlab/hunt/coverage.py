"""Which packet types, fallbacks and device statuses a hunt has reached."""

import errno
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import filter as matching
from typing import Self

from srdlab.hunt.enums import Kind, Phase
from srdlab.hunt.record import ETRUNC, Record
from srdlab.spec import protocol

# The packet types that show that a fallback was taken.
FALLBACK_PACKETS = {
    "read-nack": "READ_NACK",
    "emulated-write": "*_RTW",
    "emulated-read": "*_RTR",
    "peer-error": "PEER_ERROR",
}
FALLBACKS = (*FALLBACK_PACKETS, "resend-after-rnr", "queue-full", "truncation", "cancel", "error-entry")


def _fallbacks(record: Record) -> list[str]:
    errors = {event.error for event in record.events if event.kind == Kind.COMPLETED and event.phase < Phase.CANCELLING}
    seen = {name: matching(record.packets, pattern) for name, pattern in FALLBACK_PACKETS.items()} | {
        "resend-after-rnr": record.statuses["rnr"],
        "queue-full": record.retries,
        "truncation": ETRUNC in errors,
        "cancel": errno.ECANCELED in errors,
        "error-entry": errors - {0, ETRUNC, errno.ECANCELED},
    }
    return [name for name in FALLBACKS if seen[name]]


@dataclass
class Coverage:
    """How many runs reached each item."""

    packets: Counter[str] = field(default_factory=Counter)
    fallbacks: Counter[str] = field(default_factory=Counter)
    statuses: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(Counter(list(record.packets)), Counter(_fallbacks(record)), Counter(list(record.statuses)))

    def add(self, other: "Coverage") -> None:
        self.packets += other.packets
        self.fallbacks += other.fallbacks
        self.statuses += other.statuses

    def __str__(self) -> str:
        lines = []
        for title, counts, names in (
            ("packet types", self.packets, [each.name for each in protocol.packet_types().values()]),
            ("fallbacks", self.fallbacks, FALLBACKS),
            ("device statuses", self.statuses, protocol.STATUSES.values()),
        ):
            reached = ", ".join(f"{name}={counts[name]}" for name in names if counts[name])
            lines.append(f"{title} reached, in so many runs: {reached or 'none'}")
            lines.append(f"  never: {', '.join(name for name in names if not counts[name]) or 'none'}")
        return "\n".join(textwrap.fill(line, 110, subsequent_indent="    ", break_on_hyphens=False) for line in lines)
