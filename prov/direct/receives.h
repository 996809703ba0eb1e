/* Receives whose buffers go straight to the card. With FI_MORE, several go in one post. */
#ifndef PROV_DIRECT_RECEIVES_H
#define PROV_DIRECT_RECEIVES_H

#include "core/endpoint.h"
#include "util/pool.h"

struct bare_receives {
	struct endpoint *endpoint;
	struct queue *queue;
	struct ibv_sge nothing; /* a valid span for an empty receive: the card would not see one that has none */
	struct pool pool;
	size_t count;
	int max_spans;
	struct ibv_recv_wr *first_staged, **staged_end;
};

void bare_receives_init(struct bare_receives *receives, struct endpoint *endpoint, struct queue *queue,
			struct ibv_sge nothing);
/* After the queue is closed. */
void bare_receives_destroy(struct bare_receives *receives);
int bare_receives_post(struct bare_receives *receives, const struct request *request);
/* For a completion of NIC_RECEIVE or NIC_WRITTEN. reader may be NULL. */
void bare_receives_complete(struct bare_receives *receives, const struct nic_completion *completion,
			    struct cq_reader *reader);

/* The card's spans for these pieces, which need descriptors, less the first skipped bytes. -FI_EINVAL or a count. */
int spans_of(const struct pieces *pieces, size_t skipped, struct ibv_sge *spans);

#endif
