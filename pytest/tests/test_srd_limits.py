"""Where srd runs out of memory for a flood, or of time on closing, it says so. Until then it loses nothing."""

import re
import resource
from contextlib import suppress
from pathlib import Path

import pytest

from srd_support import Cause, K, M
from srdlab.libfabric.terms import FabricError, Flag, Option
from support import build

pytestmark = [pytest.mark.srdlab(provider="srd"), pytest.mark.srdlab_needs("model")]
DEPTH = 32
SMALL_QUEUES = {"RX_SIZE": DEPTH, "MAX_TIMEOUT": 10_000}
JUNK, WANTED = 1, 2
BAD_DEST_QPN = 9


def pair(lab, node=1, **tunables):
    sender, receiver = (lab.endpoint(each, tunables=SMALL_QUEUES | tunables) for each in (0, node))
    lab.connect(sender, receiver)
    return sender, receiver


def data_size(endpoint):
    return int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{endpoint.pid}/status").read_text())[1]) * K


def flood(sender, receiver, count, size):
    junk = sender.buffer(size)
    with sender.paused():
        return [sender.send(receiver, junk, tag=JUNK) for _ in range(count)]


@pytest.mark.parametrize(("node", "count"), [(1, 4 * DEPTH), (0, 2 * DEPTH)], ids=["card", "local"])
def test_receive_behind_a_flood_fails_and_the_flood_can_still_be_received(lab, node, count):
    sender, receiver = pair(lab, node, MAX_UNEXPECTED_SIZE=2 * K)
    inbox, message = receiver.buffer(100), sender.buffer(100, fill="random")
    sends = [*flood(sender, receiver, count, len(inbox)), sender.send(receiver, message, tag=WANTED)]
    (entry,) = lab.wait(receiver.recv(inbox, tag=WANTED), check=False)
    assert (entry.error, entry.provider_errno) == ("ENOBUFS", Cause.FLOODED)
    assert "FI_SRD_MAX_UNEXPECTED_SIZE" in entry.text
    assert lab.wait(receiver.peek(WANTED), check=False)[0].provider_errno == Cause.FLOODED
    assert [each.provider_errno for each in receiver.take_eq_errors()] == [Cause.FLOODED]
    lab.wait(*(receiver.recv(inbox, tag=JUNK) for _ in range(count)))
    lab.wait(receiver.recv(inbox, tag=WANTED), *sends)
    assert inbox == message


@pytest.mark.slow
@pytest.mark.parametrize("node", [1, 0], ids=["card", "local"])
def test_endpoints_that_flood_each_other_get_errors_and_go_on(lab, node):
    one, other = pair(lab, node, MAX_UNEXPECTED_SIZE=2 * K)
    with one.paused(), other.paused():
        floods = {
            to: [source.send(to, junk, tag=JUNK) for junk in [source.buffer(4 * K)] * 5 * DEPTH]
            for source, to in ((one, other), (other, one))
        }
    ends = {to: lab.wait(*sends, check=False) for to, sends in floods.items()}
    for source, to in ((one, other), (other, one)):
        assert {each.provider_errno for each in ends[to] if each.error} == {Cause.FLOODED}
        inbox, message = to.buffer(4 * K), source.buffer(4 * K, fill="random")
        lab.wait(*(to.recv(inbox, tag=JUNK) for each in ends[to] if not each.error))
        lab.wait(to.recv(inbox, tag=JUNK), source.send(to, message, tag=JUNK))
        assert inbox == message


@pytest.mark.slow
def test_flooded_endpoint_keeps_its_sends_to_a_peer_that_refuses_only_some(lab):
    flooder, flooded = pair(lab, MAX_UNEXPECTED_SIZE=2 * K)
    other = lab.endpoint(0)
    lab.connect(flooded, other)
    flood(flooder, flooded, 4 * DEPTH, 100)
    stalled, junk = flooded.recv(flooded.buffer(8), tag=WANTED), flooded.buffer(8)
    while not stalled.done:
        with lab.fault("rnr", to=other, count=8):
            lab.wait(flooded.send(other, junk))
    assert stalled.completion.provider_errno == Cause.FLOODED
    assert flooded.stats["rnr_retries"] >= 8


