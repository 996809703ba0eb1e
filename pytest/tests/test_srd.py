"""The srd provider, judged by others: the scenario suite, upstream on the wire, fabtests, MPI and the sanitizers."""

import re
import subprocess
from itertools import product
from xml.etree import ElementTree

import pytest

from srd_support import address_sanitizer, sanitized
from srdlab.scenarios.fabtests_cases import CASES, FABRICS, Case, run_case
from srdlab.spec import profile
from srdlab.util import installation
from support import MPI_SETTINGS, ROOT, build, mpi_command, runtime, srdlab, without_randomisation
from test_fabtests import RNR_PACKETS

pytestmark = pytest.mark.srdlab(provider="srd")
slow, hours, versions = pytest.mark.slow, pytest.mark.hours, pytest.mark.versions

# By node: providers, and the run-times that they are in.
PAIRS = {
    "srd-srd": ("srd,srd", (None, None)),
    "srd-2.1": ("srd,efa", (None, None)),
    "2.1-srd": ("efa,srd", (None, None)),
    "srd-2.6": ("srd,efa", (None, "libfabric-2.6")),
    "2.6-srd": ("efa,srd", ("libfabric-2.6", None)),
}
OTHER_PAIRS = {"srd-in-2.6": ("srd,srd", ("libfabric-2.6", "libfabric-2.6"))}
# Not for lnx, whose addresses differ between releases.
BOTH_DATA_PATHS = {"srd-rings": ("srd,srd", (None, "libfabric-2.6"))}
UPSTREAM_ALONE = {"2.1-2.1": ("efa,efa", (None, None))}
# Upstream spends most of a scenario's time on touching its packet pools.
SMALL_POOLS = ("--env", "FI_EFA_RX_SIZE=512", "--env", "FI_EFA_TX_SIZE=512")
SAMPLE = "buffers-in-several-pieces rma next-message-keeps-its-place flagged-receives-reach-the-card-as-one-post"
SIGNATURE_GROUPS = ("read-nack", "zcpy-fi-more", "peer-mr-desc", "lnx-peer", "av-paths")
NO_PROGRAMS = ("-k", "not test_program")
FAIR_SKIPS = "|".join(
    (
        r"efa on libfabric .*",
        r"receipt-before-completion: .*",
        r"needs an rma_iov_limit of 2, and efa offers 1",
        r"efa in libfabric .* endpoint for accelerator memory.*",
        r"needs (rdma-read|rdma-write|unsolicited-write-recv), which the card .*",
        r"fi_efa_info_test has the name efa built in",
    )
)


def run_suite(tmp_path, pair, *words):
    providers, builds = (PAIRS | OTHER_PAIRS | BOTH_DATA_PATHS | UPSTREAM_ALONE)[pair]
    prefixes = ",".join(str(runtime(name)) if name else "" for name in builds)
    junit = tmp_path / "junit.xml"
    done = srdlab(
        "test",
        "--jobs",
        1,
        "--provider",
        providers,
        "--libfabric",
        prefixes,
        "--junit",
        junit,
        *SMALL_POOLS,
        *words,
        timeout=880,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    skips = list(ElementTree.parse(junit).iter("skipped"))
    assert [each.get("message") for each in skips if not re.fullmatch(FAIR_SKIPS, each.get("message"))] == []
    assert "efa" in providers or not [each for each in skips if each.get("type") == "pytest.xfail"]
    return skips


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("pair", "groups"),
    [
        ("srd-srd", "messages matching completions rma atomics ordering"),
        ("srd-srd", "rnr queue-full peer-death generations accelerator"),
        ("2.1-2.1", f"{SAMPLE} zcpy-fi-more av-paths truncation-is-reported-and-stays-in-the-buffer"),
        ("srd-2.1", SAMPLE),
        ("2.1-srd", SAMPLE),
    ],
    ids=["srd-srd-data", "srd-srd-trouble", "2.1-2.1", "srd-2.1", "2.1-srd"],
)
def test_scenarios(tmp_path, pair, groups):
    run_suite(tmp_path, pair, *groups.split())


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "pair", ["srd-srd", *(pytest.param(pair, marks=[slow, versions]) for pair in (*OTHER_PAIRS, "srd-2.1", "2.1-srd"))]
)
def test_signature_groups(tmp_path, pair):
    skips = run_suite(tmp_path, pair, *SIGNATURE_GROUPS, *([] if pair == "srd-srd" else ["accelerator"]))
    assert not skips or "efa" in (PAIRS | OTHER_PAIRS)[pair][0]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "words",
    [
        ["messages", "rma", "ordering", "peer-death", "--", "-k", "not smallest or expected-transmit"],
        pytest.param([], marks=slow),
    ],
    ids=["sample", "whole"],
)
def test_scenarios_on_one_node(tmp_path, words):
    junit = tmp_path / "junit.xml"
    done = srdlab("test", "--jobs", 1, "--provider", "srd", "--one-node", "--junit", junit, *words, timeout=880)
    assert done.returncode == 0, done.stdout[-6000:]
    results = ElementTree.parse(junit)
    reasons = [each.get("message") for each in results.iter("skipped")]
    assert [each for each in reasons if not re.fullmatch(f"needs two nodes.*|{FAIR_SKIPS}", each)] == []
    assert len(list(results.iter("testcase"))) - len(reasons) > 40


