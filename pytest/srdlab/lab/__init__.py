"""What the `lab` fixture gives a test: nodes for programs and endpoints, faults, and the evidence afterwards."""

import shlex
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import IO, Any, Self

from srdlab.control.fabric import Fabric
from srdlab.control.hang import HangReport
from srdlab.control.state import Misuse
from srdlab.lab import needs
from srdlab.lab.endpoint import Endpoint
from srdlab.lab.evidence import Evidence
from srdlab.lab.local_evidence import LocalEvidence
from srdlab.lab.operation import Operation
from srdlab.lab.output import Output
from srdlab.lab.pool import WorkerPool
from srdlab.libfabric.terms import PATHS, Completion, Wishes
from srdlab.process.pairing import split_pair
from srdlab.process.spawn import Process
from srdlab.spec import warnings
from srdlab.spec.config import Config, as_assignments, check_node, spread
from srdlab.spec.faults import Fault
from srdlab.spec.warnings import NO_TRAFFIC, RunWarning
from srdlab.targets import factory, report
from srdlab.targets.options import HOST_OPTIONS, foreign, target_name
from srdlab.targets.testbed import CardFacts, Controls, Outcome, Testbed
from srdlab.util import values
from srdlab.util.errors import Unavailable, UsageError, located, unknown

__all__ = ["ActiveFault", "Lab", "Result"]

DEFAULT_TIMEOUT_SECONDS = 60.0
DEFAULT_PATIENCE_SECONDS = 20.0
OWN_OPTIONS = ("provider", "one_node", "patience", "strict", "allow", "common_env", "common_faults")
OPTIONS = (*Config.__dataclass_fields__, "target", *OWN_OPTIONS, *HOST_OPTIONS)
NEEDS_TRAFFIC = "needs two nodes, with traffic between their cards"
Command = str | Path | Sequence[object]
Variables = Mapping[str, object] | None


@dataclass(frozen=True)
class Result:
    """How the commands of `run` or `pair` ended."""

    status: int  # as `srdlab run` would exit
    statuses: list[int | None]  # for each command; the server's is first
    outputs: list[str]  # likewise: standard output and error together
    hang: HangReport | None

    @property
    def output(self) -> str:
        """The output of all commands, one after another."""
        return "".join(self.outputs)


class ActiveFault:
    """In force from the moment it is made. A `with` block removes it, and fails the test if it never fired."""

    def __init__(self, controls: Controls, fault: Fault) -> None:
        self._controls, self.spec, self.id = controls, fault.spec, controls.add_fault(fault)

    @property
    def fired(self) -> int:
        """How often it has fired."""
        return self._controls.faults()[self.id - 1].fired

    def remove(self) -> None:
        """Ends the fault; a second call does nothing."""
        if self._controls.faults()[self.id - 1].active:
            self._controls.remove_fault(self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        __tracebackhide__ = True
        self.remove()
        if raised is None and not self.fired:
            raise AssertionError(f"fault '{self.spec}' never fired")


def _words(command: Command) -> list[str]:
    if isinstance(command, Path):
        return [str(command.absolute())]  # Path("./program") has lost its "./", and would be looked for on PATH
    return shlex.split(command) if isinstance(command, str) else [str(word) for word in command]


def _texts(env: Variables) -> dict[str, str]:
    return {name: str(value) for name, value in (env or {}).items()}


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | Fault) else list(given)


def _check_all_are(kind: type, given: Sequence[object], call: str) -> None:
    for each in given:
        if not isinstance(each, kind):
            hint = "; unpack it with *" if isinstance(each, Iterable) and not isinstance(each, str) else ""
            raise UsageError(f"lab.{call}() takes {kind.__name__.lower()}s, and not a {type(each).__name__}{hint}")


