"""Functions that a lab calls in a worker, beside srdlab.libfabric's. Each import here delays every worker's start."""

import contextlib
import ctypes

from srdlab.libfabric.domain import AddressVector, Domain
from srdlab.libfabric.endpoint import Endpoint
from srdlab.process import link_server


def open_endpoint(domain: Domain, av: AddressVector) -> Endpoint:
    endpoint = Endpoint(domain, av)
    link_server.progress_callbacks.append(endpoint.progress)
    return endpoint


def shared_memory_of(qkey: int) -> list[str]:
    """The paths of an endpoint's shm regions, whose names contain the endpoint's QKEY."""
    with open("/proc/self/maps") as maps:
        paths = {line.split()[-1] for line in maps}
    return [path for path in paths if path.startswith("/dev/shm/") and f"_{qkey:08x}_" in path]


def report_leaks() -> None:
    """Runs a preloaded LeakSanitizer's check now. A signal ends the worker, so the check at exit never runs."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).__lsan_do_recoverable_leak_check()
