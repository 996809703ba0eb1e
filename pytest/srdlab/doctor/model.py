"""Whether this machine can run the model."""

import os
import re
import shutil
import sys
from contextlib import closing
from pathlib import Path

from srdlab.doctor.findings import NOTE, OK, PROBLEM, Findings, guarded
from srdlab.lab import Lab
from srdlab.util import installation
from srdlab.util.errors import last_line
from srdlab.util.values import show_size

# libfabric's shm provider is not offered if /dev/shm has less than half of this free. The other half is a margin.
SHM_PER_CORE = 32 * 2**20

# Exits with 0 only if a process may read its own memory by process_vm_readv(), as the model's RDMA does.
PROBE_REMOTE_COPY = """
import ctypes, os
byte = ctypes.create_string_buffer(1)
iov = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
raise SystemExit(ctypes.CDLL(None).process_vm_readv(os.getpid(), iov, 1, iov, 1, 0) != 1)
"""


def _installation() -> Findings:
    missing = [str(path) for path in (installation.PRELOAD, installation.REAPER) if not path.exists()]
    yield (
        (PROBLEM, f"missing {', '.join(missing)}; run make") if missing else (OK, f"the model is in {installation.LIB}")
    )


def _device() -> Findings:
    with closing(Lab()) as lab:
        result = lab.run("ibv_devinfo", check=False)
        if result.status == 127:
            yield NOTE, "ibv_devinfo is not installed"
        elif result.status or "PORT_ACTIVE" not in result.output:
            yield PROBLEM, f"ibv_devinfo finds no card on the model: {last_line(result.output)}"
        else:
            yield OK, f"libibverbs opens the model's card, {lab.fabric.card(0).name}"


def _transfer(libfabric: str | None) -> Findings:
    with closing(Lab(libfabric=libfabric)) as lab:
        result = lab.pair("srdlab-transfer", timeout=30, check=False)
        if result.status:
            yield PROBLEM, f"libfabric's efa provider cannot send between two nodes: {last_line(result.output)}"
        else:
            yield OK, f"the efa provider of {lab.fabric.node(0).libfabric} sends between two nodes"


def _remote_copy() -> Findings:
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    with closing(Lab()) as lab:
        denied = lab.run([sys.executable, "-c", PROBE_REMOTE_COPY], check=False).status
    if denied or (yama.exists() and int(yama.read_text()) > (2 if os.geteuid() == 0 else 1)):
        yield NOTE, "process_vm_readv is denied here; RDMA works, more slowly, and not towards a stopped process"
    else:
        yield OK, "RDMA copies straight between processes"


def _machine() -> Findings:
    cores, needed = len(os.sched_getaffinity(0)), SHM_PER_CORE * (os.cpu_count() or 1)
    yield OK, f"{cores} usable cores; with more processes than that, polls yield"
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    if free < needed:
        yield (
            NOTE,
            f"/dev/shm has {show_size(free)} free; only libfabric's shm provider, and so the groups peer-mr-desc and "
            f"lnx-peer, may need more: give a container --shm-size={needed >> 20}m",
        )
    else:
        yield OK, f"/dev/shm has {show_size(free)} free, enough for libfabric's shm provider"
    if settings := sorted(name for name in os.environ if re.match(r"FI_|RDMAV_|IBV_", name)):
        yield NOTE, f"programs will inherit {', '.join(settings)}"


def examine(libfabric: str | None) -> Findings:
    for check in (_installation(), _device(), _transfer(libfabric), _remote_copy(), _machine()):
        yield from guarded(check)
