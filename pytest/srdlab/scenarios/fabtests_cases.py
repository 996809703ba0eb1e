"""The fabtests programs that upstream runs for efa on host memory, with the variations that it runs them in."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product

import pytest

from srdlab.lab import Lab, Result
from srdlab.util.errors import Unavailable

TIMEOUT_SECONDS = 170
FABRICS = ("efa", "efa-direct")
SEMANTICS = ("", "-U")  # transmit complete, delivery complete
MANUAL = "--data-progress manual --control-progress unified"
RANGES = ("r:0,4,64", "r:4048,4,4148", "r:8000,4,9000", "r:17000,4,18000", "r:0,65536,1048576")
SMALL_QUEUES = {"FI_EFA_TX_SIZE": 64, "FI_EFA_RX_SIZE": 64}


@dataclass(frozen=True)
class Case:
    """Written for efa; for another provider, its name replaces efa's in options and variables."""

    line: str
    env: Mapping[str, object] = field(default_factory=dict)
    alone: bool = False  # a unit test, with no peer
    quick: bool = False

    def command(self, provider: str) -> list[str]:
        program, *options = self.line.split()
        variables = [f"{name.replace('_EFA_', f'_{provider.upper()}_')}={value}" for name, value in self.env.items()]
        words = [word.replace("efa", provider) if word in FABRICS else word for word in options]
        return [*(["env", *variables] if variables else []), program, "-p", provider, *words]

    @property
    def id(self) -> str:
        return "_".join([*self.line.split(), *(f"{name}={value}" for name, value in self.env.items())])

    def param(self) -> object:
        return pytest.param(self, id=self.id, marks=[] if self.quick else [pytest.mark.slow])

    def check_needs(self, lab: Lab) -> None:
        if "efa_info_test" in self.line and lab.provider(0) != "efa":
            raise Unavailable("fi_efa_info_test has the name efa built in")
        always_by_card = (
            any(word in self.line for word in ("efa-direct", "dgram")) or "FI_EFA_ENABLE_SHM_TRANSFER" in self.env
        )
        if lab.one_node and always_by_card:
            lab.require("two-nodes")
        if "efa-direct" in self.line and any(word in self.line for word in ("_rma_", "writedata")):
            lab.require("rdma-read", "rdma-write", "unsolicited-write-recv")
        if "efa-direct" in self.line and "multi_ep" in self.line and not lab.card().is_efa:
            lab.require("unsolicited-write-recv")  # it asks for FI_RMA, which the direct path offers only with that


def _unit() -> Iterator[Case]:
    for line in ("fi_cntr_test", "fi_dom_test -n 2", "fi_eq_test", "fi_mr_test", "fi_efa_info_test"):
        yield Case(line, alone=True, quick=True)
    for program, fabric in product(("fi_cq_test", "fi_setopt_test"), FABRICS):
        yield Case(f"{program} -f {fabric}", alone=True, quick=True)
    yield Case("fi_mr_test", {"FI_EFA_FORK_SAFE": 1, "FI_EFA_USE_HUGE_PAGE": 1}, alone=True)


def _functional() -> Iterator[Case]:
    for line in ("fi_av_xfer -e rdm -f efa", "fi_recv_cancel -e rdm -V", "fi_rdm_tagged_peek"):
        yield Case(line, quick=True)
    for fabric in FABRICS:
        for semantic in SEMANTICS:
            yield Case(f"fi_rdm -f {fabric} {semantic}", quick=not semantic)
            for variable in ("FI_EFA_FORK_SAFE", "RDMAV_FORK_SAFE"):
                yield Case(f"fi_rdm_bw -K -v -I 50 -f {fabric} {semantic}", {variable: 1})
        for operation in ("senddata", "writedata"):
            yield Case(f"fi_cq_data -e rdm -o {operation} -f {fabric}", quick=True)
        for shared_cq in ("", "-Q"):
            yield Case(f"fi_multi_ep -e rdm {shared_cq} -S 256 -f {fabric}", quick=not shared_cq)
        yield Case(f"fi_flood -e rdm -W 6400 -S 512 -T 5 -f {fabric}")
    for semantic in SEMANTICS:
        yield Case(f"fi_flood -e rdm -v -T 1 -f efa {semantic}", quick=not semantic)
        # fi_rdm_atomic moves one element whatever the size, but registers gigabytes if no size is given.
        yield Case(f"fi_rdm_atomic -S 64 -I 5 -f efa {semantic}", quick=not semantic)
        for size, count in product((1, 512, 9000, 1048576), (1, 1024, 2048)):
            if 2 * size * count < 2**32:  # upstream's own bound
                yield Case(
                    f"fi_unexpected_msg -e rdm -M {count} -I 5 -v -S {size} -f efa {semantic}",
                    quick=(size, count, semantic) == (9000, 1024, ""),
                )
    for size in (1024, 8192):
        yield Case(f"fi_multi_recv -e rdm -I 5 -S {size} -f efa", quick=size == 1024)


