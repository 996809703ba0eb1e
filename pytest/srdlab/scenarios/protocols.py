"""The message protocols of EFA RDM version 4: the sizes at which each is chosen, and what it leaves on the wire."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import pytest

from srdlab.lab import Lab
from srdlab.lab.buffer import Buffer
from srdlab.lab.endpoint import Endpoint
from srdlab.libfabric.terms import Flag

K, M = 1 << 10, 1 << 20
MAX_MEDIUM, MIN_READ, RUNT = 64 * K, M, 96 * K
BASE_HEADER, CONNID_HEADER, TAG_SIZE, DC_SIZE = 8, 4, 8, 8
MARKER_TAG = 1 << 40
MARKER = Counter({"EAGER_TAGRTM": 1})


@dataclass(frozen=True)
class Protocol:
    name: str
    typical_size: int
    reads: bool = False
    within_node: bool = True  # where it is not, srd uses long read, with one copy by the CPU
    tunables: Mapping[str, int] = field(default_factory=dict)

    def param(self) -> object:
        needs = ["rdma-read"] * self.reads + ["two-nodes"] * (not self.within_node)
        return pytest.param(self, id=self.name.lower(), marks=[pytest.mark.srdlab_needs(*needs)])

    def edge_sizes(self, lab: Lab, tag: int | None, flags: Flag) -> tuple[int, int]:
        """Its smallest and largest message. The read protocols have no largest."""
        headers = BASE_HEADER + CONNID_HEADER + TAG_SIZE * (tag is not None)
        max_eager = lab.card().mtu - headers - DC_SIZE * (Flag.DELIVERY_COMPLETE in flags)
        return {
            "EAGER": (0, max_eager),
            "MEDIUM": (max_eager + 1, MAX_MEDIUM),
            "LONGCTS": (MAX_MEDIUM + 1, MIN_READ - 1),
        }.get(self.name, (MAX_MEDIUM + 1 if lab.one_node else MIN_READ, 5 * M + 1))

    def message(self, sender: Endpoint, size: int | None = None) -> Buffer:
        """Random bytes that can go by this protocol.

        efa has only registered memory read, unless it has an MR cache, and its sanitized builds have none.
        """
        register = True if self.reads and sender.granted.provider == "efa" else None
        return sender.buffer(self.typical_size if size is None else size, fill="random", register=register)

    def request(self, tag: int | None = None, flags: Flag = Flag.NONE) -> str:
        """The type of its first packet. The end of a read says that the data is delivered, so it has no DC form."""
        prefix = "DC_" if Flag.DELIVERY_COMPLETE in flags and not self.reads else ""
        return f"{prefix}{self.name}_{'MSG' if tag is None else 'TAG'}RTM"

    def check(
        self,
        lab: Lab,
        receiver: Endpoint,
        size: int,
        tag: int | None = None,
        flags: Flag = Flag.NONE,
        besides: Counter[str] | None = None,
    ) -> None:
        """Asserts that one message of this size went by this protocol, and that nothing else was sent."""
        packets, request = lab.packets - (besides or Counter()), self.request(tag, flags)
        once = {request} if self.name in ("EAGER", "LONGCTS", "LONGREAD") else set()
        once |= {"EOR"} if self.reads else {"RECEIPT"} if Flag.DELIVERY_COMPLETE in flags else set()
        assert set(packets) == once | {request} | ({"CTS", "CTSDATA"} if self is LONG_CTS else set())
        assert {name: packets[name] for name in once} == dict.fromkeys(once, 1)

        by_packets = {LONG_READ.name: 0, RUNTING_READ.name: RUNT}.get(self.name, size)
        assert (packets[request] + packets["CTSDATA"]) * lab.card().mtu > by_packets
        if lab.one_node:
            assert (receiver.counters["local_copies"], receiver.counters["rdma_read_bytes"]) == (self.reads, 0)
        else:
            assert receiver.counters["rdma_read_bytes"] == size - by_packets


EAGER = Protocol("EAGER", 100)
MEDIUM = Protocol("MEDIUM", 30 * K)
LONG_CTS = Protocol("LONGCTS", 700 * K, within_node=False)
LONG_READ = Protocol("LONGREAD", 2 * M, reads=True)
RUNTING_READ = Protocol("RUNTREAD", 2 * M, reads=True, within_node=False, tunables={"RUNT_SIZE": RUNT})
ALL = (EAGER, MEDIUM, LONG_CTS, LONG_READ, RUNTING_READ)

each_protocol = pytest.mark.parametrize("protocol", [protocol.param() for protocol in ALL])
tagged_or_not = pytest.mark.parametrize("tag", [None, 0xC0FFEE], ids=["untagged", "tagged"])
expected_or_not = pytest.mark.parametrize("expected", [True, False], ids=["expected", "unexpected"])
either_completion = pytest.mark.parametrize("flags", [Flag.NONE, Flag.DELIVERY_COMPLETE], ids=["transmit", "delivery"])


def let_arrive(lab: Lab, sender: Endpoint, receiver: Endpoint) -> Counter[str]:
    """Waits until the receiver's provider has seen every earlier send. Returns the marker packet that shows it."""
    received = receiver.recv(receiver.buffer(1), tag=MARKER_TAG)
    lab.wait(received, sender.send(receiver, sender.buffer(1), tag=MARKER_TAG))
    return MARKER


def skip_without_mr_cache(lab: Lab, sender: Endpoint) -> None:
    """Call this after a long message from an unregistered buffer."""
    if sender.granted.provider == "efa" and not lab.packets[LONG_READ.request()]:
        pytest.skip("needs an MR cache, without which efa never registers a message for reading")
