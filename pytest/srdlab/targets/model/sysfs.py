"""Lays out a node's part of /sys and /dev. The preloaded library sends programs here, and fills in the counters.

A whole instance has thousands of files, so nodes with the same profile share the first one's. For each of the few files
in which they differ, a later node has an override in its own folder, which the preloaded library opens instead.
"""

import ipaddress
import os
import struct
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from srdlab.control.fabric import CardInfo, counter_paths
from srdlab.spec.instances import AMAZON, DOMAIN, ETHERNET_CLASS, Function, Instance
from srdlab.spec.profile import Profile
from srdlab.targets.model import hwloc, numa

MEMORY_AND_BUS_MASTER, BRIDGE_HEADER = 0x0006, 1
UVERBS_MAJOR, UVERBS_FIRST_MINOR = 231, 192
DRIVER_VERSION, PEERMEM_VERSION = "3.1.0g", "1.1.1"
COUNTER_LIFESPAN_MS = 10
CPUS, NODES, DMI = "sys/devices/system/cpu", "sys/devices/system/node", "sys/devices/virtual/dmi/id"
# The driver reports a link as the fastest of these InfiniBand links that it reaches, by Gb/s.
LINKS = {
    1600: "8X XDR",
    800: "8X NDR",
    400: "8X HDR",
    200: "4X HDR",
    120: "12X FDR10",
    100: "4X EDR",
    60: "12X DDR",
    50: "1X HDR",
    40: "4X FDR10",
    30: "12X SDR",
    25: "1X EDR",
}


class _Tree:
    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._made: set[str] = set()

    def _prepare(self, path: str) -> str:
        full = f"{self._root}/{path}"
        if (folder := os.path.dirname(full)) not in self._made:
            os.makedirs(folder, exist_ok=True)
            self._made.add(folder)
        return full

    def files(self, folder: str, contents: dict[str, object]) -> None:
        for name, content in contents.items():
            with open(self._prepare(f"{folder}/{name}".lstrip("/")), "wb", buffering=0) as file:
                file.write(content if isinstance(content, bytes) else f"{content}\n".encode())

    def link(self, path: str, target: str) -> None:
        """A relative link, as in the real sysfs, unless the target is absolute."""
        relative = target if target.startswith("/") else os.path.relpath(f"/{target}", f"/{os.path.dirname(path)}")
        os.symlink(relative, self._prepare(path))


def _in_groups(digits: str) -> str:
    return ":".join(digits[start : start + 4] for start in range(0, len(digits), 4))


def _rate(link_gbps: int) -> str:
    gbps = max((each for each in LINKS if each <= link_gbps), default=min(LINKS))
    return f"{gbps} Gb/sec ({LINKS[gbps]})"


@cache
def _host_pci_devices() -> dict[str, str]:
    folder = "/sys/bus/pci/devices"
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return {name: os.path.realpath(f"{folder}/{name}") for name in names}


def _config_space(function: Function) -> bytes:
    space = bytearray(256)
    struct.pack_into("<HHHxxxxH", space, 0, function.vendor, function.device_id, MEMORY_AND_BUS_MASTER, function.kind)
    if function.behind:
        space[0x0E] = BRIDGE_HEADER
        space[0x18:0x1B] = function.bus, function.behind[0].bus, function.last_bus
    else:
        struct.pack_into("<HH", space, 0x2C, function.vendor, function.device_id)
    return bytes(space)


def _pci_bus(tree: _Tree, bridge: str, functions: Sequence[Function], cpus: list[list[int]]) -> dict[int, str]:
    """Lays out a bus and all behind it. Returns the folder of each function that is no bridge, by its bus."""
    name = functions[0].bus_name
    folders: dict[int, str] = {}
    tree.link(f"{bridge}/pci_bus/{name}/device", bridge)
    tree.link(f"sys/class/pci_bus/{name}", f"{bridge}/pci_bus/{name}")
    for function in functions:
        folder = f"{bridge}/{function.address}"
        _pci_function(tree, folder, function, cpus[function.numa_node])
        folders |= _pci_bus(tree, folder, function.behind, cpus) if function.behind else {function.bus: folder}
    return folders


