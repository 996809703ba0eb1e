"""srd's two data paths, the card's rings and libefa, and the endpoints that share a CQ on either."""

import re

import pytest

from srd_support import KINDS, Exchange, address_sanitizer, case, endpoints_on, sanitized, wait_until_idle
from srdlab.scenarios.fabtests_cases import Case, run_case
from support import ROOT, build, runtime, srdlab

pytestmark = [pytest.mark.srdlab(provider="srd"), pytest.mark.srdlab_needs("model")]
NEWER = [pytest.mark.slow, pytest.mark.versions]
on_both_paths = pytest.mark.parametrize("rings", [False, pytest.param(True, marks=NEWER)], ids=["libefa", "rings"])
# A timer must not be what wakes a sleeper.
CARD_ALONE = {"FI_SRD_ENABLE_SHM_TRANSFER": 0, "FI_SRD_PEER_PROBE_INTERVAL": 0}
SMALL_QUEUES = {"FI_SRD_RX_SIZE": 256, "FI_SRD_TX_SIZE": 16, "FI_SRD_CQ_SIZE": 0}


def on_rings(test):
    for mark in NEWER:
        test = mark(test)
    return test


def use_newer_rdma_core(lab):
    lab.configure(libfabric=runtime("libfabric-2.6"))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build("shared_cq", tmp_path_factory.mktemp("shared_cq"), "-rdynamic", "-pthread", "-lfabric")


@pytest.fixture
def shared_cq(lab, program, rings):
    """Runs a case, and returns how many CQs its endpoints had on the card."""

    def run(name, endpoints, env):
        if rings:
            use_newer_rdma_core(lab)
        output = lab.run([program, name, endpoints], env=env, timeout=90).output
        assert lab.misuse == []
        return int(output.split()[-2])

    return run


@on_both_paths
@pytest.mark.parametrize("name", ["churn", "counters", "descriptor"])
def test_endpoints_of_one_cq_share_one_on_the_card(shared_cq, name):
    assert shared_cq(name, 6, CARD_ALONE | SMALL_QUEUES) == 1


@on_both_paths
def test_four_endpoints_of_the_default_size_share_one(shared_cq):
    assert shared_cq("idle", 4, CARD_ALONE) == 1


@on_both_paths
def test_card_cq_takes_no_more_endpoints_than_cannot_overflow_it(lab, shared_cq):
    lab.configure(set={"max_cqe": 1024})
    assert shared_cq("fill", 8, CARD_ALONE | SMALL_QUEUES) == 3


@on_both_paths
@pytest.mark.parametrize("transport", [CARD_ALONE, {}], ids=["card", "local"])
def test_idle_endpoints_are_still_served(lab, shared_cq, transport):
    lab.configure(set={"max_cqe": 1024})
    assert shared_cq("idle", 10, transport | SMALL_QUEUES) == 4


@on_rings
@pytest.mark.parametrize(
    ("options", "tunables", "is_direct"),
    [
        ({}, {}, 1),
        ({}, {"USE_DATA_PATH_DIRECT": 0}, 0),
        ({"device": "c5n"}, {}, 0),
        ({"set": {"cq_notifications": "false"}}, {}, 1),
        ({"tap": True}, {}, 0),
    ],
    ids=["default", "tunable", "sub-cqs", "no-events", "tap"],
)
def test_choice_of_the_data_path(lab, options, tunables, is_direct):
    use_newer_rdma_core(lab)
    lab.configure(**options)
    endpoints = lab.endpoints(tunables=tunables)
    Exchange("medium", *endpoints).start().succeeds(lab)
    assert [each.stats["data_path_direct"] for each in endpoints] == [is_direct] * 2


def test_older_rdma_core_goes_through_libefa(lab):
    assert lab.endpoint().stats["data_path_direct"] == 0


@on_rings
@pytest.mark.parametrize("card", [{}, {"request_id_64": "true"}], ids=["short-ids", "64-bit-ids"])
def test_rings_go_round_while_requests_complete_out_of_order(lab, card):
    use_newer_rdma_core(lab)
    lab.configure(set=card | {"max_tx_batch": 2}, wire=True, faults=["delay:time=1ms,every=7"])
    endpoints = endpoints_on(lab, "p5en", tunables={"TX_SIZE": 8, "RX_SIZE": 16, "CQ_SIZE": 0})
    for name in [name for name, kind in KINDS.items() if kind.device == "p5en"] * 3:
        with case(name):
            Exchange(name, *endpoints, register=True).start().succeeds(lab)
    wait_until_idle(lab, *endpoints)
    assert (lab.fabric.faults()[0].fired > 0, lab.misuse) == (True, [])
    assert endpoints[0].stats["data_path_direct"]


@on_rings
def test_rings_and_libefa_agree_on_immediates(lab):
    use_newer_rdma_core(lab)
    endpoints = [lab.endpoint(node, tunables={"USE_DATA_PATH_DIRECT": node}) for node in (0, 1)]
    lab.connect(*endpoints)
    for writer, target in (endpoints, endpoints[::-1]):
        local, remote = (each.buffer(70000, register=True) for each in (writer, target))
        lab.wait(writer.write(target, local, remote, data=0x01020304))
        lab.until(lambda target=target: target.collect() or target.notices, "the write's completion")
        assert [(each.data, each.length) for each in target.notices] == [(0x01020304, 70000)]
    assert [each.stats["data_path_direct"] for each in endpoints] == [0, 1]


@on_rings
@pytest.mark.parametrize("wait", ["spin", "sread", "fd"])
def test_waits_on_the_rings(lab, wait):
    case = Case(f"fi_rdm_tagged_pingpong -c {wait} -I 3 -v -S r:1,500000,1500001 -f efa")
    run_case(lab, case, libfabric=runtime("libfabric-2.6"), faults=["delay:time=1ms,every=20"])
    assert (lab.fabric.faults()[0].fired > 0, lab.misuse) == (True, [])


@on_rings
@pytest.mark.timeout(600)
def test_hunt_passes_on_both_paths(tmp_path):
    words = "--provider", "srd", "--libfabric", runtime("libfabric-2.6"), "--seeds", 200
    done = srdlab("hunt", *words, cwd=tmp_path, timeout=580)
    assert (done.returncode, "200 passed" in done.stdout) == (0, True), done.stdout[-6000:]
    assert 50 < int(re.findall(r"own-rings\D+(\d+)", done.stdout)[0]) < 200


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_hunt_under_the_address_sanitizer(tmp_path):
    newer = ROOT / ".deps/libfabric-2.6"
    variables = address_sanitizer() | {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": tmp_path / "loaded"}
    words = [f"--env={name}={value}" for name, value in variables.items()] + ["--libfabric", newer] * newer.exists()
    done = srdlab("hunt", "--provider", "srd", "--seeds", 200, *words, cwd=tmp_path, timeout=580)
    assert (done.returncode, "200 passed" in done.stdout) == (0, True), done.stdout[-6000:]
    assert ("own-rings=" in done.stdout) == newer.exists()
    providers = {
        path
        for log in tmp_path.glob("loaded.*")
        for path in re.findall(r"calling init: (.*)/libsrd-fi", log.read_text())
    }
    assert providers == {str(sanitized("address"))}
