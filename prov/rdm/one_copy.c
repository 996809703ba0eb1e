/*
 * One copy: a long read within a node, in which the receiver's CPU does the reading. Neither side registers memory, and
 * the key is one that the sender's link grants until the operation ends or its MR is closed.
 *
 *     LONGREAD_*RTM or _RTW, with that key  -->
 *                                           <==  process_vm_readv()
 *                                           <--  EOR
 *
 * A receiver that cannot copy, for whatever reason, answers READ_NACK. The data then comes by long CTS, unless the
 * sender has given up or gone, in which case the receive fails.
 */
#include "rdm/local.h"
#include "rdm/protocols.h"

struct srd_grant {
	struct list in_domain;
	struct srd_rdm_op *op;
	uint64_t key;
};

bool srd_one_copy_replaces_rdma(const struct srd_rdm_op *op)
{
	return op->peer->is_local && !srd_buffer_is_hmem(&op->base.buffer) && srd_peer_link(op->peer);
}

static bool grant(struct srd_rdm_op *op)
{
	struct srd_rdm_domain *domain = srd_to_rdm_domain(op->peer->rdm->ep.domain);
	const uint64_t key = srd_local_grant(op->peer->outbound);

	op->grant = key ? malloc(sizeof(*op->grant)) : NULL;
	if (!op->grant) {
		srd_local_revoke(op->peer->outbound, key);
		return false;
	}
	*op->grant = (struct srd_grant){ .op = op, .key = key };
	list_append(&domain->grants, &op->grant->in_domain);
	return true;
}

NOINLINE void srd_one_copy_revoke(struct srd_rdm_op *op)
{
	if (op->peer->outbound)
		srd_local_revoke(op->peer->outbound, op->grant->key);
	list_remove(&op->grant->in_domain);
	free(op->grant);
	op->grant = NULL;
}

void srd_one_copy_mr_closed(struct srd_domain *domain)
{
	list_for_each(struct srd_grant, each, &srd_to_rdm_domain(domain)->grants, in_domain)
		if (!srd_buffer_is_open(&each->op->base.buffer))
			srd_one_copy_revoke(each->op);
}

bool srd_one_copy_suits(struct srd_rdm_op *op, size_t min_size)
{
	const struct srd_op *base = &op->base;

	return base->size >= min_size && !srd_eager_fits(op) && !(base->flags & FI_INJECT) &&
	       srd_buffer_is_open(&base->buffer) && grant(op);
}

bool srd_one_copy_send(struct srd_rdm_op *op)
{
	const enum srd_pkt_type type = op->base.flags & FI_SEND ? LONGREAD_MSGRTM : LONGREAD_RTW;
	const struct srd_buffer *buffer = &op->base.buffer;
	struct fi_rma_iov sources[SRD_IOV_LIMIT];
	struct srd_header header;

	if (!op->grant) {
		srd_rdm_op_fail(op, FI_SRD_ERR_MR_CLOSED);
		return true;
	}
	for (size_t i = 0; i < buffer->count; i++)
		sources[i] =
			(struct fi_rma_iov){ (uintptr_t)buffer->iovs[i].start, buffer->iovs[i].length, op->grant->key };
	srd_req_header(&header, op, type, type);
	header.source_count = buffer->count;
	header.sources = sources;
	op->awaits = SRD_AWAITS_EOR;
	return srd_rdm_post_pkt(op->peer, op, &header);
}

bool srd_one_copy_is_offered(const struct srd_rdm_op *op)
{
	return op->peer->is_local && op->rma_iov[0].key & SRD_LOCAL_KEY;
}

/* The buffer of a truncated receive is shorter than the RMA iovs, and the rest is never read. */
bool srd_one_copy_fetch(struct srd_rdm_op *op)
{
	const struct srd_buffer *buffer = &op->base.buffer;
	struct srd_peer *peer = op->peer;

	if (!peer->inbound || srd_buffer_is_hmem(buffer) || !srd_buffer_is_open(buffer))
		return false;
	for (uint64_t offset = op->position, length; offset < buffer->length; offset += length) {
		const struct fi_rma_iov from = srd_rdm_op_rma_iov_at(op, offset);
		const struct srd_iov to = srd_buffer_iov_at(buffer, offset);

		length = MIN(from.len, to.length);
		if (!srd_local_read(peer->inbound, from.key, from.addr, to.start, length))
			return false;
	}
	peer->rdm->local_counts.copies++;
	return true;
}
