"""Where the package's native parts, and the stack that it was built with, are."""

import os
import sysconfig
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
LIB = PACKAGE / "lib"
PRELOAD = LIB / "libsrdlab-preload.so"
SCHEDULER = LIB / "libsrdlab-scheduler.so"
SUPERVISED = LIB / "libsrdlab-supervised.so"
SUPERVISOR = LIB / "bin/srdlab-supervisor"
HUNT_DRIVER = LIB / "bin/srdlab-hunt-driver"
TAP = LIB / "libsrdlab-tap.so"
SANITIZER = LIB / "libsrdlab-sanitizer.so"
NO_SLEEP = LIB / "libno-sleep.so"
REAPER = LIB / "bin/srdlab-reaper"
ACCEL_LIBRARIES = LIB / "accel"
PROVIDERS = LIB / "provider"
STAND_INS = PACKAGE / "stand_ins"
COMPLETE = ".complete"  # the file that marks a fetched prefix as whole


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "srdlab").absolute()


def link_server_command(python: str) -> list[str]:
    """Starts a worker or an agent. -P keeps modules of the working directory from standing in for ours."""
    return [python, "-P", "-c", "from srdlab.process.link_server import main; main()"]


@cache
def stack_prefixes() -> list[Path]:
    """An installed package carries its stack, and names it relative to LIB."""
    return [LIB / line for line in (LIB / "prefixes").read_text().splitlines()]


@cache
def build_id() -> str:
    """A digest of the sources that this installation was made from. Many builds share a version number."""
    import hashlib

    modules = sorted(path for path in PACKAGE.rglob("*.py") if LIB not in path.parents)
    return hashlib.sha256(b"".join(path.read_bytes() for path in (LIB / "sources", *modules))).hexdigest()[:12]


def tool_folders() -> list[Path]:
    """What a run appends to PATH: the stack's tools, srdlab's own programs, and the srdlab command."""
    return [*(prefix / "bin" for prefix in stack_prefixes()), LIB / "bin", Path(sysconfig.get_path("scripts"))]


def library_folders() -> list[Path]:
    """Where the libfabric that programs load by default may be."""
    system = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "")
    return [*(prefix / name for prefix in stack_prefixes() for name in ("lib", "lib64")), system, Path("/usr/lib64")]
