"""srd in the place of libfabric's efa provider, and the extensions of efa's that such callers use."""

import json
import re
from contextlib import nullcontext

import pytest

from srd_support import Cause, K, M
from srdlab.libfabric.terms import FabricError, Flag, Option
from srdlab.util import installation
from support import build, reported, runtime, srdlab

ON_OTHER_BUILDS = [pytest.mark.slow, pytest.mark.versions]
MESSAGES, WRITES = Option.EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES, Option.EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES
BLOCK = 128
in_order_card = pytest.mark.srdlab(provider="srd", set={"in_order_128": True, "max_rdma_size": "64K"})


def versions_in(listing):
    return set(re.findall(r"provider: (\w+)\n +fabric: (\S+)\n.*\n +version: \d+\.(\d+)", listing))


@pytest.mark.srdlab(srd_as_efa=True, env={"FI_EFA_INTER_MIN_READ_MESSAGE_SIZE": 128 * K})
def test_endpoint_that_asks_for_efa_gets_srd_with_efas_variables(lab):
    sender = lab.endpoint(0)
    receiver = lab.endpoint(1)
    overridden = lab.endpoint(0, env={"FI_SRD_INTER_MIN_READ_MESSAGE_SIZE": M})
    receiver.insert(sender, overridden)
    for each, packet in ((sender, "LONGREAD_MSGRTM"), (overridden, "LONGCTS_MSGRTM")):
        each.insert(receiver)
        message, inbox = each.buffer(128 * K, fill="random"), receiver.buffer(128 * K)
        lab.wait(receiver.recv(inbox), each.send(receiver, message))
        assert inbox == message
        assert (each.granted.provider, each.stats[f"sent.{packet}"]) == ("efa", 1)
    assert not lab.fabric.node(0).uses_efa_provider


def test_two_variables_do_it_without_the_option(lab):
    """As on hardware."""
    lab.allow("no-traffic")
    env = {"FI_SRD_AS_EFA": 1, "FI_PROVIDER_PATH": installation.PROVIDERS}
    listing = lab.run(["env", *(f"{name}={value}" for name, value in env.items()), "fi_info", "-p", "efa"]).output
    assert versions_in(listing) == {("efa", "efa", "9999"), ("efa", "efa-direct", "9999")}
    assert {revision for _, _, revision in versions_in(lab.run("fi_info -p efa").output)} == {"0"}


def test_run_keeps_srds_own_name_too():
    done = srdlab("run", "--srd-as-efa", "--", "sh", "-c", "fi_info -p srd -f srd && fi_info -p efa -f efa-direct")
    assert versions_in(done.stdout) == {("srd", "srd", "1"), ("efa", "efa-direct", "9999")}


@pytest.mark.parametrize("fabric", ["efa", "efa-direct"])
@pytest.mark.parametrize("release", [None, pytest.param("libfabric-2.6", marks=ON_OTHER_BUILDS)])
def test_fabtests_open_efas_fabrics(lab, fabric, release):
    lab.configure(srd_as_efa=True, strict=True, libfabric=release and runtime(release))
    lab.pair(f"fi_rdm_pingpong -p efa -f {fabric} -v -I 5 -S 4096")
    assert lab.counters(1)["recv_bytes"] >= 5 * 4096
    assert bool(lab.packets) == (fabric == "efa")
    assert not any(lab.fabric.node(node).uses_efa_provider for node in (0, 1))


def test_program_that_loses_srd_is_warned_about(tmp_path):
    command = "env", "-u", "FI_PROVIDER_PATH", "srdlab-transfer", "-s", 64
    done, report = reported(tmp_path, "pair", "--srd-as-efa", "--strict", "--", *command)
    assert (done.returncode, len(report["warnings"])) == (125, 2)
    assert "--allow other-provider" in done.stderr


@pytest.mark.slow
def test_hunt_and_its_replay_have_the_option(tmp_path):
    probe = "sh", "-c", "fi_info -p efa | grep -q 'version: .*9999'"
    srdlab("hunt", "--srd-as-efa", "--no-faults", "--seeds", 1, "--json", "seeds.json", "--", *probe, cwd=tmp_path)
    (seed,) = json.loads((tmp_path / "seeds.json").read_text())["seeds"]
    assert (seed["signature"], "--srd-as-efa" in seed["replay"]) == (None, True)


def test_query_mr_answers_as_efa_does(lab, tmp_path):
    lab.allow("no-traffic")
    program = build("query_mr", tmp_path, "-lfabric", "-rdynamic")
    efa, srd = (lab.run([program, provider]).output for provider in ("efa", "srd"))
    assert srd == "card: 0 valid 0\nstand-in: 0 valid 5 recv 7 rdma_recv 9\nrefused: -95\n"
    assert efa.replace("-", "") == srd.replace("-", "")  # efa passes libefa's errno on without its sign


