"""The agent on a host: it lists the cards, reads their counters, owns the tap, and starts and ends commands."""

import atexit
import contextlib
import ipaddress
import os
import queue
import select
import shutil
import socket
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from srdlab import verbs
from srdlab.control.state import FaultState
from srdlab.control.tap import Post, Tap
from srdlab.process import environment, fork_client
from srdlab.process.channel import Channel, Disconnected, TimedOut
from srdlab.process.spawn import LocalProcess
from srdlab.spec import releases
from srdlab.spec.config import libfabric_in
from srdlab.targets.testbed import CardFacts
from srdlab.util.errors import SrdlabError

CARDS = Path("/sys/class/infiniband")
LEASE_SECONDS = 60
HEARTBEAT_SECONDS = 5
CHUNK_SIZE = 1 << 16
COUNTER_FOLDERS = ("hw_counters", "ports/1/hw_counters")
LONGEST_JIFFY_MS = 10
FETCH_POLL_SECONDS = 1

_host_nodes: set["HostNode"] = set()
_processes: dict[int, LocalProcess] = {}
_fetches: dict[str, Future[Path]] = {}


@dataclass(frozen=True)
class Inventory:
    address: str  # the address at which other hosts reach this one
    cards: list[CardFacts]
    rejected: list[str]  # each RDMA device that cannot be used, with the reason
    env: dict[str, str] = field(default_factory=dict)  # the variables that programs need to find these cards


def _own_address() -> str:
    connection = os.environ.get("SSH_CONNECTION", "").split()
    return connection[2] if connection else socket.gethostname()


def take_inventory() -> Inventory:
    cards, rejected = [], []
    for name in sorted(os.listdir(CARDS) if CARDS.is_dir() else ()):
        try:
            card = verbs.Card(name)
        except OSError as error:
            rejected.append(f"{name}: {error.strerror or error}")
            continue
        abilities = card.can_read, card.can_write, card.can_write_unsolicited
        gid = str(ipaddress.IPv6Address(card.gid))
        cards.append(CardFacts(card.name, gid, card.attributes.vendor_part_id, card.port.max_msg_sz, *abilities))
        card.free_pd()
        card.close()
    return Inventory(_own_address(), cards, rejected)


def _numbers_in(files: Iterable[Path]) -> dict[str, int]:
    """Skips what cannot be read: a card refuses some counters, and drivers differ in which folders they have."""
    numbers = {}
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            numbers[file.name] = int(file.read_bytes())
    return numbers


def read_counters(cards: Sequence[str]) -> list[dict[str, int]]:
    folders = [[CARDS / card / folder for folder in COUNTER_FOLDERS] for card in cards]
    lifespans = [_numbers_in([folder / "lifespan"]).get("lifespan", 0) for pair in folders for folder in pair]
    # The kernel caches the counters for `lifespan` milliseconds, rounded up to its next clock tick.
    if longest_ms := max(lifespans):
        time.sleep((longest_ms + LONGEST_JIFFY_MS) / 1000)
    return [
        _numbers_in(file for folder in pair for file in folder.glob("*") if file.name != "lifespan") for pair in folders
    ]


def _fetch(release: str, fetch: Future[Path]) -> None:
    try:
        fetch.set_result(releases.prefix_of(release))
    except (SrdlabError, OSError) as error:
        fetch.set_exception(error)


def await_prefix(libfabric: str) -> str | None:
    """The prefix that --libfabric means on this host; None while it is still being fetched."""
    if not releases.is_release(libfabric):
        return libfabric
    if libfabric not in _fetches:
        _fetches[libfabric] = Future()
        threading.Thread(target=_fetch, args=(libfabric, _fetches[libfabric]), daemon=True).start()
    try:
        _fetches[libfabric].exception(FETCH_POLL_SECONDS)
    except TimeoutError:
        return None
    return str(_fetches.pop(libfabric).result())


