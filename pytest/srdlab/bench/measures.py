"""What is measured, and the goals. A measure's docstring is its summary."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from srdlab.bench import trials
from srdlab.bench.arena import EFA, NEWER, NEWER_LIBEFA, SHM, SRD, TCP, THROUGH_LIBEFA, Arena, Contender, Figures, Heat
from srdlab.bench.figures import Comparison, Row
from srdlab.bench.trials import Batch
from srdlab.util.errors import Unavailable
from srdlab.util.values import show_size

K, M = 2**10, 2**20
ROUNDS, SWEEP_ROUNDS, COUNTED_ONCE = 7, 5, None
COUNTED_MESSAGES = 1024
BACKLOG = 10000
IDLE_QPS = 100
FEW_NODES, MANY_NODES = 16, 64
PINGPONG, STREAM = "fi_rdm_tagged_pingpong", "fi_rdm_tagged_bw"
# Each size is timed for some tens of milliseconds, after a warm-up that has used every receive buffer.
SWEEP = (
    Batch(tuple(2**power for power in range(6, 13)), 64000),
    Batch((8 * K, 16 * K, 32 * K, 64 * K, 128 * K), 10240),
    Batch((256 * K, 512 * K, M, 2 * M), 768, window=16),
    Batch((4 * M, 8 * M, 16 * M), 80, window=4),
)
UPSTREAM = (EFA, NEWER, NEWER_LIBEFA)
Rows = Iterator[Row]


@dataclass(frozen=True)
class Measure:
    name: str
    summary: str
    take: Callable[[Arena], Rows]
    needs_model: bool


MEASURES: dict[str, Measure] = {}


def measure(needs_model: bool = False) -> Callable[[Callable[[Arena], Rows]], None]:
    def register(take: Callable[[Arena], Rows]) -> None:
        name = take.__name__.replace("_", "-")
        MEASURES[name] = Measure(name, take.__doc__ or "", take, needs_model)

    return register


def _against(subject: Contender, *rivals: Contender, **goal: float) -> Comparison:
    return Comparison(subject.name, tuple(rival.name for rival in rivals), **goal)


def _latencies(arena: Arena, contenders: Sequence[Contender], apart: bool = True) -> Heat:
    def trial(contender: Contender) -> Figures:
        iterations = 5000 if not apart or contender == TCP else 30000  # for a tenth of a second or so
        if not apart and contender == TCP:  # each message waits for the end of a time slice
            iterations = 20
        return trials.fabtests(arena, contender, PINGPONG, Batch((8,), iterations, window=1), apart)

    return arena.heat(contenders, trial, ROUNDS)


def _bandwidths(
    arena: Arena, contenders: Sequence[Contender], program: str, batches: Sequence[Batch], rounds: int
) -> Heat:
    def trial(contender: Contender) -> Figures:
        times = [trials.fabtests(arena, contender, program, batch) for batch in batches]
        return {size: size / time_us for batch in times for size, time_us in batch.items()}

    return arena.heat(contenders, trial, rounds)


def _message_counts(arena: Arena, contenders: Sequence[Contender]) -> Heat:
    count = partial(trials.instructions, arena, workload="messages", iterations=COUNTED_MESSAGES)
    return arena.heat(contenders, partial(count, transfers=COUNTED_MESSAGES), COUNTED_ONCE)


def _by_owner(heat: Heat, comparison: Comparison) -> Rows:
    yield heat.row("provider", "in libfabric and the provider", "instructions", comparison)
    if heat.trials:
        yield heat.row("rdma-core", "in rdma-core", "instructions")
        yield heat.row("model", "in the model", "instructions")


@measure()
def latency(arena: Arena) -> Rows:
    """an 8-byte tagged message, one way"""
    of_model = _against(EFA, TCP, at_most=0.15), _against(EFA, SHM, at_most=2), _against(NEWER, TCP, at_most=1)
    heat = _latencies(arena, [SRD, *UPSTREAM, *[TCP, SHM] * arena.on_model])
    yield heat.row(8, "latency", "us", *of_model * arena.on_model, _against(SRD, *UPSTREAM, at_most=0.85))


@measure()
def rate(arena: Arena) -> Rows:
    """8-byte tagged messages, in windows of 64"""

    def trial(contender: Contender) -> Figures:
        return {8: 1 / trials.fabtests(arena, contender, STREAM, Batch((8,), 192000))[8]}

    of_model = [_against(EFA, SHM, at_least=0.6)] * arena.on_model
    heat = arena.heat([SRD, *UPSTREAM, *[SHM] * arena.on_model], trial, ROUNDS)
    yield heat.row(8, "message rate", "M/s", *of_model, _against(SRD, *UPSTREAM, at_least=1.4))


@measure(needs_model=True)
def bandwidth(arena: Arena) -> Rows:
    """tagged messages of 64 KiB and 1 MiB, beside shm"""
    heat = _bandwidths(arena, [EFA, SHM], STREAM, [Batch((64 * K,), 6400), Batch((M,), 512)], ROUNDS)
    for size, goal in ((64 * K, 0.8), (M, 1)):
        yield heat.row(size, f"at {show_size(size)}", "MB/s", _against(EFA, SHM, at_least=goal))


@measure(needs_model=True)
def one_core(arena: Arena) -> Rows:
    """latency with both processes on one core"""
    sleeping = TCP.variant("sleeping", "-c", "sread")
    heat = _latencies(arena, [EFA, TCP, sleeping], apart=False)
    yield heat.row(8, "latency", "us", _against(EFA, TCP, sleeping, at_most=0.5), _against(EFA, TCP))


@measure(needs_model=True)
def overhead(arena: Arena) -> Rows:
    """the cost of tracing, and of a fault rule that matches nothing"""
    traced, ruled = EFA.variant("traced", trace_size="128M"), EFA.variant("with a rule", faults=["rnr:size=1G.."])
    goals = _against(traced, EFA, at_most=1.25), _against(ruled, EFA, at_most=1.05)
    yield _latencies(arena, [EFA, traced, ruled]).row(8, "latency", "us", *goals)
    yield _message_counts(arena, [EFA, traced, ruled]).row("all", "for a send and its receive", "instructions", *goals)


@measure(needs_model=True)
def launch(arena: Arena) -> Rows:
    """srdlab run -- true"""
    heat = arena.heat([replace(EFA, name="srdlab")], lambda _: trials.launch(), ROUNDS)
    yield heat.row("s", "from start to exit", "s", Comparison("srdlab", at_most=0.3))


def _available_bytes() -> int:
    free = int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) * K
    limit = Path("/sys/fs/cgroup/memory.max")
    return min(free, int(text)) if limit.exists() and (text := limit.read_text().strip()).isdigit() else free


@measure(needs_model=True)
def all_to_all(arena: Arena) -> Rows:
    """64 nodes on two cores, each sending to every other"""
    sizes = {
        each.variant(f"{nodes} nodes").name: (each, nodes) for each in (EFA, SRD) for nodes in (FEW_NODES, MANY_NODES)
    }
    mib_for_each: dict[str, float] = {}

    def trial(entry: Contender) -> Figures:
        contender, nodes = sizes[entry.name]
        needed = int(1.2 * nodes * mib_for_each.get(contender.name, 160) * M)
        if needed > _available_bytes():
            raise Unavailable(f"needs {show_size(needed)} of free memory")
        figures = trials.all_to_all(arena, contender, nodes, exchanges=10)
        mib_for_each[contender.name] = figures["MiB"]
        return figures

    entries = [replace(contender, name=name) for name, (contender, _) in sizes.items()]
    efa_few, efa_many, srd_few, srd_many = entries
    heat = arena.heat(entries, trial, COUNTED_ONCE)
    yield heat.row("s", "from start to exit", "s", _against(efa_many, at_most=trials.TIMEOUT_SECONDS))
    yield heat.row("ms", "one exchange", "ms")
    yield heat.row(
        "MiB", "memory of a node", "MiB", _against(efa_many, efa_few, at_most=1.1), _against(srd_many, srd_few)
    )


@measure(needs_model=True)
def idle_qps(arena: Arena) -> Rows:
    """an empty poll, with many idle QPs on its CQ and with one"""
    entries = [each.variant(f"{qps} idle", "-d", "-q", qps) for each in (EFA, SRD) for qps in (1, IDLE_QPS)]
    efa_one, efa_many, srd_one, srd_many = entries
    goals = _against(efa_many, efa_one, at_most=1.05), _against(srd_many, srd_one)
    heat = arena.heat(entries, lambda each: trials.alone(arena, each, "-n", 200000, "polls", transfers=1), ROUNDS)
    yield heat.row("ns", "time", "ns", *goals)
    heat = arena.heat(entries, lambda each: trials.instructions(arena, each, "polls", 4096, transfers=1), COUNTED_ONCE)
    yield heat.row("all", "count", "instructions", *goals)


@measure(needs_model=True)
def qp_memory(arena: Arena) -> Rows:
    """resident memory as QPs are added"""

    def trial(contender: Contender) -> Figures:
        figures = trials.alone(arena, contender, "-d", "-q", IDLE_QPS, "qp-memory", transfers=2 * IDLE_QPS)
        return {"KiB": figures["first_bytes"] / K, "growth": figures["second_bytes"] / figures["first_bytes"]}

    heat = arena.heat([EFA, SRD], trial, COUNTED_ONCE)
    yield heat.row("KiB", f"for each of the first {IDLE_QPS} direct endpoints", "KiB")
    yield heat.row("growth", f"the next {IDLE_QPS} against those", "x", _against(EFA, at_most=1.1))


@measure(needs_model=True)
def instructions(arena: Arena) -> Rows:
    """an 8-byte tagged send and its receive"""
    return _by_owner(_message_counts(arena, [SRD, *UPSTREAM]), _against(SRD, *UPSTREAM, at_most=0.5))


@measure(needs_model=True)
def direct(arena: Arena) -> Rows:
    """an 8-byte send and its receive on the direct path"""
    entries = [replace(each, words=("-d",)) for each in (SRD, EFA.with_env(THROUGH_LIBEFA), NEWER_LIBEFA)]
    return _by_owner(_message_counts(arena, entries), _against(*entries, at_most=0.8))


def _sweep(arena: Arena, program: str) -> Rows:
    heat = _bandwidths(arena, [SRD, EFA, NEWER], program, SWEEP, SWEEP_ROUNDS)
    for size in (size for batch in SWEEP for size in batch.sizes):
        yield heat.row(size, show_size(size), "MB/s", _against(SRD, EFA, NEWER, at_least=0.95), size=size)


@measure()
def sweep_messages(arena: Arena) -> Rows:
    """bandwidth of tagged messages"""
    return _sweep(arena, STREAM)


@measure()
def sweep_write(arena: Arena) -> Rows:
    """bandwidth of RMA writes"""
    return _sweep(arena, "fi_rma_bw -o write")


@measure()
def sweep_read(arena: Arena) -> Rows:
    """bandwidth of RMA reads"""
    return _sweep(arena, "fi_rma_bw -o read")


@measure()
def startup(arena: Arena) -> Rows:
    """from fi_getinfo to the completion of a first message"""
    heat, goal = (
        arena.heat([SRD, EFA, NEWER], partial(trials.startup, arena), ROUNDS),
        _against(SRD, EFA, NEWER, at_most=0.25),
    )
    yield heat.row("ms", "time", "ms", goal)
    yield heat.row("getinfo_ms", "of which in fi_getinfo", "ms")
    yield heat.row("MiB", "resident memory gained", "MiB", goal)


@measure()
def matching(arena: Arena) -> Rows:
    """an exact tag, behind 10,000 others and behind none"""
    entries = [
        SRD.variant(f"{backlog} {kind}", "-b", backlog, *words)
        for kind, words in (("posted", ()), ("unexpected", ("-u",)))
        for backlog in (0, BACKLOG)
    ]
    goals = _against(entries[1], entries[0], at_most=2), _against(entries[3], entries[2], at_most=2)
    heat = arena.heat(entries, lambda each: trials.alone(arena, each, "-n", 10000, "messages", transfers=10000), ROUNDS)
    yield heat.row("ns", "a send and its receive", "ns", *goals)
    if arena.on_model:
        yield _message_counts(arena, entries).row("provider", "in libfabric and the provider", "instructions", *goals)
