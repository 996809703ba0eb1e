/*
 * An application aborts a transfer by closing its MR. Either side may be the first to notice, by a copy, a status of
 * the card's or a PEER_ERROR. Whichever it is, the initiator and the receiver of a message report FI_SRD_ERR_ABORTED.
 */
#include "rdm/operation.h"

static bool is_initiator(const struct srd_rdm_op *op)
{
	return op->base.flags & (FI_SEND | FI_READ | FI_WRITE);
}

void srd_abort_note_peer_error(struct srd_rdm_op *op, const struct srd_header *header)
{
	if (op && header->prov_errno == FI_SRD_ERR_MR_CLOSED)
		op->peer_closed_mr = true;
}

COLD int srd_abort_errno_to_report(const struct srd_rdm_op *op)
{
	const bool may_be_abort = op->prov_errno == FI_SRD_ERR_MR_CLOSED || op->prov_errno == FI_SRD_ERR_PEER_GAVE_UP;
	const bool source_has_gone = op->final_ack == EOR && op->prov_errno == SRD_WC_BAD_RKEY;
	const bool sender_has_aborted = op->base.flags & FI_RECV && op->peer_closed_mr && may_be_abort;

	if (source_has_gone || sender_has_aborted ||
	    (is_initiator(op) && may_be_abort && !srd_buffer_is_open(&op->base.buffer)))
		return FI_SRD_ERR_ABORTED;
	return op->prov_errno;
}
