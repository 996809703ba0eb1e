"""The fabtests programs that upstream runs for efa on host memory, with the variations that it runs them in."""

from dataclasses import dataclass, field
from itertools import product

import pytest

FABRICS = ("efa", "efa-direct")
SEMANTICS = ("", "-U")  # transmit complete, delivery complete
MANUAL = "--data-progress manual --control-progress unified"
RANGES = ("r:0,4,64", "r:4048,4,4148", "r:8000,4,9000", "r:17000,4,18000", "r:0,65536,1048576")
SMALL_QUEUES = {"FI_EFA_TX_SIZE": 64, "FI_EFA_RX_SIZE": 64}

RNR_PACKETS = {
    "CTS": "-c 0 -S 1048576",
    "READRSP": "-c 0 -o read -S 4",
    "ATOMRSP": "-c 0 -A read -S 4",
    "RECEIPT": "-c 0 -U -S 4",
    **{
        f"{dc}{protocol}_{kind}RTM": f"-c 1 {tagged} {flag} -S {size}"
        for (dc, flag), (protocol, size), (kind, tagged) in product(
            (("", ""), ("DC_", "-U")),
            (("EAGER", 4), ("MEDIUM", 16384), ("LONGCTS", 1048576)),
            (("MSG", ""), ("TAG", "-T")),
        )
    },
    "EAGER_RTW": "-c 1 -o write -S 4",
    "LONGCTS_RTW": "-c 1 -o write -S 1048576",
    "DC_EAGER_RTW": "-c 1 -o write -U -S 4",
    "DC_LONGCTS_RTW": "-c 1 -o write -U -S 1048576",
    "SHORT_RTR": "-c 1 -o read -S 4",
    "LONGCTS_RTR": "-c 1 -o read -S 1048576",
    "WRITE_RTA": "-c 1 -A write -S 4",
    "DC_WRITE_RTA": "-c 1 -A write -U -S 4",
    "FETCH_RTA": "-c 1 -A read -S 4",
    "COMPARE_RTA": "-c 1 -A cswap -S 4",
    "writedata": "-c 1 -o writedata -S 4",
}


@dataclass(frozen=True)
class Case:
    line: str
    env: dict = field(default_factory=dict)
    alone: bool = False  # a unit test, with no peer
    quick: bool = False  # part of `make test`, and of the sample for other run-times

    @property
    def command(self):
        program, *options = self.line.split()
        return [program, "-p", "efa", *options]

    @property
    def id(self):
        return "_".join([*self.line.split(), *(f"{name}={value}" for name, value in self.env.items())])

    def param(self, *marks):
        return pytest.param(self, id=self.id, marks=[*marks, *([] if self.quick else [pytest.mark.slow])])


def _unit():
    for line in ("fi_cntr_test", "fi_dom_test -n 2", "fi_eq_test", "fi_mr_test", "fi_efa_info_test"):
        yield Case(line, alone=True, quick=True)
    for program, fabric in product(("fi_cq_test", "fi_setopt_test"), FABRICS):
        yield Case(f"{program} -f {fabric}", alone=True, quick=True)
    yield Case("fi_mr_test", {"FI_EFA_FORK_SAFE": 1, "FI_EFA_USE_HUGE_PAGE": 1}, alone=True)


def _functional():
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
        yield Case(f"fi_rdm_atomic -I 5 -f efa {semantic}", quick=not semantic)
        for size, count in product((1, 512, 9000, 1048576), (1, 1024, 2048)):
            if 2 * size * count < 2**32:  # upstream's own bound
                yield Case(
                    f"fi_unexpected_msg -e rdm -M {count} -I 5 -v -S {size} -f efa {semantic}",
                    quick=(size, count, semantic) == (9000, 1024, ""),
                )
    for size in (1024, 8192):
        yield Case(f"fi_multi_recv -e rdm -I 5 -S {size} -f efa", quick=size == 1024)


def _messages():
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


def _rma():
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


def _remote_exit():
    for options, size in product(("", "-o tagged", "-o writedata", "--post-rx"), (65536, 131072, 1048576)):
        yield Case(f"fi_efa_rdm_remote_exit_early {options} -S {size}", quick=size == 1048576)


CASES = [*_unit(), *_functional(), *_messages(), *_rma(), *_remote_exit()]


def run_case(lab, case, **options):
    """Runs the case on a fresh lab, and shows that the device carried it."""
    lab.configure(env=case.env, **options)
    result = lab.run(case.command) if case.alone else lab.pair(case.command, timeout=170)
    if case.alone:
        assert lab.counters(0)["submitted_cmds"] > 0
    else:
        assert lab.counters(0)["rx_pkts"] + lab.counters(1)["rx_pkts"] > 0
    return result
