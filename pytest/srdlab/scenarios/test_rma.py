"""Reads and writes: by the card, and emulated with packets."""

import pytest

from srdlab.libfabric.terms import Flag
from srdlab.scenarios.protocols import LONG_CTS, LONG_READ, K, M, either_completion
from srdlab.scenarios.steps import check_delivery, guarded

EMULATED = {"USE_DEVICE_RDMA": 0}
NO_CACHE = {"MR_CACHE_ENABLE": 0}  # a cache may keep a closed MR's key alive
RTW_HEADERS = 8 + 24 + 4  # its own, one remote iov, and the connid
READRSP_HEADER = 24
MIN_READ_WRITE = 64 * K
native_or_emulated = pytest.mark.parametrize(
    "tunables",
    [
        pytest.param({}, id="native", marks=pytest.mark.srdlab_needs("rdma-write")),
        pytest.param(EMULATED, id="emulated"),
    ],
)


def write(lab, initiator, target, size, flags, protocol=LONG_CTS):
    """Returns the packets that it took."""
    source, (remote, beyond) = protocol.message(initiator, size), guarded(target, size)
    remote.register()
    lab.reset_counts()
    (written,) = lab.wait(initiator.write(target, source, remote, flags=flags))
    assert Flag.RMA | Flag.WRITE in written.flags
    if Flag.DELIVERY_COMPLETE in flags:
        assert remote == source
    lab.until(lambda: remote == source, "the data")
    assert beyond.untouched
    assert target.notices == []
    return lab.packets


def read(lab, initiator, target, size):
    remote, (copy, beyond) = target.buffer(size, fill="random").register(), guarded(initiator, size)
    lab.reset_counts()
    (done,) = lab.wait(initiator.read(target, copy, remote))
    assert Flag.RMA | Flag.READ in done.flags
    assert copy == remote
    assert beyond.untouched
    return lab.packets


@pytest.mark.srdlab_needs("rdma-read")
def test_native_read(lab):
    initiator, target = lab.endpoints(2)
    with target.paused():
        for size in (1, lab.card().mtu + 1, 3 * M):
            assert read(lab, initiator, target, size) == {}
            assert (initiator.counters["rdma_read_wrs"], initiator.counters["rdma_read_bytes"]) == (1, size)


@either_completion
@pytest.mark.srdlab_needs("rdma-write")
def test_native_write(lab, flags):
    initiator, target = lab.endpoints(2)
    with target.paused():
        for size in (1, lab.card().mtu + 1, 3 * M):
            assert write(lab, initiator, target, size, flags) == {}
            assert (initiator.counters["rdma_write_wrs"], initiator.counters["rdma_write_bytes"]) == (1, size)


def test_emulated_read_is_short_or_long(lab):
    initiator, target = lab.endpoints(2, tunables=EMULATED)
    one_packet = lab.card().mtu - READRSP_HEADER
    for size in (1, one_packet - 1):
        assert read(lab, initiator, target, size) == {"SHORT_RTR": 1, "READRSP": 1}
    assert read(lab, initiator, target, one_packet + 1) == {"LONGCTS_RTR": 1, "READRSP": 1, "CTSDATA": 1}
    assert set(read(lab, initiator, target, 2 * M)) == {"LONGCTS_RTR", "READRSP", "CTS", "CTSDATA"}
    assert initiator.counters["rdma_read_wrs"] == 0


@either_completion
def test_emulated_write_is_eager_or_long(lab, flags):
    initiator, target = lab.endpoints(2, tunables=EMULATED)
    prefix, receipt = ("DC_", {"RECEIPT": 1}) if flags else ("", {})
    max_eager = lab.card().mtu - RTW_HEADERS - 8 * bool(flags)
    for size in (1, max_eager):
        assert write(lab, initiator, target, size, flags) == {f"{prefix}EAGER_RTW": 1, **receipt}
    long_cts = {f"{prefix}LONGCTS_RTW", "CTS", "CTSDATA", *receipt}
    assert set(write(lab, initiator, target, max_eager + 1, flags)) == long_cts
    assert set(write(lab, initiator, target, 2 * M, flags)) == ({"LONGREAD_RTW", "EOR"} if lab.one_node else long_cts)
    assert initiator.counters["rdma_write_wrs"] == 0


