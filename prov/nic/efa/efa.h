/*
 * The EFA back end's QPs and CQs, for the files of this folder. libefa always creates them. Their data path is either
 * rings.c, which writes WQEs and reads CQEs itself, or libefa.c. A CQ and all its QPs take the same one.
 */
#ifndef PROV_NIC_EFA_EFA_H
#define PROV_NIC_EFA_EFA_H

#include "nic/efa/io.h"
#include "nic/nic.h"
#include "util/map.h"

/* A send or receive queue that rings.c drives. */
struct efa_wq {
	char *entries;
	volatile uint32_t *doorbell;
	uint32_t entry_size, entry_count, posted; /* posted is masked only when used */
	uint32_t max_batch, max_sge, max_inline;
	/* Request ids. Work requests complete in any order, so an id is not a place in the ring. */
	void **wrs; /* by id; NULL if the id is free */
	uint16_t *free_ids;
	uint32_t id_count, free_count;
};

struct efa_cq_ring {
	const struct efa_cqe *entries; /* NULL if the data path is libefa's */
	volatile uint32_t *doorbell;   /* NULL on a card without completion events */
	const struct efa_cqe *next, *end;
	uint32_t events;
	uint16_t consumed;
	uint8_t phase; /* of this lap */
};

/* A completion that a poll for another QP has taken from the card's CQ. */
struct efa_parked {
	struct efa_parked *next;
	struct srd_wc wc;
};

struct efa_cq {
	struct efa_cq_ring ring;
	struct ibv_cq_ex *ibv_cq;
	struct ibv_comp_channel *channel; /* or NULL */
	uint32_t size;
	uint32_t room; /* entries that none of its QPs can fill */
	bool notifies, unsolicited_write_recv, reports_gids;
	bool is_shared;		   /* it has had a second QP */
	size_t users;		   /* its QPs, stopped ones included */
	struct srd_map qps_by_qpn; /* those that are on the card */
	struct list in_group;
	struct efa_parked *spare;
	size_t spare_count;
};

struct efa_qp {
	struct srd_qp qp;
	struct efa_cq *cq;
	struct ibv_qp_ex *ibv_qp;
	struct efa_wq sq, rq;
	bool omits_source;
	bool limits_rnr; /* the card takes rnr_retries for it */
	uint8_t rnr_retries;
	uint32_t qkey;
	uint32_t cq_entries; /* its part of the CQ */
	struct efa_parked *first_parked, **parked_end;
	void (*has_completions)(void *owner);
	void *owner;
};

static inline struct efa_qp *srd_to_efa_qp(struct srd_qp *qp)
{
	return container_of(qp, struct efa_qp, qp);
}

/*
 * Both data paths have a poll of this form. It leaves out the CQEs of QPs that are gone, and returns less than capacity
 * only if it has taken all that the CQ held. Either only is the CQ's one QP, or owners gets the QP of each completion.
 */
typedef size_t efa_poll_cq(struct efa_cq *cq, struct efa_qp *only, struct srd_wc *wcs, struct efa_qp **owners,
			   size_t capacity);

/* cq.c */

/* Gives the QP a CQ with room for it: one of its group's, or a new one. */
int srd_efa_cq_join(struct srd_nic *nic, const struct srd_qp_init_attr *attr, bool wants_rings, struct efa_qp *qp);
/* Once the QP is on the card. */
int srd_efa_cq_add_qp(struct efa_qp *qp);
/* Drops the QP's completions. is_destroyed is false if the card has refused to destroy the QP. */
void srd_efa_cq_remove_qp(struct efa_qp *qp, bool is_destroyed);
void srd_efa_cq_leave(struct efa_qp *qp);
void srd_efa_cq_arm(struct srd_qp *qp);

/* rings.c */

/* Leaves cq->ring empty unless libefa offers a ring that we can read. */
void srd_efa_rings_open_cq(struct efa_cq *cq, const struct srd_card *card);
/* -EPROTO if the queues are of a form that we do not know. */
int srd_efa_rings_open_qp(struct efa_qp *qp, const struct ibv_qp_cap *cap);
void srd_efa_rings_close_qp(struct efa_qp *qp);
int srd_efa_rings_post_send(struct efa_qp *qp, struct srd_wr *first);
int srd_efa_rings_post_recv(struct efa_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad_wr);
efa_poll_cq srd_efa_rings_poll;
void srd_efa_rings_arm(struct efa_cq *cq);

/* libefa.c */

int srd_efa_libefa_post_send(struct efa_qp *qp, struct srd_wr *first);
efa_poll_cq srd_efa_libefa_poll;

#endif
