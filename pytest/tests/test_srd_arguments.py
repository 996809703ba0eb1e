"""The srd provider refuses a bad argument with its error, and changes nothing. Its statistics are the evidence."""

from collections import Counter
from contextlib import contextmanager

import pytest

import srd_in_worker
from srd_support import IN_WORKER, KINDS, Exchange, case, endpoints_on, growth, wait_until_idle
from srdlab.libfabric.terms import FabricError, Flag, Option
from srdlab.scenarios.steps import check_delivery, slices

pytestmark = pytest.mark.srdlab(provider="srd")

ENOAV, ENOCQ, EBADFLAGS = "267", "263", "260"  # libfabric's own numbers, for which the harness has no names


@contextmanager
def changing_nothing(lab, endpoint, peer):
    """The messages at the end show that no message id was used up, and no receive posted."""
    before, counters = endpoint.stats, endpoint.counters
    yield
    endpoint.collect()
    assert growth(endpoint, before) == {}
    assert endpoint.counters == counters
    assert set(endpoint.tallies.values()) == {(0, 0)}
    assert endpoint.notices == endpoint.take_eq_errors() == []
    check_delivery(lab, endpoint, peer)
    check_delivery(lab, peer, endpoint)
    wait_until_idle(lab, endpoint, peer)


def refused(error, call, *arguments, **keywords):
    __tracebackhide__ = True
    with pytest.raises(FabricError) as raised:
        call(*arguments, **keywords)
    assert raised.value.error == error


def test_bad_messages_and_rma(lab):
    endpoint, peer = lab.endpoints(2, counted=True)
    limits = endpoint.granted
    local, remote = endpoint.buffer("64K", fill="random"), peer.buffer("64K", register=True)
    too_many = slices(local[: limits.iov_limit + 1], 1)
    with changing_nothing(lab, endpoint, peer):
        refused("EINVAL", endpoint.send, peer, too_many)
        refused("EINVAL", endpoint.send, peer, too_many, tag=1)
        refused("EINVAL", endpoint.recv, too_many)
        refused("EINVAL", endpoint.recv, too_many[:2], flags=Flag.MULTI_RECV)
        refused("EMSGSIZE", endpoint.inject, peer, local[: limits.inject_size + 1])
        refused("EMSGSIZE", endpoint.inject, peer, local[: limits.inject_size + 1], tag=1)
        refused("EMSGSIZE", endpoint.write, peer, local, remote, flags=Flag.INJECT)
        refused(EBADFLAGS, endpoint.send, peer, local, flags=Flag.PEEK)
        refused(EBADFLAGS, endpoint.recv, local, flags=Flag.PEEK)
        refused(EBADFLAGS, endpoint.recv, local, tag=1, flags=Flag.MULTI_RECV)
        refused(EBADFLAGS, endpoint.recv, local, tag=1, flags=Flag.DISCARD)
        for call in (endpoint.read, endpoint.write):
            refused("EINVAL", call, peer, local[:8], remote[:9])
            refused("EINVAL", call, peer, local[:8], [])
            refused("EINVAL", call, peer, too_many, remote[: len(too_many)])
            refused("EINVAL", call, peer, local[: len(too_many)], slices(remote[: len(too_many)], 1))
    assert remote.untouched


