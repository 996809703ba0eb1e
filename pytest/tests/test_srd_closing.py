"""A closed endpoint still sends what its application could not wait for, and gives all buffers back."""

import signal

import pytest

from srd_support import K, M, check_direct_injects_outlive_closing
from srdlab.libfabric.terms import Flag, Option
from support import build, runtime

pytestmark = [pytest.mark.srdlab(provider="srd"), pytest.mark.srdlab_needs("model")]
SLOW_RETRIES = {"TIMEOUT_INTERVAL": 150_000, "MAX_TIMEOUT": 150_000}
BAD_DEST_QPN = 9


def qps_on(lab, node):
    return [qp.qp for qp in lab.fabric.qps() if qp.node == node]


def test_closing_waits_for_a_busy_peer_to_take_an_inject(lab):
    sender, receiver = lab.endpoints(2, tunables=SLOW_RETRIES)
    message, inbox = sender.buffer(100, fill="random"), receiver.buffer(100)
    content = bytes(message)
    with lab.fault("rnr", pkt="EAGER_MSGRTM", count=6) as refusals:
        sender.inject(receiver, message)
        sender.close()
    assert refusals.fired == 6
    lab.wait(receiver.recv(inbox))
    assert bytes(inbox) == content


def test_closing_waits_for_a_busy_peer_to_take_a_final_ack(lab):
    sender, receiver = lab.endpoints(2, tunables=SLOW_RETRIES)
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


def test_closing_keeps_an_inject_until_the_card_gives_a_buffer_back(lab):
    sender, receiver = lab.endpoints(2, tunables={"LINGER_TIMEOUT": 20})
    message, inbox = sender.buffer(8, fill="random"), receiver.buffer(8)
    content, received = bytes(message), receiver.recv(inbox, tag=2)
    with lab.fault("delay", to=receiver, time="500ms", count=2):
        sender.send(receiver, sender.buffer(8 * K, register=True), tag=1)
        sender.inject(receiver, message, tag=2)
        sender.close()
    lab.wait(received)
    assert bytes(inbox) == content
    assert sender.worker.output().count("fi_close waits for the card") == 1


def test_injects_that_removing_an_address_cancels_are_not_blamed_on_closing(lab):
    sender, receiver = lab.endpoints(2, tunables=SLOW_RETRIES)
    message = sender.buffer(8)
    with lab.fault("rnr", to=receiver) as refusals, sender.paused():
        for _ in range(20):
            sender.inject(receiver, message)
        sender.remove(receiver)
        sender.close()
    assert refusals.fired >= 20
    assert "inject has failed" not in sender.worker.output()


def test_stopped_peer_gets_the_inject_behind_more_than_its_inbox_holds(lab):
    sender, receiver = lab.endpoints(2, tunables={"LINGER_TIMEOUT": 20})
    message, inbox = sender.buffer(8, fill="random"), receiver.buffer(8)
    content, received = bytes(message), receiver.recv(inbox, tag=2)
    bulk = sender.buffer(8 * K, register=True)
    with receiver.paused():
        receiver.worker.process.send_signal(signal.SIGSTOP)
        try:
            for _ in range(400):
                sender.send(receiver, bulk, tag=1)
            sender.inject(receiver, message, tag=2)
            sender.close()
            assert not qps_on(lab, 0)
        finally:
            receiver.worker.process.send_signal(signal.SIGCONT)
    lab.wait(received)
    assert bytes(inbox) == content


@pytest.mark.parametrize("abandons_a_send", [False, True])
@pytest.mark.parametrize(
    "rings", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.versions])], ids=["libefa", "rings"]
)
def test_direct_injects_outlive_closing(lab, rings, abandons_a_send):
    if rings:
        lab.configure(libfabric=runtime("libfabric-2.6"), tap=False)
    sender, receiver = lab.endpoints(2, path="direct", tunables={"LINGER_TIMEOUT": 20})
    assert sender.stats["data_path_direct"] == rings
    check_direct_injects_outlive_closing(lab, sender, receiver, abandons_a_send, {BAD_DEST_QPN})
    lab.until(lambda: not qps_on(lab, 0), "the closed endpoint's QP to go")
    assert lab.misuse == []


@pytest.mark.slow
def test_direct_injects_outlive_closing_under_the_defaults(lab):
    check_direct_injects_outlive_closing(lab, *lab.endpoints(2, path="direct"), True, {BAD_DEST_QPN})


def test_direct_endpoints_that_close_with_injects_for_each_other_both_go(lab):
    first, second = lab.endpoints(2, path="direct", tunables={"LINGER_TIMEOUT": 20})
    first.inject(second, first.buffer(8))
    second.inject(first, second.buffer(8))
    first.close()
    assert qps_on(lab, 0)
    second.close()
    lab.until(lambda: not lab.fabric.qps(), "both QPs to go")
