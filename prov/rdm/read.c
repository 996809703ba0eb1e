/*
 * fi_read(). The card does it if both sides' cards can. Otherwise the target sends the data:
 *
 *     SHORT_RTR or LONGCTS_RTR, with a window  -->
 *                                              <--  READRSP, with the first data; it may be overtaken
 *                                              <--  CTSDATA ..., and so on as in long CTS
 */
#include "rdm/protocols.h"

#define RESPONSE_HEADER_SIZE 24

static bool ask_for_data(struct srd_rdm_op *op)
{
	const bool is_short = op->base.size < op->peer->rdm->mtu - RESPONSE_HEADER_SIZE;
	const enum srd_pkt_type type = is_short ? SHORT_RTR : LONGCTS_RTR;
	struct srd_header header;

	srd_req_header(&header, op, type, type);
	op->missing = op->base.size;
	op->awaits = SRD_AWAITS_DATA;
	header.recv_id = srd_rdm_op_id(op);
	srd_long_cts_open_window(op);
	header.window = op->window;
	return srd_rdm_post_pkt(op->peer, op, &header);
}

static bool choose_protocol(struct srd_rdm_op *op)
{
	if (op->peer->rdm->features & SRD_FEATURE_RDMA_READ && !srd_handshake_require(op->peer))
		return false;
	op->step = srd_peer_supports(op->peer, SRD_FEATURE_RDMA_READ) && srd_rdma_has_rkeys(op) &&
				   srd_rdma_prepare(op, SRD_OPCODE_RDMA_READ) ?
			   srd_rdma_read :
			   ask_for_data;
	return op->step(op);
}

HOT NOINLINE int srd_rma_read_start(struct srd_peer *peer, const struct srd_request *request)
{
	struct srd_rdm_op *op = srd_rdm_op_for_request(peer, request);

	if (!op)
		return -FI_ENOMEM;
	if (request->length)
		srd_rdm_op_schedule(op, choose_protocol);
	srd_rdm_op_put(op);
	return 0;
}

bool srd_read_response_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op = srd_rdm_op_awaiting(peer, header->recv_id, SRD_AWAITS_DATA);
	bool fits;

	if (!op)
		return true;
	fits = op->base.flags & FI_READ && !op->has_remote_id;
	if (fits) {
		srd_rdm_op_set_remote_id(op, header->send_id);
		fits = srd_long_cts_take(op, header);
		op->has_remote_id = fits;
	}
	srd_rdm_op_put(op);
	return fits;
}

static bool respond(struct srd_rdm_op *op)
{
	struct srd_header header = { .type = READRSP, .recv_id = op->remote_id, .send_id = srd_rdm_op_id(op) };

	srd_header_set_source(op->peer, &header);
	header.size = srd_segment_size(op, &header, op->base.size);
	if (!srd_rdm_post_data(op, &header, header.size))
		return false;
	op->window -= MIN(op->window, header.size);
	op->step = srd_long_cts_send_data;
	return srd_long_cts_send_data(op);
}

bool srd_read_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op;

	if (srd_rma_iov_length(header->targets, header->target_count) != header->size)
		return false;
	op = srd_rdm_op_alloc(peer, FI_RMA | FI_REMOTE_READ);
	if (!op) {
		srd_peer_error_refuse(peer, header->recv_id, FI_SRD_ERR_NO_MEMORY);
		return true;
	}
	srd_rdm_op_set_remote_id(op, header->recv_id);
	op->base.size = header->size;
	op->window = MIN(header->window, header->size);
	if (srd_target_buffer(peer, header, FI_REMOTE_READ, &op->base.buffer))
		srd_rdm_op_schedule(op, respond);
	else
		srd_rdm_op_fail(op, FI_SRD_ERR_BAD_KEY);
	srd_rdm_op_put(op);
	return true;
}
