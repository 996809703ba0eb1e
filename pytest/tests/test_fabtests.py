"""libfabric 2.1's own tests, where they need more of the model than the fabtests scenarios do."""

from itertools import product

import pytest

from srdlab.scenarios.fabtests_cases import FABRICS, Case, run_case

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


@pytest.mark.parametrize("fabric", FABRICS)
def test_getinfo(lab, fabric):
    gid = lab.fabric.card(0).gid
    assert "Summary: all tests passed" in lab.run(f"fi_getinfo_test -p efa -s {gid} {gid} -f {fabric}").output


def test_signal_handlers(lab):
    """A shell starts background jobs with SIGINT ignored, which this program would inherit."""
    assert "Pass" in lab.run("env --default-signal sighandler_test -p efa").output


@pytest.mark.parametrize(
    ("device", "offered"),
    [("c5n", []), ("p4d", ["read"]), *((name, ["read", "write", "writedata"]) for name in ("p5", "p5en", "p6"))],
)
def test_rdma_checker_and_each_profile(lab, device, offered):
    run_case(lab, Case("fi_rdm_tagged_pingpong -I 5 -v -S all -f efa"), device=device)
    assert (lab.counters(0)["rdma_read_wrs"] > 0) == ("read" in offered)
    answers = {op: lab.run(f"fi_efa_rdma_checker -o {op}", check=False).status for op in ("read", "write", "writedata")}
    assert [op for op, status in answers.items() if status == 0] == offered


@pytest.mark.parametrize("fabric", FABRICS)
def test_rnr_error_is_read(lab, fabric):
    result = run_case(lab, Case(f"fi_efa_rnr_read_cq_error -f {fabric}"))
    assert "RNR" in result.output
    assert lab.counters(0)["rx_drops"] > 0


@pytest.mark.parametrize(
    "packet",
    [pytest.param(name, marks=[] if name in ("CTS", "EAGER_TAGRTM") else pytest.mark.slow) for name in RNR_PACKETS],
)
def test_rnr_packet_is_sent_again(lab, packet):
    """The emulated protocols need a card without RDMA."""
    run_case(
        lab,
        Case(f"fi_efa_rnr_queue_resend -f efa {RNR_PACKETS[packet]}"),
        device="p5en" if packet == "writedata" else "c5n",
    )
    assert lab.counters(0)["rx_drops"] > 0
    assert lab.counters(1)["rdma_write_wrs"] if packet == "writedata" else lab.packets[packet]


@pytest.mark.slow
@pytest.mark.parametrize("semantic", ["", "-U"])
def test_mr_exhaustion_reaches_the_real_limit(lab, semantic):
    result = run_case(lab, Case(f"fi_efa_exhaust_mr_reg_rdm_pingpong -I 5 -v -S all -f efa {semantic}"))
    assert "Registered 2621" in result.output
    assert lab.counters(1)["reg_mr_err"] > 0
    assert lab.packets["READ_NACK"] > 0


@pytest.mark.parametrize(
    ("program", "suffix"),
    [("fi_rdm_pingpong -f efa", "rdm"), ("fi_rdm_pingpong -f efa-direct", "rdm"), ("fi_dgram_pingpong -k", "dgrm")],
)
def test_device_selection(lab, program, suffix):
    lab.configure(nics=3)
    server, client = (f"{program} -p efa -S 1000 -I 5 -d {lab.fabric.card(0, nic).name}-{suffix}" for nic in (2, 1))
    lab.pair(server, client)
    used = [(node, nic) for node in (0, 1) for nic in range(3) if lab.counters(node, nic)["tx_bytes"]]
    assert used == [(0, 2), (1, 1)]


def test_one_node_uses_shm_or_the_cards_loopback(lab):
    lab.configure(nodes=1, env={"FI_EFA_ENABLE_SHM_TRANSFER": 0})
    lab.pair("fi_rdm_tagged_pingpong -p efa -v -I 5")
    assert lab.packets["EAGER_TAGRTM"] > 0


def test_runting_read_matches_upstreams_expected_counts(lab):
    lab.configure(env={"FI_EFA_RUNT_SIZE": 65536, "FI_EFA_INTER_MIN_READ_MESSAGE_SIZE": 65536})
    lab.pair("fi_rdm_tagged_bw -p efa -f efa -v -I 1 -w 0 -S 262144")
    assert (lab.counters(0)["rdma_read_wrs"], lab.counters(0)["rdma_read_bytes"]) == (1, 196608)
    assert lab.packets["RUNTREAD_TAGRTM"] > 0