@pytest.mark.srdlab(provider="srd", device="p5en", set=["1:in_order_128=true"], accel=1, allow="no-traffic")
def test_in_order_options_are_granted_only_where_they_can_be_kept(lab):
    both = {MESSAGES: 1, WRITES: 1}
    for path in ("rdm", "direct"):
        endpoint = lab.endpoint(1, path=path, options=both)
        assert {option: endpoint.get_option(option) for option in both} == both
    plain = lab.endpoint(0)
    for option in both:
        with pytest.raises(FabricError, match="EOPNOTSUPP"):
            plain.set_option(option, 1)
        plain.set_option(option, 0)
    with pytest.raises(FabricError, match="EOPBADSTATE"):
        lab.endpoint(1).set_option(MESSAGES, 1)
    emulating = lab.endpoint(1, accelerator=True, options={Option.EFA_USE_DEVICE_RDMA: 0})
    for option in both:
        with pytest.raises(FabricError, match="EOPNOTSUPP"):
            emulating.set_option(option, 1)


@in_order_card
def test_in_order_write_splits_no_block(lab):
    lab.require("tap")
    writer, target = lab.endpoints(2, options={WRITES: 1})
    source, window = writer.buffer(200 * K, fill="random", register=True), target.buffer(201 * K, register=True)
    start = -window.address % BLOCK + 5
    lab.wait(writer.write(target, source, window[start : start + 200 * K]))
    assert window[start : start + 200 * K] == source
    lengths = [post.length for post in writer.posts if post.op == "write"]
    assert lengths == [64 * K - 5, 64 * K, 64 * K, 8 * K + 5]


@in_order_card
@pytest.mark.parametrize("why", ["iovs", "peer", "registration"])
def test_write_that_cannot_be_in_order_fails_and_writes_nothing(lab, why):
    lab.configure(device="p5en,p4d" if why == "peer" else "p5en")
    writer, target = lab.endpoints(2)
    source, window = writer.buffer(32 * K, fill="random"), target.buffer(32 * K, register=True)
    cut = -window.address % BLOCK + 16 * K + (why == "iovs")
    with lab.fault("mr-exhausted:node=0,size=8K..32K") if why == "registration" else nullcontext():
        writer.set_option(WRITES, 1)
        refused = writer.write(target, [source[:cut], source[cut:]], window)
        lab.wait(refused, check=False)
        assert (refused.completion.error, refused.completion.provider_errno) == ("EOPNOTSUPP", Cause.NOT_IN_ORDER)
        assert window == bytes(32 * K)
        writer.set_option(WRITES, 0)
        lab.wait(writer.write(target, [source[:cut], source[cut:]], window, flags=Flag.DELIVERY_COMPLETE))
    assert window == source


@in_order_card
@pytest.mark.parametrize("is_set", [True, False])
def test_in_order_message_shows_no_byte_before_those_in_front(lab, is_set):
    sender, receiver = lab.endpoint(0), lab.endpoint(1, options={MESSAGES: is_set})
    sender.insert(receiver)
    receiver.insert(sender)
    message, inbox = sender.buffer(20 * K, fill="random"), receiver.buffer(20 * K)
    with lab.fault("hold:pkt=MEDIUM_MSGRTM,count=1"):
        operations = receiver.recv(inbox), sender.send(receiver, message)
        lab.until(lambda: receiver.stats["received.MEDIUM_MSGRTM"] == 2, "the later packets")
        assert (inbox == bytes(20 * K)) == is_set
        lab.fabric.release()
        lab.wait(*operations)
    assert inbox == message


@in_order_card
@pytest.mark.parametrize("node", [0, 1], ids=["local", "remote"])
def test_in_order_messages_arrive_by_every_protocol(lab, node):
    sender, receiver = lab.endpoint(0), lab.endpoint(node, options={MESSAGES: 1})
    lab.allow(*["no-traffic"] * (node == 0))
    sender.insert(receiver)
    receiver.insert(sender)
    for size in (0, 13, 20 * K + 1, 200 * K, M + 3):
        message, inbox = sender.buffer(size + 1, fill="random")[:size], receiver.buffer(size + 10)
        lab.wait(sender.send(receiver, message), receiver.recv([inbox[3:8], inbox[8:]]))
        assert (inbox[3 : size + 3], inbox[size + 3 :]) == (message, bytes(7)), size
    short = receiver.recv(inbox[: 100 * K])
    lab.wait(sender.send(receiver, message), short, check=False)
    assert (short.completion.error, inbox[: 100 * K]) == ("ETRUNC", message[: 100 * K])
    assert receiver.stats["received.LONGREAD_MSGRTM"] >= 2


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("is_path_set", [True, False])
def test_intels_libfabric_finds_srd_beside_its_own_providers(is_path_set):
    prefix = runtime("intelmpi")
    options = ["--libfabric", prefix, *[f"--env=FI_PROVIDER_PATH={prefix}/lib"] * is_path_set]
    done = srdlab("run", *options, "--", prefix / "bin/libfabric/fi_info", "-l")
    assert {"srd:", "shm:", "tcp:"} <= set(done.stdout.split())
