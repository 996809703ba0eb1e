"""What is measured, and the goals. A measure's docstring is its summary."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from srdlab.bench import trials
from srdlab.bench.figures import Comparison, Row, mean_of
from srdlab.bench.runner import (
    BASELINE,
    EFA,
    NEWER,
    NEWER_LIBEFA,
    SHM,
    SRD,
    SRD_RINGS,
    TCP,
    THROUGH_LIBEFA,
    Contender,
    Figures,
    Results,
    Runner,
)
from srdlab.bench.trials import Transfers
from srdlab.util.errors import Unavailable
from srdlab.util.values import show_size

K, M = 2**10, 2**20
ROUNDS, SWEEP_ROUNDS, COUNTED_ONCE = 7, 5, None
IDLE_ROUNDS = 3
COUNTED_MESSAGES = 1024
BACKLOG = 10000
IDLE_QPS = 100
SLOW_MESSAGES = 50000
FEW_NODES, MANY_NODES = 16, 64
PINGPONG, STREAM = "fi_rdm_tagged_pingpong", "fi_rdm_tagged_bw"
# Each size is timed for some tens of milliseconds, after a warm-up that has used every receive buffer.
SWEEP = (
    Transfers(tuple(2**power for power in range(6, 13)), 64000),
    Transfers((8 * K, 16 * K, 32 * K, 64 * K, 128 * K), 10240),
    Transfers((256 * K, 512 * K, M, 2 * M), 768, window=16),
    Transfers((4 * M, 8 * M, 16 * M), 80, window=4),
)
UPSTREAM = (EFA, NEWER, NEWER_LIBEFA)
SRD_PATHS = (SRD, SRD_RINGS)
SRD_LOCAL = replace(SRD.variant("local"), within_node=True)
BULK = (Transfers((64 * K,), 6400), Transfers((M,), 512))
Rows = Iterator[Row]


@dataclass(frozen=True)
class Measure:
    name: str
    summary: str
    run: Callable[[Runner], Rows]
    needs_model: bool


MEASURES: dict[str, Measure] = {}


def measure(needs_model: bool = False) -> Callable[[Callable[[Runner], Rows]], None]:
    def register(run: Callable[[Runner], Rows]) -> None:
        name = run.__name__.replace("_", "-")
        MEASURES[name] = Measure(name, run.__doc__ or "", run, needs_model)

    return register


def _against(
    subject: Contender, *rivals: Contender, at_most: float | None = None, at_least: float | None = None
) -> Comparison:
    return Comparison(subject.name, tuple(rival.name for rival in rivals), at_most, at_least)


def _latencies(runner: Runner, contenders: Sequence[Contender], separate_cores: bool = True) -> Results:
    def trial(contender: Contender) -> Figures:
        iterations = 5000 if not separate_cores or contender == TCP else 30000  # for a tenth of a second or so
        if not separate_cores and contender == TCP:  # each message waits for the end of a time slice
            iterations = 20
        return trials.fabtests(runner, contender, PINGPONG, Transfers((8,), iterations, window=1), separate_cores)

    return runner.run(contenders, trial, ROUNDS)


def _rates(runner: Runner, contenders: Sequence[Contender]) -> Results:
    def trial(contender: Contender) -> Figures:
        return {8: 1 / trials.fabtests(runner, contender, STREAM, Transfers((8,), 192000))[8]}

    return runner.run(contenders, trial, ROUNDS)


def _bandwidths(
    runner: Runner, contenders: Sequence[Contender], program: str, groups: Sequence[Transfers], rounds: int
) -> Results:
    def trial(contender: Contender) -> Figures:
        if contender == BASELINE:
            by_row = trials.baseline_bandwidths(runner)
            return {size: by_row[f"at {show_size(size)}"] for group in groups for size in group.sizes}
        times = [trials.fabtests(runner, contender, program, group) for group in groups]
        return {size: size / time_us for by_size in times for size, time_us in by_size.items()}

    return runner.run(contenders, trial, rounds)


def _message_counts(runner: Runner, contenders: Sequence[Contender]) -> Results:
    count = partial(trials.instructions, runner, workload="messages", iterations=COUNTED_MESSAGES)
    return runner.run(contenders, partial(count, transfers=COUNTED_MESSAGES), COUNTED_ONCE)


def _by_owner(results: Results, comparison: Comparison, *model_goals: Comparison) -> Rows:
    yield results.row("provider", "in libfabric and the provider", "instructions", comparison)
    if results.trials:
        yield results.row("rdma-core", "in rdma-core", "instructions")
        yield results.row("model", "in the model", "instructions", *model_goals)


@measure()
def latency(runner: Runner) -> Rows:
    """an 8-byte tagged message, one way"""
    of_model = (_against(EFA, TCP), _against(EFA, SHM), _against(NEWER, TCP)) * runner.on_model
    results = _latencies(runner, [*SRD_PATHS, *UPSTREAM, *[TCP, SHM] * runner.on_model])
    yield results.row(8, "latency", "us", *of_model, *(_against(each, *UPSTREAM, at_most=0.7) for each in SRD_PATHS))


@measure()
def rate(runner: Runner) -> Rows:
    """8-byte tagged messages, in windows of 64"""
    goals = [_against(each, *UPSTREAM, at_least=1.6) for each in SRD_PATHS]
    results = _rates(runner, [*SRD_PATHS, *UPSTREAM, *[SHM] * runner.on_model])
    yield results.row(8, "message rate", "M/s", *[_against(EFA, SHM)] * runner.on_model, *goals)


@measure(needs_model=True)
def bandwidth(runner: Runner) -> Rows:
    """tagged messages of 64 KiB and 1 MiB, beside shm and an earlier model"""
    results = _bandwidths(runner, [EFA, BASELINE, SHM], STREAM, BULK, ROUNDS)
    for size, goal in ((64 * K, 1.5), (M, None)):
        comparisons = _against(EFA, SHM), _against(EFA, BASELINE, at_least=goal)
        yield results.row(size, f"at {show_size(size)}", "MB/s", *comparisons)


@measure(needs_model=True)
def local(runner: Runner) -> Rows:
    """srd's local transport beside shm; no model is part of either"""
    pair = SRD_LOCAL, SHM
    yield _latencies(runner, pair).row(8, "latency", "us", _against(*pair, at_most=1.1))
    yield _rates(runner, pair).row(8, "message rate", "M/s", _against(*pair, at_least=0.8))
    results = _bandwidths(runner, pair, STREAM, BULK, ROUNDS)
    for size in (64 * K, M):
        yield results.row(size, f"at {show_size(size)}", "MB/s", _against(*pair, at_least=0.9))
    counts = _message_counts(runner, [replace(each, args=("-e",)) for each in pair])
    yield counts.row("host", "a send and its receive", "instructions", _against(*pair))


