/* Sending a message: the choice of its protocol, and what the protocols for messages and writes share. */
#include "rdm/protocols.h"

#define SEGMENT_ALIGNMENT 8

void srd_req_header(struct srd_header *header, struct srd_rdm_op *op, enum srd_pkt_type plain,
		    enum srd_pkt_type delivery_complete)
{
	const struct srd_op *base = &op->base;
	const bool is_tagged = base->flags & FI_TAGGED;
	const bool is_answered = base->flags & FI_DELIVERY_COMPLETE ||
				 (plain != EAGER_MSGRTM && plain != MEDIUM_MSGRTM && plain != EAGER_RTW);

	*header = (struct srd_header){
		.type = (base->flags & FI_DELIVERY_COMPLETE ? delivery_complete : plain) + is_tagged,
		.flags = (base->flags & FI_SEND ? SRD_IS_MESSAGE : 0) | (is_tagged ? SRD_IS_TAGGED : 0) |
			 (base->flags & FI_REMOTE_CQ_DATA ? SRD_HAS_CQ_DATA : 0),
		.msg_id = op->msg_id,
		.send_id = is_answered ? srd_rdm_op_id(op) : 0,
		.tag = base->tag,
		.size = base->size,
		.cq_data = base->data,
		.target_count = op->rma_iov_count,
		.targets = op->rma_iov,
	};
	srd_header_set_source(op->peer, header);
}

size_t srd_segment_size(const struct srd_rdm_op *op, const struct srd_header *header, uint64_t wanted)
{
	const size_t room = op->peer->rdm->mtu - srd_header_size(header);

	return wanted <= room ? wanted : align_down(room, SEGMENT_ALIGNMENT);
}

bool srd_rdm_post_segments(struct srd_rdm_op *op, struct srd_header *header, uint64_t end)
{
	while (op->position < end && !op->prov_errno) {
		header->offset = op->position;
		if (!srd_rdm_post_data(op, header, srd_segment_size(op, header, end - op->position)))
			return false;
	}
	return true;
}

bool srd_send_by_packets(struct srd_rdm_op *op)
{
	if (op->base.flags & FI_DELIVERY_COMPLETE)
		op->awaits |= SRD_AWAITS_RECEIPT;
	/* If an eager packet must wait, this step runs again: by then the header may be shorter. */
	if (srd_eager_fits(op))
		return srd_eager_send(op);
	if (op->base.flags & FI_SEND && op->base.size <= srd_tunables.inter_max_medium_message_size)
		op->step = srd_medium_send;
	else
		op->step = srd_long_cts_send;
	return op->step(op);
}

/* A copy from an accelerator costs so much that RDMA read pays from the second packet on. */
static size_t min_read_size(const struct srd_rdm_op *op)
{
	if (op->base.size > op->peer->rdm->mtu && srd_buffer_is_hmem(&op->base.buffer))
		return 0;
	return srd_tunables.inter_min_read_message_size;
}

/* Sends start in the order of their posting, so that is the order of their msg_id. */
static void take_msg_id(struct srd_rdm_op *op)
{
	op->msg_id = op->peer->next_msg_id++;
	op->has_msg_id = true;
}

static bool choose_protocol(struct srd_rdm_op *op)
{
	struct srd_peer *peer = op->peer;
	const size_t min_size = min_read_size(op);
	const bool may_be_read = op->base.size >= min_size && peer->rdm->features & SRD_FEATURE_RDMA_READ;

	if (unlikely(peer->order_error)) {
		srd_rdm_op_fail(op, peer->order_error);
		return true;
	}
	if (srd_one_copy_replaces_rdma(op)) {
		const bool is_medium = op->base.size <= srd_tunables.inter_max_medium_message_size;

		take_msg_id(op);
		op->step = !is_medium && srd_one_copy_suits(op, 0) ? srd_one_copy_send : srd_send_by_packets;
		return op->step(op);
	}
	if ((may_be_read || srd_zero_copy_is_likely(peer->rdm)) && !srd_handshake_require(peer))
		return false;
	if (peer->features & SRD_FEATURE_USER_RECV_QP) {
		op->step = srd_zero_copy_send;
	} else {
		take_msg_id(op);
		op->step = may_be_read && srd_long_read_suits(op, min_size) ? srd_long_read_send : srd_send_by_packets;
	}
	return op->step(op);
}

/* Whether the message can be copied now into one eager packet, which needs no RECEIPT and is not held for pacing. */
static bool is_short(const struct srd_peer *peer, const struct srd_request *request)
{
	const struct srd_mr *mr = request->local.count == 1 ? srd_iov_list_mr(&request->local, 0) : NULL;

	return request->local.count == 1 && request->length < peer->rdm->short_send_limit &&
	       !(request->flags & FI_DELIVERY_COMPLETE) && !(mr && request->length && (mr->closed || mr->hmem)) &&
	       srd_backlog_is_clear(peer) && !peer->pacing.window && srd_handshake_received(peer) &&
	       !peer->order_error && !(peer->features & SRD_FEATURE_USER_RECV_QP);
}

size_t srd_short_send_limit(size_t mtu)
{
	const size_t room = mtu - MIN(mtu, SRD_MAX_REQUEST_HEADER_SIZE);

	return MIN(MIN(room, srd_tunables.max_memcpy_size) + (room > 0), srd_tunables.inter_min_read_message_size);
}

/* The header is srd_eager_send()'s. It is made here, where the compiler knows which of its fields are not needed. */
static bool send_short(struct srd_peer *peer, const struct srd_request *request)
{
	const bool is_tagged = request->flags & FI_TAGGED;
	struct srd_op *send = srd_short_send_alloc(peer->rdm);
	struct srd_header header = { .type = is_tagged ? EAGER_TAGRTM : EAGER_MSGRTM,
				     .flags = SRD_IS_MESSAGE | (is_tagged ? SRD_IS_TAGGED : 0) |
					      (request->flags & FI_REMOTE_CQ_DATA ? SRD_HAS_CQ_DATA : 0),
				     .msg_id = peer->next_msg_id,
				     .tag = request->tag,
				     .cq_data = request->data,
				     .payload = request->local.iov->iov_base,
				     .payload_size = request->length };

	if (!send)
		return false;
	send->context = request->context;
	send->flags = request->flags;
	send->size = request->length;
	send->tag = request->tag;
	send->data = request->data;
	srd_buffer_init(&send->buffer);
	srd_buffer_add(&send->buffer, request->local.iov->iov_base, request->length,
		       srd_iov_list_mr(&request->local, 0));
	srd_header_set_source(peer, &header);
	if (likely(srd_rdm_post_short_send(peer, send, &header)))
		return true;
	srd_buffer_release(&send->buffer);
	srd_short_send_free(peer->rdm, send);
	return false;
}

static HOT NOINLINE int send_by_any_protocol(struct srd_peer *peer, const struct srd_request *request)
{
	struct srd_rdm_op *op = srd_rdm_op_for_request(peer, request);

	if (!op)
		return -FI_ENOMEM;
	srd_rdm_op_schedule(op, choose_protocol);
	srd_rdm_op_put(op);
	return 0;
}

int srd_message_send(struct srd_peer *peer, const struct srd_request *request)
{
	if (likely(is_short(peer, request) && send_short(peer, request)))
		return 0;
	return send_by_any_protocol(peer, SRD_COPY_OF(request));
}
