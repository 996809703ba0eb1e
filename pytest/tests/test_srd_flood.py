"""A flood of unexpected messages meets back-pressure at srd's limit, and loses nothing."""

import re

import pytest

from srd_support import KINDS, Exchange, K, M, case, endpoints_on, wait_until_idle
from srdlab.scenarios.steps import slices
from srdlab.scenarios.test_queue_full import fill
from support import ROOT, build, runtime

pytestmark = pytest.mark.srdlab(provider="srd")
DEPTH = 32
SMALL_QUEUES = {"TX_SIZE": DEPTH, "RX_SIZE": DEPTH, "MAX_TIMEOUT": 1000}
LATER_RUN_TIMES = [
    pytest.param("shm", 1000, f"libfabric-2.{minor}", marks=[pytest.mark.slow, pytest.mark.versions])
    for minor in range(2, 7)
]


@pytest.mark.parametrize(
    ("transport", "size", "libfabric"),
    [
        ("card", 8, None),
        ("card", 2000, None),
        ("local", 1000, None),
        ("shm", 8, None),
        ("shm", 1000, None),
        *LATER_RUN_TIMES,
    ],
)
def test_sender_is_stopped_at_the_limit(lab, tmp_path, transport, size, libfabric):
    count, limit = (20_000 if size < 100 else 5000), M
    by_shm = transport == "shm"
    tunables = SMALL_QUEUES | {"MAX_UNEXPECTED_SIZE": limit}
    tunables |= {"ENABLE_SHM_TRANSFER": int(transport != "card"), "SEND_BY_SHM": int(by_shm)}
    lab.configure(env={f"FI_SRD_{name}": value for name, value in tunables.items()} | {"FI_LOG_LEVEL": "warn"})
    if libfabric:
        lab.configure(libfabric=runtime(libfabric))
    output = lab.run([build("flood", tmp_path, f"-I{ROOT}/prov/include", "-lfabric"), count, size, limit]).output
    seen = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", output.splitlines()[-1])}
    assert (seen["wrong"], seen["left"], seen["by_shm"]) == (0, 0, count * by_shm)
    assert seen["stops"] >= 3
    # On the card's path, what was in the receive buffers or had overtaken a refused packet comes on top.
    assert limit < seen["held"] < (1.1 if by_shm else 4) * limit
    assert seen["heap"] < 5 * limit
    assert output.count("FI_SRD_MAX_UNEXPECTED_SIZE") == 1


@pytest.mark.parametrize("provider", ["srd", "efa"])
def test_messages_of_several_packets_from_either_provider(lab, provider):
    count, size, limit = 100, 30 * K, 100 * K
    sender = lab.endpoint(0, provider=provider, tunables={"MAX_TIMEOUT": 1000})
    receiver = lab.endpoint(1, tunables=SMALL_QUEUES | {"MAX_UNEXPECTED_SIZE": limit})
    lab.connect(sender, receiver)
    messages, inboxes = sender.buffer(count * size, fill="random"), receiver.buffer(count * size)
    with sender.paused():  # or efa would refuse sends while it backs off
        sends = [sender.send(receiver, message) for message in slices(messages, size)]
    lab.until(lambda: receiver.stats["unexpected_overflows"] and receiver.counters["rx_drops"], "refusals")
    assert receiver.stats["unexpected_bytes"] < count * size // 2
    for inbox in slices(inboxes, size):
        lab.wait(receiver.recv(inbox))
    lab.wait(*sends)
    assert inboxes == messages


@pytest.mark.parametrize("node", [1, 0], ids=["card", "local"])
def test_what_has_started_ends_in_spite_of_a_flood(lab, node):
    tunables = SMALL_QUEUES | {"MAX_UNEXPECTED_SIZE": 10 * K}
    flooded, flooder, other = (lab.endpoint(each, tunables=tunables) for each in (0, node, node))
    lab.connect(flooded, flooder)
    lab.connect(flooded, other)
    early = [other.buffer(size, fill="random") for size in (500 * K, 2 * M)]
    sends = [other.send(flooded, message, tag=1) for message in early]
    lab.until(lambda: flooded.stats["unexpected_messages"] == len(early), "the requests")
    junk = flooder.buffer(4000)
    for _ in range(DEPTH + 8):
        flooder.send(flooded, junk, tag=2)
    lab.until(lambda: flooded.stats["unexpected_overflows"], "the limit")
    for message, sent in zip(early, sends, strict=True):
        inbox, echo = flooded.buffer(len(message)), other.buffer(len(message))
        lab.wait(flooded.recv(inbox, tag=1), sent)
        lab.wait(other.recv(echo), flooded.send(other, inbox))
        assert echo == message
    assert flooded.stats["unexpected_bytes"] > 10 * K


@pytest.mark.srdlab_needs("model")
def test_unexpected_message_of_any_protocol_gives_its_bytes_back(lab):
    sender, receiver = endpoints_on(lab, "p5en")
    for name in [name for name, kind in KINDS.items() if (kind.call, kind.device) == ("send", "p5en")]:
        with case(name):
            exchange = Exchange(name, sender, receiver).start(expected=False)
            lab.until(lambda: receiver.stats["unexpected_bytes"], "the message")
            exchange.receive()
            exchange.succeeds(lab)
            assert receiver.stats["unexpected_bytes"] == 0
    wait_until_idle(lab, sender, receiver)


def test_direct_path_keeps_nothing_and_stops_its_sender(lab):
    sender, receiver = lab.endpoints(2, path="direct", tx_size=DEPTH)
    messages, inboxes = sender.buffer(16 * DEPTH, fill="random"), receiver.buffer(8 * DEPTH)
    sends = fill(lambda message: sender.send(receiver, message, retry=False), slices(messages, 8))
    assert (len(sends), receiver.stats["operations"], receiver.counters["recv_wrs"]) == (DEPTH, 0, 0)
    lab.wait(*sends, *(receiver.recv(inbox) for inbox in slices(inboxes, 8)))
    assert sorted(inboxes.numbers("Q")) == sorted(messages[: 8 * DEPTH].numbers("Q"))
