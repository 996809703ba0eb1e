"""The provider as a peer of libfabric's lnx, which owns the receive queue and the CQ, and links it with shm."""

import pytest

from srdlab.libfabric.terms import Flag
from srdlab.scenarios.protocols import EAGER, LONG_CTS, LONG_READ, MEDIUM, expected_or_not, let_arrive
from srdlab.scenarios.steps import transfer

pytestmark = [pytest.mark.usefixtures("linkable"), pytest.mark.srdlab_needs("two-nodes")]
TAG = 0x77
PROTOCOLS = (EAGER, MEDIUM, LONG_CTS, LONG_READ)


@pytest.fixture
def linkable(lab, upstream):
    for node in (0, 1):
        upstream.lacks("lnx", lab.endpoint(node))


def linked(lab, node):
    links = {"FI_LNX_PROV_LINKS": f"shm+{lab.provider(node)}"}
    return lab.endpoint(node, provider="lnx", env=links, caps=Flag.TAGGED | Flag.DIRECTED_RECV)


def local_and_remote_senders(lab):
    """A receiver, a sender on its own node, and a sender on another."""
    receiver, local, remote = linked(lab, 0), linked(lab, 0), linked(lab, 1)
    lab.connect(receiver, local)
    lab.connect(receiver, remote)
    return receiver, local, remote


@expected_or_not
@pytest.mark.parametrize("directed", [False, True], ids=["wildcard", "directed"])
def test_both_paths_complete_on_one_cq(lab, directed, expected):
    receiver, local, remote = local_and_remote_senders(lab)
    for size in (protocol.typical_size for protocol in PROTOCOLS):
        for sender in (local, remote):
            message, inbox = sender.buffer(size, fill="random"), receiver.buffer(size)
            received = receiver.recv(inbox, source=sender if directed else None, tag=TAG) if expected else None
            sent = sender.send(receiver, message, tag=TAG)
            let_arrive(lab, sender, receiver)
            completion, _ = lab.wait(
                received or receiver.recv(inbox, source=sender if directed else None, tag=TAG), sent
            )
            assert (completion.length, completion.tag) == (size, TAG)
            assert inbox == message
    assert {each.request(TAG) for each in PROTOCOLS[: 3 + lab.card().rdma_read]} == {
        name for name in remote.packets if "RTM" in name
    }
    assert [name for name in local.packets if "RTM" in name] == []


@pytest.mark.srdlab_needs("rdma-read")
@expected_or_not
@pytest.mark.parametrize("registered", [False, True], ids=["unregistered", "registered"])
def test_buffer_that_is_handed_over_is_read_into(lab, registered, expected):
    """shm has used the buffer first, so lnx may pass on shm's descriptor."""
    receiver, local, remote = local_and_remote_senders(lab)
    inbox = receiver.buffer(LONG_READ.typical_size, register=registered)
    for sender in (local, remote):
        message = sender.buffer(len(inbox), fill="random")
        transfer(lab, sender, receiver, message, inbox, TAG, expected=expected)
        assert inbox == message
    assert receiver.counters["rdma_read_bytes"] == len(inbox)
    for other in (local, remote):
        transfer(lab, receiver, other, inbox, copy := other.buffer(len(inbox)), TAG)
        assert copy == inbox


def test_directed_receive_passes_over_the_other_path(lab):
    receiver, local, remote = local_and_remote_senders(lab)
    for wanted, other in ((local, remote), (remote, local)):
        messages = {sender: sender.buffer(8, fill="random") for sender in (other, wanted)}
        for sender, message in messages.items():
            lab.wait(sender.send(receiver, message, tag=TAG))
            let_arrive(lab, sender, receiver)
        for sender in (wanted, other):
            lab.wait(receiver.recv(inbox := receiver.buffer(8), source=sender, tag=TAG))
            assert inbox == messages[sender]
    assert (remote.packets[EAGER.request(TAG)], local.packets[EAGER.request(TAG)]) == (4, 0)


def test_sender_that_is_inserted_after_its_message_arrived(lab):
    receiver, sender = linked(lab, 0), linked(lab, 1)
    sender.insert(receiver)
    message, inbox = sender.buffer(LONG_CTS.typical_size, fill="random"), receiver.buffer(LONG_CTS.typical_size)
    sent = sender.send(receiver, message, tag=TAG)
    let_arrive(lab, sender, receiver)
    receiver.insert(linked(lab, 0))  # an insertion makes shm search lnx's unexpected messages
    receiver.insert(sender)
    lab.wait(receiver.recv(inbox, source=sender, tag=TAG), sent)
    assert inbox == message
    assert lab.packets[LONG_CTS.request(TAG)] == 1