def test_bad_atomics(lab):
    endpoint, peer = lab.endpoints(2, counted=True)
    local, remote = endpoint.buffer("64K", fill="random"), peer.buffer("64K", register=True)
    one, two, most = local[:8], local[:16], endpoint.get_option(Option.MAX_ATOMIC_SIZE) // 8 * 8

    def atomic(error, op, datatype="uint64", operand=one, target=remote[:8], **more):
        refused(error, endpoint.atomic, peer, op, datatype, operand, target, **more)

    with changing_nothing(lab, endpoint, peer):
        atomic("EOPNOTSUPP", "bor", "double")
        atomic("EOPNOTSUPP", "min", "float_complex")
        atomic("EOPNOTSUPP", "read")
        atomic("EOPNOTSUPP", "cswap", result=one)
        atomic("EOPNOTSUPP", "sum", result=one, compare=one)
        atomic("EINVAL", "sum", target=remote[:16])
        atomic("EINVAL", "sum", result=two)
        atomic("EINVAL", "cswap", result=one, compare=two)
        atomic("EINVAL", "sum", operand=local[:0], target=remote[:0])
        atomic("EINVAL", "sum", flags=Flag.REMOTE_CQ_DATA)
        atomic("EMSGSIZE", "sum", operand=local[: most + 8], target=remote[: most + 8])
        atomic(
            "EMSGSIZE", "cswap", operand=local[:most], target=remote[:most], result=local[:most], compare=local[:most]
        )
    assert remote.untouched


def test_bad_pointers_addresses_and_lengths(lab):
    endpoint, peer = lab.endpoints(2, counted=True, env=IN_WORKER)
    arguments = endpoint._handle, endpoint.address_of(peer), endpoint.buffer(8).iov, peer.buffer(8).register().rma_iov
    with changing_nothing(lab, endpoint, peer):
        errors = endpoint.worker.call(srd_in_worker.bad_transfers, *arguments)
        assert errors == dict.fromkeys(errors, "EINVAL") | {
            "send whose length overflows": "EMSGSIZE",
            "atomic of no type": "EOPNOTSUPP",
            "atomic of no operation": "EOPNOTSUPP",
            "atomic whose length overflows": "EMSGSIZE",
        }


@pytest.mark.parametrize("path", ["rdm", "direct"])
def test_bad_control_calls(lab, path):
    endpoint, peer = lab.endpoints(2, path=path, counted=True, env=IN_WORKER)
    arguments = endpoint.domain, endpoint._av, endpoint.buffer(8).iov
    options = {option: endpoint.get_option(option) for option in (Option.MIN_MULTI_RECV, Option.EFA_RNR_RETRY)}
    with changing_nothing(lab, endpoint, peer):
        errors = endpoint.worker.call(srd_in_worker.bad_controls, endpoint._handle, *arguments)
        assert errors == {name: "EBUSY" if name.startswith("close") else "EINVAL" for name in errors} | {
            "register with a wrong flag": EBADFLAGS,
            "remove with a flag": EBADFLAGS,
            "insert with a wrong flag": EBADFLAGS,
            "name into one byte": "ETOOSMALL",
            "get an unknown option": "ENOPROTOOPT",
            "get an option into one byte": "ETOOSMALL",
            "set an option of another level": "ENOPROTOOPT",
            "set the RNR retries once enabled": "EOPBADSTATE",
            "bind once enabled": "EOPBADSTATE",
        }
        assert endpoint.worker.call(srd_in_worker.calls_too_early, *arguments) == {
            "inject": "EOPBADSTATE",
            "receive": "EOPBADSTATE",
            "name": "EOPBADSTATE",
            "enable without an AV": ENOAV,
            "bind a domain": "EINVAL",
            "bind an AV": None,
            "bind a second AV": "EINVAL",
            "enable without a CQ": ENOCQ,
        }
    assert {option: endpoint.get_option(option) for option in options} == options


def test_limits_that_the_application_has_lowered(lab):
    endpoint, peer = lab.endpoints(2, counted=True, options={Option.MAX_MSG_SIZE: 100, Option.INJECT_MSG_SIZE: 10})
    with changing_nothing(lab, endpoint, peer):
        refused("EMSGSIZE", endpoint.send, peer, endpoint.buffer(101))
        refused("EMSGSIZE", endpoint.inject, peer, endpoint.buffer(11))
        refused("EINVAL", endpoint.set_option, Option.INJECT_MSG_SIZE, 1 << 20)
    assert endpoint.get_option(Option.INJECT_MSG_SIZE) == 10


