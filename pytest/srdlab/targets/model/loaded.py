"""The libraries that a node's processes loaded, against those that the run asked for."""

from collections.abc import Iterator
from pathlib import Path

from srdlab.control.fabric import Fabric
from srdlab.spec.config import Config, NodeConfig
from srdlab.spec.warnings import OLD_RDMA_CORE, OTHER_LIBFABRIC, OTHER_PROVIDER, RunWarning
from srdlab.util.rdma_core import Release, release_of

# The profile's keys that a program loses in silence: the first rdma-core that offers each, and what it is.
# Counters, external CQs and wide WQEs are left out, since a program has to be built for them.
FIRST_WITH = {
    "rdma_read": (27, "RDMA read"),
    "rnr_retry": (32, "a limit on RNR retries"),
    "rdma_write": (46, "RDMA write"),
    "in_order_128": (46, "in-order placement"),
    "unsolicited_write_recv": (52, "writes with CQ data that take no receive"),
}
UNKNOWN = (2**31, 0)


def oldest_rdma_core(fabric: Fabric, node: int) -> tuple[Path | None, Release | None]:
    """Its libefa, and its release. The processes of one node may load several."""
    loaded = [(Path(path).resolve(), release_of(Path(path))) for path in fabric.libefas(node)]
    return min(loaded, key=lambda each: each[1] or UNKNOWN, default=(None, None))


def identity(fabric: Fabric, node: int) -> dict[str, str | None]:
    libefa, release = oldest_rdma_core(fabric, node)
    return {
        "libfabric": fabric.node(node).libfabric,
        "rdma_core": "{}.{}".format(*release) if release else None,
        "libefa": str(libefa) if libefa else None,
    }


def _too_old(fabric: Fabric, number: int, node: NodeConfig) -> str | None:
    libefa, release = oldest_rdma_core(fabric, number)
    if not release:
        return None
    lost = {what: first for key, (first, what) in FIRST_WITH.items() if node.profile.values[key] and release[0] < first}
    if not lost:
        return None
    return (
        f"rdma-core {release[0]}.{release[1]} ({libefa}), which hides what a {node.profile.name} card has: "
        f"{'; '.join(lost)}. That needs rdma-core {max(lost.values())}; --libfabric 2.6 brings a later one"
    )


def warnings(fabric: Fabric, config: Config) -> Iterator[RunWarning]:
    nodes_by_lack: dict[str, list[int]] = {}
    for number, node in enumerate(config.by_node):
        info = fabric.node(number)
        loaded = info.libfabric
        if node.libfabric and loaded and Path(loaded).resolve() != (node.libfabric / "libfabric.so.1").resolve():
            text = f"node {number} used {loaded}, not the libfabric in {node.libfabric}"
            yield RunWarning(OTHER_LIBFABRIC, f"{text}; the program's RPATH comes first")
        if config.srd_as_efa and node.env["FI_SRD_AS_EFA"] == "1" and info.uses_efa_provider:
            needs = "libfabric 2.1 or later, and the run's FI_PROVIDER_PATH"
            yield RunWarning(OTHER_PROVIDER, f"node {number} used the efa provider of {loaded}; srd needs {needs}")
        if lack := _too_old(fabric, number, node):
            nodes_by_lack.setdefault(lack, []).append(number)
    for lack, nodes in nodes_by_lack.items():
        yield RunWarning(OLD_RDMA_CORE, f"node{'s' * (len(nodes) > 1)} {', '.join(map(str, nodes))} loaded {lack}")
