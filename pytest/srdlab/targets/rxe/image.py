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
FOREIGN_KERNEL = "Debian's kernel, which only Debian's apt can fetch: copy {} from a Debian machine"
SEARCH_PATH = os.pathsep.join((os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"))
QEMU = "qemu-system-x86_64"
# The package that has each program.
PACKAGES = {
    "apt-get": {QEMU: "qemu-system-x86", "rdma": "iproute2", "depmod": "kmod", "modprobe": "kmod"},
    "dnf": {QEMU: "qemu-system-x86", "rdma": "iproute"},
}


def _is_installed(name: str) -> bool:
    return shutil.which(name, path=SEARCH_PATH) is not None


def tool(name: str) -> str:
    return shutil.which(name, path=SEARCH_PATH) or name


def check_tools() -> None:
    """Names all that a guest lacks at once."""
    manager = "apt-get" if _is_installed("apt-get") else "dnf"
    missing = dict.fromkeys(package for name, package in PACKAGES[manager].items() if not _is_installed(name))
    needs = [f"some packages: sudo {manager} install {' '.join(missing)}"] if missing else []
    if manager != "apt-get" and not _cached().is_dir():
        needs.insert(0, FOREIGN_KERNEL.format(_cached()))
    if needs:
        raise SrdlabError(f"this host has no rxe device, and a guest needs {'; and '.join(needs)}")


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
    described = _run(work, tool("apt-cache"), "depends", "linux-image-amd64").decode()
    kernel = re.search(r"Depends: (linux-image-\S+)", described)
    if not kernel:
        raise SrdlabError(
            "cannot make the guest: apt knows no linux-image-amd64. On Debian, run apt-get update; "
            f"another system needs {FOREIGN_KERNEL.format(_cached())}"
        )
    _run(work, tool("apt-get"), "download", kernel[1], "busybox-static")
    root = work / "packages"
    (root / "usr/lib").mkdir(parents=True)
    for package in work.glob("*.deb"):
        _run(work, "dpkg-deb", "--extract", package, root)
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")
    return root


def _modules_in_order(root: Path, version: str) -> list[Path]:
    _run(root, tool("depmod"), "-b", root, version)
    listing = _run(root, tool("modprobe"), "-d", root, "-S", version, "-a", "--show-depends", *MODULES)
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


def _cached() -> Path:
    return installation.cache_folder() / f"rxe-{zlib.crc32(INIT.read_bytes() + repr(MODULES).encode()):08x}"


def folder() -> Path:
    """The cache folder with KERNEL and INITRAMFS, which the first call builds."""
    cache, wanted = installation.cache_folder(), _cached()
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
