"""Where srd runs out of memory for a flood, it says so. Until then it loses nothing."""

import re
import resource
from contextlib import suppress
from pathlib import Path

import pytest

from srd_support import Cause, K, M
from srdlab.libfabric.terms import FabricError

pytestmark = [pytest.mark.srdlab(provider="srd"), pytest.mark.srdlab_needs("model")]
DEPTH = 32
SMALL_QUEUES = {"RX_SIZE": DEPTH, "MAX_TIMEOUT": 10_000}
JUNK, WANTED = 1, 2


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
