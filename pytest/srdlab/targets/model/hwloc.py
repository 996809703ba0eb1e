"""An instance's topology in hwloc's XML. sysfs is not enough: the kernel denies NUMA nodes that the host lacks."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from srdlab.spec.instances import DOMAIN, NUMA_NODES, Function

FILE = "topology.xml"
OPENFABRICS = 3


def mask_words(numbers: Iterable[int]) -> list[str]:
    """A bit mask in the 32-bit groups that both the kernel and hwloc print, the highest first."""
    mask = sum(1 << number for number in numbers)
    return [f"{mask >> shift & 0xFFFFFFFF:08x}" for shift in reversed(range(0, mask.bit_length(), 32))]


def cpus_by_numa_node() -> list[list[int]]:
    """This process's CPUs, split evenly. hwloc wants a CPU on each NUMA node, so missing ones are made up."""
    cpus = sorted(os.sched_getaffinity(0))
    cpus += range(cpus[-1] + 1, cpus[-1] + 1 + NUMA_NODES - len(cpus))
    return [cpus[node * len(cpus) // NUMA_NODES : (node + 1) * len(cpus) // NUMA_NODES] for node in range(NUMA_NODES)]


def _add(parent: Element, kind: str, **attributes: object) -> Element:
    return SubElement(parent, "object", {"type": kind} | {name: str(value) for name, value in attributes.items()})


def _locality(cpus: Iterable[int], nodes: Iterable[int], prefixes: Iterable[str] = ("", "complete_")) -> dict[str, str]:
    """An object's cpuset and nodeset attributes, under each prefix."""
    masks = {"cpuset": mask_words(cpus), "nodeset": mask_words(nodes)}
    return {prefix + name: ",".join(f"0x{word}" for word in masks[name]) for prefix in prefixes for name in masks}


def _buses(first: Function, last_bus: int) -> str:
    return f"{DOMAIN:04x}:[{first.bus:02x}-{last_bus:02x}]"


def _add_function(parent: Element, function: Function, cards: Mapping[int, str]) -> None:
    ids = f"[{function.vendor:04x}:{function.device_id:04x}]"
    pci = {
        "pci_busid": function.address,
        "pci_type": f"{function.kind:04x} {ids} {ids} 00",
        "pci_link_speed": f"{function.link.gigabytes:f}",
    }
    if function.behind:
        bridge = _add(
            parent, "Bridge", bridge_type="1-1", bridge_pci=_buses(function.behind[0], function.last_bus), **pci
        )
        for each in function.behind:
            _add_function(bridge, each, cards)
    else:
        device = _add(parent, "PCIDev", **pci)
        if function.bus in cards:
            _add(device, "OSDev", name=cards[function.bus], osdev_type=OPENFABRICS)


def write(folder: Path, root_ports: list[Function], cards: Mapping[int, str], product_name: str) -> None:
    """cards maps a PCI bus number to the name of the RDMA device on that bus."""
    by_node = cpus_by_numa_node()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // NUMA_NODES
    whole = _locality([cpu for cpus in by_node for cpu in cpus], range(NUMA_NODES), ("", "complete_", "allowed_"))
    topology = Element("topology", version="2.0")
    machine = _add(topology, "Machine", os_index=0, **whole)
    SubElement(machine, "info", name="DMIProductName", value=product_name)
    for node, cpus in enumerate(by_node):
        package = _add(machine, "Package", os_index=node, **_locality(cpus, [node]))
        _add(package, "NUMANode", os_index=node, **_locality(cpus, [node]), local_memory=memory)
        for cpu in cpus:
            locality = _locality([cpu], [node])
            _add(_add(package, "Core", os_index=cpu, **locality), "PU", os_index=cpu, **locality)
        for port in root_ports:
            if port.numa_node == node:
                _add_function(
                    _add(package, "Bridge", bridge_type="0-1", bridge_pci=_buses(port, port.last_bus)), port, cards
                )
    # hwloc's own parser, which it uses without libxml2, wants the topology on a line after the declaration.
    ElementTree(topology).write(folder / FILE, encoding="UTF-8", xml_declaration=True)
