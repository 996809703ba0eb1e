"""The variables that give a process srdlab's tools, its provider, a chosen libfabric and the tap."""

import contextlib
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from srdlab.process import tools
from srdlab.util import installation, rdma_core, sanitizer

SRD = "libsrd-fi.so"


def joined(*parts: object) -> str:
    """A search path of the parts that are not empty."""
    return ":".join(str(part) for part in parts if part)


def _append_to_preload(env: dict[str, str], library: Path, directory: Path) -> None:
    """Puts the library last in LD_PRELOAD, by way of a symlink in the directory if its path needs one."""
    # LD_PRELOAD has no way to quote a space or a colon.
    if {" ", ":"} & set(str(library)):
        link = directory / library.name
        if not link.is_symlink():
            link.symlink_to(library)
        library = link
    inherited = env.get("LD_PRELOAD", "").replace(" ", ":").split(":")
    env["LD_PRELOAD"] = joined(*(entry for entry in inherited if not entry.endswith(library.name)), library)


def preload(env: dict[str, str], library: Path, directory: Path) -> None:
    """Preloads one of srdlab's libraries, and with it the one that keeps sanitizers working (sim/sanitizer)."""
    for each in (installation.SANITIZER, library):
        _append_to_preload(env, each, directory)
    # ASan refuses to start behind any preloaded library. Ours leave malloc to it, and sim/sanitizer checks the order.
    env["ASAN_OPTIONS"] = joined("verify_asan_link_order=0", env.get("ASAN_OPTIONS"))


def overridden(env: Mapping[str, str], overrides: Mapping[str, str]) -> dict[str, str]:
    """A command's own LD_PRELOAD goes before the node's, since in its place it would turn the model or the tap off."""
    preloads = joined(overrides.get("LD_PRELOAD"), env.get("LD_PRELOAD"))
    return {**env, **overrides} | ({"LD_PRELOAD": preloads} if preloads else {})


def _provider_path(env: Mapping[str, str], libfabric: Path | None) -> str:
    """FI_PROVIDER_PATH replaces libfabric's own search for providers, so it must name their folder too."""
    own = [folder / "libfabric" for folder in (libfabric, *installation.library_folders()) if folder]
    if libfabric and any(libfabric.glob("*-fi.so")):  # as in Intel's wheels
        own.insert(0, libfabric)
    path = env.get("FI_PROVIDER_PATH") or joined(next(filter(Path.is_dir, own), None))
    ours = f"+{installation.PROVIDERS / SRD}"
    entries = [entry for entry in path.split(":") if entry != ours]
    if any(entry.endswith(SRD) or os.path.exists(os.path.join(entry.removeprefix("@"), SRD)) for entry in entries):
        return path
    # Intel's libfabric passes over all folders but the first, but not over a file that is named with "+".
    # Under FI_SRD_AS_EFA, the first load of srd takes efa's name, and the second its own.
    loads = [ours] * (1 + ("FI_SRD_AS_EFA" in env))
    is_asked_for = len(loads) > 1 or "srd" in (env.get("FI_PROVIDER"), env.get("I_MPI_OFI_PROVIDER"))
    # The provider that is loaded first decides on the rdma-core, and another's may be the system's old one.
    return joined(*loads, *entries) if is_asked_for and not path.startswith("@") else joined(*entries, *loads)


def _put_newer_rdma_core_first(env: dict[str, str], directory: Path) -> Path | None:
    """Returns a folder of links. The real one may be the system's, and would override every program's RUNPATH."""
    files = rdma_core.newer_than_bundled(env.get("LD_LIBRARY_PATH", ""))
    if not files:
        return None
    links = directory / f"rdma-core-{zlib.crc32(repr(files).encode()):08x}"
    with contextlib.suppress(FileExistsError):
        links.mkdir()
        for name, path in files.items():
            (links / name).symlink_to(path)
    env["LD_LIBRARY_PATH"] = joined(env["LD_LIBRARY_PATH"], links)
    return links


def _suit_sanitized_libfabric(env: dict[str, str]) -> None:
    """sim/sanitizer restarts each process with the run-time that is named here."""
    library = rdma_core.libfabric_on(env.get("LD_LIBRARY_PATH", ""))
    env.pop("SRDLAB_SANITIZER", None)
    if build := library and sanitizer.build_of(library):
        env |= {name: joined(options, env.get(name)) for name, options in sanitizer.HALTING.items()}
        if build.runtime:
            env["SRDLAB_SANITIZER"] = build.runtime


def for_any_node(
    overrides: Mapping[str, str], libfabric: Path | None, tap: Path | None, directory: Path
) -> dict[str, str]:
    """A node's environment on any target: this process's, with srdlab's tools, the chosen libfabric and the tap."""
    env = {**os.environ, **overrides}
    env["FI_PROVIDER_PATH"] = _provider_path(env, libfabric)
    if libfabric:
        env["LD_LIBRARY_PATH"] = joined(libfabric, env.get("LD_LIBRARY_PATH"))
    newer_rdma_core = _put_newer_rdma_core_first(env, directory)
    env["PATH"] = tools.search_path(env.get("PATH", os.defpath), libfabric, directory, newer_rdma_core)
    _suit_sanitized_libfabric(env)
    if tap:
        preload(env, installation.TAP, tap.parent)
        # Otherwise srd and newer releases of libfabric drive the rings directly, and bypass the tap.
        env |= {"SRDLAB_TAP": str(tap), "FI_EFA_USE_DATA_PATH_DIRECT": "0", "FI_SRD_USE_DATA_PATH_DIRECT": "0"}
    return env


def encode(entries: Iterable[str]) -> bytes:
    """NUL-terminated entries, as the reaper and the stand-in for ssh read them."""
    return b"".join(os.fsencode(entry) + b"\0" for entry in entries)
