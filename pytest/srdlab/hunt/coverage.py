"""Which calls, packet types, fallbacks and device statuses a hunt has reached, and how much of it was checked."""

import errno
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import filter as matching
from typing import Self

from srdlab.hunt import thoroughness
from srdlab.hunt.enums import Kind, Phase
from srdlab.hunt.record import ETRUNC, Record
from srdlab.libfabric.terms import Flag
from srdlab.spec import protocol
from srdlab.util import values

# The packet types that show that a fallback was taken.
FALLBACK_PACKETS = {
    "read-nack": "READ_NACK",
    "emulated-write": "*_RTW",
    "emulated-read": "*_RTR",
    "peer-error": "PEER_ERROR",
}
FALLBACKS = (*FALLBACK_PACKETS, "resend-after-rnr", "queue-full", "truncation", "cancel", "error-entry")
# What a provider or its build may lack, so that the driver does without.
WORKLOADS = ("inject-call", "multi-recv", "peek", "shared-atomic", "accel", "own-rings")


def _packet_types(record: Record) -> set[str]:
    received = {name.removeprefix("received.") for name in record.stats if name.startswith("received.")}
    return received | record.packets.keys()


def _traffic(record: Record) -> Counter[str]:
    if not record.plan.one_node:
        return Counter()
    return Counter(
        runs=1,
        local_runs=int(record.stats["local.received"] > 0),
        local_packets=record.stats["local.received"],
        copies=record.stats["local.copies"],
        card_packets=record.packets.total(),
    )


def _fallbacks(record: Record) -> list[str]:
    errors = {event.error for event in record.events if event.kind == Kind.COMPLETED and event.phase < Phase.CANCELLING}
    seen = {name: matching(_packet_types(record), pattern) for name, pattern in FALLBACK_PACKETS.items()} | {
        "resend-after-rnr": record.statuses["rnr"] or record.stats["rnr_retries"],
        "queue-full": record.retries,
        "truncation": ETRUNC in errors,
        "cancel": errno.ECANCELED in errors,
        "error-entry": errors - {0, ETRUNC, errno.ECANCELED},
    }
    return [name for name in FALLBACKS if seen[name]]


def _workloads(record: Record) -> list[str]:
    starts = [(event.step, event.flags) for event in record.events if event.kind == Kind.STARTED and event.step]
    seen = {
        "inject-call": any(not step.completion and not flags & Flag.COMPLETION for step, flags in starts),
        "multi-recv": any(step.do == "recv" and step.of is not None for step in record.steps),
        "peek": any(step.is_peek for step, _ in starts),
        "shared-atomic": any(step.shared for step, _ in starts),
        "accel": any(flags & Flag.HMEM for _, flags in starts),
        "own-rings": any(driver.own_rings for driver in record.drivers),
    }
    return [name for name in WORKLOADS if seen[name]]


@dataclass
class Coverage:
    """How many runs reached each item."""

    packets: Counter[str] = field(default_factory=Counter)
    fallbacks: Counter[str] = field(default_factory=Counter)
    statuses: Counter[str] = field(default_factory=Counter)
    traffic: Counter[str] = field(default_factory=Counter)  # sums over the runs on one node
    workloads: Counter[str] = field(default_factory=Counter)
    operations: Counter[str] = field(default_factory=Counter)  # sums, by the classes of thoroughness.py

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(
            Counter(_packet_types(record)),
            Counter(_fallbacks(record)),
            Counter(list(record.statuses)),
            _traffic(record),
            Counter(_workloads(record)),
            thoroughness.operations(record),
        )

    def add(self, other: "Coverage") -> None:
        self.packets += other.packets
        self.fallbacks += other.fallbacks
        self.statuses += other.statuses
        self.traffic += other.traffic
        self.workloads += other.workloads
        self.operations += other.operations

    def _share_checked(self) -> str:
        checked, excused, broken_off, undefined = (self.operations[name] for name in thoroughness.CLASSES)
        total = checked + excused + broken_off
        share = checked * 1000 // max(total, 1) / 10
        return (
            f"fully checked: {share}% of {values.plural(total, 'operation')}. A disruption could have excused a loss "
            f"or disorder of the others: {excused} that succeeded, and {broken_off} that failed or were cut off. "
            f"{undefined} more were in plans with undefined use."
        )

    def _on_one_node(self) -> str:
        traffic, by_card = self.traffic, values.plural(self.traffic["card_packets"], "packet")
        if not traffic["local_runs"]:
            return (
                f"on one node: no local transport was tested; the card's loopback carried everything, {by_card}. "
                "Only srd has one that a hunt can schedule, and only towards srd; upstream's shm is turned off."
            )
        return (
            f"on one node: the local transport carried {values.plural(traffic['local_packets'], 'packet')} and made "
            f"{traffic['copies']} copies, in {traffic['local_runs']} of {values.plural(traffic['runs'], 'run')}; "
            f"the card's loopback carried {by_card}"
        )

    def __str__(self) -> str:
        lines = []
        for title, counts, names in (
            ("packet types", self.packets, [each.name for each in protocol.packet_types().values()]),
            ("fallbacks", self.fallbacks, FALLBACKS),
            ("device statuses", self.statuses, protocol.STATUSES.values()),
            ("workloads", self.workloads, WORKLOADS),
        ):
            reached = ", ".join(f"{name}={counts[name]}" for name in names if counts[name])
            lines.append(f"{title} reached, in so many runs: {reached or 'none'}")
            lines.append(f"  never: {', '.join(name for name in names if not counts[name]) or 'none'}")
        lines.append(self._share_checked())
        if self.traffic:
            lines.append(self._on_one_node())
        return "\n".join(textwrap.fill(line, 110, subsequent_indent="    ", break_on_hyphens=False) for line in lines)
