"""Files that a command is asked to write."""

import os
from pathlib import Path

from srdlab.errors import UsageError


def output_path(option: str, given: str | None) -> Path | None:
    """Checked beforehand, so that a long run does not end with nowhere to put its results."""
    if given is None:
        return None
    path = Path(given).absolute()
    if path.is_dir():
        raise UsageError(f"{option}: '{given}' is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"{option}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"{option}: {path} is not writable")
    return path
