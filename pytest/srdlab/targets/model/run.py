"""A run: a fresh fabric of the model, and the commands on it."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any, ClassVar, Self

from srdlab.control import stacks
from srdlab.control.fabric import Fabric
from srdlab.control.hang import HangReport, TrafficWatch, diagnose
from srdlab.control.state import FailedCommand, Misuse
from srdlab.control.tap import Post, Tap
from srdlab.control.trace import reader
from srdlab.process import fork_client, pairing
from srdlab.process.environment import overridden
from srdlab.process.spawn import Process
from srdlab.spec.config import Config, instance_options
from srdlab.spec.warnings import RunWarning
from srdlab.targets.model import aslr, environment, explain, folder, loaded, shared_memory, unwatched
from srdlab.targets.model.launchers import hostname
from srdlab.targets.model.no_card import NoCardWatch
from srdlab.targets.options import HOST_OPTIONS, Options
from srdlab.targets.testbed import CardFacts, Outcome, Testbed
from srdlab.util import installation, values
from srdlab.util.errors import SrdlabError, UsageError, located

FROM_PROFILE = ("device_id", "mtu", "rdma_read", "rdma_write", "unsolicited_write_recv")
# The needs that the model meets on request, each with the option that supplies it.
SUPPLIED_NEEDS = {"tap": ("tap", True), "accelerator": ("accel", 1)}


class Run(Testbed):
    target = "model"
    unmet_needs: ClassVar[Mapping[str, str]] = {"hardware": "needs hardware"}
    is_local = True
    python = sys.executable

    def __init__(self, config: Config, *, reuse_folder: bool = False) -> None:
        """reuse_folder is for many short deterministic runs, one after another, with no name and no tap."""
        super().__init__(config.nodes, config.seed, config.tap)
        self.config = config
        self._is_starting_pair = False
        self._joined_pids: Callable[[], list[int]] = list
        with ExitStack() as stack:
            self.controls = self._fabric = stack.enter_context(closing(Fabric.create(config)))
            self._traffic = TrafficWatch(self.fabric)
            for rule in config.rules:
                self.fabric.add_fault(rule)
            try:
                if reuse_folder:
                    self._directory = folder.cached(self.fabric, config)
                else:
                    self._directory = stack.enter_context(folder.temporary(self.fabric, config))
                self._taps = [
                    stack.enter_context(closing(Tap(self._directory.path / f"node{node}", node, self.seed)))
                    for node in range(self.nodes if self.tapped else 0)
                ]
                self._env = environment.prepare(self._directory.path, config)
                if not config.joins_scheduler:
                    shared_memory.watch(self._directory.path)
                if config.name:
                    from srdlab.targets.model.joining import JoinServer  # here, since most runs have no name

                    server = stack.enter_context(closing(JoinServer(self._directory, self.fabric, config)))
                    self._joined_pids = server.pids
            except OSError as error:
                raise SrdlabError(f"cannot set up the run's folder: {error}; TMPDIR says where it goes") from None
            self._no_card = NoCardWatch(self._env["PATH"])
            stack.callback(self.stop)
            self._cleanup = stack.pop_all()

    @property
    def name(self) -> str:
        return self._directory.name

    def _launch(self, command: Sequence[str], node: int, env: Mapping[str, str], **streams: Any) -> Process:
        self._no_card.started(command)
        if node or self._is_starting_pair:
            env = {**environment.staying_on(node, self._env), **env}
        with aslr.disabled() if self.config.virtual_clock else nullcontext():
            return self._spawn(command, overridden(environment.on_node(self._env, node), env), **streams)

    def _spawn(self, command: Sequence[str], env: Mapping[str, str], **streams: Any) -> Process:
        return fork_client.launch(command, env, self._directory.keepalive_fd, **streams)

    def pair(self, *arguments: Any, **keywords: Any) -> Outcome:
        """Other commands are on node 0 only for want of a choice, but a pair's server and its ranks belong there."""
        self._is_starting_pair = True
        try:
            return super().pair(*arguments, **keywords)
        finally:
            self._is_starting_pair = False

    def server_address(self) -> tuple[str, int]:
        return pairing.LOOPBACK, pairing.free_port()

    def identity(self, node: int) -> dict[str, str | None]:
        device = self.config.by_node[node].profile.name
        return {"hostname": hostname(node), "device": device, **loaded.identity(self.fabric, node)}

    def cards(self, node: int) -> list[CardFacts]:
        cards = [self.fabric.card(node, nic) for nic in range(self.config.nics)]
        profile: dict[str, Any] = self.config.by_node[node].profile.values
        return [CardFacts(card.name, card.gid, *(profile[key] for key in FROM_PROFILE)) for card in cards]

    def posts(self, node: int, start: int) -> tuple[list[Post], int]:
        if not self.tapped:
            raise UsageError('posts need the tap: mark the test with srdlab_needs("tap")')
        return self._taps[node].posts(start)

    def events(self) -> list[reader.Event]:
        if not self.records_trace:
            return []
        path = self._directory.path / "trace.pcapng"
        self.fabric.write_trace(path)
        return reader.read(path).events

    def diagnose(self, known_cause: str | None = None) -> HangReport:
        return diagnose(self.fabric, known_cause, self._traffic).with_processes(self._survey(goes_on=False))

    def diagnose_live(self) -> HangReport:
        return diagnose(self.fabric, watch=self._traffic).with_processes(self._survey(goes_on=True))

    def _running(self) -> tuple[list[int], list[int]]:
        """The pids of the commands, and of a lab's workers."""
        worker = installation.link_server_command(self.python)
        running = [each for each in self._processes if each.status is None]
        commands, workers = (
            [each.pid for each in running if (each.command == worker) == kind] for kind in (False, True)
        )
        return commands, workers

    def _survey(self, goes_on: bool) -> list[stacks.ProcessState]:
        """A worker is always in its own polling loop, unless it hangs, which it reports itself."""
        commands, workers = self._running()
        return stacks.survey(self.fabric, commands + self._joined_pids(), left_out=workers, goes_on=goes_on)

    def tick(self) -> None:
        self._traffic.poll()
        if self._no_card.is_due():
            self._no_card.look_at([] if explain.nodes_that_opened_a_card(self.fabric) else self._running()[0])
        super().tick()

    def remove_afterwards(self, node: int, paths: Sequence[str]) -> None:
        """The run's cleanup process knows of them already."""

    @classmethod
    def prepare(cls, options: Options, needs: Collection[str]) -> Callable[[], Self]:
        supplied = dict(SUPPLIED_NEEDS[need] for need in needs if need in SUPPLIED_NEEDS)
        own = {name: value for name, value in options.items() if name not in HOST_OPTIONS}
        return partial(cls, Config.of({**supplied, **instance_options(own), **own}))

    @classmethod
    def fixed_nodes(cls, options: Options) -> None:
        return None

    def refuse_late(self, needs: Collection[str]) -> None:
        for need, (option, _) in SUPPLIED_NEEDS.items():
            if need in needs and not getattr(self.config, option):
                raise UsageError(f'the nodes came up with no {need}; mark the test with srdlab_needs("{need}")')

    def expect_card(self, node: int, nic: int) -> None:
        with located("nic"):
            values.integer(nic, high=self.config.nics - 1)

    @property
    def fabric(self) -> Fabric:
        return self._fabric

    @property
    def sees_packets(self) -> bool:
        return True

    @property
    def records_trace(self) -> bool:
        return self.config.trace_bytes > 0

    def failed_commands(self) -> list[FailedCommand]:
        return self.fabric.failed_commands()

    def misuse(self) -> list[Misuse]:
        return self.fabric.misuse()

    def warnings(self) -> Iterable[RunWarning]:
        path = self._directory.path
        return [*explain.warnings(self.fabric, self.config), *shared_memory.warnings(path), *unwatched.warnings(path)]

    def remarks(self) -> Iterable[str]:
        return unwatched.remarks()

    def circumstances(self) -> Iterable[str]:
        return [*explain.why_unusable(self.fabric, self._no_card), *explain.first_death(self.fabric)]

    def why_no_traffic(self) -> str:
        return explain.why_no_traffic(self.fabric, self._no_card)

    def release_held(self) -> None:
        self.fabric.release()

    def close(self) -> None:
        self._cleanup.close()
