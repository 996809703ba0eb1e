"""The kinds of warning, which --strict fails on and --allow excuses. Each kind of device misuse is one."""

from collections.abc import Iterable
from dataclasses import dataclass

from srdlab._control import lib
from srdlab.spec import protocol
from srdlab.util import values

NO_TRAFFIC, UNFIRED_FAULT, OTHER_LIBFABRIC = "no-traffic", "unfired-fault", "other-libfabric"
NONDETERMINISM, SHARED_MEMORY, UNWATCHED_MEMORY = "nondeterminism", "shared-memory", "unwatched-memory"
OTHER_PROVIDER, OLD_RDMA_CORE = "other-provider", "old-rdma-core"
MISUSES = protocol.names_from(lib.srdlab_misuse_name)
KINDS = (
    NO_TRAFFIC,
    UNFIRED_FAULT,
    OTHER_LIBFABRIC,
    OTHER_PROVIDER,
    OLD_RDMA_CORE,
    NONDETERMINISM,
    SHARED_MEMORY,
    UNWATCHED_MEMORY,
    *MISUSES,
)


@dataclass(frozen=True)
class RunWarning:
    kind: str
    text: str
    fault: str | None = None  # the spec of an unfired fault


def kinds(given: object) -> set[str]:
    """Takes a kind, kinds with commas between them, or a list of either."""
    entries = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    words = [word for entry in entries for word in str(entry).split(",")]
    return {values.choice("kind of warning", word, {kind: kind for kind in KINDS}) for word in words}
