/* Threads that each send datagrams to themselves through plain verbs, all on one context. */
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define THREADS 4
#define MESSAGES 2000
#define QKEY 1

#define REQUIRE(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
			exit(1); \
		} \
	} while (0)

/* libefa can lose a QP that is made while another is being destroyed: see docs/upstream-bugs.md. */
static pthread_barrier_t all_qps_made;

struct buffers {
	char prefix[40];
	long received, sent;
};

static struct ibv_qp *ready_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_UD
	};
	struct ibv_qp_attr change = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);

	REQUIRE(qp && !ibv_modify_qp(qp, &change, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	change.qp_state = IBV_QPS_RTR;
	REQUIRE(!ibv_modify_qp(qp, &change, IBV_QP_STATE));
	change.qp_state = IBV_QPS_RTS;
	REQUIRE(!ibv_modify_qp(qp, &change, IBV_QP_STATE | IBV_QP_SQ_PSN));
	return qp;
}

static void exchange(struct ibv_qp *qp, struct ibv_ah *ah, struct buffers *buffers, uint32_t lkey)
{
	struct ibv_sge in = { (uintptr_t)buffers, offsetof(struct buffers, sent), lkey };
	struct ibv_sge out = { (uintptr_t)&buffers->sent, sizeof(buffers->sent), lkey };
	struct ibv_recv_wr receive = { .sg_list = &in, .num_sge = 1 }, *bad_receive;
	struct ibv_send_wr *bad_send, send = {
		.sg_list = &out,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.ud = { ah, qp->qp_num, QKEY },
	};
	struct ibv_wc completion;

	REQUIRE(!ibv_post_recv(qp, &receive, &bad_receive) && !ibv_post_send(qp, &send, &bad_send));
	for (int seen = 0; seen < 2; seen++) {
		int found;

		while (!(found = ibv_poll_cq(qp->send_cq, 1, &completion)))
			;
		REQUIRE(found == 1 && completion.status == IBV_WC_SUCCESS);
	}
	REQUIRE(buffers->received == buffers->sent);
}

static void *talk_to_self(void *context)
{
	struct ibv_ah_attr address = { .is_global = 1, .port_num = 1 };
	struct buffers *buffers = calloc(1, sizeof(*buffers));
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 8, NULL, NULL, 0);

	REQUIRE(buffers && pd && cq && !ibv_query_gid(context, 1, 0, &address.grh.dgid));
	struct ibv_mr *mr = ibv_reg_mr(pd, buffers, sizeof(*buffers), IBV_ACCESS_LOCAL_WRITE);
	struct ibv_ah *ah = ibv_create_ah(pd, &address);
	struct ibv_qp *qp = ready_qp(pd, cq);

	REQUIRE(mr && ah);
	pthread_barrier_wait(&all_qps_made);
	for (buffers->sent = 1; buffers->sent <= MESSAGES; buffers->sent++)
		exchange(qp, ah, buffers, mr->lkey);
	REQUIRE(!ibv_destroy_qp(qp) && !ibv_destroy_ah(ah) && !ibv_dereg_mr(mr) && !ibv_destroy_cq(cq) &&
		!ibv_dealloc_pd(pd));
	free(buffers);
	return NULL;
}

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && devices[0] ? ibv_open_device(devices[0]) : NULL;
	pthread_t threads[THREADS];

	REQUIRE(context && !pthread_barrier_init(&all_qps_made, NULL, THREADS));
	for (int i = 0; i < THREADS; i++)
		REQUIRE(!pthread_create(&threads[i], NULL, talk_to_self, context));
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	ibv_free_device_list(devices);
	return ibv_close_device(context);
}
