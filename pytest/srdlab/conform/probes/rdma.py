"""What RDMA checks. Initiator and target are in different PDs, so that the one's AH cannot serve the other."""

from srdlab.conform.probe import Topic
from srdlab.conform.rig import MESSAGE_SIZE, Loop, ending, need, queue_pair, second_pd, succeed, vast_memory
from srdlab.verbs import DEFAULT_QKEY, LOCAL_WRITE, REMOTE_READ, AddressHandle, Buffer, Card, Peer, Region, Span

topic = Topic("RDMA")


class Reader(Loop):
    def __init__(self, card: Card, way_back: bool = True) -> None:
        need(card.can_read, "RDMA read")
        self.target = second_pd(card)
        super().__init__(card, receiver=queue_pair(self.target))
        self.local, self.remote = self.message.local, self.inbox.remote._replace(length=MESSAGE_SIZE)
        if way_back:
            AddressHandle(self.target, card.gid)
            # So that a refusal is known to come from the one thing that a probe then gets wrong.
            self.sender.read(self.peer, self.local, self.remote)
            succeed(self.sender)

    def read(self, peer: Peer | None = None, local: Span | None = None, remote: Span | None = None) -> str:
        self.sender.read(peer or self.peer, local or self.local, remote or self.remote)
        return ending(self.sender)


@topic.probe("read with a wrong Q_Key")
def read_wrong_qkey(card: Card) -> str:
    reader = Reader(card)
    return reader.read(peer=reader.peer._replace(qkey=DEFAULT_QKEY + 1))


@topic.probe("read of an MR outside the target QP's PD")
def read_from_other_pd(card: Card) -> str:
    return Reader(card).read(remote=Buffer(card, MESSAGE_SIZE).remote)


@topic.probe("read with the reverse AH in another PD")
def read_without_reverse_ah(card: Card) -> str:
    return Reader(card, way_back=False).read()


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
    need(length < 2**32, "a max_rdma_size that a request can exceed")
    need(length <= card.attributes.max_mr_size, "an MR above max_rdma_size")
    local = Region(card, vast_memory(length), length, LOCAL_WRITE)
    remote = Region(reader.target, vast_memory(length), length, REMOTE_READ)
    return reader.read(local=local.local, remote=remote.remote)


@topic.probe("unsolicited write to a QP without the flag")
def unsolicited_mismatch(card: Card) -> str:
    need(card.can_write and card.can_write_unsolicited, "unsolicited write receive")
    loop = Loop(card, sender=queue_pair(card, unsolicited=True))
    loop.post_receives()
    loop.sender.write(loop.peer, loop.message.local, loop.inbox.remote, immediate=1)
    return ending(loop.sender)


@topic.probe("write with immediate that meets RNR")
def refused_write(card: Card) -> str:
    need(card.can_write, "RDMA write")
    need(card.can_limit_rnr, "the RNR retry capability")
    loop = Loop(card)
    loop.sender.write(loop.peer, loop.message.local, loop.inbox.remote, immediate=1)
    status = ending(loop.sender)
    return f"{status}; {'data is' if any(bytes(loop.inbox)) else 'nothing is'} written"
