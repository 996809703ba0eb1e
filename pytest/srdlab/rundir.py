"""A run's private folder: its nodes' sysfs, and the symlink by which its processes find the fabric.

A named run also has a socket there, on which it hands the fabric to processes for which the symlink does not work.
"""

import errno
import os
import re
import shutil
import socket
import struct
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from srdlab.control.fabric import Fabric
from srdlab.spec.config import check_name
from srdlab.util.errors import SrdlabError, UsageError, unknown

__all__ = ["RunDirectory", "connect"]

MAX_PATH = 480
SOCKET = "socket"
ANSWER_SECONDS = 30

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


class Peer(NamedTuple):
    """The process at the other end of a connection, by this process's numbering."""

    pid: int  # 0 if this PID namespace cannot see it
    uid: int
    gid: int


def peer_of(connection: socket.socket) -> Peer:
    layout = struct.Struct("iII")
    return Peer(*layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)))


def _open_socket(folder: Path, attach: Callable[[socket.socket, str], None]) -> socket.socket:
    """Goes by a descriptor of the folder, whose own path may be too long for a socket's address."""
    folder_fd, end = os.open(folder, os.O_PATH), socket.socket(socket.AF_UNIX)
    try:
        attach(end, f"/proc/self/fd/{folder_fd}/{SOCKET}")
    except OSError:
        end.close()
        raise
    finally:
        os.close(folder_fd)
    return end


def listen(folder: Path) -> socket.socket:
    listener = _open_socket(folder, socket.socket.bind)
    listener.listen()
    return listener


def call(folder: Path) -> socket.socket:
    if not (folder / SOCKET).exists():
        raise UsageError("only a run that was started with --name can be joined")
    return _open_socket(folder, socket.socket.connect)


def receive_fabric(connection: socket.socket) -> tuple[Fabric, int]:
    """The fabric, and the keepalive descriptor of the run's folder."""
    connection.settimeout(ANSWER_SECONDS)
    try:
        fds = socket.recv_fds(connection, 1, 2)[1]
    except TimeoutError:
        raise SrdlabError(f"the run has not answered in {ANSWER_SECONDS} s; is it stopped?") from None
    if len(fds) != 2:
        raise SrdlabError("the run has refused this process: it is ending, or it is another user's")
    os.set_inheritable(fds[1], False)
    try:
        return Fabric.open(Path(f"/proc/self/fd/{fds[0]}")), fds[1]
    finally:
        os.close(fds[0])


def _temporary_folder() -> Path:
    return Path(tempfile.gettempdir()).resolve()


def _is_ours(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and path.stat().st_uid == os.getuid()


def _is_live(path: Path) -> bool:
    try:
        if not _is_ours(path):
            return False
        if (path / SOCKET).exists():
            call(path).close()
            return True
        return os.readlink(os.readlink(path / "fabric")).startswith("/memfd:srdlab-fabric")
    except OSError:
        return False


class RunDirectory:
    """The folder lasts until `remove`, or until every process has closed `keepalive_fd`, as a killed one does."""

    def __init__(self, fabric: Fabric | None, name: str | None, parent: Path | None = None) -> None:
        self.name = name or f"run-{os.urandom(4).hex()}"
        self.path = (parent or _temporary_folder()) / f"srdlab-{os.getuid()}-{self.name}"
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


def _folders() -> list[tuple[str, Path]]:
    """Every user's, each with its run's name. A container may know our user by another number than the folder has."""
    paths = sorted(_temporary_folder().glob("srdlab-*"))
    return [(found[1], path) for path in paths if (found := re.fullmatch(r"srdlab-\d+-(.+)", path.name))]


def _live_runs() -> dict[str, Path]:
    return {name: path for name, path in _folders() if _is_live(path)}


def find(name: str) -> Path:
    """The folder of this user's run with that name."""
    check_name(name)
    paths = [path for each, path in _folders() if each == name]
    if path := next(filter(_is_live, paths), None):
        return path
    if paths and not any(map(_is_ours, paths)):
        raise UsageError(f"the run '{name}' is another user's; a container must run as the user who started the run")
    if live := _live_runs():
        raise unknown("run", name, live)
    raise UsageError(f"no run named '{name}' is going in {_temporary_folder()}; TMPDIR says where to look")


def connect(name: str | None = None) -> Fabric:
    """The fabric of the run with that name, or else of the run that this process is in."""
    if name is None:
        if "SRDLAB_RUN" not in os.environ:
            names = ", ".join(_live_runs()) or "none"
            raise UsageError(f"this is not inside a run, so --name must say which one; going now: {names}")
        return Fabric.open(Path(os.environ["SRDLAB_RUN"], "fabric"))
    folder = find(name)
    if (folder / SOCKET).exists():
        with call(folder) as connection:
            # The symlink is better where it works, since it does so even while the run is stopped.
            if not os.readlink(folder / "fabric").startswith(f"/proc/{peer_of(connection).pid}/"):
                fabric, keepalive_fd = receive_fabric(connection)
                os.close(keepalive_fd)
                return fabric
    return Fabric.open(folder / "fabric")
