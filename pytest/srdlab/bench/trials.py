"""Trials: one run of one contender. Each checks the card's counters, to prove which way its messages went."""

import json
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

from srdlab.bench import callgrind, record
from srdlab.bench.runner import Contender, Figures, Runner
from srdlab.lab import Lab, Result
from srdlab.util import installation
from srdlab.util.errors import EXIT_NOT_FOUND, EXIT_TIMEOUT, SrdlabError, Unavailable, last_line

WORKLOAD = "srdlab-workload"
TIMEOUT_SECONDS = 120
# Two endpoints of one process would otherwise bypass the card through shm.
NO_SHM = {"FI_EFA_ENABLE_SHM_TRANSFER": "0", "FI_SRD_ENABLE_SHM_TRANSFER": "0"}
KINDS_OF_REQUEST = ("send", "rdma_read", "rdma_write")


@dataclass(frozen=True)
class Transfers:
    """What one run of a fabtests program transfers: so many iterations of each size."""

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


def _traffic(lab: Lab) -> tuple[int, int]:
    counters = [lab.counters(node) for node in range(lab.testbed.nodes)]
    requests, carried = (
        sum(node.get(f"{kind}_{what}", 0) for node in counters for kind in KINDS_OF_REQUEST)
        for what in ("wrs", "bytes")
    )
    return requests, carried


def check_no_traffic(lab: Lab, transfers: int) -> None:
    """The card's loopback may carry the odd packet, such as one for a receiver that has long been descheduled."""
    requests, _ = _traffic(lab)
    if requests > transfers / 10:
        raise SrdlabError(f"the card carried {requests} requests, of {transfers} messages that were to go by memory")


def check_traffic(lab: Lab, transfers: int, payload_bytes: int) -> None:
    requests, carried = _traffic(lab)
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
    if {" ", ":"} & set(str(installation.NO_SLEEP)):  # LD_PRELOAD splits paths at these, so let the client sleep
        return contender
    return contender.with_env({"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')}:{installation.NO_SLEEP}"})


def fabtests(
    runner: Runner, contender: Contender, program: str, transfers: Transfers, separate_cores: bool = True
) -> dict[int, float]:
    args = [*program.split(), "-m", "-p", contender.provider, "-S", "l:" + ",".join(map(str, transfers.sizes))]
    args += ["-I", str(transfers.iterations), "-w", str(transfers.warm_up), "-W", str(transfers.window)]
    args += ["-f", contender.provider] * (contender.provider in ("efa", "srd"))  # the fabric that is not direct
    args += map(str, contender.args)
    server, client = ([*taskset, *args] for taskset in runner.taskset_prefixes(separate_cores))
    contender = _without_sleep(contender) if runner.on_model else contender
    # shm works only within a node, and does not use the card.
    with runner.lab(contender, nodes=2 if contender.uses_card else 1) as lab:
        result = lab.pair(server, client, TIMEOUT_SECONDS, check=False)
        if contender.provider == "shm" and result.status and "fi_getinfo" in result.output:
            raise Unavailable("is not offered by libfabric here; see 'srdlab doctor'")
        _checked(args[0], result)
        if contender.uses_card:
            check_traffic(lab, transfers.iterations * len(transfers.sizes), transfers.iterations * sum(transfers.sizes))
        else:
            check_no_traffic(lab, transfers.iterations * len(transfers.sizes))
    return fabtests_times(result.outputs[1], transfers.sizes)


def _figures(output: str) -> dict[str, float]:
    return {name: float(value) for name, value in re.findall(r"^figure (\w+) (\S+)$", output, re.MULTILINE)}


def _workload(contender: Contender, *args: object) -> list[str]:
    return [WORKLOAD, "-p", contender.provider, *map(str, (*contender.args, *args))]


def libfabric_version(runner: Runner, contender: Contender) -> str:
    with runner.lab(contender) as lab:
        result = _checked(WORKLOAD, lab.run([WORKLOAD, "version"], check=False))
    return "{major:.0f}.{minor:.0f}".format(**_figures(result.output))


def drives_rings(runner: Runner, contender: Contender) -> bool:
    with runner.lab(contender) as lab:
        result = lab.run(_workload(contender, "data-path"), timeout=TIMEOUT_SECONDS, check=False)
    return bool(_figures(_checked(WORKLOAD, result).output).get("data_path_direct"))


