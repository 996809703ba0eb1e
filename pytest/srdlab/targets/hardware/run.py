"""A run on hosts with real cards. Its evidence is the cards' counters in sysfs, and the taps."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

from srdlab.control.hang import SAMPLE_SECONDS, HangReport
from srdlab.control.state import FaultState
from srdlab.control.tap import Post
from srdlab.control.trace import reader
from srdlab.process import link, pairing
from srdlab.process.spawn import Process
from srdlab.spec import protocol
from srdlab.spec.config import Config, check_node, spread
from srdlab.spec.faults import Fault
from srdlab.targets.hardware import agent, host
from srdlab.targets.hardware.agent import HostNode
from srdlab.targets.hardware.process import RemoteProcess
from srdlab.targets.options import CARD_OPTIONS, HOST_OPTIONS, Options, host_names
from srdlab.targets.testbed import CardFacts, HostLost, Testbed
from srdlab.util import values
from srdlab.util.errors import SrdlabError, Unavailable, UsageError, say

LOCK_SECONDS = 900
QUIET_LOCK_SECONDS = 2
LADDER_POSTS = 4000
ERROR_COUNTERS = ("rx_drops", "retrans_timeout_events", "unresponsive_remote_events", "reg_mr_err")


def connect(options: Options) -> list[host.Host]:
    """All the hosts that the options name; an error says which cannot be used, and why."""
    ssh_command, python = options.get("ssh_command") or "ssh", options.get("python") or sys.executable
    hosts = [host.connect(name, ssh_command, str(python)) for name in host_names(options)]
    for index, one in enumerate(hosts):
        for other in hosts[:index]:
            if one.inventory.cards[0].gid == other.inventory.cards[0].gid:
                raise UsageError(f"the hosts {other.name} and {one.name} are the same machine")
    return hosts


class HardwareRun(Testbed):
    target = "hw"
    unmet_needs: ClassVar[Mapping[str, str]] = {"model": "needs the model"}

    def __init__(self, options: Options) -> None:
        for name in filter(options.get, CARD_OPTIONS):
            raise Unavailable(f"the option '{name}' needs the model")
        config = Config.of({key: options[key] for key in options.keys() - {*HOST_OPTIONS, "libfabric"}})
        super().__init__(config.nodes, config.seed, options.get("tap", True))
        self.controls, self.python = self, str(options.get("python") or sys.executable)
        self.hosts = self._connect(options)
        if len(self.hosts) < self.nodes:
            raise Unavailable(f"needs {self.nodes} hosts, and has {len(self.hosts)}")
        prefixes = spread("--libfabric", options.get("libfabric"), len(self.hosts))
        del self.hosts[self.nodes :]
        for each in self.hosts:
            if len(each.inventory.cards) < config.nics:
                raise Unavailable(f"needs {config.nics} cards, and {each.name} has {len(each.inventory.cards)}")

        self._host_nodes: list[link.Handle] = []
        try:
            for node, each in enumerate(self.hosts):
                env = {**each.inventory.env, **config.by_node[node].env}
                settings = node, self.seed, self.tapped, self._prefix_on(each, prefixes[node]), env
                self._host_nodes.append(link.Handle(each.call(link.keep, HostNode, each.inventory.cards, *settings)))
            self._lock_cards()
            if self.tapped:
                nodes_by_gid = {card.gid: node for node in range(self.nodes) for card in self.cards(node)}
                self._on_each_tap(HostNode.add_cards, nodes_by_gid)
            for rule in config.rules:
                self.add_fault(rule)
        except BaseException:
            self.close()
            raise

    @classmethod
    def prepare(cls, options: Options, needs: Collection[str]) -> Callable[[], Self]:
        return partial(cls, options)

    @classmethod
    def fixed_nodes(cls, options: Options) -> int:
        return len(connect(options))

    def _connect(self, options: Options) -> list[host.Host]:
        return connect(options)

    def _prefix_on(self, where: host.Host, given: object) -> str:
        """A host fetches a release into its own cache, which may take longer than it has to answer a call."""
        prefix: str | None = where.call(agent.await_prefix, str(given or ""))
        if prefix is None:
            say(f"{where.name} is fetching libfabric {given}")
        while prefix is None:
            prefix = where.call(agent.await_prefix, str(given))
        return prefix

    def _on(self, node: int, method: Callable[..., object], *arguments: object) -> Any:
        return self.hosts[check_node(node, self.nodes)].call(method, self._host_nodes[node], *arguments)

    def _on_each_tap(self, method: Callable[..., object], *arguments: object) -> list[Any]:
        self._require_tap()
        return [self._on(node, method, *arguments) for node in range(self.nodes)]

    def _require_tap(self) -> None:
        if not self.tapped:
            raise Unavailable("needs the tap, which is turned off")

    def _lock_cards(self) -> None:
        started, has_said_so = time.monotonic(), False
        # Every run locks its cards in the order of their GIDs, so two runs cannot deadlock.
        for node in sorted(range(self.nodes), key=lambda node: self.cards(node)[0].gid):
            while not self._on(node, HostNode.try_lock):
                name, waited = self.hosts[node].name, time.monotonic() - started
                if waited > LOCK_SECONDS:
                    raise SrdlabError(f"another srdlab has been using {name} for {LOCK_SECONDS} s")
                if waited > QUIET_LOCK_SECONDS and not has_said_so:
                    say(f"waiting for another srdlab to finish with {name}")
                    has_said_so = True
                time.sleep(0.05)

    def _launch(self, command: Sequence[str], node: int, env: Mapping[str, str], **streams: Any) -> Process:
        return RemoteProcess(self.hosts[node], self._host_nodes[node], command, env, **streams)

    def server_address(self) -> tuple[str, int]:
        return self.hosts[0].inventory.address, self.hosts[0].call(pairing.free_port)

    def identity(self, node: int) -> dict[str, str | None]:
        unknown = dict.fromkeys(("libfabric", "rdma_core", "libefa"))
        return {"hostname": self.hosts[node].name, "device": hex(self.cards(node)[0].device_id), **unknown}

    def cards(self, node: int) -> list[CardFacts]:
        return self.hosts[check_node(node, self.nodes)].inventory.cards

    def counters(self, node: int, nic: int | None = None) -> dict[str, int]:
        nics = range(len(self.cards(node)))
        total = Counter[str]()
        for card in self._on(node, HostNode.counters, nics if nic is None else [values.integer(nic, high=nics[-1])]):
            total.update(card)
        return dict(total)

    def counters_by_card(self, node: int) -> list[dict[str, int]]:
        """One call for all cards: each call waits for the kernel's cached counters to expire."""
        return list(self._on(node, HostNode.counters, range(len(self.cards(node)))))

    def packets(self, node: int | None = None) -> Counter[str]:
        self._require_tap()
        senders = range(self.nodes) if node is None else [node]
        return sum((self._on(sender, HostNode.packets) for sender in senders), Counter())

    def posts(self, node: int, start: int) -> tuple[list[Post], int]:
        self._require_tap()
        posts, end = self._on(node, HostNode.posts, start)
        return posts, end

    def add_fault(self, fault: Fault) -> int:
        fault.check_nodes(self.nodes)
        return int(self._on_each_tap(HostNode.add_fault, fault.spec)[0])

    def remove_fault(self, fault_id: int) -> None:
        self._on_each_tap(HostNode.remove_fault, fault_id)

    def faults(self) -> list[FaultState]:
        return [
            replace(states[0], matched=sum(each.matched for each in states), fired=sum(each.fired for each in states))
            for states in zip(*(self._on_each_tap(HostNode.faults) if self.tapped else ()), strict=True)
        ]

    def events(self) -> list[reader.Event]:
        """In the order of the hosts' clocks, which may differ by more than a packet takes."""
        cards_by_gid = {
            card.gid: (node, nic) for node in range(self.nodes) for nic, card in enumerate(self.cards(node))
        }
        events = [
            reader.Event(
                **dict.fromkeys(("version", "nic", "reserved", "request", "immediate"), 0),
                **dict(zip(("to_node", "to_nic"), cards_by_gid[post.peer_gid], strict=True)),
                time_ns=post.time_ns,
                data=post.header,
                flags=0 if post.packet else reader.Flag.USER_DATA.value,
                kind=reader.Kind.PACKET,
                op=protocol.OPS.index(post.op),
                status=post.status,
                node=node,
                qp=post.qp,
                to_qp=post.peer_qp,
                pid=post.pid,
                length=post.length,
            )
            for node in range(self.nodes if self.tapped else 0)
            for post in self.posts(node, -LADDER_POSTS)[0]
            if post.peer_gid in cards_by_gid
        ]
        return sorted(events, key=lambda event: event.time_ns)

    def _totals(self, node: int) -> Counter[str]:
        total = Counter[str]()
        for card in self.counters_by_card(node):
            total.update(card)
        return total

    def diagnose(self, known_cause: str | None = None) -> HangReport:
        """A card shows no queues, so its counters are all that there is."""
        if known_cause:
            return HangReport("launch", known_cause, [])
        before = [self._totals(node) for node in range(self.nodes)]
        time.sleep(SAMPLE_SECONDS)
        now = [self._totals(node) for node in range(self.nodes)]
        facts = "; ".join(
            f"{each.name} has "
            + ", ".join(
                f"{name}={counters[name]}" for name in ("tx_pkts", "rx_pkts", *ERROR_COUNTERS) if name in counters
            )
            for each, counters in zip(self.hosts, now, strict=True)
        )
        if any(old.get("rx_pkts") != new.get("rx_pkts") for old, new in zip(before, now, strict=True)):
            return HangReport("progressing", f"packets are still flowing ({facts})", [])
        return HangReport("idle", f"no packets are arriving ({facts})", [])

    def remove_afterwards(self, node: int, paths: Sequence[str]) -> None:
        self._on(node, HostNode.remove_afterwards, paths)

    def close(self) -> None:
        self.stop()
        for node in range(len(self._host_nodes)):
            with contextlib.suppress(HostLost):
                self._on(node, HostNode.close)
        self._host_nodes = []
