"""One run of one contender. Each shows by the card's counters that its messages crossed the card."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from srdlab.bench import callgrind
from srdlab.bench.arena import Arena, Contender, Figures
from srdlab.lab import Lab, Result
from srdlab.util import installation
from srdlab.util.errors import EXIT_TIMEOUT, SrdlabError, Unavailable, last_line

WORKLOAD = "srdlab-workload"
TIMEOUT_SECONDS = 120
EXIT_NOT_FOUND = 127
# Two endpoints of one process would otherwise leave the card alone.
NO_SHM = {"FI_EFA_ENABLE_SHM_TRANSFER": "0", "FI_SRD_ENABLE_SHM_TRANSFER": "0"}
KINDS_OF_REQUEST = ("send", "rdma_read", "rdma_write")


@dataclass(frozen=True)
class Batch:
    """Sizes that one run of a fabtests program goes through."""

    sizes: tuple[int, ...]
    iterations: int
    window: int = 64

    @property
    def warm_up(self) -> int:
        return self.window * max(1, self.iterations // self.window // 4)


def _checked(program: str, result: Result) -> Result:
    if result.status == EXIT_NOT_FOUND and "cannot run" in result.output:
        raise Unavailable(last_line(result.output).removeprefix("srdlab: "))
    if result.status:
        ending = "timed out" if result.status == EXIT_TIMEOUT else f"exited with {result.status}"
        raise SrdlabError(f"{program} {ending}: {last_line(result.output)}")
    return result


def check_crossed(lab: Lab, transfers: int, payload_bytes: int) -> None:
    counters = [lab.counters(node) for node in range(lab.testbed.nodes)]
    requests, carried = (
        sum(node.get(f"{kind}_{what}", 0) for node in counters for kind in KINDS_OF_REQUEST)
        for what in ("wrs", "bytes")
    )
    if requests < transfers or carried < payload_bytes:
        raise SrdlabError(
            f"the card carried only {carried} bytes in {requests} requests, of {payload_bytes} bytes in {transfers}"
        )


def fabtests_times(output: str, sizes: Sequence[int]) -> dict[int, float]:
    """Microseconds for each transfer, by size, from the output of -m."""
    found = re.findall(r"xfer_size: (\d+),.* usec/xfer: (\d+\.\d+)", output)
    times = {int(size): float(time_us) for size, time_us in found}
    for size in sizes:
        if not times.get(size):
            raise SrdlabError(f"fabtests gave no time for {size} bytes: {last_line(output)}")
    return times


def _without_sleep(contender: Contender) -> Contender:
    if {" ", ":"} & set(str(installation.NO_SLEEP)):  # which LD_PRELOAD cannot hold, so the trial just takes longer
        return contender
    return contender.with_env({"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')}:{installation.NO_SLEEP}"})


def fabtests(arena: Arena, contender: Contender, program: str, batch: Batch, apart: bool = True) -> dict[int, float]:
    words = [*program.split(), "-m", "-p", contender.provider, "-S", "l:" + ",".join(map(str, batch.sizes))]
    words += ["-I", str(batch.iterations), "-w", str(batch.warm_up), "-W", str(batch.window)]
    words += ["-f", contender.provider] * contender.uses_card  # and not its direct path
    words += map(str, contender.words)
    server, client = ([*pin, *words] for pin in arena.pins(apart))
    contender = _without_sleep(contender) if arena.on_model else contender
    # shm works only within a node, and the card is left alone there.
    with arena.lab(contender, nodes=2 if contender.uses_card else 1) as lab:
        result = lab.pair(server, client, TIMEOUT_SECONDS, check=False)
        if contender.provider == "shm" and result.status and "fi_getinfo" in result.output:
            raise Unavailable("is not offered by libfabric here; see 'srdlab doctor'")
        _checked(words[0], result)
        if contender.uses_card:
            check_crossed(lab, batch.iterations * len(batch.sizes), batch.iterations * sum(batch.sizes))
    return fabtests_times(result.outputs[1], batch.sizes)


def _figures(output: str) -> dict[str, float]:
    return {name: float(value) for name, value in re.findall(r"^figure (\w+) (\S+)$", output, re.MULTILINE)}


def _workload(contender: Contender, *words: object) -> list[str]:
    return [WORKLOAD, "-p", contender.provider, *map(str, (*contender.words, *words))]


def libfabric_version(arena: Arena, contender: Contender) -> str:
    with arena.lab(contender) as lab:
        result = _checked(WORKLOAD, lab.run([WORKLOAD, "version"], check=False))
    return "{major:.0f}.{minor:.0f}".format(**_figures(result.output))


def alone(arena: Arena, contender: Contender, *words: object, transfers: int, under: Sequence[str] = ()) -> Figures:
    """A workload of one process."""
    with arena.lab(contender.with_env(NO_SHM)) as lab:
        result = lab.run([*under, *_workload(contender, *words)], timeout=TIMEOUT_SECONDS, check=False)
        _checked(WORKLOAD, result)
        check_crossed(lab, transfers, 8 * transfers)
    return _figures(result.output)


def instructions(arena: Arena, contender: Contender, workload: str, iterations: int, transfers: int) -> Figures:
    """For each iteration, by owner and in all."""
    if not arena.on_model:
        raise Unavailable("is counted only on the model")
    if not shutil.which("valgrind"):
        raise Unavailable("needs valgrind")
    with tempfile.TemporaryDirectory(prefix="srdlab-bench-") as folder:
        output = Path(folder, "callgrind")
        words = "-s", "-n", iterations, workload
        figures = alone(arena, contender, *words, transfers=transfers, under=callgrind.command(output))
        counts: dict[str, float] = {**dict.fromkeys(callgrind.PARTS, 0), **callgrind.read(output, 1)}
        if figures.get("empty_polls"):
            for part, count in callgrind.read(output, 2).items():
                counts[part] -= count * figures["empty_polls"] / figures["counted_empty_polls"]
    if counts["provider"] <= 0:
        raise SrdlabError("callgrind counted nothing in libfabric")
    each = {part: count / iterations for part, count in counts.items()}
    return {**each, "all": sum(each.values()) - each["program"]}


def startup(arena: Arena, contender: Contender) -> Figures:
    pins = arena.pins()
    server, client = ([*pins[rank], *_workload(contender, "-r", rank, "startup")] for rank in (0, 1))
    with arena.lab(contender) as lab:
        place = ["{server}", "{port}"]
        result = _checked(WORKLOAD, lab.pair([*server, *place], [*client, *place], TIMEOUT_SECONDS, check=False))
        check_crossed(lab, 1, 8)
    figures = _figures(result.outputs[1])
    return {"ms": figures["ns"] / 1e6, "getinfo_ms": figures["getinfo_ns"] / 1e6, "MiB": figures["bytes"] / 2**20}


def all_to_all(arena: Arena, contender: Contender, nodes: int, exchanges: int) -> Figures:
    cores = ",".join(pin[-1] for pin in arena.pins())
    started = time.monotonic()
    with arena.lab(contender, nodes) as lab, tempfile.TemporaryFile("a+b") as log:
        address, port = lab.testbed.server_address()
        processes = []
        for rank in range(nodes):
            command = _workload(contender, "-n", exchanges, "-r", rank, "-R", nodes, "all-to-all", address, port)
            processes.append(lab.start(["taskset", "-c", cores, *command], rank, stdout=log, stderr=log))
            while not rank and not processes[0].listens(port) and time.monotonic() - started < TIMEOUT_SECONDS:
                if processes[0].wait(0.01) is not None:
                    break
        outcome = lab.testbed.wait(processes, TIMEOUT_SECONDS)
        log.seek(0)
        output = _checked(WORKLOAD, Result(outcome.status, [], [log.read().decode(errors="replace")], None)).output
        messages = exchanges * nodes * (nodes - 1)
        check_crossed(lab, messages, 8 * messages)
    ranks = [_figures(line) for line in output.splitlines()]
    return {
        "s": time.monotonic() - started,
        "ms": max(each.get("ns", 0) for each in ranks) / 1e6,
        "MiB": sum(each.get("bytes", 0) for each in ranks) / nodes / 2**20,
    }


def launch() -> Figures:
    started = time.monotonic()
    done = subprocess.run([sys.executable, "-P", "-m", "srdlab", "run", "--", "true"], capture_output=True)
    if done.returncode:
        raise SrdlabError(f"it exited with {done.returncode}: {last_line(done.stderr.decode(errors='replace'))}")
    return {"s": time.monotonic() - started}
