"""srd on a device that is not ours: soft-RoCE, in a guest unless this host has it."""

import json
import os
import re
import shutil
import signal
import sys
import time
from collections import Counter
from xml.etree import ElementTree

import pytest

from srd_support import check_direct_injects_outlive_closing
from srdlab.libfabric.terms import Flag, Option
from srdlab.scenarios.steps import check_delivery, slices
from srdlab.targets.rxe import device, image
from support import srdlab

HAS_GUEST_TOOLS = all(shutil.which(name, path=image.SEARCH_PATH) for name in ("qemu-system-x86_64", "depmod", "rdma"))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.srdlab(target="rxe"),
    pytest.mark.skipif(
        not device.usable() and not HAS_GUEST_TOOLS, reason="needs an rxe device, or qemu-system-x86, kmod and iproute2"
    ),
]
needs_guest = pytest.mark.skipif(bool(device.usable()), reason="needs a guest, and this host has an rxe device")
FAIR_SKIPS = "|".join(
    (
        r"needs the model: rxe .*",
        r"the (option|fault) '.*' needs the model.*",
        r"needs unsolicited-write-recv, which the card .*",
        r"needs a card (with RDMA read and without RDMA write|that reuses QP numbers at once.*)",
        r".* does not offer a .* endpoint for accelerator memory.*",
        r"fi_efa_info_test has the name efa built in",
    )
)


def test_both_sides_connect_at_once(lab):
    endpoints = first, second = lab.endpoints(2, path="direct", warm=False)
    messages = [each.buffer(8 * 20, fill="random") for each in endpoints]
    inboxes = [each.buffer(8 * 20) for each in endpoints]
    operations = [each.recv(part) for each, inbox in zip(endpoints, inboxes, strict=True) for part in slices(inbox, 8)]
    with first.paused(), second.paused():
        for there, back in zip(*(slices(message, 8) for message in messages), strict=True):
            operations += first.send(second, there), second.send(first, back)
    lab.wait(*operations)
    assert inboxes == messages[::-1]


def test_requests_behind_a_qp_error_go_by_a_new_connection(lab):
    initiator, target = lab.endpoints(2)
    stale, good = target.buffer(64).register(), target.buffer(64).register()
    stale.deregister()
    message, inbox = initiator.buffer(64, fill="random", register=True), target.buffer(64)
    received = target.recv(inbox)
    with initiator.paused():
        refused = initiator.write(target, message, stale, flags=Flag.MORE)
        others = initiator.write(target, message, good, flags=Flag.MORE), initiator.send(target, message)
    assert lab.wait(refused, check=False)[0].provider_errno == 7
    lab.wait(*others, received)
    assert inbox == good == message
    posts = [post for post in initiator.posts if post.op != "recv"]
    assert [post.status for post in posts] == [7, 1, 1, 0, 0]
    assert posts[0].qp == posts[2].qp != posts[3].qp


def test_peer_that_restarts_is_met_again(lab):
    survivor, dead = lab.endpoints(2, tunables={"VERBS_TIMEOUT": 2000})
    dead.kill()
    message = survivor.buffer(8)
    assert lab.wait(survivor.send(dead, message), check=False)[0].provider_errno == 13
    survivor.remove(dead)
    successor = lab.endpoint(dead.node)
    lab.connect(survivor, successor, warm=False)
    check_delivery(lab, successor, survivor)
    check_delivery(lab, survivor, successor, 2**21)
    assert successor.counters["rdma_read_bytes"] == 2**21


def test_peer_that_never_answers_is_unreachable_and_a_busy_one_is_not(lab):
    sender, busy = lab.endpoints(2, warm=False, path="direct", tunables={"VERBS_TIMEOUT": 2000})
    nobody = busy.name[:20] + (busy.qkey ^ 1).to_bytes(4, "little") + busy.name[24:]
    sender.insert(nobody)
    message, received = sender.buffer(8), busy.recv(busy.buffer(8))
    with busy.paused():
        lost, sent = lab.wait(sender.send(nobody, message), sender.send(busy, message), check=False)
    assert (lost.provider_errno, sent.error) == (15, None)
    lab.wait(received)


@pytest.mark.parametrize("abandons_a_send", [False, True])
def test_direct_injects_outlive_closing(lab, abandons_a_send):
    sender, receiver = lab.endpoints(2, path="direct", tunables={"LINGER_TIMEOUT": 200, "VERBS_TIMEOUT": 2000})
    unresponsive, unreachable = 13, 15
    check_direct_injects_outlive_closing(lab, sender, receiver, abandons_a_send, {unresponsive, unreachable})


