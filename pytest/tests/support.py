"""What the tests share."""

import errno
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from srdlab import rundir, verbs
from srdlab.util import installation

TESTS = Path(__file__).parent
ROOT = TESTS.parents[1]
SRDLAB = str(Path(sys.executable).parent / "srdlab")
MPI_SETTINGS = {
    "mpich": {"MPIR_CVAR_CH4_NETMOD": "ofi", "MPIR_CVAR_NOLOCAL": 1},
    "openmpi": {
        "OMPI_ALLOW_RUN_AS_ROOT": 1,
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    },
}
IN_CHILD = "import pickle, sys; sys.path.insert(0, sys.argv[1]); pickle.load(open(sys.argv[2], 'rb'))()"


def runtime(name):
    """A prefix that `make test-all` installs."""
    prefix = ROOT / ".deps" / name
    if not (prefix / "lib/libfabric.so.1").exists():
        pytest.skip(f"needs .deps/{name}, which `make test-all` installs")
    return prefix


def without_randomisation():
    """A command's prefix. Older sanitizers cannot start with the address randomisation of newer kernels."""
    if subprocess.run(["setarch", "-R", "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("needs personality(ADDR_NO_RANDOMIZE), which containers forbid")
    return ["setarch", "-R"]


def srdlab(*words, timeout=90, **options):
    return subprocess.run([SRDLAB, *map(str, words)], capture_output=True, text=True, timeout=timeout, **options)


def reported(tmp_path, subcommand, *words, **options):
    """Runs srdlab with --report; returns the finished process and the report."""
    path = tmp_path / "report.json"
    done = srdlab(subcommand, "--report", path, *words, **options)
    return done, json.loads(path.read_text())


def with_small_disk(folder, size, *command, timeout=120, **options):
    """Runs the command with a tmpfs of that size on the folder, which only it sees."""
    script = f'mount -t tmpfs -o size={size} small "$0" && exec "$@"'
    own = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, folder]
    if subprocess.run([*own, "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("needs a user namespace in which to mount a tmpfs")
    return subprocess.run([*own, *map(str, command)], capture_output=True, text=True, timeout=timeout, **options)


def build(name, folder, *flags, stack=True):
    """Compiles a program of programs/ against the stack."""
    paths = [
        flag
        for prefix in (installation.stack_prefixes() if stack else [])
        for flag in (f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib")
    ]
    output = folder / name
    subprocess.run(
        ["cc", "-D_GNU_SOURCE", "-g", TESTS / f"programs/{name}.c", "-o", output, *paths, *flags],
        check=True,
        timeout=60,
    )
    return output


def mpi_command(mpi, program, folder):
    """Builds a program of programs/ with that MPI, to run on four ranks."""
    prefix = runtime(mpi)
    flags = f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"
    return [prefix / "bin/mpiexec", "-n", 4, build(program, folder, *flags, stack=False)]


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


@contextmanager
def fails_with(name):
    with pytest.raises(OSError) as raised:  # noqa: PT011
        yield
    assert raised.value.errno == getattr(errno, name), f"expected {name}, got {raised.value}"


@dataclass
class Link:
    """Two QPs that know each other, on the two cards of this node."""

    sender: verbs.QueuePair
    receiver: verbs.QueuePair
    peer: verbs.Peer
    way_back: verbs.Peer

    @classmethod
    def open(cls, **options):
        sender, receiver = (verbs.QueuePair(verbs.Card(nic), **options) for nic in (0, 1))
        return cls(sender, receiver, sender.peer(receiver), receiver.peer(sender))

    def source(self, content, **options):
        return verbs.Buffer(self.sender.card, content, **options)

    def sink(self, content, **options):
        return verbs.Buffer(self.receiver.card, content, **options)

    def post_receives(self, number, size=64):
        buffer = self.sink(number * size)
        for index in range(number):
            self.receiver.recv(buffer.part(index * size, size), id=index)
        return buffer

    def send_numbered(self, numbers):
        """One doorbell, so that no pause of this process comes between them."""
        with self.sender.batch():
            for number in numbers:
                self.sender.send(self.peer, inline=b"x", immediate=number, id=number)

    def arrivals(self, number):
        return [completion.immediate for completion in self.receiver.cq.wait(number)]

    def statuses(self, number=1):
        return [completion.status for completion in self.sender.cq.wait(number)]


def stays_empty(cq, seconds=0.05):
    time.sleep(seconds)
    return cq.poll() == []


def fabric():
    """The control API, for a test that runs inside."""
    return rundir.connect()
