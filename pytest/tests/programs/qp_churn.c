/* Two threads of one context each make a QP, send to it and destroy it, again and again. The program is correct. */
#include <pthread.h>

#include "self_qp.h"

#define ROUNDS 8

static void send_once(const struct self_qp *self, const struct ibv_mr *mr)
{
	struct ibv_sge out = { (uintptr_t)mr->addr, MESSAGE_SIZE, mr->lkey };
	struct ibv_send_wr *bad_send, send = {
		.sg_list = &out,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.ud = { self->ah, self->qp->qp_num, QKEY },
	};
	struct ibv_wc completion;
	int polled;

	REQUIRE(!ibv_post_send(self->qp, &send, &bad_send));
	while (!(polled = ibv_poll_cq(self->qp->send_cq, 1, &completion)))
		;
	REQUIRE(polled == 1);
}

static void *churn(void *pd)
{
	char message[MESSAGE_SIZE] = "";
	struct ibv_mr *mr = register_memory(pd, message, sizeof(message));

	for (int i = 0; i < ROUNDS; i++) {
		const struct self_qp self = open_self_qp(pd);
		struct ibv_cq *cq = self.qp->send_cq;

		send_once(&self, mr);
		REQUIRE(!ibv_destroy_qp(self.qp) && !ibv_destroy_ah(self.ah) && !ibv_destroy_cq(cq));
	}
	REQUIRE(!ibv_dereg_mr(mr));
	return NULL;
}

int main(void)
{
	struct ibv_pd *pd = open_pd();
	pthread_t other;

	REQUIRE(!pthread_create(&other, NULL, churn, pd));
	churn(pd);
	return pthread_join(other, NULL);
}
