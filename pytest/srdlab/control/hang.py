"""The hang report: what each QP is waiting for, where each process is, and the likeliest cause in a sentence.

The likeliest cause is the first of these kinds that holds.

- `launch`: the server of a pair never listened.
- `progressing`: packets still arrive, between two looks 50 ms apart. Requests on the wire count too, but rank below
  `peer-left`.
- `open-batch`: WQEs were written and the doorbell never rung, as when an FI_MORE batch is left open.
- `cq-overflow`: completions were lost.
- `held`, `shuffled`, `stalled`, `partitioned`: a fault is holding work requests.
- `rnr`: work requests are being retried, because the target has no receive.
- `peer-stopped`: the target's process accepts no packets, as when a debugger has stopped it.
- `registration`: a memory registration keeps failing.
- `not-sending`: the doorbell was rung, but the QP is in SQD or its process is stopped; or a request is a second overdue
  on the wire.
- `peer-died`: a process exited or was killed with a QP open.
- `peer-left`: a node closed all of its QPs.
- `device-error`: a QP's last work request failed. An earlier failure counts too, but ranks below `not-polling`.
- `slow`: the silence has lasted at most 1.5 times the run's longest pause so far. For `ctl status`, a packet arrives
  within 1 s.
- `not-polling`: completions wait unread in a QP's CQs, whichever QP they belong to.
- `datagram-lost`: more datagrams were sent than arrived.
- `idle`, `no-qp`: the card has nothing to do. The sentence names the call that each process is in.

srdlab watches for packets only while it waits for a program. If the last packet came while a test spent over 2 s on
something else, its time is unknown: the report leaves it out, and `quiet_seconds` is null.

Backtraces cover up to 16 processes: those that have opened a card, and the run's others that have no child. Processes
with the same stacks are printed once, without the model's own frames. Processes have the numbers that the reader's PID
namespace gives them, whereas misuse and traces have each process's own number.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from srdlab.control import stacks
from srdlab.control.fabric import Fabric, NodeInfo
from srdlab.control.stacks import ProcessState
from srdlab.control.state import Blocked, FaultState, QpState, RecentPacket
from srdlab.spec.protocol import STATUSES, status_text
from srdlab.util.values import plural

# Two samples this far apart tell what is stuck from what is merely in flight.
SAMPLE_SECONDS = 0.05
# How often TrafficWatch reads the packet count.
WATCH_SECONDS = 0.25
# If two readings are further apart than this, the time of a packet that arrived between them is unknown.
MAX_GAP_SECONDS = 2.0
# A silence may be this much longer than the run's longest so far, and still count as its pace.
PACE_FACTOR = 1.5
# How long a run whose traffic nobody has watched is given to show that it is only slow.
UNWATCHED_SECONDS = 1.0
MAX_QPS_SHOWN = 32
# For these the card has no culprit to name, so the sentence says where the processes are.
KINDS_WITH_PLACES = ("slow", "not-polling", "idle", "no-qp")

WAITING_TEXT = {
    "room": "waiting for the target process to take them",
    "copy": "waiting for the target process to copy",
    "rnr": "in RNR retry",
    "held": "held by a fault",
    "shuffled": "being reordered by a fault",
    "stalled": "behind a stall",
    "partitioned": "timing out in a partition",
    "wire": "on the wire",
}


Cards = Sequence[str]  # the names of a node's cards


@dataclass(frozen=True)
class HangReport:
    kind: str
    cause: str
    qps: list[QpState]
    cards: Cards = ()
    quiet_seconds: float | None = None  # since the last packet arrived, if that is known
    processes: Sequence[ProcessState] = ()

    def with_processes(self, processes: Sequence[ProcessState]) -> "HangReport":
        places = stacks.places(processes) if self.kind in KINDS_WITH_PLACES else ""
        return replace(self, processes=processes, cause=self.cause + f"; {places}" * bool(places))

    def __str__(self) -> str:
        shown = sorted(self.qps, key=_is_idle)[:MAX_QPS_SHOWN]
        lines = [line for qp in self.qps if qp in shown for line in _describe(qp, self.cards)]
        if len(shown) < len(self.qps):
            lines.append(f"... and {len(self.qps) - len(shown)} more QPs, which the JSON report lists")
        lines += stacks.describe(self.processes)
        if self.quiet_seconds is not None:
            lines.append(f"The last packet arrived about {self.quiet_seconds:.1f} s ago.")
        return "\n".join([*lines, f"Likeliest cause: {self.cause}."])


@dataclass(frozen=True)
class _Sample:
    qps: list[QpState]
    counters: list[dict[str, int]]
    nodes: list[NodeInfo]
    faults: list[FaultState]
    cards: Cards
    nodes_in_use: set[int]  # those with a live process that has opened a card

    @classmethod
    def of(cls, fabric: Fabric) -> "_Sample":
        nodes = range(fabric.nodes)
        counters, infos = [fabric.counters(node) for node in nodes], [fabric.node(node) for node in nodes]
        cards = [fabric.card(0, nic).name for nic in range(fabric.nics)]
        return cls(fabric.qps(), counters, infos, fabric.faults(), cards, {node for node, _ in fabric.processes()})

    def name(self, qp: QpState | Blocked) -> str:
        return _qp_name(qp.node, qp.nic, qp.qp, self.cards)

    def total(self, counter: str) -> int:
        return sum(counters[counter] for counters in self.counters)


def _is_idle(qp: QpState) -> bool:
    return not (qp.unrung or qp.unfetched or qp.waiting or qp.unread_completions or qp.errors)


def _qp_name(node: int, nic: int, qp: int, cards: Cards) -> str:
    return f"node {node} QP {qp}" + (f" of card {nic}" if len(cards) > 1 else "")


def _packet_text(packet: RecentPacket, cards: Cards) -> str:
    peer = _qp_name(packet.peer_node, packet.peer_nic, packet.peer_qp, cards)
    direction = f"{'from' if packet.received else 'to'} {peer}"
    return f"{packet.what}, {packet.length} B, {direction}" + (
        f", {status_text(packet.status)}" if packet.status else ""
    )


def _describe(qp: QpState, cards: Cards) -> Iterator[str]:
    card = f"{cards[qp.nic]}, " if len(cards) > 1 else ""
    transport = "UD" if qp.datagram else "SRD"
    owner = f"pid {qp.pid}" if qp.pid else "in another PID namespace"
    yield f"{_qp_name(qp.node, qp.nic, qp.qp, cards)} ({card}{owner}, {transport}, {qp.state})"
    facts = [f"{plural(qp.receives_posted, 'receive')} posted"]
    if qp.unread_completions is not None:
        facts.append(plural(qp.unread_completions, "unread completion"))
    if qp.unrung:
        facts.append(f"{plural(qp.unrung, 'request')} built but never rung")
    if qp.unfetched:
        facts.append(f"{plural(qp.unfetched, 'request')} rung but not taken")
    facts += [f"{plural(number, 'request')} {WAITING_TEXT[reason]}" for reason, number in qp.waiting.items()]
    if qp.errors:
        facts.append(f"{plural(qp.errors, 'error')}, the last with {status_text(qp.last_error)}")
    yield "    " + "; ".join(facts)
    for index, packet in enumerate(qp.recent):
        yield f"    {'last:' if index == 0 else '     '} {_packet_text(packet, cards)}"


def _blocked_causes(qp: QpState, sample: _Sample) -> Iterator[tuple[str, str]]:
    if not qp.blocked:
        return
    on_wire = qp.waiting.get("wire", 0)
    requests, target = plural(sum(qp.waiting.values()) - on_wire, "request"), sample.name(qp.blocked)
    if qp.blocked.reason == "wire":
        overdue = f"{sample.name(qp)} has {plural(on_wire, 'request')} overdue on the wire"
        yield "not-sending", f"{overdue}: its process seems to be stopped"
    elif qp.blocked.fault:
        rule = sample.faults[qp.blocked.fault - 1]
        yield qp.blocked.reason, f"fault {rule.id} ({rule.spec}) is keeping back {requests} of {sample.name(qp)}"
    elif qp.blocked.reason == "rnr":
        posted = any(other.receives_posted for other in sample.qps if sample.name(other) == target)
        why = "an rnr fault keeps refusing them" if posted else "it has no receive posted"
        yield "rnr", f"{sample.name(qp)} keeps retrying {requests} to {target} (RNR), and {why}"
    else:
        yield "peer-stopped", f"{sample.name(qp)} has {requests} for {target}, whose process seems to be stopped"


def _causes(before: _Sample, now: _Sample, slowness: str | None) -> Iterator[tuple[str, str]]:
    """Each cause that fits, as (kind, sentence), the likeliest first."""
    qps = [(now.name(qp), qp) for qp in now.qps]
    if now.total("rx_pkts") > before.total("rx_pkts"):
        yield "progressing", "packets are still flowing, so the program may only need more time, or be in a loop"
    for name, qp in qps:
        if qp.unrung:
            built = plural(qp.unrung, "request")
            yield "open-batch", f"{name} has built {built} and never rung the doorbell: an FI_MORE batch was left open"
        if qp.overflowed:
            yield "cq-overflow", f"a CQ of {name} overflowed, and completions were lost"
    for qp in now.qps:
        yield from _blocked_causes(qp, now)
    for node, counters in enumerate(now.counters):
        if (failures := counters["reg_mr_err"]) > before.counters[node]["reg_mr_err"]:
            yield "registration", f"node {node} keeps trying a memory registration that fails ({failures} times so far)"
    for name, qp in qps:
        if qp.unfetched:
            why = "its process seems to be stopped" if qp.state == "RTS" else f"it is in state {qp.state}"
            yield "not-sending", f"the card is not taking the requests of {name}: {why}"
    for node, info in sorted(enumerate(now.nodes), key=lambda each: each[1].first_missed_by is None):
        after = f" after a request failed with {status_text(info.last_error)}" if info.last_error else ""
        had_traffic = now.counters[node]["tx_pkts"] or now.counters[node]["rx_pkts"]
        if info.lost_processes and qps:
            ending = f"ended{after} with its QP still open: it exited or was killed"
            yield "peer-died", f"a process on node {node} {ending}, and others wait for it"
        elif had_traffic and qps and all(qp.node != node for qp in now.qps):
            then = "but is still running" if node in now.nodes_in_use else "and exited"
            yield "peer-left", f"node {node} closed its QPs{after} {then}, and others wait for it"
    for name, qp in qps:
        # A program that posts a refused request again and again always has one on the wire.
        is_refused = qp.recent and STATUSES.get(qp.recent[-1].status) == "rnr"
        if (on_wire := qp.waiting.get("wire")) and not is_refused:
            flying = f"{name} has {plural(on_wire, 'request')} on the wire"
            yield "progressing", f"{flying}, so the program may only need more time"
    for name, qp in qps:
        if qp.recent and (status := qp.recent[-1].status):
            yield "device-error", f"the last request of {name} failed with {status_text(status)}, and nothing followed"
    if slowness and qps:
        yield "slow", slowness
    for name, qp in qps:
        if qp.unread_completions:
            unread = plural(qp.unread_completions, "completion")
            yield "not-polling", f"{name} has {unread} that its program is not reading"
    for node, info in enumerate(now.nodes):
        if info.last_error and qps:
            yield "device-error", f"an earlier request of node {node} failed with {status_text(info.last_error)}"
    if now.total("tx_pkts") > now.total("rx_pkts") and any(qp.datagram for qp in now.qps):
        yield "datagram-lost", "a datagram was lost, and the program does not send it again"
    if qps:
        fired = ", ".join(f"fault {rule.id} ({rule.spec})" for rule in now.faults if rule.fired)
        idle = "the card has nothing in flight, so the processes are waiting for something else, or are busy"
        yield "idle", f"{idle}; {fired} fired earlier" if fired else idle
    yield "no-qp", "no QP is open, so the program is waiting for something other than the card"


class TrafficWatch:
    """Notes when a packet last arrived, which tells a slow program from a stuck one."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric, self._packets = fabric, 0
        self._polled_at = time.monotonic()
        self._arrived_at: float | None = None
        self._longest_pause = 0.0  # between two packets

    def poll(self, at_most_every: float = WATCH_SECONDS) -> None:
        if (now := time.monotonic()) - self._polled_at >= at_most_every:
            if (packets := self._fabric.total("rx_pkts")) != self._packets:
                is_dated = now - self._polled_at <= MAX_GAP_SECONDS
                if is_dated and self._arrived_at is not None:
                    self._longest_pause = max(self._longest_pause, now - self._arrived_at)
                self._arrived_at = now if is_dated else None
            self._packets, self._polled_at = packets, now

    def quiet_seconds(self) -> float | None:
        self.poll(0)
        return None if self._arrived_at is None else self._polled_at - self._arrived_at

    def slowness(self) -> str | None:
        """A sentence, if the present silence is in keeping with the run's pace."""
        quiet = self.quiet_seconds()
        if quiet is None or quiet > self._longest_pause * PACE_FACTOR + WATCH_SECONDS:
            return None
        pace = f", and have paused for up to {self._longest_pause:.1f} s before" * (self._longest_pause > 0)
        return f"packets came until {quiet:.1f} s ago{pace}, so the program may only be slow"


def _await_packet(fabric: Fabric) -> str | None:
    packets, started = fabric.total("rx_pkts"), time.monotonic()
    while time.monotonic() - started < UNWATCHED_SECONDS:
        time.sleep(SAMPLE_SECONDS)
        if fabric.total("rx_pkts") > packets:
            return "packets still come now and then, so the program may only be slow"
    return None


def diagnose(fabric: Fabric, known_cause: str | None = None, watch: TrafficWatch | None = None) -> HangReport:
    """What the cards show; HangReport.with_processes() adds the rest."""
    before = _Sample.of(fabric)
    time.sleep(SAMPLE_SECONDS)
    now = _Sample.of(fabric)
    kind, cause = (
        ("launch", known_cause) if known_cause else next(_causes(before, now, watch.slowness() if watch else None))
    )
    if not watch and kind in ("not-polling", "idle"):
        kind, cause = next(_causes(before, now, _await_packet(fabric)))
    return HangReport(kind, cause, now.qps, now.cards, watch.quiet_seconds() if watch else None)
