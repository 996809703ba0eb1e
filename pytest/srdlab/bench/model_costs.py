"""Costs of the model and the command that should not grow: with a process's mappings, a run's nodes, a trace's size."""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from srdlab.bench.figures import Comparison
from srdlab.bench.measures import COUNTED_ONCE, ROUNDS, M, Rows, measure
from srdlab.bench.runner import EFA, Contender, Figures, Runner
from srdlab.bench.trials import TIMEOUT_SECONDS
from srdlab.util.errors import SrdlabError, last_line
from srdlab.util.values import show_size

MAPPINGS, NODES = 10000, 64
TRACE_SIZES = 8 * M, 64 * M

# Prints the median time in microseconds. The other mappings lie below the buffer, and so are listed before it.
REGISTER = """
import mmap, statistics, sys, time
from srdlab import verbs
card = verbs.Card()
buffer = verbs.Buffer(card, 2**20)
buffer.deregister()
others = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(int(sys.argv[1]))]
times = []
for _ in range(200):
    started = time.perf_counter_ns()
    region = verbs.MemoryRegion(card, buffer.local.address, buffer.local.length)
    times.append(time.perf_counter_ns() - started)
    region.deregister()
print(statistics.median(times) / 1000)
"""
# Runs the command, and prints its peak memory in KiB. Unlike ru_maxrss, VmHWM does not start from the parent's.
COMMAND = """
import sys
from srdlab.cli import main
status = main(sys.argv[1:])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
sys.exit(status)
"""


def _named(name: str, *args: object) -> Contender:
    return replace(EFA, name=name, args=args)


def _command(*words: object) -> Figures:
    started = time.monotonic()
    try:
        command = [sys.executable, "-P", "-c", COMMAND, *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise SrdlabError(f"srdlab {words[0]} timed out") from None
    if done.returncode:
        raise SrdlabError(f"srdlab {words[0]} exited with {done.returncode}: {last_line(done.stderr)}")
    return {"s": time.monotonic() - started, "MiB": int(last_line(done.stdout)) / 1024}


@measure(needs_model=True)
def registration(runner: Runner) -> Rows:
    """registering 1 MiB, in a process with many mappings and with few"""

    def trial(contender: Contender) -> Figures:
        with runner.lab(EFA, nodes=1) as lab:
            result = lab.run([lab.python, "-P", "-c", REGISTER, *map(str, contender.args)], check=False)
        if result.status:
            raise SrdlabError(f"registering exited with {result.status}: {last_line(result.output)}")
        return {"us": float(last_line(result.output))}

    few, many = _named("few mappings", 0), _named(f"{MAPPINGS} mappings", MAPPINGS)
    results = runner.run([few, many], trial, ROUNDS)
    yield results.row("us", "time", "us", Comparison(many.name, (few.name,), at_most=2))


@measure(needs_model=True)
def launch_instances(runner: Runner) -> Rows:
    """starting and ending many whole instances, beside a plain run"""
    plain, large = _named("plain"), _named(f"{NODES} p5en nodes", "--instance", "p5en", "--nodes", NODES)
    results = runner.run([plain, large], lambda each: _command("run", *each.args, "--", "true"), ROUNDS)
    yield results.row("s", "from start to exit", "s", Comparison(large.name, (plain.name,), at_most=10))


@measure(needs_model=True)
def trace_memory(runner: Runner) -> Rows:
    """srdlab trace --last 2, on a short trace and on a long one"""

    def trial(contender: Contender) -> Figures:
        with tempfile.TemporaryDirectory(prefix="srdlab-bench-") as folder:
            path = Path(folder, "trace")
            _command("pair", "--device", "c5n", "--trace", path, "--", "srdlab-transfer")
            section = path.read_bytes()
            with path.open("ab") as file:  # pcapng files can be joined end to end
                file.writelines([section] * (sizes[contender.name] // len(section)))
            return _command("trace", "--last", 2, path)

    sizes = {show_size(size): size for size in TRACE_SIZES}
    short, long = sizes
    results = runner.run([_named(name) for name in sizes], trial, COUNTED_ONCE)
    yield results.row("MiB", "peak memory", "MiB", Comparison(long, (short,), at_most=1.1))
    yield results.row("s", "time", "s")