def test_packets_that_wait_for_an_earlier_message_are_charged_and_let_it_through(lab):
    sender, receiver = pair(lab, MAX_UNEXPECTED_SIZE=2 * K)
    count, size = 4 * DEPTH, 4 * K
    with lab.fault("hold", pkt="EAGER_TAGRTM", count=1) as held:
        first, *later = flood(sender, receiver, 1 + count, size)
        lab.wait(*later)
        lab.until(lambda: receiver.stats["early_packets"] == count, "the later messages")
        assert held.fired == 1
        assert receiver.stats["unexpected_bytes"] == pytest.approx(count * size, rel=0.05)
    inbox = receiver.buffer(size)
    lab.wait(first, *(receiver.recv(inbox, tag=JUNK) for _ in range(1 + count)))
    assert receiver.stats["unexpected_bytes"] == 0


@pytest.mark.slow
def test_flood_that_ends_just_past_the_limit_fails_no_receive(lab):
    sender, receiver = pair(lab, MAX_UNEXPECTED_SIZE=2 * K)
    _, stalled = local_peers = pair(lab, MAX_UNEXPECTED_SIZE=2 * K)
    received = receiver.recv(receiver.buffer(8), tag=WANTED)
    lab.wait(*flood(sender, receiver, DEPTH // 2, 100))
    lab.until(lambda: receiver.stats["unexpected_overflows"], "the limit")
    # The other pair's stall is the clock.
    flood(*local_peers, 4 * DEPTH, 100)
    lab.wait(stalled.recv(stalled.buffer(8), tag=WANTED), check=False)
    lab.wait(received, sender.send(receiver, sender.buffer(8), tag=WANTED))


def test_default_limit_grows_with_a_flood_and_the_charge_is_true(lab):
    sender, receiver = lab.endpoints(2)
    count, size, before = 500, 60 * K, data_size(receiver)
    lab.wait(*flood(sender, receiver, count, size))
    lab.wait(receiver.recv(receiver.buffer(8), tag=WANTED), sender.send(receiver, sender.buffer(8), tag=WANTED))
    assert receiver.stats["unexpected_overflows"] == 0
    assert receiver.stats["unexpected_bytes"] == pytest.approx(data_size(receiver) - before, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("lifted", [False, True])
def test_default_limit_follows_the_memory_that_is_left(lab, lifted):
    sender, receiver = pair(lab)
    room = 128 * M
    waiting = [receiver.recv(receiver.buffer(8), tag=WANTED)]
    if lifted:  # for as long as this waits for its CTS
        waiting.append(receiver.send(sender, receiver.buffer(100 * K)))
    resource.prlimit(receiver.pid, resource.RLIMIT_DATA, (data_size(receiver) + room, resource.RLIM_INFINITY))
    junk = sender.buffer(60 * K)

    def floods_in_vain():
        with suppress(FabricError):
            while True:
                sender.send(receiver, junk, tag=JUNK, retry=False)
        return all(each.done for each in waiting)

    lab.until(floods_in_vain, "the receiver's errors")
    assert {each.provider_errno for each in lab.wait(*waiting, check=False)} == {Cause.FLOODED}
    assert room // 4 < receiver.stats["unexpected_bytes"] < room


def test_closing_waits_for_a_busy_peer_to_take_an_inject(lab):
    sender, receiver = pair(lab, TIMEOUT_INTERVAL=150_000, MAX_TIMEOUT=150_000)
    message, inbox = sender.buffer(100, fill="random"), receiver.buffer(100)
    content = bytes(message)
    with lab.fault("rnr", pkt="EAGER_MSGRTM", count=6) as refusals:
        sender.inject(receiver, message)
        sender.close()
    assert refusals.fired == 6
    lab.wait(receiver.recv(inbox))
    assert bytes(inbox) == content


def test_closing_waits_for_a_busy_peer_to_take_a_final_ack(lab):
    sender, receiver = pair(lab, TIMEOUT_INTERVAL=150_000, MAX_TIMEOUT=150_000)
    with lab.fault("rnr", pkt="EOR", count=24) as refusals:
        sent = sender.send(receiver, sender.buffer(M))
        lab.wait(receiver.recv(receiver.buffer(M)))
        receiver.close()
    assert refusals.fired == 24
    lab.wait(sent)


def test_closing_waits_for_the_handshake_that_an_inject_needs(lab):
    zero_copy_sized = {Option.MAX_MSG_SIZE: 4096}
    sender, receiver = lab.endpoints(2, warm=False, caps=Flag.MSG, options=zero_copy_sized)
    with lab.fault("delay", pkt="HANDSHAKE", time="200ms"):
        sender.inject(receiver, sender.buffer(8))
        sender.close()
    lab.wait(receiver.recv(receiver.buffer(8)))


def test_closing_waits_for_an_inject_on_the_direct_path(lab):
    sender, receiver = lab.endpoints(2, path="direct")
    received = receiver.recv(receiver.buffer(8))
    with lab.fault("delay", time="200ms"):
        sender.inject(receiver, sender.buffer(8))
        sender.close()
    lab.wait(received)


@pytest.mark.parametrize(
    "env",
    [pytest.param({}, marks=pytest.mark.slow), {"FI_SRD_LINGER_TIMEOUT": 20, "FI_SRD_ENABLE_SHM_TRANSFER": 0}],
    ids=["defaults", "short-linger"],
)
def test_injects_outlive_closing_and_exit_while_their_receiver_is_busy(lab, tmp_path, env):
    lab.configure(env=env)
    output = lab.run([build("inject_and_exit", tmp_path, "-lfabric")]).output
    assert "waiting for a busy peer" in output
    assert "6000 of 6000 in order" in output


@pytest.mark.parametrize("ending", ["receives", "dies"])
def test_closed_endpoint_lingers_beside_an_open_one_until_its_peer(lab, ending):
    sender, receiver = lab.endpoints(2, tunables={"LINGER_TIMEOUT": 20, "MAX_TIMEOUT": 1000})
    sibling, friend = sender.sibling(), lab.endpoint(0)
    lab.connect(sibling, friend)

    def qps():
        return [qp.qp for qp in lab.fabric.qps() if qp.node == 0]

    message, inbox = sender.buffer(8, fill="random"), receiver.buffer(8)
    sent = bytes(message)
    received = receiver.recv(inbox)
    with lab.fault("rnr", to=receiver) as rule:
        sender.inject(receiver, message)
        sender.close()
        refusals = rule.fired
        for _ in range(20):
            lab.wait(friend.recv(friend.buffer(8)), sibling.send(friend, sibling.buffer(8)))
        lab.until(lambda: rule.fired > refusals, "the closed endpoint to try again")
        assert sender.qp in qps()
        if ending == "dies":
            receiver.kill()
    if ending == "receives":
        lab.wait(received)
        assert bytes(inbox) == sent
    lab.until(lambda: sender.qp not in qps(), "the closed endpoint's QP to go")


@pytest.mark.parametrize("node", [0, 2])
@pytest.mark.parametrize("is_known", [True, False])
def test_closed_endpoint_that_lingers_for_one_peer_is_gone_for_the_others(lab, node, is_known):
    lab.configure(nodes=3)
    tunables = {"LINGER_TIMEOUT": 20, "PEER_PROBE_INTERVAL": 50}
    closed, busy, other = (lab.endpoint(each, tunables=tunables) for each in (0, 1, node))
    lab.connect(closed, busy)
    if is_known:
        lab.connect(closed, other)
    else:
        other.insert(closed)
    received = busy.recv(busy.buffer(8))
    with lab.fault("rnr", to=busy):
        closed.inject(busy, closed.buffer(8))
        closed.close()
        for size in 200 * K, 8:
            sent = other.send(closed, other.buffer(size))
            lab.wait(sent, check=False)
            assert sent.completion.provider_errno == BAD_DEST_QPN
        assert other.stats["received.PEER_ERROR"]
    lab.wait(received)


def test_closing_takes_its_buffer_back_from_a_silent_peer(lab):
    sender, receiver = lab.endpoints(2, tunables={"LINGER_TIMEOUT": 20})
    with lab.fault("hold", to=receiver):
        sender.send(receiver, sender.buffer(8 * K, register=True))
        sender.inject(receiver, sender.buffer(8))
        sender.close()
        assert [qp for qp in lab.fabric.qps() if qp.node == 0] == []
    assert sender.worker.output().count("FI_SRD_LINGER_TIMEOUT") == 1


def test_inject_that_closing_gives_up_on_the_direct_path_is_reported(lab):
    sender, receiver = lab.endpoints(2, path="direct", tunables={"LINGER_TIMEOUT": 20})
    with lab.fault("rnr", to=receiver):
        sender.inject(receiver, sender.buffer(8))
        sender.close()
    assert sender.worker.output().count("FI_SRD_LINGER_TIMEOUT") == 1