def _messages() -> Iterator[Case]:
    for program, semantic in product(("fi_rdm_pingpong", "fi_rdm_tagged_pingpong", "fi_rdm_tagged_bw"), SEMANTICS):
        short = f"{program} -I 5 -v -f efa {semantic}"
        for completion in ("", "-t counter"):
            yield Case(f"{short} {MANUAL} {completion} -S all", quick=not semantic and not completion)
        for sizes in RANGES:
            yield Case(f"{short} -S {sizes}")
        yield Case(f"{short} -j 0 -S r:4048,4,4148")
    for semantic in SEMANTICS:
        yield Case(f"fi_rdm_tagged_bw -W 128 -I 5 -v -S all -f efa {semantic}", SMALL_QUEUES)
        yield Case(f"fi_rdm_tagged_bw --use-fi-more -I 5 -v -S r:8000,4,9000 -f efa {semantic}", quick=not semantic)
        for sizes, options in product(("r:0,4,32", "r:0,1024,8192"), ("", "-j 0", "-t counter")):
            yield Case(
                f"fi_rdm_pingpong {options} -I 5 -v -S {sizes} -f efa-direct {semantic}",
                quick=not (semantic or options),
            )
    yield Case("fi_rdm_pingpong -W 1 -I 2 -w 0 -v -S 1073741824 -f efa")
    for program, sizes in product(
        ("fi_rdm_pingpong", "fi_rdm_bw", "fi_rdm_bw --use-fi-more"), ("r:0,4,32", "r:0,1024,8192")
    ):
        yield Case(
            f"{program} --max-msg-size 8192 -I 5 -v -S {sizes} -f efa",
            {"FI_EFA_ENABLE_SHM_TRANSFER": 0},
            quick=sizes.endswith("8192"),
        )
    yield Case("fi_dgram_pingpong -k -I 5", quick=True)
    yield Case("fi_dgram_pingpong -k")


def _rma() -> Iterator[Case]:
    for operation, semantic in product(("read", "write", "writedata"), SEMANTICS):
        short = f"fi_rma_bw -e rdm -o {operation} -I 5 -v {semantic}"
        yield Case(f"{short} {MANUAL} -S all -f efa", quick=bool(semantic))
        yield Case(f"{short} -W 128 -S all -f efa", SMALL_QUEUES)
        yield Case(f"{short} -S r:8000,4,9000 -f efa")
        yield Case(f"{short} -j 0 -S r:4048,4,4148 -f efa")
        for sizes in ("r:1,4,32", "r:1,1024,8192"):
            yield Case(f"{short} -S {sizes} -f efa-direct", quick=bool(semantic) and sizes.endswith("8192"))
        if operation != "read":
            yield Case(f"{short} -j 0 --use-fi-more -S r:4048,4,4148 -f efa")
            yield Case(f"{short} -j 0 --use-fi-more -S r:1,1024,8192 -f efa-direct")
    yield Case("fi_rma_bw -e rdm -o read -W 1 -I 2 -w 0 -v -U -S 1073741824 -f efa")
    pingpong = "fi_rma_pingpong -e rdm -o writedata -I 5 -v -U"
    yield Case(f"{pingpong} {MANUAL} -S all -f efa", quick=True)
    yield Case(f"{pingpong} -j 0 -S r:8000,4,9000 -f efa")
    yield Case(f"{pingpong} -S r:1,1024,8192 -f efa-direct", quick=True)


def _remote_exit() -> Iterator[Case]:
    for options, size in product(("", "-o tagged", "-o writedata", "--post-rx"), (65536, 131072, 1048576)):
        yield Case(f"fi_efa_rdm_remote_exit_early {options} -S {size}", quick=size == 1048576)


CASES = [*_unit(), *_functional(), *_messages(), *_rma(), *_remote_exit()]


def run_case(lab: Lab, case: Case, **options: object) -> Result:
    """Runs the case on a fresh lab, and shows that the card carried it; on one node, that the peers met without it."""
    __tracebackhide__ = True
    lab.configure(**options)
    case.check_needs(lab)
    program = case.line.split()[0]
    if lab.run(["sh", "-c", 'command -v "$0"', program], check=False).status:
        raise Unavailable(f"needs {program} of fabtests, which is not on the nodes' PATH")
    if case.alone:
        result = lab.run(case.command(lab.provider(0)))
        # Soft-RoCE has no such counter.
        assert not lab.card().is_efa or lab.counters(0)["submitted_cmds"] > 0
    else:
        timeout = TIMEOUT_SECONDS * lab.testbed.slowness
        result = lab.pair(case.command(lab.provider(0)), case.command(lab.provider(1)), timeout=timeout)
        if lab.one_node:  # the card's loopback still carries RMA, and packets for a peer that has gone
            assert lab.testbed.controls.packets()["HANDSHAKE"] == 0
        else:
            assert sum(lab.counters(node)["rx_pkts"] for node in range(lab.testbed.nodes)) > 0
    return result
