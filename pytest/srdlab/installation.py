"""Where the package's native parts, and the stack that it was built with, are."""

import sysconfig
from functools import cache
from pathlib import Path

LIB = Path(__file__).parent / "lib"
PRELOAD = LIB / "libsrdlab-preload.so"
SCHEDULER = LIB / "libsrdlab-scheduler.so"
ACTOR = LIB / "bin/srdlab-actor"
TAP = LIB / "libsrdlab-tap.so"
NO_SLEEP = LIB / "libno-sleep.so"
KEEPER = LIB / "bin/srdlab-keeper"
ACCEL_LIBRARIES = LIB / "accel"
PROVIDERS = LIB / "provider"
STAND_INS = Path(__file__).parent / "stand_ins"


def far_side(python: str) -> list[str]:
    """Starts the far side of a link. -P keeps modules of the working directory from standing in for ours."""
    return [python, "-P", "-c", "from srdlab.link import main; main()"]


@cache
def stack_prefixes() -> list[Path]:
    """An installed package carries its stack, and names it relative to LIB."""
    return [LIB / line for line in (LIB / "prefixes").read_text().splitlines()]


def tool_folders() -> list[Path]:
    """What a run appends to PATH: the stack's tools, srdlab's own programs, and the srdlab command."""
    return [*(prefix / "bin" for prefix in stack_prefixes()), LIB / "bin", Path(sysconfig.get_path("scripts"))]


def library_folders() -> list[Path]:
    """Where the libfabric that programs load by default may be."""
    system = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "")
    return [*(prefix / name for prefix in stack_prefixes() for name in ("lib", "lib64")), system, Path("/usr/lib64")]