@measure()
def resends(runner: Runner) -> Rows:
    """packets sent again after RNR, to a receiver that takes 64 messages in a millisecond"""
    results = runner.run([SRD], partial(trials.resends, runner, messages=SLOW_MESSAGES), COUNTED_ONCE)
    yield results.row("each", "for each message", "packets", _against(SRD, at_most=0.5))


@measure(needs_model=True)
def one_core(runner: Runner) -> Rows:
    """latency with both processes on one core"""
    sleeping = TCP.variant("sleeping", "-c", "sread")
    results = _latencies(runner, [EFA, TCP, sleeping], separate_cores=False)
    yield results.row(8, "latency", "us", _against(EFA, TCP, sleeping), _against(EFA, TCP))


@measure(needs_model=True)
def overhead(runner: Runner) -> Rows:
    """the cost of tracing, and of a fault rule that matches nothing"""
    traced, ruled = EFA.variant("traced", trace_size="128M"), EFA.variant("with a rule", faults=["rnr:size=1G.."])
    goals = _against(traced, EFA), _against(ruled, EFA)
    yield _latencies(runner, [EFA, traced, ruled]).row(8, "latency", "us", *goals)
    yield _message_counts(runner, [EFA, traced, ruled]).row("all", "for a send and its receive", "instructions", *goals)


@measure(needs_model=True)
def launch(runner: Runner) -> Rows:
    """srdlab run -- true"""
    results = runner.run([replace(EFA, name="srdlab")], lambda _: trials.launch(), ROUNDS)
    yield results.row("s", "from start to exit", "s", Comparison("srdlab"))


def _available_bytes() -> int:
    free = int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) * K
    limit = Path("/sys/fs/cgroup/memory.max")
    return min(free, int(text)) if limit.exists() and (text := limit.read_text().strip()).isdigit() else free


@measure(needs_model=True)
def all_to_all(runner: Runner) -> Rows:
    """64 nodes on two cores, each sending to every other"""
    sizes = {
        each.variant(f"{nodes} nodes").name: (each, nodes) for each in (EFA, SRD) for nodes in (FEW_NODES, MANY_NODES)
    }
    mib_for_each: dict[str, float] = {}

    def trial(variant: Contender) -> Figures:
        contender, nodes = sizes[variant.name]
        needed = int(1.2 * nodes * mib_for_each.get(contender.name, 160) * M)
        if needed > _available_bytes():
            raise Unavailable(f"needs {show_size(needed)} of free memory")
        figures = trials.all_to_all(runner, contender, nodes, exchanges=10)
        mib_for_each[contender.name] = figures["MiB"]
        return figures

    variants = [replace(contender, name=name) for name, (contender, _) in sizes.items()]
    efa_few, efa_many, srd_few, srd_many = variants
    results = runner.run(variants, trial, COUNTED_ONCE)
    yield results.row("s", "from start to exit", "s", _against(efa_many))
    yield results.row("ms", "one exchange", "ms")
    yield results.row("MiB", "memory of a node", "MiB", _against(efa_many, efa_few), _against(srd_many, srd_few))