class Lab:
    """Its nodes come up on first use, and last for the test. docs/writing-tests.md explains the options."""

    def __init__(self, **options: object) -> None:
        self._options: dict[str, Any] = {}
        self._needs: set[str] = set()
        self._allowed: set[str] = set()
        self._outputs: list[Output] = []
        self._testbed: Testbed | None = None
        self.expects_hang: Callable[[str], bool] = lambda _: False  # given what a wait would fail with
        self.configure(**options)

    def configure(self, **options: object) -> None:
        """Sets options, as the `srdlab` marker does. It must come before the first use of the nodes."""
        if self._testbed:
            raise UsageError("the lab's fabric has already started; configure it first")
        for name in options.keys() - OPTIONS:
            raise unknown("option", name, [each for each in OPTIONS if not each.startswith("common_")])
        self.allow(*warnings.kinds(options.get("allow", ())))
        with located("strict"):
            values.boolean(options.get("strict", False))
        self._options |= options

    def allow(self, *kinds: str) -> None:
        """Excuses these kinds of warning or misuse, besides any that are excused already."""
        self._allowed |= warnings.kinds(kinds)

    def prefer(self, **options: object) -> None:
        """As `configure`, but leaves out the options that the target lacks, where `configure` would skip the test."""
        lacking = foreign(self.target, options)
        self.configure(**{name: value for name, value in options.items() if name not in lacking})

    def require(self, *what: str) -> None:
        """Skips the test unless the target has these, as the srdlab_needs marker does."""
        wanted = needs.canonical(what)
        if self._testbed:
            self._testbed.refuse_late(wanted - ({"tap"} if self._options.get("tap") is False else set()))
            needs.check(self._testbed, wanted)
        else:
            self._needs |= wanted
            needs.check_target(factory.target_of(self._options), wanted)

    def check_needs(self) -> None:
        """Raises Unavailable now for what the nodes, as configured so far, would lack on first use."""
        if self._testbed:
            return
        needs.check_target(factory.target_of(self._options), self._needs)
        if self._needs & needs.OF_NODES:
            # The options may still change, so these nodes are not kept, and a wrong option is not yet an error.
            with suppress(UsageError), self._open_testbed() as trial:
                needs.check(trial, self._needs)

    @property
    def strict(self) -> bool:
        return values.boolean(self._options.get("strict", False))

    @property
    def target(self) -> str:
        return target_name(self._options)

    @property
    def one_node(self) -> bool:
        """Whether every node number means node 0."""
        return bool(self._options.get("one_node"))

    def _node(self, node: int) -> int:
        return 0 if self.one_node else check_node(node, self.testbed.nodes)

    def _open_testbed(self) -> Testbed:
        options = {name: value for name, value in self._options.items() if name not in OWN_OPTIONS}
        options["env"] = [*as_assignments(self._options.get("common_env", ())), *as_assignments(options.get("env", ()))]
        options["faults"] = [*_listed(options.get("faults", ())), *self._options.get("common_faults", ())]
        if self.one_node:
            if self._needs & {"two-nodes", "tap"} or options["faults"]:
                raise Unavailable(NEEDS_TRAFFIC)
            options["nodes"] = 1
        return factory.prepare(options, self._needs)()

    @property
    def testbed(self) -> Testbed:
        if not self._testbed:
            with located("patience"):
                patience = values.seconds(self._options.get("patience", DEFAULT_PATIENCE_SECONDS))
            with ExitStack() as on_failure:
                testbed = on_failure.enter_context(self._open_testbed())
                needs.check(testbed, self._needs)
                on_failure.pop_all()
            self._testbed = testbed
            evidence = (LocalEvidence if self.one_node else Evidence)(testbed)
            self._pool = WorkerPool(testbed, evidence, patience, self.expects_hang)
        return self._testbed

    @property
    def evidence(self) -> Evidence:
        return self.pool.evidence

    @property
    def pool(self) -> WorkerPool:
        _ = self.testbed
        return self._pool

    @property
    def seed(self) -> int | None:
        """None until the nodes are up."""
        return self._testbed.seed if self._testbed else None

    @property
    def python(self) -> str:
        """The nodes' interpreter that has srdlab."""
        return self.testbed.python

    def provider(self, node: int = 0) -> str:
        """The name of the libfabric provider that this node's endpoints use."""
        nodes = self.testbed.nodes
        given = spread("--provider", self._options.get("provider"), nodes)[self._node(node)]
        return str(given or self.testbed.default_provider)

    def card(self, node: int = 0, nic: int = 0) -> CardFacts:
        """A card's `mtu`, `device_id`, `gid` and RDMA abilities."""
        cards = self.testbed.cards(self._node(node))
        with located("nic"):
            return cards[values.integer(nic, high=len(cards) - 1)]

    # Evidence

    @property
    def packets(self) -> Counter[str]:
        """How many packets of protocol v4 have arrived, by the name of their type.

        A type with none gives 0, and an unknown name is an error.
        """
        return self.evidence.packets()

    def counters(self, node: int, nic: int | None = None) -> dict[str, int]:
        """The hardware counters of one card, or the sums over the node's cards."""
        return self.evidence.counters(self._node(node), nic)

    def reset_counts(self) -> None:
        """Starts `packets`, `counters` and `posts` from zero."""
        self.pool.reset_counts()

    @property
    def fabric(self) -> Fabric:
        return self.testbed.fabric

    @property
    def misuse(self) -> list[Misuse]:
        """The model's findings of misuse so far."""
        return self.fabric.misuse()

    @property
    def warnings(self) -> list[RunWarning]:
        """Those that `srdlab run` would give now. Within one node, the card has nothing to carry."""
        allowed = self._allowed | ({NO_TRAFFIC} if self.one_node else set())
        if self._testbed:
            return report.warnings(self._testbed, allowed)
        return [] if NO_TRAFFIC in allowed else [report.no_traffic("the test never used its lab")]

    def write_trace(self, path: Path) -> int:
        """Needs the option trace_size. Returns how many records did not fit into that size."""
        return self.fabric.write_trace(path)

    # Faults

    def fault(self, spec: str, /, **keys: object) -> ActiveFault:
        """Adds a fault, with its keys in `spec` or as arguments. `node` and `to` also take an endpoint."""
        keys = {key: value.node if isinstance(value, Endpoint) else value for key, value in keys.items()}
        fault = Fault(spec, **keys)
        if self.one_node and (fault.acts_on_traffic or fault.nodes("node") or fault.nodes("to")):
            raise Unavailable(NEEDS_TRAFFIC)
        return ActiveFault(self.testbed.controls, fault)

    def release(self) -> None:
        """Lets go of the work requests that faults hold. It needs the model."""
        self.fabric.release()

    # Endpoints

    def _open(
        self,
        nodes: Sequence[int],
        env: Mapping[str, object],
        tunables: Mapping[str, object],
        wishes: dict[str, Any],
        own_provider: str | None = None,
    ) -> list[Endpoint]:
        __tracebackhide__ = True
        for name in wishes.keys() - Wishes.__dataclass_fields__.keys():
            raise unknown("endpoint option", name, [*Wishes.__dataclass_fields__, "env", "tunables", "warm", "connect"])
        wishes["path"] = values.choice("path", wishes.get("path", "rdm"), {path: path for path in PATHS})
        wishes["av_type"] = values.choice("av_type", wishes.get("av_type", "table"), {"table": "table", "map": "map"})
        with located("nic"):
            wishes["nic"] = values.integer(wishes.get("nic", 0))
        if wishes.get("accelerator"):
            self.require("accelerator")
        workers = []
        for node in map(self._node, nodes):
            provider = own_provider or self.provider(node)
            self.testbed.expect_card(node, wishes["nic"])
            variables = {**{f"FI_{provider.upper()}_{name}": value for name, value in tunables.items()}, **env}
            workers.append((node, provider, _texts(variables)))
        return self.pool.open(workers, Wishes(**wishes))

    def endpoint(
        self,
        node: int = 0,
        env: Mapping[str, object] | None = None,
        tunables: Mapping[str, object] | None = None,
        provider: str | None = None,
        **wishes: Any,
    ) -> Endpoint:
        """An endpoint in a new worker, with no peer yet.

        Tunables get the provider's prefix: `{"RUNT_SIZE": 65536}` is FI_EFA_RUNT_SIZE for efa. The other arguments are
        the fields of `Wishes`, such as `path` (rdm, direct or dgram), `caps`, `accelerator`, `counted` and `options`.
        """
        __tracebackhide__ = True
        return self._open([node], env or {}, tunables or {}, wishes, provider)[0]

    def endpoints(
        self,
        count: int = 2,
        connect: bool = True,
        warm: bool = True,
        env: Mapping[str, object] | None = None,
        tunables: Mapping[str, object] | None = None,
        **wishes: Any,
    ) -> list[Endpoint]:
        """An endpoint on each of the first `count` nodes, as `endpoint` makes them and `connect` joins them."""
        __tracebackhide__ = True
        with located("the count of endpoints"):
            count = values.integer(count, low=1)
        if not self._testbed:
            self._options.setdefault("nodes", max(count, 2))
        endpoints = self._open(range(count), env or {}, tunables or {}, wishes)
        if connect:
            self.connect(*endpoints, warm=warm)
        return endpoints

    def connect(self, *endpoints: Endpoint, warm: bool = True) -> None:
        """Puts each endpoint into the others' AVs. Warming up completes their handshakes, and resets the counts."""
        __tracebackhide__ = True
        _check_all_are(Endpoint, endpoints, "connect")
        pairs = [(one, other) for one, other in permutations(endpoints, 2) if not one.knows(other)]
        for one, other in pairs:
            one.insert(other)
        if warm:
            self.pool.warm_up(pairs)

    def wait(self, *operations: Operation, timeout: float | None = None, check: bool = True) -> list[Completion]:
        """Waits until all have completed. Unless check is false, an error entry fails the test."""
        __tracebackhide__ = True
        _check_all_are(Operation, operations, "wait")
        self.pool.wait(operations, timeout, check)
        return [operation.completions[-1] for operation in operations]

    def until(self, condition: Callable[[], object], what: str = "a condition", timeout: float | None = None) -> None:
        """Waits until the condition is true. `what` names it in the failure."""
        __tracebackhide__ = True
        if not callable(condition):
            raise UsageError(f"lab.until() takes a function, such as a lambda, and not {condition!r}")
        self.pool.until(condition, what, timeout)

    # Programs

    def start(self, command: Command, node: int = 0, env: Variables = None, **streams: IO[bytes] | int) -> Process:
        """Leaves the command running, until the test's end at most.

        The result has `pid`, `status`, `wait()`, `send_signal()`, and as `output` what the streams that are not given
        have had so far.
        """
        self._outputs.append(output := Output())
        streams = {"stdout": output.file, "stderr": output.file, **streams}
        process = self.testbed.start(_words(command), self._node(node), _texts(env), **streams)
        process.read_output = output.read
        return process

    def run(
        self,
        command: Command,
        node: int = 0,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        check: bool = True,
        env: Variables = None,
    ) -> Result:
        """Runs a command to its end. It is a list of words, or a string to split.

        Unless check is false, a timeout or a status other than 0 fails the test.
        """
        __tracebackhide__ = True
        with tempfile.TemporaryFile() as log:
            outcome = self.testbed.run(
                _words(command), self._node(node), timeout, env=_texts(env), stdout=log, stderr=log
            )
            return _result(self.testbed, outcome, [log], check)

    def pair(
        self,
        server: Command,
        client: Command | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        check: bool = True,
        env: Variables = None,
    ) -> Result:
        """As `srdlab pair`: the server is on node 0, and the client on node 1."""
        __tracebackhide__ = True
        with ExitStack() as stack:
            logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(2)]
            streams = [{"env": _texts(env), "stdout": log, "stderr": log} for log in logs]
            commands = split_pair(_words(server)) if client is None else (_words(server), _words(client))
            outcome = self.testbed.pair(*commands, timeout, *streams)
            return _result(self.testbed, outcome, logs, check)

    # The end

    def finish(self) -> None:
        """Closes the endpoints of a test that has passed so far; this can still fail it."""
        __tracebackhide__ = True
        if self._testbed and self._pool.endpoints:
            self._testbed.release_held()
            self.evidence.check_transport()
            self._pool.finish()

    def close(self) -> None:
        with ExitStack() as stack:
            while self._outputs:
                stack.enter_context(closing(self._outputs.pop()))
            if self._testbed:
                with closing(self._pool):
                    self._testbed.close()


def _result(testbed: Testbed, outcome: Outcome, logs: Sequence[IO[bytes]], check: bool) -> Result:
    __tracebackhide__ = True
    outputs = []
    for log in logs[: len(outcome.processes)]:
        log.seek(0)
        outputs.append(log.read().decode(errors="replace"))
    if check and outcome.status:
        lines = ["timed out" if outcome.timed_out and not outcome.failed else f"exit status {outcome.status}"]
        for process, output in zip(outcome.processes, outputs, strict=True):
            by_itself = process in outcome.failed or not process.status
            ending = f"exit status {process.status}" if by_itself else "still running, so it was ended"
            lines += filter(None, [f"$ {shlex.join(process.command)}  ({ending})", output.rstrip()])
        raise AssertionError("\n".join([*lines, *report.circumstances(testbed), str(outcome.hang or "")]))
    return Result(outcome.status, [process.status for process in outcome.processes], outputs, outcome.hang)
