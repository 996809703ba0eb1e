"""The card's checks on RDMA. The target has its own PD, so that the initiator's AH cannot serve as the reverse AH."""

from srdlab.conform.probe import Topic
from srdlab.conform.resources import (
    MESSAGE_SIZE,
    Loopback,
    aliased_memory,
    expect_success,
    queue_pair,
    require,
    second_pd,
    wait_for_status,
)
from srdlab.verbs import DEFAULT_QKEY, LOCAL_WRITE, REMOTE_READ, AddressHandle, Buffer, Card, MemoryRegion, Peer, Sge

topic = Topic("RDMA")


class Reader(Loopback):
    def __init__(self, card: Card, reverse_ah: bool = True) -> None:
        require(card.can_read, "RDMA read")
        self.target = second_pd(card)
        super().__init__(card, receiver=queue_pair(self.target))
        self.local, self.remote = self.message.local, self.inbox.remote._replace(length=MESSAGE_SIZE)
        if reverse_ah:
            AddressHandle(self.target, card.gid)
            # A valid read first, so that a later error can only come from what the probe changes.
            self.sender.read(self.peer, self.local, self.remote)
            expect_success(self.sender)

    def read(self, peer: Peer | None = None, local: Sge | None = None, remote: Sge | None = None) -> str:
        self.sender.read(peer or self.peer, local or self.local, remote or self.remote)
        return wait_for_status(self.sender)


@topic.probe("read with a wrong Q_Key")
def read_wrong_qkey(card: Card) -> str:
    reader = Reader(card)
    return reader.read(peer=reader.peer._replace(qkey=DEFAULT_QKEY + 1))


@topic.probe("read of an MR outside the target QP's PD")
def read_from_other_pd(card: Card) -> str:
    return Reader(card).read(remote=Buffer(card, MESSAGE_SIZE).remote)


@topic.probe("read with the reverse AH in another PD")
def read_without_reverse_ah(card: Card) -> str:
    return Reader(card, reverse_ah=False).read()


def _stale(card: Card) -> Buffer:
    buffer = Buffer(card, MESSAGE_SIZE)
    buffer.deregister()
    return buffer


@topic.probe("empty read with a stale lkey")
def empty_read_stale_lkey(card: Card) -> str:
    return Reader(card).read(local=_stale(card).part(0, 0))


@topic.probe("empty read with a stale rkey")
def empty_read_stale_rkey(card: Card) -> str:
    reader = Reader(card)
    return reader.read(local=reader.message.part(0, 0), remote=_stale(reader.target).remote)


@topic.probe("read above max_rdma_size", disruptive=True)
def read_too_long(card: Card) -> str:
    reader, length = Reader(card), card.efa.max_rdma_size + 1
    require(length < 2**32, "a max_rdma_size that a request can exceed")
    require(length <= card.attributes.max_mr_size, "an MR above max_rdma_size")
    local = MemoryRegion(card, aliased_memory(length), length, LOCAL_WRITE)
    remote = MemoryRegion(reader.target, aliased_memory(length), length, REMOTE_READ)
    return reader.read(local=local.local, remote=remote.remote)


@topic.probe("unsolicited write to a QP without the flag")
def unsolicited_mismatch(card: Card) -> str:
    require(card.can_write and card.can_write_unsolicited, "unsolicited write receive")
    loopback = Loopback(card, sender=queue_pair(card, unsolicited=True))
    loopback.post_receives()
    loopback.sender.write(loopback.peer, loopback.message.local, loopback.inbox.remote, immediate=1)
    return wait_for_status(loopback.sender)


@topic.probe("write with immediate that meets RNR")
def refused_write(card: Card) -> str:
    require(card.can_write, "RDMA write")
    require(card.can_limit_rnr, "the RNR retry capability")
    loopback = Loopback(card)
    loopback.sender.write(loopback.peer, loopback.message.local, loopback.inbox.remote, immediate=1)
    status = wait_for_status(loopback.sender)
    return f"{status}; {'data is' if any(bytes(loopback.inbox)) else 'nothing is'} written"
