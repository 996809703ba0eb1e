"""Finding an rxe device in sysfs, and giving each node an address of its own on it."""

import contextlib
import ipaddress
import socket
from pathlib import Path

from srdlab.process.pairing import LOOPBACK
from srdlab.targets.hardware.agent import CARDS, Survey
from srdlab.targets.testbed import CardFacts

PACKET_SIZE = 8928  # srd's, on a plain verbs card


def _ipv4_gids(device: Path) -> dict[int, ipaddress.IPv6Address]:
    found = {}
    for index in range(256):
        with contextlib.suppress(OSError):  # an empty entry has no type
            (device / f"ports/1/gid_attrs/types/{index}").read_text()
            gid = ipaddress.IPv6Address((device / f"ports/1/gids/{index}").read_text().strip())
            if gid.ipv4_mapped:
                found[index] = gid
    return found


def usable() -> Path | None:
    """Only rxe has a 'parent'."""
    devices = sorted(parent.parent for parent in CARDS.glob("*/parent"))
    active = (each for each in devices if "ACTIVE" in (each / "ports/1/state").read_text())
    return next(filter(_ipv4_gids, active), None)


def survey(node: int) -> Survey:
    device = usable()
    if not device:
        return Survey(LOOPBACK, [], ["no active rxe device has an IPv4 address"])
    gids = list(_ipv4_gids(device).items())
    index, gid = gids[node % len(gids)]
    env = {"FI_SRD_IFACE": device.name, "FI_SRD_GID_INDEX": str(index)}
    if len(gids) == 1:  # srd would take all nodes for one
        env["FI_SRD_ENABLE_SHM_TRANSFER"] = "0"
    return Survey(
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
