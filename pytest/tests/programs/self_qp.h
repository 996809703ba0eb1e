/* A UD QP that sends to itself, for programs that test what the card does to their memory. */
#ifndef SELF_QP_H
#define SELF_QP_H

#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define UD_PREFIX 40
#define MESSAGE_SIZE 8
#define QKEY 1

#define REQUIRE(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
			exit(1); \
		} \
	} while (0)

struct self_qp {
	struct ibv_qp *qp;
	struct ibv_ah *ah;
};

static inline struct ibv_pd *open_pd(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && devices[0] ? ibv_open_device(devices[0]) : NULL;
	struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;

	REQUIRE(pd);
	ibv_free_device_list(devices);
	return pd;
}

static inline struct self_qp open_self_qp(struct ibv_pd *pd)
{
	struct ibv_cq *cq = ibv_create_cq(pd->context, 8, NULL, NULL, 0);
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_UD
	};
	struct ibv_qp_attr change = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY };
	struct ibv_ah_attr address = { .is_global = 1, .port_num = 1 };
	struct self_qp self = { cq ? ibv_create_qp(pd, &init) : NULL, NULL };

	REQUIRE(self.qp && !ibv_query_gid(pd->context, 1, 0, &address.grh.dgid));
	self.ah = ibv_create_ah(pd, &address);
	REQUIRE(self.ah &&
		!ibv_modify_qp(self.qp, &change, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	change.qp_state = IBV_QPS_RTR;
	REQUIRE(!ibv_modify_qp(self.qp, &change, IBV_QP_STATE));
	change.qp_state = IBV_QPS_RTS;
	REQUIRE(!ibv_modify_qp(self.qp, &change, IBV_QP_STATE | IBV_QP_SQ_PSN));
	return self;
}

static inline struct ibv_mr *register_memory(struct ibv_pd *pd, void *address, size_t length)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, address, length, IBV_ACCESS_LOCAL_WRITE);

	REQUIRE(mr);
	return mr;
}

/* Sends the first bytes of one MR into the other, behind the prefix. Returns the first device status that is not 0. */
static inline uint32_t send_to_self(const struct self_qp *self, const struct ibv_mr *from, const struct ibv_mr *into)
{
	struct ibv_sge in = { (uintptr_t)into->addr, UD_PREFIX + MESSAGE_SIZE, into->lkey };
	struct ibv_sge out = { (uintptr_t)from->addr, MESSAGE_SIZE, from->lkey };
	struct ibv_recv_wr receive = { .sg_list = &in, .num_sge = 1 }, *bad_receive;
	struct ibv_send_wr *bad_send, send = {
		.sg_list = &out,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.ud = { self->ah, self->qp->qp_num, QKEY },
	};
	struct ibv_wc completion;

	REQUIRE(!ibv_post_recv(self->qp, &receive, &bad_receive) && !ibv_post_send(self->qp, &send, &bad_send));
	for (int seen = 0; seen < 2; seen++) {
		while (!ibv_poll_cq(self->qp->send_cq, 1, &completion))
			;
		if (completion.status != IBV_WC_SUCCESS)
			return completion.vendor_err;
	}
	return 0;
}

#endif