def _pci_function(tree: _Tree, folder: str, function: Function, cpus: list[int]) -> None:
    vendor, device_id, kind, link = function.vendor, function.device_id, function.kind, function.link
    ids = f"v{vendor:08X}d{device_id:08X}sv{vendor:08X}sd{device_id:08X}"
    driver = "DRIVER=efa\n" if kind == ETHERNET_CLASS else ""
    tree.files(
        folder,
        {
            "vendor": f"{vendor:#06x}",
            "device": f"{device_id:#06x}",
            "subsystem_vendor": f"{vendor:#06x}",
            "subsystem_device": f"{device_id:#06x}",
            "class": f"{kind << 8:#08x}",
            "revision": "0x00",
            "irq": 0,
            "resource": "\n".join([" ".join([f"{0:#018x}"] * 3)] * 7),
            "config": _config_space(function),
            "modalias": f"pci:{ids}bc{kind >> 8:02X}sc{kind & 0xFF:02X}i00",
            "uevent": f"{driver}PCI_ID={vendor:04X}:{device_id:04X}\nPCI_SLOT_NAME={function.address}",
            "numa_node": function.numa_node,
            "local_cpus": numa.as_mask(cpus),
            "local_cpulist": numa.as_list(cpus),
            **dict.fromkeys(("max_link_speed", "current_link_speed"), f"{link.gigatransfers}.0 GT/s PCIe"),
            **dict.fromkeys(("max_link_width", "current_link_width"), link.width),
        },
    )
    tree.link(f"sys/bus/pci/devices/{function.address}", folder)
    tree.link(f"{folder}/subsystem", "sys/bus/pci")


def _bind_driver(tree: _Tree, pci: str, accel: bool) -> None:
    tree.files(pci, {"p2p": "NVIDIA peermem" if accel else ""})
    tree.link(f"sys/bus/pci/drivers/efa/{os.path.basename(pci)}", pci)
    tree.link(f"{pci}/driver", "sys/bus/pci/drivers/efa")


def _rdma_device(tree: _Tree, pci: str, nic: int, card: CardInfo, profile: Profile) -> str:
    """Returns the device's folder."""
    device, uverbs = f"{pci}/infiniband/{card.name}", f"{pci}/infiniband_verbs/uverbs{nic}"
    tree.files(
        device,
        {
            "node_type": "7: unspecified",
            "sys_image_guid": _in_groups("0" * 16),
            "node_desc": "",
            "fw_ver": "",
            "hw_counters/lifespan": COUNTER_LIFESPAN_MS,
            **dict.fromkeys(counter_paths(), 0),
        },
    )
    tree.files(
        f"{device}/ports/1",
        {
            "state": "4: ACTIVE",
            "phys_state": "5: LinkUp",
            "link_layer": "Unknown",
            "rate": _rate(profile.values["link_gbps"]),
            "lid": "0x0",
            "lid_mask_count": 1,
            "pkeys/0": "0xffff",
            "hw_counters/lifespan": COUNTER_LIFESPAN_MS,
        },
    )
    tree.files(uverbs, {"ibdev": card.name, "abi_version": 1, "dev": f"{UVERBS_MAJOR}:{UVERBS_FIRST_MINOR + nic}"})
    tree.files("dev/infiniband", {f"uverbs{nic}": b""})
    for folder in (device, uverbs):
        tree.link(f"{folder}/device", pci)
    tree.link(f"sys/class/infiniband/{card.name}", device)
    tree.link(f"sys/class/infiniband_verbs/uverbs{nic}", uverbs)
    return device


def _identity(devices: Sequence[str], cards: Sequence[CardInfo]) -> dict[str, object]:
    """The files in which nodes of one profile differ. sim/preload/paths.c lists their names."""
    # libfabric takes peers with one instance id to be on one host.
    files: dict[str, object] = {f"{DMI}/board_asset_tag": "i-0" + ipaddress.IPv6Address(cards[0].gid).packed[8:].hex()}
    for device, card in zip(devices, cards, strict=True):
        files[f"{device}/node_guid"] = _in_groups(f"{card.guid:016x}")
        files[f"{device}/ports/1/gids/0"] = ipaddress.IPv6Address(card.gid).exploded
    return files


def _link_hosts(tree: _Tree, folder: str, is_wanted: Callable[[str], object]) -> None:
    """Fills a folder that stands in for the host's with links to the host's entries."""
    for name in filter(is_wanted, os.listdir(f"/{folder}") if os.path.isdir(f"/{folder}") else []):
        tree.link(f"{folder}/{name}", f"/{folder}/{name}")