def baseline_bandwidths(runner: Runner) -> dict[str, float]:
    """One round of the other release's own `bandwidth` measure, by row."""
    assert runner.baseline
    with tempfile.TemporaryDirectory(prefix="srdlab-bench-") as folder:
        path = Path(folder, "bench.json")
        command = [runner.baseline, "bench", "bandwidth", "--contenders", "efa", "--rounds", "1", "--json", str(path)]
        command += [f"--{name}={value}" for name in ("libfabric", "device") if (value := runner.options.get(name))]
        command += [f"--env={each}" for each in runner.env]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS)
            if done.returncode:
                raise SrdlabError(f"{runner.baseline} exited with {done.returncode}: {last_line(done.stderr)}")
            return record.medians(json.loads(path.read_bytes()), "bandwidth", "efa")
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise SrdlabError(f"{runner.baseline} gave no record: {error}") from None


def single_process(
    runner: Runner, contender: Contender, *args: object, transfers: int, under: Sequence[str] = ()
) -> Figures:
    """Runs srdlab-workload with all its endpoints in one process, under another program if one is given."""
    with runner.lab(contender if contender.within_node else contender.with_env(NO_SHM)) as lab:
        result = lab.run([*under, *_workload(contender, *args)], timeout=TIMEOUT_SECONDS, check=False)
        _checked(WORKLOAD, result)
        if contender.uses_card:
            check_traffic(lab, transfers, 8 * transfers)
        elif transfers > 1:
            check_no_traffic(lab, transfers)
    return _figures(result.output)


def instructions(runner: Runner, contender: Contender, workload: str, iterations: int, transfers: int) -> Figures:
    """For one iteration: by callgrind.PARTS; "host" is what a real card would leave, and "all" adds the model."""
    if not runner.on_model:
        raise Unavailable("is counted only on the model")
    if not shutil.which("valgrind"):
        raise Unavailable("needs valgrind")
    with tempfile.TemporaryDirectory(prefix="srdlab-bench-") as folder:
        output = Path(folder, "callgrind")
        args = "-s", "-n", iterations, workload
        figures = single_process(runner, contender, *args, transfers=transfers, under=callgrind.command(output))
        counts: dict[str, float] = {**dict.fromkeys(callgrind.PARTS, 0), **callgrind.read(output, 1)}
        if figures.get("empty_polls"):
            for part, count in callgrind.read(output, 2).items():
                counts[part] -= count * figures["empty_polls"] / figures["counted_empty_polls"]
    if counts["provider"] <= 0:
        raise SrdlabError("callgrind counted nothing in libfabric")
    each = {part: count / iterations for part, count in counts.items()}
    host = each["provider"] + each["rdma-core"]
    return {**each, "host": host, "all": host + each["model"]}


def _client_figures(runner: Runner, contender: Contender, *args: object, transfers: int) -> Figures:
    tasksets = runner.taskset_prefixes()
    server, client = ([*tasksets[rank], *_workload(contender, "-r", rank, *args)] for rank in (0, 1))
    with runner.lab(contender) as lab:
        place = ["{server}", "{port}"]
        result = _checked(WORKLOAD, lab.pair([*server, *place], [*client, *place], TIMEOUT_SECONDS, check=False))
        check_traffic(lab, transfers, 8 * transfers)
    return _figures(result.outputs[1])


def resends(runner: Runner, contender: Contender, messages: int) -> Figures:
    figures = _client_figures(runner, contender, "-n", messages, "slow-receiver", transfers=messages)
    if not figures.get("rnr_retries"):
        raise Unavailable("met no RNR, so the receiver was not slow enough here")
    return {"each": figures["rnr_retries"] / messages}


def startup(runner: Runner, contender: Contender) -> Figures:
    figures = _client_figures(runner, contender, "startup", transfers=1)
    return {"ms": figures["ns"] / 1e6, "getinfo_ms": figures["getinfo_ns"] / 1e6, "MiB": figures["bytes"] / 2**20}


def all_to_all(runner: Runner, contender: Contender, nodes: int, exchanges: int) -> Figures:
    cores = ",".join(taskset[-1] for taskset in runner.taskset_prefixes())
    started = time.monotonic()
    with runner.lab(contender, nodes) as lab, tempfile.TemporaryFile("a+b") as log:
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
        check_traffic(lab, messages, 8 * messages)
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
        raise SrdlabError(
            f"srdlab run exited with {done.returncode}: {last_line(done.stderr.decode(errors='replace'))}"
        )
    return {"s": time.monotonic() - started}