def test_more_requests_than_a_connection_holds(lab):
    lab.configure(patience=120)
    sender, receiver = lab.endpoints(
        2,
        tunables={"INTER_MAX_MEDIUM_MESSAGE_SIZE": 2**22, "USE_DEVICE_RDMA": 0, "RX_SIZE": 64},
        options={Option.EFA_RNR_RETRY: 0},
    )
    message, inbox = sender.buffer("2M", fill="random"), receiver.buffer("2M")
    with receiver.paused():
        sent = sender.send(receiver, message)
        lab.until(lambda: sender.stats["rnr_retries"], "a refusal")
    lab.wait(receiver.recv(inbox), sent)
    assert inbox == message
    assert lab.packets["MEDIUM_MSGRTM"] == receiver.stats["received.MEDIUM_MSGRTM"] > 128


@pytest.mark.parametrize("wait", ["sread", "fd"])
def test_sleepers_are_woken(lab, wait):
    lab.pair(f"fi_rdm_tagged_pingpong -p srd -f srd -c {wait} -I 3 -w 0 -v -S r:1,1048576,1048577", timeout=120)
    assert lab.packets["EOR"] >= 6


@needs_guest
@pytest.mark.parametrize(("megabytes", "nacks"), [(4, False), (16, True)])
def test_limit_on_locked_memory_causes_a_read_nack(lab, megabytes, nacks):
    """No fault is injected: the kernel refuses the receiver's registration."""
    lab.configure(tap=False, env={"FI_LOG_LEVEL": "info", "FI_LOG_PROV": "srd"})
    transfer = f"srdlab-transfer -p srd -s {megabytes << 20}"
    user = "prlimit --memlock=8388608 setpriv --reuid=65534 --regid=65534 --clear-groups"
    server, client = lab.pair(f"{user} {transfer}", transfer, timeout=120).outputs
    assert "intact" in server
    assert ("sending READ_NACK" in server, "going on with long CTS" in client) == (nacks, nacks)


@needs_guest
def test_hosts_own_device_is_used_where_there_is_one(lab):
    """The guest is such a host. It has no way to fetch a kernel, so it could not boot a guest of its own."""
    command = [sys.executable, "-m", "srdlab", "pair", "--target", "rxe", "--", "srdlab-transfer", "-p", "srd"]
    assert "intact" in lab.run(["env", "XDG_CACHE_HOME=/proc/none", *command], timeout=300).output


@needs_guest
def test_guest_that_panics_fails_with_its_console():
    done = srdlab("pair", "--target", "rxe", "--", "sh", "-c", "echo c >/proc/sysrq-trigger", timeout=600)
    assert done.returncode == 125
    assert re.search(r"the guest has stopped; its console:.*Kernel panic", done.stderr, re.DOTALL)


@pytest.mark.timeout(7200)
def test_suite(tmp_path):
    junit = tmp_path / "junit.xml"
    done = srdlab("test", "--target", "rxe", "--junit", junit, timeout=7100)
    assert done.returncode == 0, done.stdout[-6000:]
    reasons = {each.get("message") for each in ElementTree.parse(junit).iter("skipped")}
    assert [reason for reason in reasons if not re.fullmatch(FAIR_SKIPS, reason)] == []


def rc_qps(lab, endpoint):
    listed = json.loads(lab.run("rdma -j resource show qp", endpoint.node).output)
    threads = endpoint.worker.call(os.listdir, "/proc/self/task")
    return sum(each["type"] == "RC" and str(each["pid"]) in threads for each in listed)


@pytest.mark.timeout(600)
def test_connections_of_peers_that_have_gone_are_freed(lab):
    lab.configure(patience=120)
    tunables = {"VERBS_TIMEOUT": 2000}
    server = lab.endpoint(0, tunables=tunables)
    closed, killed, stopped = clients = [lab.endpoint(1, tunables=tunables) for _ in range(3)]
    for client in clients:
        lab.connect(server, client)
    assert rc_qps(lab, server) == 6
    closed.close()
    killed.kill()
    lab.reset_counts()

    def qps_probed_twice():
        probes = Counter(post.qp for post in server.posts if post.op == "write")
        return {qp for qp, count in probes.items() if count > 1}

    # lab.until() would wait for the stopped worker.
    stopped.worker.process.send_signal(signal.SIGSTOP)
    while len(survivors := qps_probed_twice()) < 2:
        time.sleep(1)
    stopped.worker.process.send_signal(signal.SIGCONT)
    lab.until(lambda: rc_qps(lab, server) == 2, "the other connections to be freed")
    check_delivery(lab, server, stopped)
    check_delivery(lab, stopped, server)
    assert {post.qp for post in server.posts if post.op == "send"} < survivors
    assert stopped.stats["device_errors"] == 0
