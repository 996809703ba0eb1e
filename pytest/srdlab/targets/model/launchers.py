"""Tells MPI launchers of a run's nodes, as a cluster's own settings would. See also sim/preload/open_mpi.c."""

import os
from collections.abc import Mapping
from pathlib import Path

from srdlab.spec.config import Config
from srdlab.util import installation, rdma_core

HYDRA_HOSTS, OPEN_MPI_HOSTS, SSH = "hydra-hosts", "open-mpi-hosts", "ssh"
INTEL_LIBFABRIC = "I_MPI_OFI_LIBRARY"
# Open MPI 5's name for a setting, and Open MPI 4's.
HOST_FILE = "PRTE_MCA_prte_default_hostfile", "OMPI_MCA_orte_default_hostfile"
MAPPING = "PRTE_MCA_rmaps_default_mapping_policy", "OMPI_MCA_rmaps_base_mapping_policy"
BINDING = "PRTE_MCA_hwloc_default_binding_policy", "OMPI_MCA_hwloc_base_binding_policy"


def hostname(node: int) -> str:
    return f"srdlab-node{node}"


def write_files(directory: Path, config: Config) -> None:
    hosts, slots = [hostname(node) for node in range(config.nodes)], config.ranks_per_node or 1
    (directory / HYDRA_HOSTS).write_text("".join(f"{host}:{slots}\n" for host in hosts))
    (directory / OPEN_MPI_HOSTS).write_text("".join(f"{host} slots={slots}\n" for host in hosts))
    # Open MPI would split the stand-in's own path at a space.
    (directory / SSH).symlink_to(installation.STAND_INS / SSH)


def _reaching_nodes(ssh: str) -> dict[str, str]:
    """These replace the machine's own settings, such as a Slurm job's, which lead to other machines."""
    return {
        "HYDRA_LAUNCHER": "ssh",
        "HYDRA_LAUNCHER_EXEC": ssh,
        "HYDRA_LAUNCHER_EXTRA_ARGS": "",
        "I_MPI_HYDRA_BOOTSTRAP": "ssh",
        "I_MPI_HYDRA_BOOTSTRAP_EXEC": ssh,
        "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": "",
        "I_MPI_HYDRA_BOOTSTRAP_AUTOFORK": "0",
        "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0",
        "PRTE_MCA_plm": "ssh",
        "PRTE_MCA_plm_ssh_agent": ssh,
        "PRTE_MCA_ras": "^slurm,pbs,lsf,gridengine",
        "PRTE_MCA_prte_if_include": "lo",
        "OMPI_MCA_plm": "rsh",
        "OMPI_MCA_plm_rsh_agent": ssh,
        "OMPI_MCA_ras": "^slurm,tm,lsf,gridengine",
        "OMPI_MCA_oob_tcp_if_include": "lo",
    }


def variables(directory: Path, config: Config, overrides: Mapping[str, str]) -> dict[str, str]:
    """A node's overrides, after the launchers' settings. The user's own choice of hosts, mapping or binding stays."""
    inherited = {} if "SRDLAB_RUN" in os.environ else os.environ  # an enclosing run's settings are not the user's
    chosen, mapping = {**inherited, **overrides}, "SLOT" if config.ranks_per_node else "NODE"
    defaults = {
        ("HYDRA_HOST_FILE",): str(directory / HYDRA_HOSTS),
        ("I_MPI_HYDRA_HOST_FILE",): str(directory / HYDRA_HOSTS),
        ("I_MPI_PERHOST",): str(config.ranks_per_node or 1),
        HOST_FILE: str(directory / OPEN_MPI_HOSTS),
        MAPPING: f"{mapping}:OVERSUBSCRIBE",
        ("OMPI_MCA_rmaps_base_oversubscribe",): "1",
        # All nodes have the same cores, and each would bind its first rank to the first.
        ("I_MPI_PIN",): "0",
        BINDING: "none",
    }
    env = _reaching_nodes(str(directory / SSH)) | dict(overrides)
    for names, value in defaults.items():
        own = next((chosen[name] for name in names if name in chosen), None)
        is_only_modifier = names == MAPPING and own and own.startswith(":")
        env |= dict.fromkeys(names, f"{mapping}{own}" if is_only_modifier else value if own is None else own)
    return env


def lend_libfabric_to_intel_mpi(env: dict[str, str]) -> None:
    """With no libfabric on LD_LIBRARY_PATH, Intel MPI would get the system's, which may be too old."""
    ours = rdma_core.libfabric_on(":".join(map(str, installation.library_folders())))
    if ours and env.get(INTEL_LIBFABRIC, str(ours)) == str(ours):
        env.pop(INTEL_LIBFABRIC, None)
        if not rdma_core.libfabric_on(env.get("LD_LIBRARY_PATH", "")):
            env[INTEL_LIBFABRIC] = str(ours)
