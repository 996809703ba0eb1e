"""The limits and capabilities that the card states."""

from operator import attrgetter

from srdlab.conform import uverbs
from srdlab.conform.probe import Ask, Topic
from srdlab.conform.resources import port_folder
from srdlab.conform.uverbs import Capability
from srdlab.spec import profile
from srdlab.verbs import Card

topic = Topic("What the card reports")


def _link_gbps(card: Card) -> int:
    try:
        return uverbs.port_speed_mbps(card) // 1000
    except OSError:
        # An older driver gives only the nearest InfiniBand rate below the card's.
        return int(float((port_folder(card) / "rate").read_text().split()[0]))


def _context_field(field: str) -> Ask:
    return lambda card: int(getattr(uverbs.Context(card).response, field))


def _offers(capability: Capability) -> Ask:
    return lambda card: capability in uverbs.Context(card).capabilities()


SOURCES: dict[str, Ask] = {
    "device_id": attrgetter("attributes.vendor_part_id"),
    "link_gbps": _link_gbps,
    "comp_vectors": attrgetter("context.num_comp_vectors"),
    "sub_cqs": _context_field("sub_cqs"),
    "max_pd": attrgetter("attributes.max_pd"),
    "max_ah": attrgetter("attributes.max_ah"),
    "max_qp": attrgetter("attributes.max_qp"),
    "max_cq": attrgetter("attributes.max_cq"),
    "max_cqe": attrgetter("attributes.max_cqe"),
    "max_mr": attrgetter("attributes.max_mr"),
    "max_mr_size": attrgetter("attributes.max_mr_size"),
    "max_sq_wr": attrgetter("efa.max_sq_wr"),
    "max_rq_wr": attrgetter("efa.max_rq_wr"),
    "max_sq_sge": attrgetter("efa.max_sq_sge"),
    "max_rq_sge": attrgetter("efa.max_rq_sge"),
    "max_llq_size": _context_field("max_llq_size"),
    "max_tx_batch": _context_field("max_tx_batch"),
    "min_sq_wr": _context_field("min_sq_wr"),
    "inline_size": attrgetter("efa.inline_buf_size"),
    "inline_size_ex": _context_field("inline_size_ex"),
    "mtu": attrgetter("port.max_msg_sz"),
    "max_rdma_size": attrgetter("efa.max_rdma_size"),
    "rdma_read": attrgetter("can_read"),
    "rdma_write": attrgetter("can_write"),
    "unsolicited_write_recv": attrgetter("can_write_unsolicited"),
    "rnr_retry": attrgetter("can_limit_rnr"),
    "cq_notifications": _offers(Capability.CQ_NOTIFICATIONS),
    # Not ibv_query_qp_data_in_order(), which answers 0 on Graviton without asking the card.
    "in_order_128": _offers(Capability.IN_ORDER_128),
    "comp_counters": _offers(Capability.COMP_COUNTERS),
    "request_id_64": _offers(Capability.REQUEST_ID_64),
    "cq_external_memory": _offers(Capability.CQ_EXTERNAL_MEMORY),
}
for key, source in SOURCES.items():
    topic.add(profile.canonical_key(key), key, source)
