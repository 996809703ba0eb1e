"""A run on soft-RoCE. Its nodes share one device, whose counters cannot tell them apart, so the taps count instead."""

import sys
from collections.abc import Mapping
from functools import cache
from typing import ClassVar

from srdlab.spec import releases
from srdlab.targets.hardware import host
from srdlab.targets.hardware.agent import HostNode
from srdlab.targets.hardware.run import HardwareRun
from srdlab.targets.options import Options
from srdlab.targets.rxe import device
from srdlab.targets.rxe.guest import NODES, Guest
from srdlab.util.errors import Unavailable


@cache
def guest() -> Guest | None:
    """One guest serves every lab of this process; None where the host has a usable rxe device."""
    return None if device.usable() else Guest()


@cache
def _node(node: int) -> host.Host:
    booted = guest()
    command = booted.agent_command(node) if booted else host.command_for(host.THIS_HOST, "", sys.executable)
    explain_loss = booted.explain_loss if booted else None
    return host.Host(
        f"rxe node {node}", command, sys.executable, (device.take_inventory, node), explain_loss, has_our_files=True
    )


class RxeRun(HardwareRun):
    target = "rxe"
    unmet_needs: ClassVar[Mapping[str, str]] = {
        "model": "needs the model: rxe cannot be made to hold back, reorder or fail packets"
    }
    default_provider = "srd"
    slowness = 3

    @classmethod
    def fixed_nodes(cls, options: Options) -> int:
        return 2

    def _connect(self, options: Options) -> list[host.Host]:
        if self.nodes > NODES:
            raise Unavailable(f"needs {self.nodes} nodes, and the rxe target has {NODES}")
        return [_node(node) for node in range(self.nodes)]

    def _prefix_on(self, where: host.Host, given: object) -> str:
        """The guest has this machine's files, and no network."""
        return str(releases.prefix_of(str(given)) if releases.is_release(given) else given or "")

    def _lock_cards(self) -> None:
        """Needs no lock: the taps count only this run's traffic."""

    def close(self) -> None:
        """Reports a guest kernel that crashes while the run's QPs are destroyed."""
        reachable = [each for each in self.hosts if not each.lost]
        super().close()
        for each in reachable:
            if each.lost:
                raise each.loss()

    def counters(self, node: int, nic: int | None = None) -> dict[str, int]:
        self._require_tap()
        return self.counters_by_card(node)[0]

    def counters_by_card(self, node: int) -> list[dict[str, int]]:
        return [self._on(node, HostNode.tap_counters) if self.tapped else {}]
