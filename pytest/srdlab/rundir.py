"""A run's private folder: its nodes' sysfs, and the symlink by which its processes find the fabric."""

import errno
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from srdlab.control.fabric import Fabric
from srdlab.spec.config import check_name
from srdlab.util.errors import SrdlabError, UsageError, unknown

__all__ = ["RunDirectory", "connect"]

MAX_PATH = 480

# Waits for a line or the end of its input, and then removes the folder and the run's shared memory objects. For each
# object that a process creates, the preload library leaves a symlink shm.NAME whose target is the object's inode.
CLEANUP_SCRIPT = """
trap '' HUP INT TERM
read -r _
for record in "$FOLDER"/node*/shm.*; do
    object=/dev/shm/${record#"$FOLDER"/node*/shm.}
    [ -e "$object" ] && [ "$(stat -c %i "$object")" = "$(readlink "$record")" ] && rm -f "$object"
done
rm -rf "$FOLDER"
"""


def _prefix() -> str:
    return f"srdlab-{os.getuid()}-"


def _named(name: str) -> Path:
    return Path(tempfile.gettempdir()).resolve() / f"{_prefix()}{name}"


def _is_ours(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and path.stat().st_uid == os.getuid()


def _is_live(path: Path) -> bool:
    try:
        return _is_ours(path) and os.readlink(os.readlink(path / "fabric")).startswith("/memfd:srdlab-fabric")
    except OSError:
        return False


class RunDirectory:
    """The folder lasts until `remove`, or until every process has closed `keepalive_fd`, as a killed one does."""

    def __init__(self, fabric: Fabric | None, name: str | None) -> None:
        self.name = name or f"run-{os.urandom(4).hex()}"
        self.path = _named(self.name)
        if len(os.fsencode(self.path)) > MAX_PATH:
            raise SrdlabError(f"the temporary folder's path is longer than {MAX_PATH} bytes; set TMPDIR to another")
        if _is_live(self.path):
            raise UsageError(f"a run named '{self.name}' is already going")
        if _is_ours(self.path) and (self.path / "fabric").is_symlink():
            shutil.rmtree(self.path)
        if os.path.lexists(self.path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(self.path))

        # The cleanup process starts first, so that a SIGKILL at any moment leaves no folder.
        read_end, self.keepalive_fd = os.pipe()
        self._cleanup = subprocess.Popen(
            ["/bin/sh", "-c", CLEANUP_SCRIPT],
            env={"PATH": os.defpath, "FOLDER": str(self.path)},
            stdin=read_end,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        os.close(read_end)
        try:
            self.path.mkdir(mode=0o700)
        except OSError:
            self._cleanup.kill()
            self._cleanup.wait()
            os.close(self.keepalive_fd)
            raise
        if fabric:
            (self.path / "fabric").symlink_to(fabric.path)

    def remove(self) -> None:
        # Closing the pipe would not start the cleanup while a forked child still holds the pipe open.
        os.write(self.keepalive_fd, b"\n")
        os.close(self.keepalive_fd)
        self._cleanup.wait()


def _live_names() -> list[str]:
    return sorted(
        path.name.removeprefix(_prefix()) for path in _named("").parent.glob(f"{_prefix()}*") if _is_live(path)
    )


def connect(name: str | None = None) -> Fabric:
    """The fabric of the run with that name, or else of the run that this process is in."""
    if name is None:
        if "SRDLAB_RUN" not in os.environ:
            names = ", ".join(_live_names()) or "none"
            raise UsageError(f"this is not inside a run, so --name must say which one; going now: {names}")
        return Fabric.open(Path(os.environ["SRDLAB_RUN"], "fabric"))
    check_name(name)
    if not _is_live(_named(name)):
        raise unknown("run", name, _live_names()) if _live_names() else UsageError(f"no run named '{name}' is going")
    return Fabric.open(_named(name) / "fabric")
