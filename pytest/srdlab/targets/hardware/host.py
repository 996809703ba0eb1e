"""The way to one host: ssh, and the agent at its far end."""

import atexit
import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import execnet

from srdlab.process import link
from srdlab.targets.hardware import agent
from srdlab.targets.testbed import HostLost
from srdlab.util import installation
from srdlab.util.errors import SrdlabError, UsageError, last_line, located

THIS_HOST = "localhost"
SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=4")
PREAMBLE = "srdlab agent"
ANSWER_SECONDS = 60
EXIT_SECONDS = 10


def command_for(name: str, ssh_command: str, python: str) -> list[str]:
    if python.startswith("-"):  # which exec would take for an option
        python = f"./{python}"
    script = f"echo {PREAMBLE}; exec {shlex.join(installation.far_side(python))}"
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
        survey: tuple[Any, ...] = (agent.survey,),
        explain_silence: Callable[[], str] | None = None,
    ) -> None:
        """The command leads to the agent. survey is a function with its arguments, to be called there."""
        self.name, self.lost, self._explain_silence = name, False, explain_silence
        self._link, self._closing = link.Link(ANSWER_SECONDS), threading.Event()
        self._why_lost, self._old_complaints = "", 0
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            # In a session of its own, it outlives Ctrl-C and can still clean up.
            self._ssh = subprocess.Popen(
                command,
                stdin=self._link.their_input,
                stdout=self._link.their_output,
                stderr=self._complaints,
                start_new_session=True,
            )
        except OSError as error:
            self._link.close()
            self._complaints.close()
            raise SrdlabError(f"cannot reach {name}: cannot run {command[0]}: {error.strerror}") from None
        atexit.register(self.close)
        try:
            self._meet(python, survey)
        except BaseException:
            self.lost = True  # it has started nothing, so there is no clean-up to wait for
            self.close()
            raise

    def _meet(self, python: str, survey: tuple[Any, ...]) -> None:
        try:
            self._link.connect(f"{PREAMBLE}\n".encode())
        except (link.Gone, link.Silent):
            raise HostLost(f"cannot reach {self.name}: {self._last_words()}") from None
        try:
            theirs = self.call(version, "srdlab")
        except HostLost:
            problem = f"{self.name} cannot run srdlab with {python}: {self._last_words()}"
            raise SrdlabError(f"{problem}; install srdlab there, or name another Python") from None
        if theirs != version("srdlab"):
            raise SrdlabError(
                f"{self.name} has srdlab {theirs}, and this is {version('srdlab')}; they must be the same"
            )
        # A login's banner says nothing about a later loss.
        self._old_complaints = os.fstat(self._complaints.fileno()).st_size
        channels = self.stream_to(agent.hold_lease), self.stream_to(agent.give_pulse)
        with link.signals_blocked():
            threading.Thread(target=self._keep_in_touch, args=channels, daemon=True).start()

        self.survey: agent.Survey = self.call(*survey)
        if not self.survey.cards:
            found = "; ".join(self.survey.others) or "it has no RDMA device at all"
            raise SrdlabError(f"{self.name} has no EFA device that this user can open: {found}")

    def _keep_in_touch(self, lease: execnet.Channel, pulse: execnet.Channel) -> None:
        """It counts its own turns and not the time, so that a controller that was suspended blames no host."""
        heard, silent_turns = threading.Event(), 0
        pulse.setcallback(lambda _: heard.set())
        while not self._closing.wait(agent.PULSE_SECONDS) and self._ssh.poll() is None:
            with contextlib.suppress(OSError):
                lease.send(None)
            silent_turns = 0 if heard.is_set() or self._link.has_unread() else silent_turns + 1
            heard.clear()
            if silent_turns * agent.PULSE_SECONDS >= ANSWER_SECONDS:
                self._why_lost = self._why_lost or self._last_words()
                self._hang_up()  # which ends every wait for it

    def _hang_up(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._ssh.pid, signal.SIGKILL)
        self._ssh.wait()

    def _last_words(self) -> str:
        if self._explain_silence:
            return self._explain_silence()
        try:
            ending = f"the connection ended with status {self._ssh.wait(1)}"
        except subprocess.TimeoutExpired:
            ending = "it has stopped answering"
        self._complaints.seek(self._old_complaints)
        return last_line(self._complaints.read().decode(errors="replace"), ending).rstrip(".")

    def loss(self) -> HostLost:
        self.lost, self._why_lost = True, self._why_lost or self._last_words()
        return HostLost(f"lost the host {self.name}: {self._why_lost}")

    def call(self, function: Callable[..., object], *arguments: object) -> Any:
        if self.lost:
            raise self.loss()
        try:
            self._link.submit(function, *arguments)
            with located(self.name):
                return self._link.result(ANSWER_SECONDS)
        except (link.Gone, link.Silent):
            raise self.loss() from None

    def stream_to(self, function: Callable[[execnet.Channel], None]) -> execnet.Channel:
        try:
            return self._link.stream_to(function)
        except link.Gone:
            raise self.loss() from None

    def close(self) -> None:
        """At the end of its input, the agent ends everything that it started."""
        atexit.unregister(self.close)
        self._closing.set()
        self._link.close()
        try:
            self._ssh.wait(0 if self.lost else EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._hang_up()
        self._complaints.close()


_connected: dict[tuple[str, str, str], Host] = {}


def connect(name: str, ssh_command: str, python: str) -> Host:
    """One connection serves every lab of this process."""
    key = name, ssh_command, python
    if key not in _connected:
        _connected[key] = Host(name, command_for(*key), python)
    return _connected[key]
