"""The variables that give a process srdlab's tools, its provider, a chosen libfabric and the tap."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from srdlab.util import installation


def joined(*parts: object) -> str:
    return ":".join(str(part) for part in parts if part)


def preload(env: dict[str, str], library: Path, directory: Path) -> None:
    # LD_PRELOAD has no way to quote a space or a colon.
    if {" ", ":"} & set(str(library)):
        link = directory / library.name
        if not link.is_symlink():
            link.symlink_to(library)
        library = link
    theirs = env.get("LD_PRELOAD", "").replace(" ", ":").split(":")
    env["LD_PRELOAD"] = joined(*(entry for entry in theirs if not entry.endswith(library.name)), library)
    # AddressSanitizer refuses to start behind any preloaded library; ours do not replace malloc.
    env["ASAN_OPTIONS"] = joined("verify_asan_link_order=0", env.get("ASAN_OPTIONS"))


def for_any_node(own: Mapping[str, str], libfabric: Path | None, tap: Path | None) -> dict[str, str]:
    """What the model and hardware have in common: this process's variables, the tools, the run-time and the tap."""
    env = {**os.environ, **own}
    runtime_tools = libfabric and libfabric.parent / "bin"
    env["PATH"] = joined(env.get("PATH", os.defpath), runtime_tools, *installation.tool_folders())
    # The variable replaces libfabric's own folder of providers, so that is named too.
    own_providers = [
        path
        for folder in (libfabric, *installation.library_folders())
        if folder and (path := folder / "libfabric").is_dir()
    ]
    env["FI_PROVIDER_PATH"] = joined(env.get("FI_PROVIDER_PATH") or joined(*own_providers[:1]), installation.PROVIDERS)
    if libfabric:
        env["LD_LIBRARY_PATH"] = joined(libfabric, env.get("LD_LIBRARY_PATH"))
    if tap:
        preload(env, installation.TAP, tap.parent)
        # Otherwise newer releases of libfabric drive the rings themselves, past the tap.
        env |= {"SRDLAB_TAP": str(tap), "FI_EFA_USE_DATA_PATH_DIRECT": "0"}
    return env


def encode(entries: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(entry) + b"\0" for entry in entries)