def test_one_node_fails_a_scenario_whose_packets_cross_the_card():
    words = "--env", "FI_SRD_ENABLE_SHM_TRANSFER=0", "counters-tell-reads-from-writes"
    done = srdlab("test", "--jobs", 1, "--provider", "srd", "--one-node", *words)
    assert done.returncode == 1
    assert re.search(r"none of \d+ packets went by the local transport", done.stdout)


def matrix():
    for pair, device in product(PAIRS, profile.shipped_names()):
        yield pytest.param(pair, ["--device", device], id=f"{pair}-{device}", marks=hours)
    for pair in PAIRS:
        # Beside upstream, srd goes through libefa. With itself, it drives the rings.
        pair_here = "srd-in-2.6" if pair == "srd-srd" else pair
        yield pytest.param(pair_here, ["--fault", "chaos"], id=f"{pair_here}-chaos", marks=[slow, versions])


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("pair", "words"), list(matrix()))
def test_matrix(tmp_path, pair, words):
    # The generations group brings its own cards, so it would be the same for each profile.
    left_out = "not test_program" + (" and not test_generations" if "--device" in words else "")
    run_suite(tmp_path, pair, *words, "--", "-k", left_out)


def is_brief(case):
    return case.quick and not re.search(r"-S all|exit_early .*-[o-]|recv_cancel|atomic", case.line)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.id, marks=[] if is_brief(case) else [slow])
        for case in CASES
        if "info_test" not in case.line
    ],
)
def test_fabtests(lab, case):
    run_case(lab, case)
    assert lab.misuse == []


@pytest.mark.parametrize("fabric", ["srd", "srd-direct"])
def test_fabtests_of_getinfo(lab, fabric):
    gid = lab.card().gid
    assert "Summary: all tests passed" in lab.run(f"fi_getinfo_test -p srd -s {gid} {gid} -f {fabric}").output


def test_fabtests_of_signal_handlers(lab):
    assert "Pass" in lab.run("env --default-signal sighandler_test -p srd").output


@pytest.mark.parametrize("fabric", FABRICS)
def test_fabtests_read_an_rnr_error(lab, fabric):
    assert "RNR" in run_case(lab, Case(f"fi_efa_rnr_read_cq_error -f {fabric}")).output


@pytest.mark.parametrize("packet", [pytest.param(name, marks=[] if name == "CTS" else slow) for name in RNR_PACKETS])
def test_fabtests_have_a_packet_sent_again(lab, packet):
    """
    The program sends 65,536 messages, srd's rx_attr.size, and shrinks efa's receive queue to as little as one buffer.
    Through one, each message would wait for the receiver's next turn on a busy core.
    """
    case = Case(f"fi_efa_rnr_queue_resend -f efa {RNR_PACKETS[packet]}", {"FI_EFA_RX_SIZE": 32})
    run_case(lab, case, device="p5en" if packet == "writedata" else "c5n")
    assert (
        lab.counters(1)["rdma_write_wrs"]
        if packet == "writedata"
        else lab.packets[packet] and lab.counters(0)["rx_drops"]
    )


