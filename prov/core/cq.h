/* A completion queue. It grows, so it never overflows; errors keep their place among the other entries. */
#ifndef PROV_CORE_CQ_H
#define PROV_CORE_CQ_H

#include <rdma/providers/fi_peer.h>

#include "core/wait.h"

struct srd_completion {
	struct fi_cq_tagged_entry entry; /* each other format is a prefix of this one */
	fi_addr_t source;
	size_t overflow;
	int prov_errno; /* 0, unless this is an error entry */
};

struct srd_cq {
	struct fid_cq fid;
	struct fi_ops_cq ops;
	struct srd_wait wait;
	struct srd_cq_group group; /* of the endpoints' QPs */
	struct fid_peer_cq *owner; /* with FI_PEER, the owner's CQ, which takes all entries; or NULL */
	size_t entry_size;
	struct srd_cq_slot {
		struct srd_completion completion;
		char *text; /* an error entry's err_data, or NULL */
	} * ring;
	size_t capacity, head, tail; /* head and tail are masked only when used */
	size_t waiters, signals;
	bool keeps_signal; /* fi_cq_signal() found no waiter, so the next one gets it */
	bool waits_for_threshold, overrun;
	char last_text[SRD_MAX_ERROR_TEXT];
};

/* A call of fi_cq_read() that is under way. Entries can go straight to its buffer while none waits in the ring. */
struct srd_cq_reader {
	struct srd_cq *cq;
	char *buffer;
	size_t taken;
};

static inline bool srd_cq_is_empty(const struct srd_cq *cq)
{
	return cq->head == cq->tail;
}

/* What fi_cq_read() returns when it has no successful entry to give. */
static inline ssize_t srd_cq_empty_status(const struct srd_cq *cq)
{
	return !srd_cq_is_empty(cq) ? -FI_EAVAIL : cq->overrun ? -FI_EOVERRUN : -FI_EAGAIN;
}

static inline struct srd_cq *srd_to_cq(struct fid *fid)
{
	return container_of(fid, struct srd_cq, fid.fid);
}

int srd_cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **fid, void *context);
/* peer, which may be NULL, is named in an error's text. */
void srd_cq_write(struct srd_cq *cq, const struct srd_completion *completion, const struct srd_av_entry *peer);
void srd_cq_reader_put(struct srd_cq_reader *reader, const struct fi_cq_tagged_entry *entry);
/* Makes progress, unless count entries are waiting, and reads. The caller holds the domain's lock. */
ssize_t srd_cq_read(struct srd_cq *cq, void *buffer, size_t count);
int srd_cq_try_wait(struct srd_cq *cq);

#endif
