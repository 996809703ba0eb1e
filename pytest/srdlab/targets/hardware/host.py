"""The connection to one host: an ssh process here, and the agent that it starts there."""

import atexit
import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from srdlab.process.channel import Channel, Disconnected, Handler, Listener, TimedOut, start_thread
from srdlab.process.link import Link
from srdlab.targets.hardware import agent
from srdlab.targets.testbed import HostLost
from srdlab.util import installation
from srdlab.util.errors import SrdlabError, UsageError, last_line, located

THIS_HOST = "localhost"
SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=4")
PREAMBLE = "srdlab agent"
REPLY_SECONDS = 60
EXIT_SECONDS = 10


def command_for(name: str, ssh_command: str, python: str) -> list[str]:
    if python.startswith("-"):  # exec would take it for an option
        python = f"./{python}"
    script = f"echo {PREAMBLE}; exec {shlex.join(installation.link_server_command(python))}"
    return shell_command(name, ssh_command, script)


def shell_command(name: str, ssh_command: str, script: str) -> list[str]:
    if name == THIS_HOST:
        return ["/bin/sh", "-c", script]
    try:
        ssh = shlex.split(ssh_command)
    except ValueError as error:
        raise UsageError(f"--ssh-command: {error}") from None
    # ssh keeps the first value that it is given for an option, so the user's win.
    return [*ssh, *(word for option in SSH_OPTIONS for word in ("-o", option)), "-T", "--", name, script]


class Host:
    def __init__(
        self,
        name: str,
        command: list[str],
        python: str,
        inventory_call: tuple[Any, ...] = (agent.take_inventory,),
        explain_loss: Callable[[], str] | None = None,
        has_our_files: bool = False,
    ) -> None:
        """The command's standard input and output must be the agent's.

        The agent lists its cards by `inventory_call`, a function with its arguments. `explain_loss` says why the
        connection was lost, where the command's standard error would not. With `has_our_files`, the host's build is
        not compared with ours, which takes an emulated CPU long.
        """
        self.name, self.lost, self._explain_loss = name, False, explain_loss
        self._link, self._closing = Link(REPLY_SECONDS), threading.Event()
        self._loss_reason, self._stderr_offset = "", 0
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            # A new session keeps Ctrl-C from ssh, so that the agent can still be told to clean up.
            self._ssh = subprocess.Popen(
                command,
                stdin=self._link.server_stdin,
                stdout=self._link.server_stdout,
                stderr=self._stderr,
                start_new_session=True,
            )
        except OSError as error:
            self._link.close()
            self._stderr.close()
            raise SrdlabError(f"cannot reach {name}: cannot run {command[0]}: {error.strerror}") from None
        atexit.register(self.close)
        try:
            self._handshake(python, inventory_call, has_our_files)
        except BaseException:
            self.lost = True  # the agent has started nothing, so there is no clean-up to wait for
            self.close()
            raise

    def _handshake(self, python: str, inventory_call: tuple[Any, ...], has_our_files: bool) -> None:
        try:
            self._link.connect(f"{PREAMBLE}\n".encode())
        except (Disconnected, TimedOut):
            why = self._diagnose_loss()
            # EC2's images refuse the wrong user by a forced command, which names the right one on standard output.
            if printed := last_line(self._link.login_output.decode(errors="replace"), ""):
                why += f"; the login printed: {printed}"
            raise HostLost(f"cannot reach {self.name}: {why}") from None
        try:
            self.call(os.getpid)
            host_build = installation.build_id() if has_our_files else self.call(installation.build_id)
        except AttributeError:
            host_build = "one without a build id"
        except HostLost:
            problem = f"{self.name} cannot run srdlab with {python}: {self._diagnose_loss()}"
            raise SrdlabError(f"{problem}; install this build of srdlab there, or name another Python") from None
        if host_build != installation.build_id():
            builds = f"{self.name} has another build of srdlab ({host_build}) than this one ({installation.build_id()})"
            raise SrdlabError(f"{builds}; install the same there, or name another Python")
        # A login's banner says nothing about a later loss.
        self._stderr_offset = os.fstat(self._stderr.fileno()).st_size
        heartbeat = threading.Event()
        self.open_channel(agent.send_heartbeats, lambda _: heartbeat.set())
        start_thread(self._monitor, self.open_channel(agent.watch_lease), heartbeat)

        self.inventory: agent.Inventory = self.call(*inventory_call)
        if not self.inventory.cards:
            found = "; ".join(self.inventory.rejected) or "it has no RDMA device at all"
            raise SrdlabError(f"{self.name} has no EFA device that this user can open: {found}")

    def _monitor(self, lease: Channel, heartbeat: threading.Event) -> None:
        """Renews the lease, and disconnects from an agent whose heartbeats have stopped.

        Missed heartbeats are counted, and not elapsed time, so that suspending the controller loses no host.
        """
        missed = 0
        while not self._closing.wait(agent.HEARTBEAT_SECONDS) and self._ssh.poll() is None:
            with contextlib.suppress(Disconnected):
                lease.send("renew")
            missed = 0 if heartbeat.is_set() or self._link.has_unread() else missed + 1
            heartbeat.clear()
            if missed * agent.HEARTBEAT_SECONDS >= REPLY_SECONDS:
                self._loss_reason = self._loss_reason or self._diagnose_loss()
                self._kill_ssh()  # closes every channel, and so ends every wait on this host

    def _kill_ssh(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._ssh.pid, signal.SIGKILL)
        self._ssh.wait()

    def _diagnose_loss(self) -> str:
        if self._explain_loss:
            return self._explain_loss()
        try:
            ending = f"the connection ended with status {self._ssh.wait(1)}"
        except subprocess.TimeoutExpired:
            ending = "it has stopped answering"
        self._stderr.seek(self._stderr_offset)
        return last_line(self._stderr.read().decode(errors="replace"), ending).rstrip(".")

    def loss(self) -> HostLost:
        self.lost, self._loss_reason = True, self._loss_reason or self._diagnose_loss()
        return HostLost(f"lost the host {self.name}: {self._loss_reason}")

    def call(self, function: Callable[..., object], *arguments: object) -> Any:
        if self.lost:
            raise self.loss()
        try:
            self._link.submit(function, *arguments)
            with located(self.name):
                return self._link.result(REPLY_SECONDS)
        except (Disconnected, TimedOut):
            raise self.loss() from None

    def open_channel(self, handler: Handler, listener: Listener | None = None) -> Channel:
        return self._link.open_channel(handler, listener)

    def close(self) -> None:
        """Ends the agent's input, upon which the agent ends every command that it started."""
        atexit.unregister(self.close)
        self._closing.set()
        self._link.close()
        try:
            self._ssh.wait(0 if self.lost else EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._kill_ssh()
        self._stderr.close()


_connected: dict[tuple[str, str, str], Host] = {}


def connect(name: str, ssh_command: str, python: str) -> Host:
    """One connection serves every lab of this process."""
    key = name, ssh_command, python
    if key not in _connected:
        _connected[key] = Host(name, command_for(*key), python)
    return _connected[key]
