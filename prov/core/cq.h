/* A completion queue. It grows, so it never overflows; errors keep their place among the other entries. */
#ifndef PROV_CORE_CQ_H
#define PROV_CORE_CQ_H

#include <rdma/providers/fi_peer.h>

#include "core/driven.h"

struct completion {
	struct fi_cq_tagged_entry entry; /* each other format is a prefix of this one */
	fi_addr_t source;
	size_t overflow;
	int cause; /* 0, or the prov_errno of an error entry */
};

struct cq {
	struct fid_cq fid;
	struct fi_ops_cq ops;
	struct driven driven;
	struct fid_peer_cq *owner; /* that takes all entries; or NULL */
	size_t entry_size;
	struct cq_slot {
		struct completion completion;
		char *text; /* only of an error: NULL, or more than its cause says */
	} * ring;
	size_t capacity, head, tail; /* the last two run on freely */
	size_t waiters, signals;
	bool keeps_signal; /* for the next waiter, since there was none */
	bool waits_for_threshold, overrun;
	char last_text[MAX_ERROR_TEXT];
};

/* A call of fi_cq_read() that is under way. Entries can go straight to its buffer while none waits in the ring. */
struct cq_reader {
	struct cq *cq;
	char *buffer;
	size_t taken;
};

static inline bool cq_is_empty(const struct cq *cq)
{
	return cq->head == cq->tail;
}

/* What a read returns if it can give no entry. */
static inline ssize_t cq_why_none(const struct cq *cq)
{
	return !cq_is_empty(cq) ? -FI_EAVAIL : cq->overrun ? -FI_EOVERRUN : -FI_EAGAIN;
}

static inline struct cq *to_cq(struct fid *fid)
{
	return container_of(fid, struct cq, fid.fid);
}

int cq_open(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **fid, void *context);
/* peer, which may be NULL, is named in an error's text. */
void cq_write(struct cq *cq, const struct completion *completion, const struct place *peer);
void cq_hand_over(struct cq_reader *reader, const struct fi_cq_tagged_entry *entry);
/* Makes progress, unless there is enough to read. It needs the lock. */
ssize_t cq_read(struct cq *cq, void *buffer, size_t count);
int cq_try_wait(struct cq *cq);

#endif