@either_completion
@pytest.mark.usefixtures("card_that_only_reads")
def test_emulated_write_is_read_by_its_target(lab, flags):
    initiator, target = lab.endpoints(2)
    assert "CTSDATA" in write(lab, initiator, target, MIN_READ_WRITE - 1, flags)
    for size in (MIN_READ_WRITE, 3 * M):
        assert write(lab, initiator, target, size, flags, LONG_READ) == {"LONGREAD_RTW": 1, "EOR": 1}
        assert target.counters["local_copies"] == 1 if lab.one_node else target.counters["rdma_read_bytes"] == size


@native_or_emulated
def test_write_with_data_notifies_the_target(lab, tunables):
    initiator, target = lab.endpoints(2, tunables=tunables)
    for number, size in enumerate((8, 300 * K)):
        source, remote = initiator.buffer(size, fill="random"), target.buffer(size).register()
        lab.wait(initiator.write(target, source, remote, data=0xABCD0000 + number))
        lab.until(lambda: target.notices, "the target's completion")
        notice = target.notices.pop()
        assert remote == source
        assert Flag.RMA | Flag.REMOTE_WRITE in notice.flags
        assert notice.data == 0xABCD0000 + number
    assert initiator.counters["rdma_write_wrs"] == (0 if tunables else 2)


def test_notice_of_a_write_has_no_context(lab, upstream):
    initiator, target = lab.endpoints(2, tunables=EMULATED)
    lab.wait(initiator.write(target, initiator.buffer(8), target.buffer(8).register(), data=1))
    lab.until(lambda: target.notices, "the target's completion")
    assert lab.packets == {"EAGER_RTW": 1}
    upstream.has_bug("stale-context", target)
    assert not target.notices[0].has_context


@native_or_emulated
def test_several_pieces_on_both_sides(lab, tunables):
    """The target's side is in one piece for a provider that offers no more."""
    initiator, target = lab.endpoints(2, tunables=tunables)
    for size in (300, 300 * K):
        source, copy = initiator.buffer(size, fill="random"), initiator.buffer(size)
        lengths = (size // 3, size - size // 3) if initiator.granted.rma_iov_limit > 1 else (size,)
        remotes = [target.buffer(length).register() for length in lengths]
        lab.wait(initiator.write(target, [source[:7], source[7:]], remotes, flags=Flag.DELIVERY_COMPLETE))
        assert b"".join(map(bytes, remotes)) == bytes(source)
        lab.wait(initiator.read(target, [copy[:-9], copy[-9:]], remotes))
        assert copy == source
    assert bool(lab.packets) == bool(tunables)


@pytest.mark.srdlab(allow="bad-key")
@pytest.mark.srdlab_needs("rdma-write")
@pytest.mark.parametrize("operation", ["read", "write"])
def test_card_refuses_a_stale_key(lab, operation):
    initiator, target = lab.endpoints(2, tunables=NO_CACHE)
    local, remote = initiator.buffer(64, fill="random"), target.buffer(64).register()
    content = bytes(local)
    remote.deregister()
    (refused,) = lab.wait(getattr(initiator, operation)(target, local, remote), check=False)
    assert (refused.error, refused.provider_errno) == ("EINVAL", 7)
    assert remote.untouched
    assert local == content
    assert initiator.counters[f"rdma_{operation}_wr_err"] == 1
    check_delivery(lab, initiator, target)


def test_target_refuses_an_emulated_write_with_a_stale_key(lab, upstream):
    initiator, target = lab.endpoints(2, tunables=EMULATED | NO_CACHE)
    upstream.lacks("key-check", target)
    remote = target.buffer(64).register()
    remote.deregister()
    lab.wait(initiator.write(target, initiator.buffer(64, fill="random"), remote))
    lab.until(target.take_eq_errors, "an error on the target's EQ")
    assert remote.untouched
    assert lab.packets == {"EAGER_RTW": 1}
    check_delivery(lab, initiator, target)
