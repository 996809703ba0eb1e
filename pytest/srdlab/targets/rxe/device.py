"""Finding an rxe device in sysfs, and giving each node an address of its own on it."""

import contextlib
import ipaddress
import socket
from pathlib import Path

from srdlab.process.pairing import LOOPBACK
from srdlab.targets.hardware.agent import CARDS, Inventory
from srdlab.targets.testbed import CardFacts

PACKET_SIZE = 8928  # srd's packet size on a card that is not EFA


def _ipv4_gids(device: Path) -> dict[int, ipaddress.IPv6Address]:
    found = {}
    for index in range(256):
        with contextlib.suppress(OSError):  # reading the type of an unused GID entry fails
            (device / f"ports/1/gid_attrs/types/{index}").read_text()
            gid = ipaddress.IPv6Address((device / f"ports/1/gids/{index}").read_text().strip())
            if gid.ipv4_mapped:
                found[index] = gid
    return found


def usable() -> Path | None:
    """The first active rxe device with an IPv4 GID. Only rxe devices have the sysfs file 'parent'."""
    devices = sorted(parent.parent for parent in CARDS.glob("*/parent"))
    active = (each for each in devices if "ACTIVE" in (each / "ports/1/state").read_text())
    return next(filter(_ipv4_gids, active), None)


def take_inventory(node: int) -> Inventory:
    """Called in the node's agent. The nodes share the device, and take its GIDs in turn."""
    device = usable()
    if not device:
        return Inventory(LOOPBACK, [], ["no active rxe device has an IPv4 address"])
    gids = list(_ipv4_gids(device).items())
    index, gid = gids[node % len(gids)]
    env = {"FI_SRD_IFACE": device.name, "FI_SRD_GID_INDEX": str(index)}
    if len(gids) == 1:  # with one GID, srd would take all nodes for one host, and use shm
        env["FI_SRD_ENABLE_SHM_TRANSFER"] = "0"
    return Inventory(
        LOOPBACK,
        [
            CardFacts(
                device.name,
                socket.inet_ntop(socket.AF_INET6, gid.packed),
                0,
                PACKET_SIZE,
                True,
                True,
                False,
                is_efa=False,
            )
        ],
        [],
        env,
    )
