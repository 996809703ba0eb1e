"""Accelerator memory on both sides: by P2P, and through the host without it."""

import struct

import pytest

from srdlab.libfabric.terms import FabricError, Flag, Option
from srdlab.scenarios.protocols import LONG_READ, K, M, expected_or_not
from srdlab.scenarios.steps import transfer

pytestmark = pytest.mark.srdlab_needs("accelerator")
P2P_REQUIRED, P2P_DISABLED = 1, 3
with_p2p_or_not = pytest.mark.parametrize("p2p", [True, False], ids=["p2p", "no-p2p"])


def endpoints(lab, p2p, **wishes):
    """Also returns the fault that takes P2P away, if `p2p` is false."""
    fault = None if p2p else lab.fault("no-p2p")
    return *lab.endpoints(2, accelerator=True, **wishes), fault


@expected_or_not
@with_p2p_or_not
def test_messages_of_each_size(lab, p2p, expected):
    sender, receiver, fault = endpoints(lab, p2p)
    for size in (1, 5 * K, 40 * K, 2 * M):
        message, inbox = sender.buffer(size, fill="random", memory="cuda"), receiver.buffer(size, memory="cuda")
        transfer(lab, sender, receiver, message, inbox, expected=expected)
        assert inbox == message
    assert (receiver.counters["rdma_read_bytes"] > M) == (p2p and lab.card(0).rdma_read)
    assert p2p or fault.fired


@with_p2p_or_not
def test_emulated_rma_and_atomics(lab, p2p):
    initiator, target, fault = endpoints(lab, p2p, tunables={"USE_DEVICE_RDMA": 0})
    for size in (8, 300 * K):
        source = initiator.buffer(size, fill="random", memory="cuda")
        remote, copy = target.buffer(size, memory="cuda"), initiator.buffer(size, memory="cuda")
        lab.wait(initiator.write(target, source, remote, flags=Flag.DELIVERY_COMPLETE))
        lab.wait(initiator.read(target, copy, remote))
        assert copy == remote == source

    total, operand = (
        target.buffer(struct.pack("Q", 40), memory="cuda"),
        initiator.buffer(struct.pack("Q", 2), memory="cuda"),
    )
    lab.wait(initiator.atomic(target, "sum", "uint64", operand, total, before := initiator.buffer(8, memory="cuda")))
    assert (before.numbers("Q"), total.numbers("Q")) == ([40], [42])
    assert {"DC_LONGCTS_RTW", "LONGCTS_RTR", "FETCH_RTA"} <= set(lab.packets)
    assert p2p or fault.fired


@pytest.mark.srdlab_needs("rdma-read", "rdma-write", "unsolicited-write-recv")
@pytest.mark.parametrize("path", ["rdm", "direct"])
def test_card_moves_it_by_p2p(lab, path):
    initiator, target, _ = endpoints(lab, True, path=path, caps=Flag.MSG | Flag.RMA)
    source, remote = initiator.buffer(M, fill="random", memory="cuda"), target.buffer(M, memory="cuda")
    lab.wait(initiator.write(target, source, remote, flags=Flag.DELIVERY_COMPLETE))
    assert remote == source
    assert initiator.counters["rdma_write_bytes"] == M
    transfer(lab, initiator, target, source[8:16], remote[:8])
    assert remote[:8] == source[8:16]


@pytest.mark.srdlab(allow="unfired-fault")
@pytest.mark.srdlab_needs("rdma-read")
def test_dmabuf_serves_where_a_pointer_cannot_be_registered(lab, upstream):
    """And the other way round. A provider meets only the refusal of the way that it tries first."""
    sender, receiver, _ = endpoints(lab, True)
    upstream.lacks("dmabuf-fallback", receiver)
    refusals = 0
    for verb in ("reg_mr", "reg_dmabuf_mr"):
        fault = lab.fault("fail", verb=verb, errno="EFAULT", node=receiver, size=2 * M)
        inbox = receiver.buffer(2 * M, memory="cuda")
        refusals += fault.fired
        fault.remove()
        transfer(lab, sender, receiver, message := LONG_READ.message(sender, 2 * M), inbox)
        assert inbox == message
    assert (refusals, receiver.counters["rdma_read_bytes"]) == (1, 4 * M)


@pytest.mark.srdlab(allow="no-traffic")
def test_p2p_can_be_required(lab, upstream):
    if not lab.card(0).rdma_read:
        upstream.lacks("p2p-without-read", lab.endpoint(0, accelerator=True))
    with lab.fault("no-p2p", node=1):
        assert (
            lab.endpoint(0, accelerator=True, options={Option.HMEM_P2P: P2P_REQUIRED}).get_option(Option.HMEM_P2P)
            == P2P_REQUIRED
        )
        with pytest.raises(FabricError, match="EOPNOTSUPP"):
            lab.endpoint(1, accelerator=True, options={Option.HMEM_P2P: P2P_REQUIRED})


def test_p2p_can_be_forbidden(lab):
    sender, receiver, _ = endpoints(lab, True, options={Option.HMEM_P2P: P2P_DISABLED})
    message, inbox = sender.buffer(2 * M, fill="random", memory="cuda"), receiver.buffer(2 * M, memory="cuda")
    transfer(lab, sender, receiver, message, inbox)
    assert inbox == message
    assert (lab.packets["LONGCTS_MSGRTM"], receiver.counters["rdma_read_wrs"]) == (1, 0)