@slow
@pytest.mark.parametrize("semantic", ["", "-U"])
def test_fabtests_use_up_all_registrations(lab, semantic):
    run_case(lab, Case(f"fi_efa_exhaust_mr_reg_rdm_pingpong -I 5 -v -S all -f efa {semantic}"))
    assert lab.counters(1)["reg_mr_err"] > 0


@pytest.mark.parametrize("wait", ["sread", "fd", "yield"])
@pytest.mark.parametrize("notifications", [1, 0])
def test_blocking_waits(lab, wait, notifications):
    case = Case(f"fi_rdm_tagged_pingpong -c {wait} -I 3 -v -S r:1,500000,1500001 -f efa")
    run_case(lab, case, set={"cq_notifications": notifications}, faults=["delay:time=1ms,every=20"])
    assert lab.fabric.faults()[0].fired


def test_every_card_is_listed_on_every_path_and_can_be_chosen(lab):
    lab.configure(nics=3)
    listed = re.findall(
        r"provider: (\S+)\s+fabric: (\S+)\s+domain: (\S+)", lab.run("env FI_PROVIDER=srd fi_info").output
    )
    paths = (("srd-direct", "rdm"), ("srd", "rdm"), ("srd", "dgrm"))
    assert listed == [("srd", fabric, f"{lab.card(0, nic).name}-{end}") for fabric, end in paths for nic in range(3)]
    assert "srd;" not in lab.run("fi_info").output
    lab.pair(*(f"fi_rdm_pingpong -p srd -S 1000 -I 5 -d {lab.card(0, nic).name}-rdm" for nic in (2, 1)))
    assert [(node, nic) for node in (0, 1) for nic in range(3) if lab.counters(node, nic)["tx_bytes"]] == [
        (0, 2),
        (1, 1),
    ]


def test_library_exports_its_entry_point_and_knows_nothing_of_the_model():
    library = installation.PROVIDERS / "libsrd-fi.so"
    symbols = subprocess.run(["nm", "-D", "--defined-only", library], capture_output=True, text=True, timeout=30).stdout
    assert [line.split()[-1] for line in symbols.splitlines()] == ["fi_prov_ini"]
    assert [path for path in (ROOT / "prov").rglob("*.[ch]") if "srdlab" in path.read_text().lower()] == []


def test_manual_names_every_tunable_and_statistic(lab):
    page = (ROOT / "docs/provider.md").read_text()
    tunables = set(re.findall(r"FI_SRD_(\w+)", lab.run("fi_info -e").output))
    statistics = {name for name in lab.endpoint().stats if not name.startswith(("sent.", "received."))}
    assert tunables
    assert [name for name in tunables if f"`{name}`" not in page] == []
    assert statistics - set(re.findall(r"[\w.]+", (ROOT / "prov/include/fi_ext_srd.h").read_text())) == set()


@slow
@versions
@pytest.mark.parametrize("minor", range(2, 7))
def test_one_library_serves_every_run_time(lab, minor):
    lab.configure(libfabric=runtime(f"libfabric-2.{minor}"))
    with lab.fault("mr-exhausted", node=0, size="4M"):
        assert "intact" in lab.pair("srdlab-transfer -p srd").output
    assert lab.packets["READ_NACK"] == 1
    assert lab.endpoint().granted.version == (2, minor)


@slow
@versions
@pytest.mark.parametrize("faults", [[], ["chaos"]], ids=["healthy", "chaos"])
@pytest.mark.parametrize("mpi", MPI_SETTINGS)
def test_mpi(lab, tmp_path, mpi, faults):
    # With every other provider hidden, whatever crosses the card is srd's.
    only_libfabric = {"OMPI_MCA_pml": "cm", "OMPI_MCA_mtl": "ofi", "OMPI_MCA_btl": "self,ofi", "OMPI_MCA_osc": "rdma"}
    lab.configure(nodes=4, env={**MPI_SETTINGS[mpi], **only_libfabric, "FI_PROVIDER": "srd"}, faults=faults)
    output = lab.run(mpi_command(mpi, "mpi_patterns", tmp_path), timeout=150).output
    assert sorted(re.findall(r"rank (\d): 0 wrong", output)) == list("0123")
    assert {"EAGER_TAGRTM", "LONGREAD_TAGRTM"} <= set(lab.packets)
    assert all(lab.counters(rank)["rx_bytes"] > 2**22 for rank in range(4))
    assert all(fault.fired for fault in lab.fabric.faults())


