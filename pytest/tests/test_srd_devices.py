"""srd under what real cards do: an old driver, a full table of address handles (AHs), and errors that need advice."""

import pytest

from srd_support import Cause, K, M
from srdlab.libfabric.terms import FabricError
from support import build

pytestmark = [pytest.mark.srdlab(provider="srd"), pytest.mark.srdlab_needs("model")]
SMALL = {"RX_SIZE": 64, "TX_SIZE": 64}


@pytest.fixture(scope="module")
def old_driver(tmp_path_factory):
    return build("old_driver", tmp_path_factory.mktemp("driver"), "-shared", "-fPIC")


def server_and_clients(lab, count, max_ah, **env):
    """The server's card has room for that many AHs, and the server inserts nobody."""
    lab.configure(nodes=count + 1, set=[f"0:max_ah={max_ah}"], env=env)
    server, *clients = (lab.endpoint(node, tunables=SMALL) for node in range(count + 1))
    for client in clients:
        client.insert(server)
    return server, clients


def send_from_each(lab, server, clients, size):
    """All messages arrive together, and wait unexpected until they are received in the opposite order."""
    messages = [each.buffer(size, fill="random") for each in clients]
    with server.paused():
        sends = [each.send(server, messages[tag], tag=tag) for tag, each in enumerate(clients)]
    lab.until(lambda: server.stats["unexpected_messages"] == len(clients), "every message")
    for tag, message in reversed(list(enumerate(messages))):
        lab.wait(server.recv(inbox := server.buffer(size), tag=tag), sends[tag])
        assert inbox == message


@pytest.mark.parametrize("driver", ["new", "old"])
def test_clients_take_turns_with_the_last_ah(lab, old_driver, tmp_path, driver):
    refused = tmp_path / "refused"
    env = {"LD_PRELOAD": old_driver, "REFUSAL_FILE": refused} if driver == "old" else {}
    server, clients = server_and_clients(lab, 3, max_ah=1, **env)
    for size in (8, 2 * M, 100 * K, 8):
        send_from_each(lab, server, clients, size)
    assert (lab.packets["EOR"], server.stats["stale_packets"], server.take_eq_errors()) == (3, 0, [])
    assert refused.exists() == (driver == "old")


def test_av_leaves_an_ah_for_the_senders_that_it_lacks(lab):
    server, (client, known, late) = server_and_clients(lab, 3, max_ah=2)
    send_from_each(lab, server, [client, late], 8)
    server.insert(known)
    with pytest.raises(FabricError, match="fi_av_insert"):
        server.insert(late)
    for size in (100 * K, 2 * M):
        send_from_each(lab, server, [client, late], size)
    target, source = server.buffer(8, register=True), known.buffer(8, fill="random")
    lab.wait(known.write(server, source, target))
    assert (target == source, known.stats["rdma_writes"], server.take_eq_errors()) == (True, 1, [])
    server.remove(known)
    server.insert(late)


def test_inserted_address_takes_a_clients_ah_and_keeps_it(lab):
    server, (client, known, late) = server_and_clients(lab, 3, max_ah=1)
    with server.paused():
        lab.wait(client.send(server, client.buffer(8)))
        received = server.recv(server.buffer(8))
        server.peek(0)  # one round of progress, which leaves the HANDSHAKE's completion unread
        assert (server.stats["received.EAGER_MSGRTM"], server.stats["sent.HANDSHAKE"]) == (1, 0)
        server.insert(known)
    lab.wait(received)

    # Messages that need no answer still arrive, and the application is told why others wait.
    send_from_each(lab, server, [late], 8)
    assert [each.error for each in server.take_eq_errors()] == ["ENOSPC"]
    target, source = server.buffer(8, register=True), known.buffer(8, fill="random")
    lab.wait(known.write(server, source, target))
    assert (target == source, known.stats["rdma_writes"]) == (True, 1)

    server.remove(known)
    send_from_each(lab, server, [client, late], 100 * K)
    assert server.take_eq_errors() == []


def test_gid_that_the_card_refuses_is_explained(lab):
    endpoint = lab.endpoint(env={"FI_LOG_LEVEL": "warn"})
    with pytest.raises(FabricError, match="fi_av_insert"):
        endpoint.insert(b"\xfe\x80" + bytes(30))
    assert "refuses the GID fe80::: either no card has it, or that card is in another availability zone" in (
        endpoint.worker.output()
    )


@pytest.mark.parametrize("warm", [False, True])
def test_peer_that_never_answered_points_to_the_security_group(lab, warm):
    sender, receiver = lab.endpoints(2, warm=warm)
    with lab.fault("error", status="unresponsive", node=sender):
        (entry,) = lab.wait(sender.send(receiver, sender.buffer(8)), check=False)
    assert entry.provider_errno == Cause.UNRESPONSIVE
    assert ("security group allows all traffic to and from itself" in entry.text) == (not warm)
    assert entry.text.endswith(f":{receiver.qp}:{receiver.qkey}")
