"""Lays out a node's part of /sys and /dev. The preloaded library sends programs here, and fills in the counters."""

import ipaddress
import os
import struct
from functools import cache
from pathlib import Path

from srdlab.fabric import CardInfo, counter_paths
from srdlab.profile import Profile

VENDOR = 0x1D0F
ETHERNET_CLASS = 0x020000
UVERBS_MAJOR, UVERBS_FIRST_MINOR = 231, 192
DRIVER_VERSION = "3.1.0g"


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
            with open(self._prepare(f"{folder}/{name}"), "wb", buffering=0) as file:
                file.write(content if isinstance(content, bytes) else f"{content}\n".encode())

    def link(self, path: str, target: str) -> None:
        """A relative link, as in the real sysfs, unless the target is absolute."""
        relative = target if target.startswith("/") else os.path.relpath(f"/{target}", f"/{os.path.dirname(path)}")
        os.symlink(relative, self._prepare(path))


def _in_groups(digits: str) -> str:
    return ":".join(digits[start : start + 4] for start in range(0, len(digits), 4))


@cache
def _host_pci_devices() -> dict[str, str]:
    folder = "/sys/bus/pci/devices"
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return {name: os.path.realpath(f"{folder}/{name}") for name in names}


def _config_space(device_id: int) -> bytes:
    header = struct.pack("<HHHHI", VENDOR, device_id, 0x0006, 0, ETHERNET_CLASS << 8).ljust(0x2C, b"\0")
    return (header + struct.pack("<HH", VENDOR, device_id)).ljust(256, b"\0")


def _pci_device(tree: _Tree, card: CardInfo, device_id: int, accel: bool) -> str:
    address, cpus = f"{card.pci_bus}:00.0", os.cpu_count() or 1
    bridge = f"sys/devices/pci{card.pci_bus}"
    folder = f"{bridge}/{address}"
    mask = f"{(1 << cpus) - 1:0{(cpus + 31) // 32 * 8}x}"
    tree.files(
        folder,
        {
            "vendor": f"{VENDOR:#06x}",
            "device": f"{device_id:#06x}",
            "subsystem_vendor": f"{VENDOR:#06x}",
            "subsystem_device": f"{device_id:#06x}",
            "class": f"{ETHERNET_CLASS:#08x}",
            "revision": "0x00",
            "irq": 0,
            "resource": "\n".join([" ".join([f"{0:#018x}"] * 3)] * 7),
            "config": _config_space(device_id),
            "modalias": f"pci:v{VENDOR:08X}d{device_id:08X}sv{VENDOR:08X}sd{device_id:08X}bc02sc00i00",
            "uevent": f"DRIVER=efa\nPCI_ID={VENDOR:04X}:{device_id:04X}\nPCI_SLOT_NAME={address}",
            "numa_node": 0,
            "local_cpus": ",".join(mask[start : start + 8] for start in range(0, len(mask), 8)),
            "local_cpulist": f"0-{cpus - 1}",
            "max_link_speed": "32.0 GT/s PCIe",
            "current_link_speed": "32.0 GT/s PCIe",
            "max_link_width": 16,
            "current_link_width": 16,
            "p2p": "NVIDIA" if accel else "",
        },
    )
    tree.link(f"sys/bus/pci/devices/{address}", folder)
    tree.link(f"sys/bus/pci/drivers/efa/{address}", folder)
    tree.link(f"{folder}/driver", "sys/bus/pci/drivers/efa")
    tree.link(f"{folder}/subsystem", "sys/bus/pci")
    tree.link(f"{bridge}/pci_bus/{card.pci_bus}/device", bridge)
    tree.link(f"sys/class/pci_bus/{card.pci_bus}", f"{bridge}/pci_bus/{card.pci_bus}")
    return folder


def _rdma_device(tree: _Tree, pci: str, nic: int, card: CardInfo, profile: Profile) -> None:
    device, uverbs = f"{pci}/infiniband/{card.name}", f"{pci}/infiniband_verbs/uverbs{nic}"
    tree.files(
        device,
        {
            "node_type": "7: unspecified",
            "node_guid": _in_groups(f"{card.guid:016x}"),
            "sys_image_guid": _in_groups("0" * 16),
            "node_desc": "EFA",
            "fw_ver": "",
            "hw_counters/lifespan": 0,
            **dict.fromkeys(counter_paths(), 0),
        },
    )
    tree.files(
        f"{device}/ports/1",
        {
            "state": "4: ACTIVE",
            "phys_state": "5: LinkUp",
            "link_layer": "Unknown",
            "rate": f"{profile.values['link_gbps']} Gb/sec",
            "lid": "0x0",
            "lid_mask_count": 1,
            "gids/0": ipaddress.IPv6Address(card.gid).exploded,
            "pkeys/0": "0xffff",
            "hw_counters/lifespan": 0,
        },
    )
    tree.files(uverbs, {"ibdev": card.name, "abi_version": 1, "dev": f"{UVERBS_MAJOR}:{UVERBS_FIRST_MINOR + nic}"})
    tree.files("dev/infiniband", {f"uverbs{nic}": b""})
    for folder in (device, uverbs):
        tree.link(f"{folder}/device", pci)
    tree.link(f"sys/class/infiniband/{card.name}", device)
    tree.link(f"sys/class/infiniband_verbs/uverbs{nic}", uverbs)


def build(root: Path, cards: list[CardInfo], profile: Profile, accel: bool) -> None:
    tree = _Tree(root)
    for nic, card in enumerate(cards):
        _rdma_device(tree, _pci_device(tree, card, profile.values["device_id"], accel), nic, card, profile)
    tree.files("sys/class/infiniband_verbs", {"abi_version": 6})
    tree.files("sys/module/efa", {"version": DRIVER_VERSION})

    # libfabric takes peers with one instance id to be on one host.
    instance_id = "i-0" + ipaddress.IPv6Address(cards[0].gid).packed[8:].hex()
    tree.files("sys/devices/virtual/dmi/id", {"product_name": profile.instance_type, "board_asset_tag": instance_id})
    tree.link("sys/class/dmi/id", "sys/devices/virtual/dmi/id")

    # This folder stands in for the host's, so it lists the host's devices too; but not those of an enclosing run.
    our_domain = cards[0].pci_bus.partition(":")[0]
    for name, target in _host_pci_devices().items():
        if not name.startswith(our_domain):
            tree.link(f"sys/bus/pci/devices/{name}", target)
