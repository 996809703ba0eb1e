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

/* Whether the message can be posted now, as one eager packet that needs no RECEIPT. */
static bool is_simple(const struct srd_peer *peer, const struct srd_request *request)
{
	const uint64_t size = request->length;

	return request->local.count == 1 && srd_backlog_is_clear(peer) && srd_handshake_received(peer) &&
	       !peer->order_error && !(peer->features & SRD_FEATURE_USER_RECV_QP) &&
	       !(request->flags & FI_DELIVERY_COMPLETE) &&
	       size < MIN(peer->rdm->mtu, srd_tunables.inter_min_read_message_size) &&
	       size + SRD_MAX_REQUEST_HEADER_SIZE <= peer->rdm->mtu;
}

/* The header is srd_eager_send()'s. It is made here, where the compiler knows which of its fields are not needed. */
static HOT NOINLINE int send_simple(struct srd_peer *peer, uint64_t flags, void *start, size_t length, void *desc,
				    void *context, uint64_t tag, uint64_t data)
{
	const bool is_tagged = flags & FI_TAGGED;
	struct srd_rdm_op *op = srd_rdm_op_for_request(
		peer, &(struct srd_request){ .flags = flags,
					     .context = context,
					     .tag = tag,
					     .data = data,
					     .local = { &(struct iovec){ start, length }, &desc, 1 },
					     .length = length });
	struct srd_header header = { .type = is_tagged ? EAGER_TAGRTM : EAGER_MSGRTM,
				     .flags = SRD_IS_MESSAGE | (is_tagged ? SRD_IS_TAGGED : 0) |
					      (flags & FI_REMOTE_CQ_DATA ? SRD_HAS_CQ_DATA : 0),
				     .tag = tag,
				     .cq_data = data };

	if (!op)
		return -FI_ENOMEM;
	take_msg_id(op);
	header.msg_id = op->msg_id;
	srd_header_set_source(peer, &header);
	if (!srd_rdm_post_data(op, &header, length))
		srd_rdm_op_schedule(op, srd_send_by_packets);
	srd_rdm_op_put(op);
	return 0;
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
	if (unlikely(!is_simple(peer, request)))
		return send_by_any_protocol(peer, SRD_COPY_OF(request));
	return send_simple(peer, request->flags, request->local.iov->iov_base, request->length,
			   srd_iov_list_mr(&request->local, 0), request->context, request->tag, request->data);
}
