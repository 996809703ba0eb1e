/*
 * What the provider asks of a network card: reliable, unordered packets and RDMA between QPs. A back end, efa/ or rc/,
 * supplies it as a struct srd_nic_ops; local/ adds a shortcut within a node. Calls that return int give 0 or a negative
 * errno.
 */
#ifndef PROV_NIC_NIC_H
#define PROV_NIC_NIC_H

#include <infiniband/verbs.h>

#include "util/errors.h"
#include "util/list.h"

#define SRD_MAX_SEND_SGE 2
#define SRD_MAX_RECV_SGE 3
#define SRD_MAX_INLINE 32
#define SRD_GRH_SIZE 40
#define SRD_RNR_RETRY_FOREVER 7

/* A device that a back end supports, and its limits. */
struct srd_card {
	struct srd_card *next;
	const struct srd_nic_ops *ops;
	struct ibv_device *device;
	struct ibv_device_attr dev_attr;
	struct ibv_port_attr port;
	union ibv_gid gid;
	uint8_t gid_index;
	uint16_t prefix_end; /* on InfiniBand, the two bytes of gid that the LID has replaced */
	uint32_t mtu, max_datagram, max_rdma_size, max_inline;
	uint32_t max_send_wr, max_recv_wr; /* max_recv_wr is for one SGE each */
	uint32_t default_recv_wr;	   /* for the rdm path's packet buffers */
	uint32_t max_send_sge, max_recv_sge;
	bool has_rdma_read, has_rdma_write;
	bool unsolicited_write_recv; /* a write with immediate takes no receive at its target */
	bool has_rnr_retry;
	bool is_fallback; /* not an EFA card, so by default listed only if there is none */
};

/* An open card, with one protection domain. */
struct srd_nic {
	const struct srd_card *card;
	struct ibv_context *context;
	struct ibv_pd *pd;
};

/* An address handle (AH) for another card or this one. While the AH exists, that card can also reach our memory. */
struct srd_ah {
	struct ibv_ah *ibv_ah;
	uint32_t ahn; /* by which work completions name their source; 0 if they never do */
	union ibv_gid gid;
};

/* The QPs of a group may share CQs on the card. Their callers serialise, and the group outlasts them. */
struct srd_cq_group {
	struct list cqs;
};

struct srd_qp_init_attr {
	uint32_t max_send_wr, max_recv_wr, max_recv_sge;
	uint32_t extra_cqe; /* room in the CQ for unsolicited writes */
	uint32_t qkey;
	uint8_t rnr_retries;
	bool omits_source; /* work completions need not say who sent */
	bool datagram, rdma, unsolicited_write_recv, notifies, low_latency;
	struct srd_cq_group *cq_group; /* or NULL */
	/* In a group, a call for another QP has found that this one needs a poll. Must not call the back end. */
	void (*has_completions)(void *owner);
	void *owner;
};

/* A queue pair (QP) with its CQ. A back end embeds this in its own. */
struct srd_qp {
	const struct srd_nic_ops *ops;
	uint32_t qpn;
	int event_fd;	   /* once armed, readable after a completion; -1 without completion events */
	bool drives_rings; /* it writes WQEs and reads CQEs itself, and not through verbs */
};

enum srd_opcode {
	SRD_OPCODE_SEND,
	SRD_OPCODE_RDMA_READ,
	SRD_OPCODE_RDMA_WRITE,
	SRD_OPCODE_RECV,
	SRD_OPCODE_RECV_RDMA_IMM
};

/* A work request (WR) for the send queue. */
struct srd_wr {
	struct srd_wr *next;
	const struct srd_ah *ah;
	uint32_t qpn;
	uint8_t opcode, num_sge;
	bool has_imm, is_inline;
	uint32_t qkey, imm_data, rkey;
	uint64_t remote_addr;
	struct ibv_sge sg_list[SRD_MAX_SEND_SGE];
};

/* A work completion. Whatever the send queue completes has SRD_OPCODE_SEND, and sets only wr and status besides. */
struct srd_wc {
	void *wr; /* a struct srd_wr, or a receive's wr_id; NULL for an unsolicited write */
	uint8_t opcode, status;
	bool has_imm, has_ah, has_gid; /* a source that has no AH may show its GID */
	uint32_t ahn, qpn;
	uint32_t length, imm_data;
	union ibv_gid gid;
};

struct srd_nic_ops {
	/* Fills in the card's limits. False if this back end does not support the device. */
	bool (*describe)(struct ibv_context *context, struct srd_card *card);
	int (*create_ah)(struct srd_nic *nic, const union ibv_gid *gid, struct srd_ah *ah);
	void (*destroy_ah)(struct srd_ah *ah);
	int (*create_qp)(struct srd_nic *nic, const struct srd_qp_init_attr *attr, struct srd_qp **qp);
	void (*destroy_qp)(struct srd_qp *qp);
	/* Posts a list of WRs under one doorbell: all or none. They must stay in place until they complete. */
	int (*post_send)(struct srd_qp *qp, struct srd_wr *first);
	int (*post_recv)(struct srd_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad_wr);
	size_t (*poll)(struct srd_qp *qp, struct srd_wc *wcs, size_t capacity);
	void (*arm)(struct srd_qp *qp);
	/* These two may be NULL. Whether the card has lost the QP, as by a reset; this costs a command. */
	bool (*is_lost)(struct srd_qp *qp);
	/* Takes a lost QP off the card. From then on posting fails, and polling finds nothing. */
	void (*stop)(struct srd_qp *qp);

	/* The rest are for a QP that only has sends left to finish. */
	/* From now on peers find it gone, and so its receives stay unused. */
	int (*refuse_peers)(struct srd_qp *qp);
	/* Makes every WR that the card has not delivered complete with SRD_WC_FLUSHED. */
	int (*flush_sends)(struct srd_qp *qp);
	/* NULL unless flush_sends() also flushes the receives. Once all have completed, this lets the QP send again. */
	int (*restart)(struct srd_qp *qp);
};

extern const struct srd_nic_ops srd_efa_ops, srd_rc_ops;

/* The data path calls the EFA back end by name, through SRD_QP_CALL(), so that the compiler can inline it. */
int srd_efa_post_send(struct srd_qp *qp, struct srd_wr *first);
int srd_efa_post_recv(struct srd_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad_wr);
size_t srd_efa_poll(struct srd_qp *qp, struct srd_wc *wcs, size_t capacity);

#define SRD_QP_CALL(qp, function, ...) \
	(likely((qp)->ops == &srd_efa_ops) ? srd_efa_##function(qp, __VA_ARGS__) : (qp)->ops->function(qp, __VA_ARGS__))

/* Sorted by name, with the fallback cards last. The first call finds them. */
const struct srd_card *srd_card_list(void);
/* Whether fi_getinfo() shows the card. first is the head of srd_card_list(). */
bool srd_card_is_listed(const struct srd_card *card, const struct srd_card *first, bool is_asked_for_by_name);
void srd_card_list_free(void);
int srd_nic_open(struct srd_nic *nic, const struct srd_card *card);
void srd_nic_close(struct srd_nic *nic);

static inline bool srd_gid_is_on_this_node(const union ibv_gid *gid)
{
	for (const struct srd_card *card = srd_card_list(); card; card = card->next)
		if (!memcmp(&card->gid, gid, sizeof(*gid)))
			return true;
	return false;
}

#endif