@pytest.mark.parametrize("path", ["direct", "dgram"])
def test_bare_paths_refuse_what_the_card_cannot_do(lab, path):
    endpoint, peer = lab.endpoints(2, path=path, counted=True)
    limits = endpoint.granted
    local, remote = endpoint.buffer("64K", fill="random"), peer.buffer(8)
    with changing_nothing(lab, endpoint, peer):
        refused("EMSGSIZE", endpoint.send, peer, local[: limits.prefix_size + lab.card().mtu + 1])
        refused("EINVAL", endpoint.send, peer, endpoint.buffer(1000, register=False))
        refused("EINVAL", endpoint.recv, endpoint.buffer(1000, register=False))
        refused("EINVAL", endpoint.send, peer, slices(local[: 100 * (limits.iov_limit + 1)], 100))
        refused("EOPNOTSUPP", endpoint.send, peer, local[:100], tag=1)
        refused("EOPNOTSUPP", endpoint.recv, local[:100], tag=1)
        refused("EOPNOTSUPP", endpoint.atomic, peer, "sum", "uint64", local[:8], remote)
        refused(EBADFLAGS, endpoint.recv, local, flags=Flag.MULTI_RECV)
        if limits.prefix_size:
            refused("EINVAL", endpoint.send, peer, local[: limits.prefix_size - 1])


@pytest.mark.srdlab_needs("rdma-write", "unsolicited-write-recv")
@pytest.mark.parametrize("path", ["rdm", "direct"])
def test_key_is_not_cut_to_the_cards_32_bits(lab, path):
    endpoint, peer = lab.endpoints(2, path=path, caps=Flag.MSG | Flag.RMA)
    remote = peer.buffer(100, register=True)
    remote._allocation.key += 1 << 32
    try:
        written = endpoint.write(peer, endpoint.buffer(100, fill="random"), remote, flags=Flag.DELIVERY_COMPLETE)
        error = lab.wait(written, check=False)[0].error
    except FabricError as refusal:
        error = refusal.error
    assert error == ("EACCES" if path == "rdm" else "EINVAL")
    assert remote.untouched
    wait_until_idle(lab, endpoint)


def test_refusal_does_not_strand_what_fi_more_kept_back(lab):
    endpoint, peer = lab.endpoints(2)
    message = endpoint.buffer(100, fill="random")
    received = peer.recv(inbox := peer.buffer(100))
    with endpoint.paused():
        endpoint.send(peer, message, flags=Flag.MORE)
        assert endpoint.counters["send_wrs"] == 0
        refused(EBADFLAGS, endpoint.send, peer, message, flags=Flag.MORE | Flag.PEEK)
        lab.wait(received)
    assert inbox == message


@pytest.mark.srdlab_needs("model")
@pytest.mark.parametrize("device", ["p5en", *(pytest.param(each, marks=pytest.mark.slow) for each in ("p4d", "c5n"))])
def test_statistics_agree_with_the_card(lab, device):
    pair = endpoints_on(lab, device, tunables={"PEER_PROBE_INTERVAL": 0})
    wait_until_idle(lab, *pair)
    before = [each.stats for each in pair]
    for name in [name for name, kind in KINDS.items() if kind.device == device]:
        with case(name):
            Exchange(name, *pair).start().succeeds(lab)
    wait_until_idle(lab, *pair)
    for endpoint, earlier, other in zip(pair, before, reversed(pair), strict=True):
        assert Counter(growth(endpoint, earlier, "sent.")) == endpoint.packets
        assert Counter(growth(endpoint, earlier, "received.")) == other.packets
        assert endpoint.stats["rdma_reads"] == endpoint.counters["rdma_read_wrs"]
        assert endpoint.stats["rdma_writes"] == endpoint.counters["rdma_write_wrs"]
        assert endpoint.stats["peers"] == 1


def test_statistics_keep_within_the_room_that_they_are_given(lab):
    endpoint = lab.endpoint(env=IN_WORKER)
    count, written = endpoint.worker.call(srd_in_worker.query_stats_into, endpoint._handle, 3)
    assert count == len(endpoint.stats)
    assert written == [True] * 3 + [False] * 2
