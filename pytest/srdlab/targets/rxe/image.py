"""What the guest boots: Debian's kernel, and an initramfs that mounts this machine's files. Both are made once."""

import lzma
import os
import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path

from srdlab.util import installation
from srdlab.util.errors import SrdlabError, say

INIT = Path(__file__).with_name("init")
KERNEL, INITRAMFS = "vmlinuz", "initramfs.cpio"
# rdma_rxe needs crc32_generic, but does not declare the dependency.
MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "dummy", "crc32_generic", "rdma_rxe")
STEP_SECONDS = 600
SEARCH_PATH = os.pathsep.join((os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"))


def tool(name: str, package: str) -> str:
    path = shutil.which(name, path=SEARCH_PATH)
    if not path:
        raise SrdlabError(f"this host has no rxe device, and a guest needs {name}, of Debian's package {package}")
    return path


def _run(folder: Path, *command: object, stdin: bytes = b"") -> bytes:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words,
            cwd=folder,
            input=stdin,
            env={**os.environ, "LC_ALL": "C"},
            capture_output=True,
            timeout=STEP_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise SrdlabError(f"cannot make the guest: {words[0]} took more than {STEP_SECONDS} s") from None
    if done.returncode:
        raise SrdlabError(f"cannot make the guest: {' '.join(words)}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _unpack_packages(work: Path) -> Path:
    described = _run(work, tool("apt-cache", "apt"), "depends", "linux-image-amd64").decode()
    kernel = re.search(r"Depends: (linux-image-\S+)", described)
    if not kernel:
        raise SrdlabError("cannot make the guest: apt knows no linux-image-amd64; run apt-get update")
    _run(work, tool("apt-get", "apt"), "download", kernel[1], "busybox-static")
    root = work / "packages"
    (root / "usr/lib").mkdir(parents=True)
    for package in work.glob("*.deb"):
        _run(work, "dpkg-deb", "--extract", package, root)
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")
    return root


def _modules_in_order(root: Path, version: str) -> list[Path]:
    _run(root, tool("depmod", "kmod"), "-b", root, version)
    listing = _run(root, tool("modprobe", "kmod"), "-d", root, "-S", version, "-a", "--show-depends", *MODULES)
    return [Path(path) for path in dict.fromkeys(re.findall(r"^insmod (.*\.ko\S*)", listing.decode(), re.MULTILINE))]


def _make(work: Path) -> Path:
    root = _unpack_packages(work)
    kernel = next(root.glob("boot/vmlinuz-*"))
    tree, made = work / "tree", work / "made"
    tree.mkdir()
    made.mkdir()
    for index, module in enumerate(_modules_in_order(root, kernel.name.removeprefix("vmlinuz-"))):
        content = module.read_bytes()
        (tree / f"{index:02}.ko").write_bytes(lzma.decompress(content) if module.suffix == ".xz" else content)
    busybox = shutil.copy(next(root.glob("**/bin/busybox")), tree)
    Path(shutil.copy(INIT, tree)).chmod(0o755)
    names = "\n".join(os.listdir(tree)).encode()
    (made / INITRAMFS).write_bytes(_run(tree, busybox, "cpio", "-o", "-H", "newc", stdin=names))
    shutil.copy(kernel, made / KERNEL)
    return made


def folder() -> Path:
    """The cache folder with KERNEL and INITRAMFS, which the first call builds."""
    cache = installation.cache_folder()
    wanted = cache / f"rxe-{zlib.crc32(INIT.read_bytes() + repr(MODULES).encode()):08x}"
    if wanted.is_dir():
        return wanted
    say(f"fetching Debian's kernel for the guest, into {wanted}")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as work:
            _make(Path(work)).rename(wanted)
    except OSError as error:
        if not wanted.is_dir():  # if the folder exists, another process built it first
            raise SrdlabError(f"cannot make the guest in {cache}: {error}") from None
    return wanted