@measure(needs_model=True)
def idle_qps(runner: Runner) -> Rows:
    """an empty poll, with many idle QPs on its CQ and with one"""
    kinds = [replace(each, args=("-d",)) for each in (EFA, *SRD_PATHS)]
    kinds += [replace(each.variant("rdm"), within_node=True) for each in SRD_PATHS]
    variants = [each.variant(f"{qps} idle", *each.args, "-q", qps) for each in kinds for qps in (1, IDLE_QPS)]
    goals = [
        _against(many, one, at_most=1.2 if one.provider == "srd" else None)
        for one, many in zip(variants[::2], variants[1::2], strict=True)
    ]
    results = runner.run(
        variants, lambda each: trials.single_process(runner, each, "-n", 200000, "polls", transfers=1), IDLE_ROUNDS
    )
    yield results.row("ns", "time", "ns", *goals)
    results = runner.run(
        variants, lambda each: trials.instructions(runner, each, "polls", 4096, transfers=1), COUNTED_ONCE
    )
    yield results.row("all", "count", "instructions", *goals)


@measure(needs_model=True)
def qp_memory(runner: Runner) -> Rows:
    """resident memory as QPs are added"""

    def trial(contender: Contender) -> Figures:
        figures = trials.single_process(runner, contender, "-d", "-q", IDLE_QPS, "qp-memory", transfers=2 * IDLE_QPS)
        return {"KiB": figures["first_bytes"] / K, "growth": figures["second_bytes"] / figures["first_bytes"]}

    results = runner.run([EFA, SRD], trial, COUNTED_ONCE)
    yield results.row("KiB", f"for each of the first {IDLE_QPS} direct endpoints", "KiB")
    yield results.row("growth", f"the next {IDLE_QPS} against those", "x", _against(EFA))


@measure(needs_model=True)
def instructions(runner: Runner) -> Rows:
    """an 8-byte tagged send and its receive"""
    results = _message_counts(runner, [SRD.with_env(THROUGH_LIBEFA), SRD_RINGS, *UPSTREAM])
    goals = _against(SRD_RINGS, at_most=1500), _against(SRD, at_most=2200)
    yield results.row("host", "in libfabric, the provider and rdma-core", "instructions", *goals)
    yield from _by_owner(
        results, _against(SRD, *UPSTREAM), _against(SRD, at_most=1400), _against(SRD_RINGS, at_most=1400)
    )


@measure(needs_model=True)
def direct(runner: Runner) -> Rows:
    """an 8-byte send and its receive on the direct path"""
    variants = [
        replace(each, args=("-d",))
        for each in (SRD.with_env(THROUGH_LIBEFA), EFA.with_env(THROUGH_LIBEFA), NEWER_LIBEFA)
    ]
    return _by_owner(_message_counts(runner, variants), _against(*variants))


def _sweep(runner: Runner, program: str) -> Rows:
    results = _bandwidths(runner, [SRD, EFA, NEWER], program, SWEEP, SWEEP_ROUNDS)
    goal = _against(SRD, EFA, NEWER, at_least=0.95)
    rows = [
        results.row(size, show_size(size), "MB/s", replace(goal, beyond_noise=True), size=size)
        for group in SWEEP
        for size in group.sizes
    ]
    yield from (*rows, mean_of(rows, goal))


@measure()
def sweep_messages(runner: Runner) -> Rows:
    """bandwidth of tagged messages"""
    return _sweep(runner, STREAM)


@measure()
def sweep_write(runner: Runner) -> Rows:
    """bandwidth of RMA writes"""
    return _sweep(runner, "fi_rma_bw -o write")


@measure()
def sweep_read(runner: Runner) -> Rows:
    """bandwidth of RMA reads"""
    return _sweep(runner, "fi_rma_bw -o read")


@measure()
def startup(runner: Runner) -> Rows:
    """from fi_getinfo to the completion of a first message"""
    results, goal = (
        runner.run([SRD, EFA, NEWER], partial(trials.startup, runner), ROUNDS),
        _against(SRD, EFA, NEWER),
    )
    yield results.row("ms", "time", "ms", goal)
    yield results.row("getinfo_ms", "of which in fi_getinfo", "ms")
    yield results.row("MiB", "resident memory gained", "MiB", goal)


@measure()
def matching(runner: Runner) -> Rows:
    """an exact tag, behind 10,000 others and behind none"""
    variants = [
        SRD.variant(f"{backlog} {kind}", "-b", backlog, *args)
        for kind, args in (("posted", ()), ("unexpected", ("-u",)))
        for backlog in (0, BACKLOG)
    ]
    goals = _against(variants[1], variants[0]), _against(variants[3], variants[2])
    results = runner.run(
        variants, lambda each: trials.single_process(runner, each, "-n", 10000, "messages", transfers=10000), ROUNDS
    )
    yield results.row("ns", "a send and its receive", "ns", *goals)
    if runner.on_model:
        yield _message_counts(runner, variants).row("provider", "in libfabric and the provider", "instructions", *goals)
