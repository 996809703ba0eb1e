"""What runs inside a worker, beside srdlab.libfabric. It imports little, since every worker waits for that."""

import contextlib
import ctypes

from srdlab.libfabric.domain import AddressVector, Domain
from srdlab.libfabric.endpoint import Endpoint
from srdlab.process import link


def open_endpoint(domain: Domain, av: AddressVector) -> Endpoint:
    endpoint = Endpoint(domain, av)
    link.chores.append(endpoint.progress)
    return endpoint


def shared_memory_of(qkey: int) -> list[str]:
    """An EFA-style endpoint names its shm region after its address."""
    with open("/proc/self/maps") as maps:
        paths = {line.split()[-1] for line in maps}
    return [path for path in paths if path.startswith("/dev/shm/") and f"_{qkey:08x}_" in path]


def report_leaks() -> None:
    """A worker is ended by a signal, so a leak sanitizer that has been preloaded would never get to look."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).__lsan_do_recoverable_leak_check()
