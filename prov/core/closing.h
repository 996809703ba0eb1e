/*
 * Closing an endpoint cancels its operations. But the application cannot wait for an inject, so a closing endpoint
 * lingers until it owes its peers nothing. A busy peer may be waiting for fi_close() to return, so after a while a
 * thread takes the endpoint over, as the kernel does with a closed socket. The process then exits only after that
 * thread.
 */
#ifndef PROV_CORE_CLOSING_H
#define PROV_CORE_CLOSING_H

#include "core/ep.h"

/* What a closing endpoint has yet to send. */
struct srd_debt {
	size_t count;		/* of work requests and jobs */
	bool deserves_patience; /* it includes injects, or a peer answers RNR */
	bool has_injects;
	bool holds_buffers; /* the card may still use memory that fi_close() gives back to the application */
};

int srd_ep_close(struct fid *fid);
/* An operation with these flags has failed. A closing endpoint reports that only of an inject. */
void srd_ep_note_failure(struct srd_ep *ep, uint64_t flags, int prov_errno);
/* Returns once no closed endpoint lingers. */
void srd_closing_wait_for_all(void);

static inline bool srd_is_inject(uint64_t flags)
{
	return (flags & (FI_INJECT | FI_COMPLETION)) == FI_INJECT;
}

#endif