class HostNode:
    """This host as a node of one run: its tap, environment and files, and its lock on the cards."""

    def __init__(
        self, cards: Sequence[CardFacts], node: int, seed: int, tapped: bool, libfabric: str, env: Mapping[str, str]
    ) -> None:
        library_folder = libfabric_in(libfabric) if libfabric else None
        self._cards, self._shm_paths = cards, list[str]()
        self._lock_socket = socket.socket(socket.AF_UNIX)
        self._folder = Path(tempfile.mkdtemp(prefix="srdlab-host-"))
        _host_nodes.add(self)
        if tapped:
            self._tap = Tap(self._folder, node, seed)
        self.env = environment.for_any_node(env, library_folder, self._tap.path if tapped else None, self._folder)

    def try_lock(self) -> bool:
        """Counters cover a whole card, so only one run may use the cards at a time.

        The lock is an abstract socket's name, which the kernel frees however the agent ends.
        """
        try:
            self._lock_socket.bind(f"\0srdlab-{self._cards[0].gid}")
        except OSError:
            return False
        self._baseline = read_counters([card.name for card in self._cards])
        return True

    def counters(self, nics: Sequence[int]) -> list[dict[str, int]]:
        """The change in each of these cards' counters since the lock was taken."""
        now = read_counters([self._cards[nic].name for nic in nics])
        return [
            {name: value - self._baseline[nic][name] for name, value in card.items() if name in self._baseline[nic]}
            for nic, card in zip(nics, now, strict=True)
        ]

    def tap_counters(self) -> dict[str, int]:
        return self._tap.counters()

    def packets(self) -> Counter[str]:
        return self._tap.packets()

    def posts(self, start: int) -> tuple[list[Post], int]:
        return self._tap.posts(start)

    def add_cards(self, nodes_by_gid: Mapping[str, int]) -> None:
        for gid, node in nodes_by_gid.items():
            self._tap.add_card(gid, node)

    def add_fault(self, spec: str) -> int:
        return self._tap.add_fault(spec)

    def remove_fault(self, fault_id: int) -> None:
        self._tap.remove_fault(fault_id)

    def faults(self) -> list[FaultState]:
        return self._tap.faults()

    def remove_afterwards(self, paths: Sequence[str]) -> None:
        self._shm_paths += paths

    def close(self) -> None:
        try:
            _host_nodes.remove(self)
        except KeyError:  # watch_lease() is closing this node in another thread
            return
        for path in self._shm_paths:
            Path(path).unlink(missing_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._lock_socket.close()
        vars(self).clear()  # frees the tap now: link.keep() holds this object until the agent exits


def listens(pid: int, port: int | None) -> bool:
    return pid in _processes and _processes[pid].listens(port)


def _write_stdin(chunks: queue.SimpleQueue[bytes], fd: int) -> None:
    with contextlib.suppress(BrokenPipeError), open(fd, "wb") as pipe:
        while chunk := chunks.get():
            pipe.write(chunk)
            pipe.flush()


def _handle_requests(channel: Channel, process: LocalProcess, stdin: queue.SimpleQueue[bytes], close_fd: int) -> None:
    """Closes close_fd when the controller asks for the command's end, or disconnects."""
    with contextlib.suppress(Disconnected), open(close_fd, "wb") as close_pipe:
        while True:
            match channel.receive():
                case "stdin", chunk:
                    stdin.put(chunk)
                case "signal", number if process.ended_at == float("inf"):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process.pid, number)
                case "close", _:
                    close_pipe.close()


def _relay_output(channel: Channel, process: LocalProcess, outputs: dict[int, str], closing: int) -> None:
    """Sends output and the exit code. Once `closing` is readable, ends the command and sends the remaining output."""
    watched, reported = [closing, process.fileno()], False
    while watched or outputs:
        ready = select.select([*outputs, *watched], [], [])[0]
        for fd in outputs.keys() & ready:
            if chunk := os.read(fd, CHUNK_SIZE):
                channel.send((outputs[fd], chunk))
            else:
                os.close(fd)
                del outputs[fd]
        if closing in ready:
            process.close()
            watched = []
        # Pending output goes first, so that a controller that has the exit code also has all that the command wrote.
        if not reported and process.status is not None and not select.select(list(outputs), [], [], 0)[0]:
            channel.send(("exit", -process.signal if process.signal else process.status))
            watched, reported = watched[:1], True


def run_command(channel: Channel) -> None:
    """Serves one RemoteProcess; process.py lists the messages."""
    host_node, command, env, merged = channel.receive()
    (stdin, stdin_writer), (out, stdout), (closing, close_fd) = os.pipe(), os.pipe(), os.pipe()
    err, stderr = (out, os.dup(stdout)) if merged else os.pipe()
    try:
        env = environment.overridden(host_node.env, env)
        process = fork_client.launch(command, env, closing, stdin=stdin, stdout=stdout, stderr=stderr)
    except SrdlabError as error:
        for fd in {stdin_writer, out, err, closing, close_fd}:
            os.close(fd)
        channel.send(("error", str(error)))
        return
    finally:
        for fd in (stdin, stdout, stderr):
            os.close(fd)
    _processes[process.pid] = process
    # Input has a thread of its own, so that a command that does not read can still be signalled and closed.
    chunks = queue.SimpleQueue[bytes]()
    threading.Thread(target=_write_stdin, args=(chunks, stdin_writer), daemon=True).start()
    threading.Thread(target=_handle_requests, args=(channel, process, chunks, close_fd), daemon=True).start()
    try:
        channel.send(("pid", process.pid))
        _relay_output(channel, process, {err: "stderr", out: "stdout"}, closing)
    finally:
        chunks.put(b"")
        process.close()
        os.close(closing)
        del _processes[process.pid]


@atexit.register
def _clean_up() -> None:
    for host_node in list(_host_nodes):
        host_node.close()


def watch_lease(channel: Channel) -> None:
    """Exits unless the controller keeps renewing its lease, since a controller can vanish with the connection open.

    The reapers end every command when the agent exits.
    """
    try:
        while True:
            channel.receive(LEASE_SECONDS)
    except TimedOut:
        _clean_up()
        os._exit(SrdlabError.exit_status)


def send_heartbeats(channel: Channel) -> None:
    """Lets the controller notice an agent that hangs with the connection open."""
    while True:
        try:
            channel.receive(HEARTBEAT_SECONDS)  # a sleep that raises Disconnected when the connection ends
        except TimedOut:
            channel.send("heartbeat")
