"""A run on soft-RoCE. Its nodes share one device, whose counters cannot tell them apart, so the taps count instead."""

import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

from srdlab.targets.hardware import host
from srdlab.targets.hardware.agent import Visit
from srdlab.targets.hardware.run import HardwareRun
from srdlab.targets.rxe import device
from srdlab.targets.rxe.guest import NODES, Guest
from srdlab.targets.testbed import HARDWARE_OPTIONS
from srdlab.util.errors import Unavailable, UsageError


@cache
def guest() -> Guest | None:
    """One serves every lab of this process."""
    return None if device.usable() else Guest()


@cache
def _node(node: int) -> host.Host:
    booted = guest()
    command = booted.way_to(node) if booted else host.command_for(host.THIS_HOST, "", sys.executable)
    last_words = booted.last_words if booted else None
    return host.Host(f"rxe node {node}", command, sys.executable, (device.survey, node), last_words)


class RxeRun(HardwareRun):
    target = "rxe"

    def _connect(self, options: Mapping[str, Any]) -> list[host.Host]:
        for name in filter(options.get, HARDWARE_OPTIONS):
            raise UsageError(f"the option '{name.replace('_', '-')}' does not go with the target 'rxe'")
        if self.nodes > NODES:
            raise Unavailable(f"needs {self.nodes} nodes, and the rxe target has {NODES}")
        return [_node(node) for node in range(self.nodes)]

    def _take_turn(self) -> None:
        """No other lab's traffic gets into the taps' counts."""

    def close(self) -> None:
        """A kernel is as likely to crash when queues are destroyed as at any other time."""
        reachable = [each for each in self.hosts if not each.lost]
        super().close()
        for each in reachable:
            if each.lost:
                raise each.loss()

    def counters(self, node: int, nic: int | None = None) -> dict[str, int]:
        self._require_tap()
        return self.counters_by_card(node)[0]

    def counters_by_card(self, node: int) -> list[dict[str, int]]:
        return [self._on(node, Visit.tap_counters) if self.tapped else {}]