@pytest.mark.parametrize(("level", "locks"), [("safe", True), ("domain", False)])
def test_locks_are_taken_only_for_threads(lab, tmp_path, level, locks):
    lab.configure(env={"FI_SRD_ENABLE_SHM_TRANSFER": 0})
    output = lab.run([build("threads", tmp_path, "-rdynamic", "-pthread", "-lfabric"), level]).output
    assert re.fullmatch(rf"160 messages, {'[1-9][0-9]*' if locks else '0'} locks\n", output)
    assert lab.packets["EOR"] == 40


def test_local_links_take_a_lock_only_to_open_and_close(lab, tmp_path):
    output = lab.run([build("threads", tmp_path, "-rdynamic", "-pthread", "-lfabric"), "domain"]).output
    messages, locks = map(int, re.findall(r"\d+", output))
    assert (messages, locks < messages / 2, lab.packets["EOR"]) == (160, True, 0)


def newer_rdma_core():
    """The prefix with which srd drives the rings. The sanitizers' lane covers that path too, if it is installed."""
    prefix = ROOT / ".deps/libfabric-2.6"
    return prefix if (prefix / "lib/libfabric.so.1").exists() else None


@slow
@pytest.mark.parametrize(
    "libfabric", dict.fromkeys([None, newer_rdma_core()]), ids=lambda it: "rings" if it else "libefa"
)
def test_threads_under_the_thread_sanitizer(lab, tmp_path, libfabric):
    lab.configure(libfabric=libfabric)
    lab.configure(env={"FI_PROVIDER_PATH": sanitized("thread"), "FI_LOG_LEVEL": "info", "FI_LOG_PROV": "core"})
    program = build("threads", tmp_path, "-fsanitize=thread", "-lfabric")
    output = lab.run([*without_randomisation(), program, "safe"], timeout=170).output
    assert "160 messages" in output
    assert str(sanitized("thread")) in output
    assert "ThreadSanitizer" not in output


def run_sanitized(tmp_path, *words, pair="srd-srd"):
    """Returns the reports that blame anything but the interpreter and its hashlib, which leak by themselves."""
    reports = tmp_path / "report"
    variables = address_sanitizer() | {
        # Its dlopen() forgets the caller's RUNPATH.
        "LD_LIBRARY_PATH": ":".join(f"{prefix}/lib" for prefix in installation.stack_prefixes()),
        # Deeper frames of the interpreter are garbage, and looking them up takes seconds.
        "ASAN_OPTIONS": f"log_path={reports}:malloc_context_size=2:symbolize=0",
        "UBSAN_OPTIONS": f"log_path={reports}",
        "LSAN_OPTIONS": "exitcode=0",
    }
    run_suite(tmp_path, pair, *(f"--env={name}={value}" for name, value in variables.items()), *words)
    text = "\n\n".join(path.read_text() for path in tmp_path.glob("report.*"))
    return [
        report
        for report in text.split("\n\n")
        if re.search(r"ERROR: AddressSanitizer|runtime error", report)
        or (" leak of " in report and not re.search(r"python|_cffi_backend|libcrypto", report))
    ]


@slow
@pytest.mark.timeout(900)
def test_suite_under_the_address_sanitizer(tmp_path):
    pair = "srd-rings" if newer_rdma_core() else "srd-srd"
    assert run_sanitized(tmp_path, "--", "-k", "not test_program and not test_lnx_peer", pair=pair)[:10] == []


@slow
@pytest.mark.timeout(900)
def test_lnx_under_the_address_sanitizer(tmp_path):
    """lnx never frees its own state, nor the list that fi_getinfo gave it, so leaks say nothing here."""
    assert [report for report in run_sanitized(tmp_path, "lnx-peer") if " leak of " not in report] == []
