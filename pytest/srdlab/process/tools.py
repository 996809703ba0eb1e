"""A run's PATH: the user's own tools come first, then srdlab's, and last the distribution's, which may be far older."""

import contextlib
import os
import shutil
import zlib
from functools import cache
from pathlib import Path

from srdlab.util import installation

SYSTEM_FOLDERS = ("/usr/bin", "/bin", "/usr/sbin", "/sbin")
TOOL_PREFIXES = ("fi_", "ib_", "ibv_")


@cache
def _hidden(path: str, folders: tuple[Path, ...]) -> dict[str, Path]:
    """The tools of these folders for which that PATH finds the distribution's copy."""
    tools = {tool.name: tool for folder in reversed(folders) if folder.is_dir() for tool in folder.iterdir()}
    return {
        name: tool
        for name, tool in sorted(tools.items())
        if name.startswith(TOOL_PREFIXES) and os.path.dirname(shutil.which(name, path=path) or "") in SYSTEM_FOLDERS
    }


def search_path(path: str, libfabric: Path | None, directory: Path, rdma_core_tools: Path | None = None) -> str:
    """Only hidden tools move to the front, as links in the directory: a prefix may have a python or a ssh as well."""
    folders = (*filter(None, [libfabric and libfabric.parent / "bin", rdma_core_tools]), *installation.tool_folders())
    entries = [*filter(None, [path]), *map(str, folders)]
    if hidden := _hidden(path, folders):
        links = directory / f"tools-{zlib.crc32(repr(hidden).encode()):08x}"
        with contextlib.suppress(FileExistsError):
            links.mkdir()
            for name, tool in hidden.items():
                (links / name).symlink_to(tool)
        entries.insert(0, str(links))
    return ":".join(entries)
