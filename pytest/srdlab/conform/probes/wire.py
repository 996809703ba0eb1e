"""Order and packet counts. The loopback has one path where the network has many, so it may well reorder less."""

from srdlab.conform.probe import Topic
from srdlab.conform.rig import Loop, counted, need, queue_depth, succeed
from srdlab.verbs import Buffer, Card

topic = Topic("Order and packets")

BURSTS = 16
RDMA_SIZE = 64 * 2**10
SENDS = 8


def _share_overtaken(bursts: list[list[int]]) -> str:
    """In coarse steps, since no two runs would agree on a number."""
    late = sum(number < max(burst[: place + 1]) for burst in bursts for place, number in enumerate(burst))
    share = late / sum(map(len, bursts))
    if not share:
        return "none"
    return "under 1%" if share < 0.01 else "under 10%" if share < 0.1 else "10% or more"


@topic.probe("sends that are overtaken")
def reordering(card: Card) -> str:
    loop, depth = Loop(card), queue_depth(card)
    arrivals, completions = [], []
    for _ in range(BURSTS):
        loop.post_receives(depth)
        with loop.sender.batch():
            for number in range(depth):
                loop.sender.send(loop.peer, loop.message.local, immediate=number, id=number)
        completions.append([completion.id for completion in succeed(loop.sender, depth)])
        arrivals.append([arrival.immediate or 0 for arrival in succeed(loop.receiver, depth)])
    return f"arriving: {_share_overtaken(arrivals)}; completing: {_share_overtaken(completions)}"


@topic.probe(f"tx_pkts for {SENDS} sends")
def packets_for_sends(card: Card) -> int:
    """The card is both ends, so acknowledgements would show."""
    loop = Loop(card)

    def send_all() -> None:
        for _ in range(SENDS):
            loop.deliver()
            succeed(loop.receiver)

    return counted(card, "tx_pkts", send_all)


def _packets_for_rdma(card: Card, write: bool) -> int:
    need(card.can_write if write else card.can_read, "RDMA write" if write else "RDMA read")
    need(card.efa.max_rdma_size >= RDMA_SIZE, f"RDMA of {RDMA_SIZE} bytes")
    loop, local, remote = Loop(card), Buffer(card, RDMA_SIZE), Buffer(card, RDMA_SIZE)

    def transfer() -> None:
        (loop.sender.write if write else loop.sender.read)(loop.peer, local.local, remote.remote)
        succeed(loop.sender)

    return counted(card, "tx_pkts", transfer)


@topic.probe("tx_pkts for a read of 64 KiB")
def packets_for_read(card: Card) -> int:
    return _packets_for_rdma(card, write=False)


@topic.probe("tx_pkts for a write of 64 KiB")
def packets_for_write(card: Card) -> int:
    return _packets_for_rdma(card, write=True)
