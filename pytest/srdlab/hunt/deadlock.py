"""Telling a workload driver that sleeps for ever from one that is only slow."""

import re
from collections.abc import Iterable
from pathlib import Path


def _context_switches(pid: int) -> int:
    """Of all threads of a process. 0 if one can run or has a child to wait for, or if the kernel does not count."""
    total = 0
    try:
        for task in Path(f"/proc/{pid}/task").iterdir():
            status, children = (task / "status").read_text(), task / "children"
            if "State:\tS" not in status or (children.exists() and children.read_text()):
                return 0
            total += sum(map(int, re.findall(r"ctxt_switches:\s*(\d+)", status)))
    except OSError:
        return 0
    return total


class DeadlockWatch:
    """A driver's sleeps are virtual, and it wakes every millisecond while it waits for its turn.

    A driver that has not once woken between two looks is therefore blocked for good, however loaded the machine is.
    """

    def __init__(self) -> None:
        self._switches: dict[int, int] = {}

    def look(self, pids: Iterable[int]) -> list[int]:
        """The processes that have slept without a break since the previous look."""
        before, self._switches = self._switches, {pid: _context_switches(pid) for pid in pids}
        return [pid for pid, switches in self._switches.items() if switches and switches == before.get(pid)]
