"""The layer that scenarios are written in, and the tap as a witness beside the model's own counts."""

import signal
import subprocess
from collections import Counter
from contextlib import closing

import pytest

from srdlab.lab import Lab
from srdlab.libfabric.terms import FabricError, Option
from srdlab.scenarios.steps import check_delivery
from srdlab.util.errors import UsageError
from support import eventually, runtime


def test_buffers_are_views_that_compare_by_content(lab):
    one, other = lab.endpoints(2, connect=False)
    whole = one.buffer(b"abcdef")
    whole[2:][1:3].write(b"XY")
    assert (bytes(whole), len(whole[-2:]), len(whole[9:])) == (b"abcXYf", 2, 0)
    assert whole[3:5] == other.buffer(b"XY") == b"XY"
    assert whole[3:5] != other.buffer(b"XZ")
    assert whole[:0] != whole
    assert (one.buffer("9M").untouched, one.buffer(3, fill=7)[2:].untouched) == (True, False)
    assert whole.difference(b"abcXZfg")[:2] == ["their sizes are 6 and 7", "they first differ at byte 4:"]


def test_random_data_follows_the_seed():
    def draw(seed):
        with closing(Lab(seed=seed)) as lab:
            endpoint = lab.endpoint()
            return [bytes(endpoint.buffer(4096, fill="random")) for _ in range(2)]

    first, again, other = draw(1), draw(1), draw(2)
    assert first == again
    assert len({*first, *other}) == 4
    assert not {0, 4} & set(first[0])


def test_mistakes_are_named(lab):
    one, other = lab.endpoints(2, connect=False)
    mine, theirs = one.buffer(8), other.buffer(8)
    mistakes = {
        "does not know <rdm endpoint on node 1>": lambda: one.send(other, mine),
        "belongs to another process": lambda: one.recv(theirs),
        "must be registered": lambda: one.read(other, mine, theirs),
        "9 bytes do not fit": lambda: mine.write(bytes(9)),
        "has not completed": lambda: one.recv(mine).completion,
        "did you mean 'tx_size'": lambda: lab.endpoint(txsize=1),
        "did you mean 'direct'": lambda: lab.endpoint(path="direkt"),
        "did you mean 'cswap'": lambda: one.atomic(other, "csawp", "int8", mine, theirs),
        "accelerator=True": lambda: one.buffer(8, memory="cuda"),
        "there is no node 2": lambda: lab.endpoint(2),
        "nic: 1 is out of range": lambda: lab.endpoint(nic=1),
        "did you mean 'map'": lambda: lab.endpoint(av_type="mapp"),
        "count of endpoints: 0 is out of range": lambda: lab.endpoints(0),
        r"wait\(\) takes operations, and not a list; unpack it": lambda: lab.wait([one.recv(mine)]),
        r"connect\(\) takes endpoints, and not a list": lambda: lab.connect([one, other]),
        "takes a function": lambda: lab.until(one.is_open),
        "did you mean 'READ_NACK'": lambda: lab.packets["READ_NAK"],
        "posts need the tap": lambda: one.posts,
        "came up with no tap": lambda: lab.require("tap"),
        "came up with no accelerator": lambda: lab.endpoint(accelerator=True),
        "cannot be subprocess.PIPE": lambda: lab.start("true", stdout=subprocess.PIPE),
        "did you mean 'patience'": lambda: Lab(patiense=1),
        "'python' does not go with the target 'model'": lambda: Lab(python="python3").testbed,
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UsageError, match=message):
            mistake()
    with pytest.raises(FabricError, match="fi_setopt returned -FI_EINVAL"):
        one.set_option(Option.INJECT_MSG_SIZE, 2**20)


def test_one_fault_needs_no_list(lab):
    lab.configure(faults="chaos")
    assert [fault.spec for fault in lab.fabric.faults()] == ["chaos"]


@pytest.mark.timeout(60)
@pytest.mark.srdlab(patience=3)
@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGKILL, "ended by signal 9"), (signal.SIGSTOP, "taken no input for 3 s")]
)
def test_call_that_overfills_the_pipe_of_a_dead_worker_does_not_hang(lab, number, message):
    endpoint = lab.endpoint()
    buffer = endpoint.buffer("1M")
    buffer.write(b"x" * 2**20)
    assert bytes(buffer[-2:]) == b"xx"
    endpoint.worker.process.send_signal(number)
    with pytest.raises(AssertionError, match=message):
        buffer.write(bytes(2**20))
    endpoint.kill()


def test_paused_endpoint_answers_nothing_until_it_goes_on(lab):
    sender, receiver = lab.endpoints(2)
    received = receiver.recv(receiver.buffer("100K"))
    with receiver.paused():
        sent = sender.send(receiver, sender.buffer("100K"))
        with pytest.raises(AssertionError, match="unread completion"):
            lab.wait(sent, timeout=0.2)
        assert lab.packets == {"LONGCTS_MSGRTM": 1}
    lab.wait(sent, received)


def test_workers_progress_while_nobody_waits(lab):
    sender, receiver = lab.endpoints(2)
    message, inbox = sender.buffer("512K", fill="random"), receiver.buffer("512K")
    receiver.recv(inbox)
    sender.send(receiver, message)
    eventually(lambda: lab.counters(1)["recv_bytes"] > len(message))


def test_more_nodes_and_other_cards(lab):
    lab.configure(nics=2)
    first, _, third = lab.endpoints(3, nic=1)
    check_delivery(lab, third, first)
    assert [lab.counters(2, nic)["send_wrs"] for nic in (0, 1)] == [0, 1]


@pytest.mark.srdlab_needs("tap")
@pytest.mark.parametrize("name", [None, pytest.param("libfabric-2.6", marks=[pytest.mark.slow, pytest.mark.versions])])
def test_tap_sees_what_the_card_sees(lab, name):
    lab.configure(libfabric=name and runtime(name))
    sender, receiver = lab.endpoints(2, options={Option.EFA_RNR_RETRY: 0})
    with lab.fault("rnr", p=0.3):
        for size in (10, 50_000, 500_000, 2_000_000):
            check_delivery(lab, sender, receiver, size)
    for endpoint in (sender, receiver):
        accepted = [post for post in endpoint.posts if post.op == "send" and not post.status]
        assert Counter(post.packet for post in accepted) == endpoint.packets
    assert {post.status for post in sender.posts} == {0, 10}
    assert [(post.length, post.peer_gid) for post in receiver.posts if post.op == "read"] == [
        (2_000_000, lab.card(0).gid)
    ]
