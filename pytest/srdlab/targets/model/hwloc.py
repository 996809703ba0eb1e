"""An instance's topology in hwloc's XML. sysfs is not enough: hwloc drops NUMA nodes that its cgroup lacks."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from srdlab.spec.instances import DOMAIN, NUMA_NODES, Function
from srdlab.targets.model import numa

FILE = "topology.xml"
OPENFABRICS = 3
LATENCY_FROM_OS = 5  # a kind of distance


def _add(parent: Element, kind: str, **attributes: object) -> Element:
    return SubElement(parent, "object", {"type": kind} | {name: str(value) for name, value in attributes.items()})


def _locality(cpus: Iterable[int], nodes: Iterable[int], prefixes: Iterable[str] = ("", "complete_")) -> dict[str, str]:
    """An object's cpuset and nodeset attributes, under each prefix."""
    masks = {"cpuset": numa.mask_words(cpus), "nodeset": numa.mask_words(nodes)}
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


def _add_distances(topology: Element) -> None:
    about = {"type": "NUMANode", "nbobjs": str(NUMA_NODES), "kind": str(LATENCY_FROM_OS), "indexing": "os"}
    distances = SubElement(topology, "distances2", about)
    nodes = range(NUMA_NODES)
    for name, rows in (("indexes", map(str, nodes)), ("u64values", map(numa.distances, nodes))):
        text = "".join(f"{row} " for row in rows)
        SubElement(distances, name, length=str(len(text))).text = text


def write(folder: Path, root_ports: list[Function], cards: Mapping[int, str], product_name: str) -> None:
    """cards maps a PCI bus number to the name of the RDMA device on that bus."""
    by_node, nodes = numa.cpus_by_node(), range(NUMA_NODES)
    whole = _locality([cpu for cpus in by_node for cpu in cpus], nodes)
    whole |= _locality(numa.allowed_cpus(), nodes, ["allowed_"])
    topology = Element("topology", version="2.0")
    machine = _add(topology, "Machine", os_index=0, **whole)
    SubElement(machine, "info", name="DMIProductName", value=product_name)
    for node, cpus in enumerate(by_node):
        package = _add(machine, "Package", os_index=node, **_locality(cpus, [node]))
        _add(package, "NUMANode", os_index=node, **_locality(cpus, [node]), local_memory=numa.bytes_per_node())
        for cpu in cpus:
            locality = _locality([cpu], [node])
            _add(_add(package, "Core", os_index=cpu, **locality), "PU", os_index=cpu, **locality)
        for port in root_ports:
            if port.numa_node == node:
                _add_function(
                    _add(package, "Bridge", bridge_type="0-1", bridge_pci=_buses(port, port.last_bus)), port, cards
                )
    _add_distances(topology)
    # hwloc's own parser, which it uses without libxml2, wants the topology on a line after the declaration.
    ElementTree(topology).write(folder / FILE, encoding="UTF-8", xml_declaration=True)
