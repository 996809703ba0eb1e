"""Which rdma-core a libefa is part of, and which one a libfabric needs."""

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from srdlab.util import installation

Release = tuple[int, int]
LIBEFA = "libefa.so.1"
DEVINFO = "ibv_devinfo"  # uses private symbols of libibverbs, so the two must be of one release
# libibverbs may find libnl only beside itself.
LIBRARIES = ("libibverbs.", "libefa.", "librdmacm.", "libnl-")


def release_of(libefa: Path) -> Release | None:
    """The library's version ends with the release. A wheel has no links, so there only pkg-config's file has it."""
    path = libefa.resolve()
    found = re.search(r"\.so\.1\.\d+\.(\d+)\.(\d+)$", path.name)
    with contextlib.suppress(OSError):
        found = found or re.search(
            r"(?m)^Version: 1\.\d+\.(\d+)\.(\d+)", (path.parent / "pkgconfig/libefa.pc").read_text()
        )
    return (int(found[1]), int(found[2])) if found else None


@cache
def _bundled_release() -> Release | None:
    candidates = (prefix / name / LIBEFA for prefix in installation.stack_prefixes() for name in ("lib", "lib64"))
    return next((release_of(path) for path in candidates if path.exists()), None)


def _folders(search_path: str) -> list[Path]:
    return [Path(folder) for folder in search_path.split(":") if folder]


def libfabric_on(search_path: str) -> Path | None:
    candidates = (folder / "libfabric.so.1" for folder in _folders(search_path))
    return next((path for path in candidates if os.path.isfile(path) and os.access(path, os.R_OK)), None)


@cache
def newer_than_bundled(search_path: str) -> Mapping[str, Path]:
    """The rdma-core of the libfabric on that LD_LIBRARY_PATH, by file name, if a process could get ours in its place.

    A process has one libefa. If srdlab's own is loaded first, a libfabric that needs a later one fails to load.
    """
    libfabric, bundled, ldd = libfabric_on(search_path), _bundled_release(), shutil.which("ldd", path=os.defpath)
    if not (libfabric and bundled and ldd) or any(os.path.exists(each / LIBEFA) for each in _folders(search_path)):
        return {}
    listed = subprocess.run([ldd, libfabric], env={"LD_LIBRARY_PATH": search_path}, capture_output=True, check=False)
    loaded = {name: Path(path) for name, path in re.findall(r"(\S+) => (.+) \(0x", os.fsdecode(listed.stdout))}
    if LIBEFA not in loaded or (release_of(loaded[LIBEFA]) or bundled) <= bundled:
        return {}
    tools = [path for prefix in loaded[LIBEFA].resolve().parents[1:3] if (path := prefix / "bin" / DEVINFO).exists()]
    files = {name: path.absolute() for name, path in loaded.items() if name.startswith(LIBRARIES)}
    return files | {path.name: path for path in tools[:1]}


def load_newer_than_bundled() -> None:
    """For this process. A run's processes have the library on their LD_LIBRARY_PATH already."""
    if libefa := newer_than_bundled(os.environ.get("LD_LIBRARY_PATH", "")).get(LIBEFA):
        ctypes.CDLL(str(libefa))
