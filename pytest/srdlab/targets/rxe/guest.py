"""A QEMU guest with one rxe device and no network. It sees this machine's files, and has an agent for each node."""

import atexit
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from srdlab.process import link_server
from srdlab.process.spawn import LocalProcess
from srdlab.targets.hardware.host import PREAMBLE
from srdlab.targets.rxe import image
from srdlab.util import installation

NODES = 4
MEMORY = "4G"
CPU = "Nehalem"  # libc's routines for newer CPUs are slow to emulate
CONSOLE_LINES = 40
CRASH = re.compile(r"Kernel panic|BUG: |kernel BUG at|Oops|general protection fault")
NETWORK = "192.0.2"
# Without tsc=reliable, newer kernels can crash on several emulated CPUs. With norandmaps, QEMU need not
# translate a program again for each process.
KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 oops=panic tsc=reliable mitigations=off norandmaps"


def _start_script(python: str, nodes: int) -> str:
    variables = {**os.environ, "PATH": image.SEARCH_PATH, "TMPDIR": "/dev/shm/tmp", link_server.SLOWNESS_VARIABLE: "20"}
    lines = [
        "mkdir -m 1777 /dev/shm/tmp",
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items() if name.isidentifier()),
        f"cd {shlex.quote(os.getcwd())} 2>/dev/null || cd /",
        "ulimit -l unlimited",
        "ip link set lo up",
        "ip link add wire mtu 9000 type dummy",
        *(f"ip address add {NETWORK}.{node + 1}/24 dev wire" for node in range(NODES)),
        "ip link set wire up",
        "rdma link add rxe0 type rxe netdev wire",
    ]
    server = shlex.join(installation.link_server_command(python))
    for node in range(nodes):
        # lnx tells nodes apart by their host names.
        agent = f"echo node{node} >/proc/sys/kernel/hostname; echo {PREAMBLE}; exec {server}"
        port = f"/dev/$(basename /sys/class/virtio-ports/vport*p{node + 1})"
        lines.append(f"(exec <>{port} >&0; read -r wanted; exec unshare --uts /bin/sh -c {shlex.quote(agent)}) &")
    return "\n".join([*lines, "wait", ""])


def _option(*parts: object) -> str:
    return ",".join(str(part).replace(",", ",,") for part in parts)


class Guest:
    """The guest boots when this is constructed, and ends with this process."""

    def __init__(self) -> None:
        image.check_tools()
        qemu, boot = image.tool(image.QEMU), image.folder()
        self._folder = Path(tempfile.mkdtemp(prefix="srdlab-guest-"))
        atexit.register(shutil.rmtree, self._folder, ignore_errors=True)
        (self._folder / "start").write_text(_start_script(sys.executable, NODES))
        shared = "security_model=none", "readonly=on", "multidevs=remap"
        command = [
            "setsid",  # so that QEMU outlives Ctrl-C, and the agents can still clean up
            *(qemu, "-accel", "tcg", "-cpu", CPU, "-smp", "2", "-m", MEMORY, "-nic", "none", "-nodefaults"),
            *("-display", "none", "-serial", "stdio", "-no-reboot", "-append", KERNEL_OPTIONS),
            *("-kernel", str(boot / image.KERNEL), "-initrd", str(boot / image.INITRAMFS), "-device", "virtio-serial"),
            *("-virtfs", _option("local", "path=/", "mount_tag=root", *shared)),
            *("-virtfs", _option("local", f"path={self._folder}", "mount_tag=given", *shared)),
        ]
        for node in range(NODES):
            for end in ("in", "out"):
                os.mkfifo(self._folder / f"node{node}.{end}")
            command += ["-chardev", _option("pipe", f"id=node{node}", f"path={self._folder}/node{node}")]
            command += ["-device", f"virtserialport,chardev=node{node},nr={node + 1}"]
        keepalive_fd, self._keepalive_writer = os.pipe()
        with (self._folder / "console").open("wb") as console:
            self._qemu = LocalProcess(command, os.environ, keepalive_fd, subprocess.DEVNULL, console, console)
        os.close(keepalive_fd)
        atexit.register(self._qemu.close)

    def agent_command(self, node: int) -> list[str]:
        """A command whose input and output are those of the node's agent. The line that it sends starts the agent."""
        return ["/bin/sh", "-c", 'cat "$0.out" & exec >"$0.in"; echo; exec cat', f"{self._folder}/node{node}"]

    def explain_loss(self) -> str:
        self._qemu.wait(1)
        state = "does not answer" if self._qemu.status is None else "has stopped"
        lines = (self._folder / "console").read_text(errors="replace").splitlines()
        # A crash names its cause first, and its backtrace can be longer than what is shown.
        crash = next((index for index, line in enumerate(lines) if CRASH.search(line)), None)
        lines = lines[-CONSOLE_LINES:] if crash is None else lines[crash : crash + CONSOLE_LINES]
        return "\n    ".join([f"the guest {state}; its console" + (":" if lines else " is empty"), *lines])
