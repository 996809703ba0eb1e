"""The topologies of whole EC2 instances: which card and accelerator sits behind which PCI switch, on which NUMA node.

    host bridge - root port - switch -+- port - card
                                      +- port - card ...
                                      +- port - accelerator ...

The bus numbers and ids are those of hwloc's dumps of the real instances, which NIXL publishes with its tests.
"""

from dataclasses import dataclass, field

from srdlab._control import lib
from srdlab.util import values

DOMAIN: int = lib.SRDLAB_PCI_DOMAIN
AMAZON, NVIDIA = 0x1D0F, 0x10DE
BRIDGE_ID = 0x0200
BRIDGE_CLASS, ETHERNET_CLASS, ACCELERATOR_CLASS = 0x0604, 0x0200, 0x0302
FIRST_ROOT_BUS = 0x44
NUMA_NODES = 2


@dataclass(frozen=True)
class Link:
    gigatransfers: int = 32
    width: int = 16

    @property
    def gigabytes(self) -> float:
        return self.gigatransfers * 128 / 130 * self.width / 8


@dataclass(frozen=True)
class Function:
    """A PCI function. A bridge has other functions behind it."""

    bus: int
    kind: int
    vendor: int
    device_id: int
    numa_node: int = 0
    link: Link = field(default_factory=Link)
    slot: int = 0
    behind: tuple["Function", ...] = ()

    @property
    def bus_name(self) -> str:
        return f"{DOMAIN:04x}:{self.bus:02x}"

    @property
    def address(self) -> str:
        return f"{self.bus_name}:{self.slot:02x}.0"

    @property
    def last_bus(self) -> int:
        return max((each.last_bus for each in self.behind), default=self.bus)


@dataclass(frozen=True)
class Instance:
    device: str
    switches: int
    buses_per_switch: int
    first_nic_bus: int
    nics_per_switch: int
    nic_link: Link
    accels_per_switch: int
    accel_id: int

    def _buses(self, switch: int) -> range:
        """The bus numbers of a switch's cards, and then of its accelerators."""
        first = self.first_nic_bus + switch * self.buses_per_switch
        return range(first, first + self.nics_per_switch + self.accels_per_switch)

    @property
    def nic_buses(self) -> list[int]:
        return [bus for switch in range(self.switches) for bus in self._buses(switch)[: self.nics_per_switch]]

    @property
    def accel_buses(self) -> list[int]:
        return [bus for switch in range(self.switches) for bus in self._buses(switch)[self.nics_per_switch :]]

    @property
    def options(self) -> dict[str, object]:
        return {"device": self.device, "nics": len(self.nic_buses), "accel": len(self.accel_buses)}

    def _root_port(self, switch: int, card_id: int) -> Function:
        root, numa_node = FIRST_ROOT_BUS + switch * self.buses_per_switch, switch * NUMA_NODES // self.switches

        def bridge(bus: int, *behind: Function, slot: int = 0, link: Link | None = None) -> Function:
            return Function(bus, BRIDGE_CLASS, AMAZON, BRIDGE_ID, numa_node, link or Link(), slot, behind)

        ends = [
            Function(bus, ETHERNET_CLASS, AMAZON, card_id, numa_node, self.nic_link)
            if bus in self.nic_buses
            else Function(bus, ACCELERATOR_CLASS, NVIDIA, self.accel_id, numa_node)
            for bus in self._buses(switch)
        ]
        ports = [bridge(root + 2, end, slot=slot, link=end.link) for slot, end in enumerate(ends)]
        return bridge(root, bridge(root + 1, *ports))

    def root_ports(self, card_id: int) -> list[Function]:
        return [self._root_port(switch, card_id) for switch in range(self.switches)]


INSTANCES = {
    "p5": Instance(
        device="p5",
        switches=8,
        buses_per_switch=0x11,
        first_nic_bus=0x4F,
        nics_per_switch=4,
        nic_link=Link(16, 8),
        accels_per_switch=1,
        accel_id=0x2330,
    ),
    "p5en": Instance(
        device="p5en",
        switches=4,
        buses_per_switch=0x19,
        first_nic_bus=0x55,
        nics_per_switch=4,
        nic_link=Link(32, 8),
        accels_per_switch=2,
        accel_id=0x2335,
    ),
}


def named(name: object) -> Instance:
    return values.choice("instance", values.fold(name).removesuffix(".48xlarge"), INSTANCES)
