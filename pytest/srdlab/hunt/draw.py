"""From a seed to a plan. Each seed turns on only some features, so that a common bug does not hide the rare ones.

From libfabric 2.3 on, efa drives the card's rings itself by default; 2.3 only on the direct path. It does so in three
seeds of four, whose plans have the tunable USE_DATA_PATH_DIRECT=1. In any other plan it goes through libefa.

A plan for one node differs:

- In place of faults that delay or kill a process, a driver sleeps for up to 7 s, reopens its endpoint or dies in the
  middle of a transfer.
- In place of late completions that fill a short send queue, a burst fills the ring of a sleeping receiver.
- Only mr-exhausted, no-p2p, corrupt, reorder and chaos apply, and to all drivers. Other faults are skipped, since they
  would excuse operations that never used the card.
- With srd, the source of a failed operation is overwritten at once, and must not be delivered.
- The features errors, mixed-cards and direct are never drawn, and all drivers use the first node's card.
- The scheduler also switches drivers before and after process_vm_readv(), and three plans in ten forbid that call.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations, takewhile
from random import Random
from typing import Any

from srdlab._control import lib
from srdlab.hunt.plan import ATOMICS, MAX_STEPS, OPERATIONS, Plan, Step

K = 1024
MTU = 8928
BURST = 20
INJECT_SIZE = 4096
SMALL_SIZES = (0, 1, 8, 8, 32, 33, 100, INJECT_SIZE)
DEVICES = ("p5en", "p5en", "p6", "p5", "p4d", "c5n")
ALL_TAGS = 2**63 - 1


@dataclass(frozen=True)
class Feature:
    chance: float
    meaning: str


FEATURES = {
    "tags": Feature(0.6, "tagged messages, and receives that ignore bits"),
    "directed": Feature(0.4, "receives from one source"),
    "truncation": Feature(0.15, "receives that are too short"),
    "cancel": Feature(0.2, "fi_cancel of receives"),
    "rma": Feature(0.5, "reads and writes"),
    "atomics": Feature(0.25, "sums, fetching sums, and compare and swap, most of them on shared targets"),
    "data": Feature(0.4, "remote CQ data"),
    "delivery": Feature(0.4, "FI_DELIVERY_COMPLETE"),
    "inject": Feature(0.2, "FI_INJECT"),
    "inject-calls": Feature(0.25, "fi_inject, fi_inject_write and their like, of which only counters tell"),
    "counters": Feature(0.3, "counters and error counters are also read while operations are in flight"),
    "multi-recv": Feature(0.15, "FI_MULTI_RECV"),
    "peek": Feature(0.15, "FI_PEEK, FI_CLAIM and FI_DISCARD"),
    "accel": Feature(0.12, "buffers in the model accelerator's memory, if the provider offers FI_HMEM"),
    "no-p2p": Feature(0.3, "the card cannot register that memory"),
    "own-rings": Feature(0.75, "efa of libfabric 2.3 and later drives the card's rings itself, as it does by default"),
    "more": Feature(0.25, "FI_MORE"),
    "pieces": Feature(0.35, "buffers in several iovs, local and RMA"),
    "third-node": Feature(0.35, "three nodes"),
    "warm": Feature(0.5, "a first message each way, to get the handshakes done"),
    "mixed-cards": Feature(0.25, "a different card, or setting for it, on each node"),
    "large": Feature(0.04, "the provider's own thresholds, and so messages of megabytes"),
    "runts": Feature(0.3, "runting reads"),
    "short-queue": Feature(0.25, "a send queue of 32, late completions, and at times 40 sends in a row"),
    "short-window": Feature(0.1, "a reorder window of 16"),
    "no-eq": Feature(0.3, "no event queue"),
    "direct": Feature(0.05, "the direct path, with messages alone"),
    "disorder": Feature(0.7, "faults that healthy hardware has: reorder, delay, hold, stall, rnr, chaos"),
    "mr-exhausted": Feature(0.15, "registrations that fail"),
    "errors": Feature(0.15, "device errors and partitions"),
    "removal": Feature(0.12, "fi_av_remove of an idle address, and inserting it again"),
    "reopen": Feature(0.1, "closing the endpoint with work in flight, and opening another"),
    "death": Feature(0.1, "a node is killed"),
    "reckless": Feature(0.1, "the second tier: fi_av_remove, or closing an MR, with work in flight"),
}
ON_DIRECT_PATH = {
    *("direct", "data", "more", "third-node", "own-rings"),
    *("disorder", "errors", "death", "no-eq", "short-queue"),
}
BETWEEN_NODES_ONLY = {"direct", "mixed-cards", "errors"}


class _Generator:
    def __init__(self, seed: int, without: Collection[str], one_node: bool) -> None:
        self.seed, self.random, self.one_node = seed, Random(seed), one_node
        self.features = {name for name, each in FEATURES.items() if self.chance(each.chance)} - set(without)
        if one_node:
            self.features -= BETWEEN_NODES_ONLY
        if "direct" in self.features:
            self.features &= ON_DIRECT_PATH
        if "reopen" in self.features:  # no provider can open an endpoint without registering memory
            self.features.discard("mr-exhausted")
        if "accel" not in self.features:
            self.features.discard("no-p2p")
        self.nodes = 2 + ("third-node" in self.features)
        self.limits = {"INTER_MAX_MEDIUM_MESSAGE_SIZE": 64 * K, "INTER_MIN_READ_MESSAGE_SIZE": K * K}
        if "large" not in self.features:
            medium = self.pick(10 * K, 20 * K, 40 * K)
            beyond = 1 if "mr-exhausted" in self.features else self.pick(1, 20 * K, 60 * K, K * K)
            self.limits = {
                "INTER_MAX_MEDIUM_MESSAGE_SIZE": medium,
                "INTER_MIN_READ_MESSAGE_SIZE": medium + beyond,
                "INTER_MIN_READ_WRITE_SIZE": self.pick(10 * K, 30 * K),
                "INTER_READ_SEGMENT_SIZE": self.pick(16 * K, K * K),
                "TX_MIN_CREDITS": self.pick(1, 2, 32),
            }
        if "runts" in self.features:
            self.limits["RUNT_SIZE"] = self.pick(4 * K, 20 * K, 96 * K)
        self.shared_size = self.atomic_size()
        self.steps: list[Step] = []
        self.postponed: list[dict[str, Any]] = []  # the fields of steps that are to come a little later

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def maybe(self, feature: str, probability: float = 0.5) -> bool:
        return self.chance(probability) and feature in self.features

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def node_pair(self) -> tuple[int, int]:
        """A node and its peer. The pair (0, 1) is favoured, so that operations interfere with each other."""
        node, peer = self.random.sample(range(self.nodes), 2)
        return (0, 1) if self.chance(0.35) else (node, peer)

    def add(self, node: int, do: str, **fields: Any) -> None:
        self.steps.append(Step(len(self.steps), node, do, **fields))

    def atomic_size(self) -> int:
        return 8 * int(self.pick(1, 2, 4, 5, 256))

    def size(self) -> int:
        small = self.pick(*SMALL_SIZES, INJECT_SIZE + 1)
        if "direct" in self.features or self.chance(0.3):
            return int(small)
        largest = 2 * K * K if "large" in self.features else 128 * K
        edges = [limit for name, limit in self.limits.items() if name.endswith("SIZE") and limit < largest]
        at_edge = self.pick(*edges) + self.pick(-1, 0, 1)
        in_packets = self.pick(1, 1, 2, 3) * (MTU - 4 * self.random.randrange(24)) + self.pick(0, 1)
        return int(self.pick(at_edge, at_edge, in_packets, in_packets, self.random.randrange(largest)))

    def iov_count(self) -> int:
        return self.random.randint(2, 4) if self.maybe("pieces") else 1

    def memory(self, do: str) -> dict[str, Any]:
        fields = {"pieces": self.iov_count(), "registered": self.chance(0.5), "more": self.maybe("more")}
        return fields | {"accel": do not in ATOMICS and self.maybe("accel")}

    def transmit(self, do: str) -> dict[str, Any]:
        """The fields that sends, RMA and atomics have in common."""
        (node, peer), may_inject = self.node_pair(), do in ("send", "write", "add")
        is_call, has_flag = (may_inject and self.maybe(feature, 0.35) for feature in ("inject-calls", "inject"))
        size = self.pick(*SMALL_SIZES) if is_call or has_flag else self.size()
        size = self.atomic_size() if do in ATOMICS else size if do == "send" else max(size, 1)
        fields = {"node": node, "do": do, "peer": peer, "size": size}
        fields["data"] = do in ("send", "write") and self.maybe("data")
        if is_call:
            return fields | {"completion": False}
        fields["far_pieces"] = 1 if do == "send" else self.iov_count()
        return fields | {"inject": has_flag, "delivery": may_inject and self.maybe("delivery"), **self.memory(do)}

    def tag(self) -> int:
        return int(self.pick(1, 2, 3, 2**40 + 1))

    def receive(self, send: dict[str, Any]) -> dict[str, Any]:
        size, tag = send["size"], send["tag"]
        # A capacity of 0 is a placeholder, which with_capacity() fills in once all sends are known.
        capacity = max(self.pick(size // 2, size - 1, size), 1) if self.maybe("truncation") else 0
        recv = {"node": send["peer"], "do": "recv", "size": capacity, "tag": tag, **self.memory("recv")}
        recv["peer"] = send["node"] if self.maybe("directed") else None
        recv["ignore"] = 0 if tag is None else self.pick(0, 0, 1, 2, ALL_TAGS)
        if tag is None and self.maybe("multi-recv"):
            recv |= {"multi": True, "pieces": 1, "size": self.pick(0, size, size + 8, 3 * size, 100 * K)}
        return recv

    def message(self) -> None:
        send = self.transmit("send") | {"tag": self.tag() if self.maybe("tags", 0.7) else None}
        first, second = self.random.sample((send, self.receive(send)), 2)
        self.add(**first)
        if second is send or self.chance(0.8):
            self.postponed.append(second)

    def peek(self) -> None:
        send = self.transmit("send") | {"tag": self.tag()}
        self.add(**send)
        if self.chance(0.8):
            self.add(send["peer"], "poll", us=self.pick(50, 500, 3000))
        for _ in range(self.pick(1, 1, 2)):
            flags = {"peek": True, "claim": self.chance(0.4), "discard": self.chance(0.25), "more": False}
            self.add(**self.receive(send) | flags)
        if self.chance(0.5):
            self.postponed.append(self.receive(send))

    def burst(self, pair: tuple[int, int] | None = None) -> None:
        node, peer = pair or self.node_pair()
        for _ in range(BURST):
            self.add(node, "send", peer=peer, size=8)

    def rma(self, do: str) -> None:
        fields = self.transmit(do)
        if do not in ATOMICS:
            fields["far_accel"] = self.maybe("accel")
        elif self.chance(0.75) and sum(step.shared for step in self.steps) < lib.HUNT_MAX_SHARERS:
            fields |= {"shared": True, "size": self.shared_size}
        self.add(**fields)

    def selectors(self) -> str:
        node, peer = self.node_pair()
        what = self.pick("", "", "", "op=send", "op=read", "op=write", "pkt=*RTM", "pkt=CTSDATA", "size=..200")
        return ",".join(filter(None, (self.pick("", f"node={node}", f"node={node},to={peer}"), what)))

    def trigger(self) -> str:
        after = self.pick(0, 0, 1, 2, 5, 12)
        return str(self.pick(f"after={after},count=1", f"after={after},count=4", "p=0.1", "p=0.3"))

    def fault(self, kind: str, *keys: str) -> None:
        spec = ",".join(filter(None, keys))
        self.add(self.random.randrange(self.nodes), "fault", spec=f"{kind}:{spec}" if spec else kind)

    def disorder(self) -> None:
        what, time = self.pick("", "what=completion"), f"time={self.pick('50us', '1ms', '30ms')}"
        kind, *keys = self.pick(
            ("chaos",),
            ("reorder", f"window={self.pick(2, 8, 32)}", what),
            ("delay", self.selectors(), self.trigger(), time, what),
            ("hold", self.selectors(), self.trigger(), self.pick(time, "passed=3", ""), what),
            ("stall", self.selectors(), self.trigger(), time),
            ("rnr", self.pick("", self.selectors()), self.pick("p=0.5", "p=0.8", "count=40")),
        )
        self.fault(kind, *keys)

    def delay_completions(self) -> None:
        """Late completions keep work requests in the send queue, which then fills."""
        self.fault("delay", "what=completion", f"time={self.pick('100us', '1ms')}", self.pick("", "p=0.7"))

    def error(self) -> None:
        status = self.pick("unresponsive", "unreachable", "remote-abort", "bad-response")
        if self.chance(0.25):
            self.fault("partition", self.selectors(), self.trigger(), self.pick("", "both=1"))
        else:
            delivered = "delivered=1" if status in ("unresponsive", "bad-response") and self.chance(0.4) else ""
            self.fault("error", f"status={status}", self.selectors(), self.trigger(), delivered)

    def exhaustion(self) -> None:
        # The upper bound on size lets a provider register its packet pools.
        self.fault("mr-exhausted", self.pick("", "node=1", "node=1"), "size=4K..200K", self.pick("", "", "p=0.5"))

    def no_p2p(self) -> None:
        self.fault("no-p2p", self.pick("", "node=0", "node=1"))

    def interrupt(self, do: str, **fields: Any) -> int:
        """Has a node take that step in the middle of a transfer, and returns the node."""
        if self.maybe("rma", 0.4):
            self.rma(self.pick("write", "read"))
        else:
            self.message()
            if self.postponed:
                self.add(**self.postponed.pop())
        latest = self.steps[-1]
        node = self.pick(latest.node, latest.node if latest.peer is None else latest.peer)
        if self.chance(0.7):
            self.add(node, "poll", us=self.pick(5, 20, 50, 200))
        self.add(node, do, **fields)
        return int(node)

    def standstill(self) -> None:
        """The longest outlasts srd's interval between probes."""
        self.interrupt("sleep", us=self.pick(50, 1000, 30_000, 7_000_000))

    def overfill(self) -> None:
        """More bytes than a ring in shared memory is likely to hold, to a peer that takes none for a while."""
        node, peer = self.node_pair()
        self.add(peer, "sleep", us=self.pick(1000, 30_000, 300_000))
        for _ in range(BURST - 1):
            size = self.pick(8, 4096, MTU - 200, 2 * MTU, self.limits["INTER_MAX_MEDIUM_MESSAGE_SIZE"])
            self.add(node, "send", peer=peer, size=size, inject=size <= INJECT_SIZE and self.maybe("inject"))

    def shuffle_loopback(self) -> None:
        """For what a provider leaves to the card even within a node, such as RDMA."""
        self.fault(*self.pick(("chaos",), ("reorder", "window=8"), ("reorder", "window=8", "what=completion")))

    def death(self) -> None:
        if self.one_node:
            self.interrupt("die")
        elif self.chance(0.5):
            self.add(self.random.randrange(self.nodes), "die")
        else:
            self.fault(
                "kill", self.selectors(), f"after={self.pick(0, 1, 3, 8)},count=1", self.pick("", "victim=target")
            )

    def removal(self, reckless: bool) -> None:
        node, peer = self.node_pair()
        for one, other in self.pick([(node, peer)], [(node, peer), (peer, node)]):
            self.add(one, "forget", peer=other, reckless=reckless)
            if self.chance(0.8):
                self.postponed.append({"node": one, "do": "meet", "peer": other})

    def close_mr_in_flight(self) -> None:
        if self.chance(0.5) and not self.one_node:
            self.fault("delay", f"after={self.pick(0, 1, 3)},count=3,time=1ms", self.pick("", "what=completion"))
        self.pick(self.message, lambda: self.rma(self.pick("write", "read")))()
        self.refer_to_operation("close-mr")

    def reopen(self) -> None:
        node, peer = self.node_pair()
        if self.one_node:
            node = self.interrupt("reopen")
            peer = (node + 1) % self.nodes if peer == node else peer
        else:
            self.add(node, "reopen")
        self.postponed.append({"node": peer, "do": "meet", "peer": node})

    def refer_to_operation(self, do: str) -> None:
        kinds = ("recv",) if do == "cancel" else OPERATIONS
        operations = [step for step in self.steps if step.do in kinds and not step.is_peek]
        if recent := [step for step in operations if step.registered or do != "close-mr"][-3:]:
            step = self.pick(*recent)
            at_target = do == "close-mr" and step.do not in ("send", "recv") and self.chance(0.5)
            node = step.peer if at_target else step.node
            if do != "wait" and self.chance(0.5):
                self.add(node, "poll", us=self.pick(10, 50, 200))
            self.add(node, do, of=step.id)

    def pause(self) -> None:
        self.add(self.random.randrange(self.nodes), self.pick("poll", "poll", "sleep"), us=self.pick(20, 200, 3000))

    def add_steps(self) -> None:
        for node, peer in permutations(range(self.nodes), 2) if "warm" in self.features else ():
            self.add(peer, "recv")
            self.add(node, "send", peer=peer, size=8)
        for node in range(self.nodes) if "warm" in self.features else ():
            self.add(node, "poll", us=2000)

        common = [
            (None, 10, self.message),
            (None, 2, self.pause),
            (None, 2, lambda: self.refer_to_operation("wait")),
            ("cancel", 2, lambda: self.refer_to_operation("cancel")),
            ("rma", 8, lambda: self.rma(self.pick("write", "write", "read"))),
            ("atomics", 4, lambda: self.rma(self.pick(*ATOMICS))),
            ("peek", 4, self.peek),
            ("counters", 2, lambda: self.add(self.random.randrange(self.nodes), "count")),
            ("removal", 1, lambda: self.removal(reckless=False)),
            ("reckless", 1, lambda: self.removal(reckless=True)),
            ("reckless", 2, self.close_mr_in_flight),
            ("disorder", 0.3, self.standstill if self.one_node else lambda: self.add(0, "release")),
        ]
        _, weights, generators = zip(*(each for each in common if each[0] in {None, *self.features}), strict=True)
        chosen = self.random.choices(generators, weights, k=self.pick(2, 5, 10, 20, 30))
        rare = {"short-window": self.burst, "reopen": self.reopen, "death": self.death}
        early = {"disorder": self.disorder, "errors": self.error, "mr-exhausted": self.exhaustion}
        early["short-queue"] = self.delay_completions
        if self.one_node:
            rare |= {"disorder": self.standstill, "short-queue": self.overfill}
            early = {"disorder": self.shuffle_loopback, "mr-exhausted": self.exhaustion}
        early["no-p2p"] = self.no_p2p
        for feature, generate in (rare | early).items():
            for _ in range(self.pick(1, 1, 2) if feature in self.features else 0):
                chosen.insert(
                    0 if feature in early and self.chance(0.6) else self.random.randint(0, len(chosen)), generate
                )
        if "short-queue" in self.features and self.chance(0.2):
            at = self.random.randint(0, len(chosen))
            chosen[at:at] = [partial(self.burst, self.node_pair())] * 2
        for generate in takewhile(lambda _: len(self.steps) + len(self.postponed) < MAX_STEPS - BURST, chosen):
            generate()
            while self.postponed and self.chance(0.6):
                self.add(**self.postponed.pop(self.random.randrange(len(self.postponed))))
        for fields in self.postponed:
            self.add(**fields)

    def with_capacity(self, step: Step) -> Step:
        """Sizes a receive for the longest message that it matches, since it may get any of them."""
        if step.do != "recv" or step.size or step.multi or step.only_looks or step.discard:
            return step
        sizes = [each.size for each in self.steps if each.do == "send" and step.accepts(each)]
        return replace(step, size=max(sizes, default=0) + self.pick(0, 0, 100))

    def plan(self) -> Plan:
        self.add_steps()
        devices = [self.pick(*DEVICES) for _ in range(self.nodes if "mixed-cards" in self.features else 1)]
        tunables = [f"{name}={value}" for name, value in self.limits.items()]
        tunables += ["RECVWIN_SIZE=16"] * ("short-window" in self.features)
        tunables += ["USE_DATA_PATH_DIRECT=1"] * ("own-rings" in self.features)
        tunables += ["1:USE_UNSOLICITED_WRITE_RECV=0"] * self.maybe("mixed-cards")
        return Plan(
            seed=self.seed,
            nodes=self.nodes,
            one_node=self.one_node,
            remote_copies=not (self.one_node and self.chance(0.3)),
            device=",".join(devices),
            set=("max_sq_wr=32",) * ("short-queue" in self.features),
            tunables=tuple(tunables),
            path="direct" if "direct" in self.features else "rdm",
            event_queue="no-eq" not in self.features,
            steps=tuple(map(self.with_capacity, self.steps)),
        )


def draw(seed: int, without: Collection[str] = (), one_node: bool = False) -> Plan:
    return _Generator(seed, without, one_node).plan()
