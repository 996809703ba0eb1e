"""How a whole instance divides this machine's CPUs and memory among its NUMA nodes."""

import os
from collections.abc import Iterable
from itertools import groupby, pairwise
from pathlib import Path

from srdlab.spec.instances import NUMA_NODES

LOCAL_DISTANCE, REMOTE_DISTANCE = 10, 21
HOST_CPUS = Path("/sys/devices/system/cpu")


def _online_cpus() -> set[int]:
    online = HOST_CPUS / "online"
    ranges = [part.split("-") for part in online.read_text().split(",")] if online.exists() else []
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def can_bind() -> bool:
    """Whether the run may use a real CPU of each NUMA node."""
    return len(os.sched_getaffinity(0)) >= NUMA_NODES


def allowed_cpus() -> list[int]:
    """This process's CPUs. hwloc wants one on each NUMA node, so missing ones are borrowed, or else made up."""
    own = os.sched_getaffinity(0)
    spare = sorted({*_online_cpus(), *range(NUMA_NODES)} - own)
    return sorted([*own, *spare[: max(0, NUMA_NODES - len(own))]])


def cpus_by_node() -> list[list[int]]:
    """Consecutive CPUs, cut so that each node has an even share of the allowed ones."""
    allowed = allowed_cpus()
    cpus = sorted(_online_cpus().union(allowed))
    cuts = [cpus.index(allowed[node * len(allowed) // NUMA_NODES]) for node in range(1, NUMA_NODES)]
    return [cpus[start:end] for start, end in pairwise([0, *cuts, len(cpus)])]


def bytes_per_node(pages: str = "SC_PHYS_PAGES") -> int:
    return os.sysconf(pages) // NUMA_NODES * os.sysconf("SC_PAGE_SIZE")


def distances(node: int) -> str:
    return " ".join(str(LOCAL_DISTANCE if other == node else REMOTE_DISTANCE) for other in range(NUMA_NODES))


def mask_words(numbers: Iterable[int]) -> list[str]:
    """A bit mask in the 32-bit groups that both the kernel and hwloc print, the highest first."""
    mask = sum(1 << number for number in numbers)
    return [f"{mask >> shift & 0xFFFFFFFF:08x}" for shift in reversed(range(0, mask.bit_length(), 32))]


def as_mask(numbers: Iterable[int]) -> str:
    return ",".join(mask_words(numbers))


def as_list(numbers: Iterable[int]) -> str:
    """Ascending numbers as the kernel lists them, such as 0-3,8."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
