/*
 * A verbs queue's outgoing requests, in one line for each destination. An error on an RC QP flushes all that follow it,
 * whereas the layer above expects each request to fail alone. So those are posted again on a new connection, if
 * the peer cannot have seen them.
 */
#ifndef PROV_NIC_LINES_H
#define PROV_NIC_LINES_H

#include "nic/switchboard.h"
#include "util/map.h"

struct lines {
	struct switchboard *board;
	void *by_contact;     /* a tsearch() tree */
	struct map by_number; /* of their QPs */
	struct list all;
	struct list busy; /* with requests that are not with the card */
};

void lines_init(struct lines *lines, struct switchboard *board);
void lines_destroy(struct lines *lines);
/* All or none. */
int lines_post(struct lines *lines, struct nic_request *first);
/* False unless this is the completion of one of their requests. It gives no completion if that is to be repeated. */
bool lines_complete(struct lines *lines, const struct ibv_wc *done, struct nic_completion **next);
/* Connects, posts what has waited, and gives the completions of what never will be. */
void lines_progress(struct lines *lines, struct nic_completion **next, const struct nic_completion *end);

/* verbs.c */

enum nic_status status_of(enum ibv_wc_status status);
/* spans must have room for NIC_MAX_SEND_SPANS. */
struct ibv_send_wr work_request_of(const struct nic_request *request, struct ibv_sge *spans);

#endif
