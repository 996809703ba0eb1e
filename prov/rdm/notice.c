/* Single packets whose content is settled when they are asked for. One that must wait is a job with its own copy. */
#include "rdm/rdm.h"

struct notice {
	struct job job;
	struct peer *peer;
	struct transfer *transfer; /* held; or NULL */
	struct header header;
	struct fi_rma_iov targets[MAX_PIECES], sources[MAX_PIECES];
	char payload[];
};

static bool post(struct peer *peer, struct transfer *transfer, struct header header)
{
	if (!peer->rdm->endpoint.queue || (transfer && transfer->cause))
		return true;
	header.flags &= is_request(header.type) ? ~(HAS_RAW_ADDRESS | HAS_CONNID) : ~0;
	header_sign(peer, &header);
	return post_packet(peer, transfer, &header);
}

static bool run(struct job *job)
{
	struct notice *notice = container_of(job, struct notice, job);

	if (notice->transfer && notice->peer->removed)
		transfer_fail(notice->transfer, FI_SRD_ERR_ADDRESS_REMOVED);
	if (!post(notice->peer, notice->transfer, notice->header))
		return false;
	if (notice->transfer)
		transfer_put(notice->transfer);
	peer_put(notice->peer);
	free(notice);
	return true;
}

static const void *copy(void *to, const void *from, size_t size)
{
	return size ? memcpy(to, from, size) : to;
}

APART void tell(struct peer *peer, struct transfer *transfer, const struct header *header)
{
	/* Answers go first: the jobs that are waiting may be waiting for what they lead to. */
	const bool urgent = !transfer || !is_request(header->type);
	struct notice *notice;

	if (!peer->resume_ns && (urgent || !peer->backlog_size) && post(peer, transfer, *header))
		return;
	notice = malloc(sizeof(*notice) + header->payload_size);
	if (!notice) {
		if (transfer)
			transfer_fail(transfer, FI_SRD_ERR_NO_MEMORY);
		else
			endpoint_complain(&peer->rdm->endpoint, FI_SRD_ERR_NO_MEMORY);
		return;
	}
	*notice = (struct notice){ { .run = run }, peer_hold(peer), transfer_hold(transfer), .header = *header };
	notice->header.targets =
		copy(notice->targets, header->targets, header->target_count * sizeof(struct fi_rma_iov));
	notice->header.sources =
		copy(notice->sources, header->sources, header->source_count * sizeof(struct fi_rma_iov));
	notice->header.payload = copy(notice->payload, header->payload, header->payload_size);
	backlog_submit(peer, &notice->job, urgent);
}
