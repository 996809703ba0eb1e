/*
 * Control packets, and atomic requests: single packets whose content is fixed when they are submitted. One that must
 * wait becomes a job with its own copy.
 */
#include "rdm/operation.h"

struct control_pkt {
	struct srd_job job;
	struct srd_peer *peer;
	struct srd_rdm_op *op; /* held; or NULL */
	struct srd_header header;
	struct fi_rma_iov targets[SRD_IOV_LIMIT], sources[SRD_IOV_LIMIT];
	char payload[];
};

static bool post(struct srd_peer *peer, struct srd_rdm_op *op, struct srd_header header)
{
	if (!peer->rdm->ep.qp || (op && op->prov_errno))
		return true;
	header.flags &= srd_pkt_is_req(header.type) ? ~(SRD_HAS_RAW_ADDRESS | SRD_HAS_CONNID) : ~0;
	srd_header_set_source(peer, &header);
	return srd_rdm_post_pkt(peer, op, &header);
}

static bool run(struct srd_job *job)
{
	struct control_pkt *control = container_of(job, struct control_pkt, job);

	if (control->op && srd_peer_is_removed(control->peer))
		srd_rdm_op_fail(control->op, FI_SRD_ERR_ADDRESS_REMOVED);
	if (!post(control->peer, control->op, control->header))
		return false;
	if (control->op)
		srd_rdm_op_put(control->op);
	srd_peer_put(control->peer);
	free(control);
	return true;
}

static const void *copy(void *to, const void *from, size_t size)
{
	return size ? memcpy(to, from, size) : to;
}

NOINLINE bool srd_control_post(struct srd_peer *peer, struct srd_rdm_op *op, const struct srd_header *header)
{
	/* Responses go ahead of the backlog, whose jobs may be waiting for the peer's reaction to them. */
	const bool urgent = !op || !srd_pkt_is_req(header->type);
	struct control_pkt *control;

	if (!srd_backlog_is_paused(peer) && (urgent || !peer->backlog_size) && post(peer, op, *header))
		return true;
	control = malloc(sizeof(*control) + header->payload_size);
	if (!control) {
		if (op)
			srd_rdm_op_fail(op, FI_SRD_ERR_NO_MEMORY);
		else
			srd_ep_report_error(&peer->rdm->ep, FI_SRD_ERR_NO_MEMORY);
		return false;
	}
	*control = (struct control_pkt){ { .run = run }, srd_peer_hold(peer), srd_rdm_op_hold(op), .header = *header };
	control->header.targets =
		copy(control->targets, header->targets, header->target_count * sizeof(struct fi_rma_iov));
	control->header.sources =
		copy(control->sources, header->sources, header->source_count * sizeof(struct fi_rma_iov));
	control->header.payload = copy(control->payload, header->payload, header->payload_size);
	srd_backlog_submit(peer, &control->job, urgent);
	return true;
}
