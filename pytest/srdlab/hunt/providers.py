"""The providers that a hunt tests, and the environment that they run in."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from srdlab._control import lib
from srdlab.hunt.plan import Plan
from srdlab.spec import profile
from srdlab.spec.config import Config, check_node, libfabric_in, spread
from srdlab.util import elf
from srdlab.util.errors import UsageError

VARIABLES = (
    "MALLOC_PERTURB_=165",  # overwrites freed memory, so that a use after free shows
    "GLIBC_TUNABLES=glibc.malloc.hugetlb=1",  # packet pools then take fewer page faults
    "IPATH_NO_BACKTRACE=1",  # or a library of Debian's build turns a crash into a file and an exit
)
TUNABLES = (
    "USE_DATA_PATH_DIRECT=0",  # so that a stored plan means what it did; most drawn plans set it to 1
    "USE_HUGE_PAGE=0",
    "RX_SIZE=256",  # touching pools of the default size would be most of a seed's time
    "TX_SIZE=256",
)
# These have a transport of their own within a node. Others use libfabric's shm, which never yields to the scheduler.
HAS_LOCAL_TRANSPORT = {"srd"}


@dataclass(frozen=True)
class ProviderChoice:
    """The options --provider and --libfabric, which are comma lists by node and repeat if short; --env; --resilient."""

    provider: str = "efa"
    libfabric: str = ""
    env: Sequence[str] = ()
    resilient: bool = False

    def __post_init__(self) -> None:
        for name in self.providers(lib.HUNT_MAX_NODES):
            if not re.fullmatch(r"\w+", name) or len(name) >= lib.HUNT_PROVIDER_NAME_SIZE:
                raise UsageError(f"--provider '{self.provider}' is not a name, or a comma list of names")
        for prefix in filter(None, self.prefixes(lib.HUNT_MAX_NODES)):
            # Every plan would fail on it, and so a gate between two such builds would pass.
            if elf.has_stub_data_path(library := libfabric_in(str(prefix)) / "libfabric.so.1"):
                raise UsageError(elf.STUB_DATA_PATH.format(library))
        Config(nodes=2, env=self.env)

    def providers(self, nodes: int) -> list[str]:
        return [str(name) for name in spread("--provider", self.provider.split(","), lib.HUNT_MAX_NODES)[:nodes]]

    def prefixes(self, nodes: int) -> list[str | Path | None]:
        return spread("--libfabric", self.libfabric, lib.HUNT_MAX_NODES)[:nodes]

    def folders(self) -> list[Path | None]:
        """Where each node's libfabric.so.1 really is; None for the default build."""
        return [libfabric_in(prefix).resolve() if prefix else None for prefix in self.prefixes(lib.HUNT_MAX_NODES)]

    def variables(self, plan: Plan) -> list[str]:
        """The run's environment, as [NODE:]NAME=VALUE. --env overrides the plan, and the plan overrides TUNABLES."""
        variables: list[str] = [*VARIABLES]
        for node, provider in enumerate(self.providers(plan.nodes)):
            variables.append(f"{node}:FI_PROVIDER={provider}")
            # Before libfabric 1.18 RDMA must be asked for, and asking is fatal on a card without RDMA.
            device = spread("device", plan.device, plan.nodes)[0 if plan.one_node else node]
            has_rdma = profile.load(str(device)).values["rdma_read"]
            card_alone = () if plan.one_node and provider in HAS_LOCAL_TRANSPORT else ("ENABLE_SHM_TRANSFER=0",)
            for tunable in (f"USE_DEVICE_RDMA={int(has_rdma)}", *card_alone, *TUNABLES, *plan.tunables):
                only, _, setting = tunable.rpartition(":")
                if not only or check_node(only, plan.nodes) == node:
                    variables.append(f"{node}:FI_{provider.upper()}_{setting}")
            variables += [f"{node}:{each}" for each in self.env if not re.match(r"\d+:", each)]
        return variables + [each for each in self.env if re.match(r"\d+:", each)]