def _cpu(tree: _Tree, cpu: int, node: int, package: list[int]) -> None:
    """Each CPU is a core, and each NUMA node a package."""
    folder = f"{CPUS}/cpu{cpu}"
    topology: dict[str, object] = {"physical_package_id": node, "core_id": cpu}
    for name, cpus in (
        ("thread_siblings", [cpu]),
        ("core_cpus", [cpu]),
        ("core_siblings", package),
        ("package_cpus", package),
    ):
        topology |= {name: numa.as_mask(cpus), f"{name}_list": numa.as_list(cpus)}
    tree.files(f"{folder}/topology", topology)
    tree.link(f"{folder}/node{node}", f"{NODES}/node{node}")
    for path in (f"{NODES}/node{node}/cpu{cpu}", f"sys/bus/cpu/devices/cpu{cpu}"):
        tree.link(path, folder)
    _link_hosts(tree, folder, lambda name: name in ("cache", "cpufreq", "online", "regs"))


def _numa_nodes(tree: _Tree, cpus_by_node: list[list[int]]) -> None:
    all_nodes = numa.as_list(range(len(cpus_by_node)))
    tree.files(NODES, dict.fromkeys(("online", "possible", "has_cpu", "has_memory", "has_normal_memory"), all_nodes))
    total, free = numa.bytes_per_node(), numa.bytes_per_node("SC_AVPHYS_PAGES")
    sizes = {"MemTotal:": total, "MemFree:": free, "MemUsed:": total - free}
    for node, cpus in enumerate(cpus_by_node):
        tree.files(
            f"{NODES}/node{node}",
            {
                "cpumap": numa.as_mask(cpus),
                "cpulist": numa.as_list(cpus),
                "distance": numa.distances(node),
                "meminfo": "\n".join(f"Node {node} {name:16}{size >> 10:8} kB" for name, size in sizes.items()),
            },
        )
        tree.link(f"sys/bus/node/devices/node{node}", f"{NODES}/node{node}")
        for cpu in cpus:
            _cpu(tree, cpu, node, cpus)
    _link_hosts(tree, CPUS, lambda name: not name.removeprefix("cpu").isdigit())


def _build_first(
    root: Path, cards: list[CardInfo], profile: Profile, accel: bool, instance: Instance | None
) -> list[str]:
    """Returns the folder of each RDMA device."""
    tree, card_id = _Tree(root), profile.values["device_id"]
    if instance:
        roots, cpus = instance.root_ports(card_id), numa.cpus_by_node()
    else:
        roots = [Function(card.bus, ETHERNET_CLASS, AMAZON, card_id) for card in cards]
        cpus = [list(range(os.cpu_count() or 1))]
    folders: dict[int, str] = {}
    for function in roots:
        folders |= _pci_bus(tree, f"sys/devices/pci{function.bus_name}", [function], cpus)
    for card in cards:
        _bind_driver(tree, folders[card.bus], accel)
    devices = [_rdma_device(tree, folders[card.bus], nic, card, profile) for nic, card in enumerate(cards)]
    if instance:
        _numa_nodes(tree, cpus)
        hwloc.write(root, roots, {card.bus: card.name for card in cards}, profile.instance_type)
    tree.files("sys/class/infiniband_verbs", {"abi_version": 6})
    tree.files("sys/module/efa", {"version": DRIVER_VERSION})
    if accel:
        tree.files("sys/module/efa_nv_peermem", {"version": PEERMEM_VERSION})  # UCX detects P2P by this module

    tree.files(DMI, {"product_name": profile.instance_type})
    tree.link("sys/class/dmi/id", DMI)
    tree.files("", _identity(devices, cards))

    # This folder stands in for the host's, so it lists the host's devices too; but not those of an enclosing run.
    for name, target in _host_pci_devices().items():
        if not name.startswith(f"{DOMAIN:04x}:"):
            tree.link(f"sys/bus/pci/devices/{name}", target)
    return devices


def build(nodes: dict[Path, list[CardInfo]], profile: Profile, accel: bool, instance: Instance | None) -> None:
    """Fills the folders of nodes that have the same profile. The folders are side by side."""
    first, *others = nodes
    devices = _build_first(first, nodes[first], profile, accel, instance)
    shared = os.listdir(first)
    for root in others:
        identity = _identity(devices, nodes[root])
        _Tree(root).files("", {f"/{path}".replace("/", "!"): content for path, content in identity.items()})
        for name in shared:
            (root / name).symlink_to(f"../{first.name}/{name}")
