"""Order and packet counts. The loopback has one path where the network has many, so it may well reorder less."""

from srdlab.conform.probe import Topic
from srdlab.conform.resources import Loopback, counter_delta, expect_success, queue_depth, require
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
    loopback, depth = Loopback(card), queue_depth(card)
    arrivals, completions = [], []
    for _ in range(BURSTS):
        loopback.post_receives(depth)
        with loopback.sender.batch():
            for number in range(depth):
                loopback.sender.send(loopback.peer, loopback.message.local, immediate=number, id=number)
        completions.append([completion.id for completion in expect_success(loopback.sender, depth)])
        arrivals.append([arrival.immediate or 0 for arrival in expect_success(loopback.receiver, depth)])
    return f"arriving: {_share_overtaken(arrivals)}; completing: {_share_overtaken(completions)}"


@topic.probe(f"tx_pkts for {SENDS} sends")
def packets_for_sends(card: Card) -> int:
    """The card is both ends, so a result above SENDS means that tx_pkts counts acknowledgements too."""
    loopback = Loopback(card)

    def send_all() -> None:
        for _ in range(SENDS):
            loopback.deliver()
            expect_success(loopback.receiver)

    return counter_delta(card, "tx_pkts", send_all)


def _packets_for_rdma(card: Card, write: bool) -> int:
    require(card.can_write if write else card.can_read, "RDMA write" if write else "RDMA read")
    require(card.efa.max_rdma_size >= RDMA_SIZE, f"RDMA of {RDMA_SIZE} bytes")
    loopback, local, remote = Loopback(card), Buffer(card, RDMA_SIZE), Buffer(card, RDMA_SIZE)

    def transfer() -> None:
        (loopback.sender.write if write else loopback.sender.read)(loopback.peer, local.local, remote.remote)
        expect_success(loopback.sender)

    return counter_delta(card, "tx_pkts", transfer)


@topic.probe("tx_pkts for a read of 64 KiB")
def packets_for_read(card: Card) -> int:
    return _packets_for_rdma(card, write=False)


@topic.probe("tx_pkts for a write of 64 KiB")
def packets_for_write(card: Card) -> int:
    return _packets_for_rdma(card, write=True)
