/*
 * qp_churn [serial]: two threads of one context each make a QP, send to it and destroy it, again and again. The program
 * is correct. With "serial", no QP is made while another is being destroyed, and nothing else changes.
 */
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>

#include "self_qp.h"

#define ROUNDS 8

static pthread_mutex_t qp_lock = PTHREAD_MUTEX_INITIALIZER;
static bool is_serial;

static void serially(int (*lock_or_unlock)(pthread_mutex_t *))
{
	REQUIRE(!is_serial || !lock_or_unlock(&qp_lock));
}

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
	/* libefa's answer for a CQE whose QP is not in its table. */
	REQUIRE(polled != -EINVAL);
	REQUIRE(polled == 1);
}

static void *churn(void *pd)
{
	char message[MESSAGE_SIZE] = "";
	struct ibv_mr *mr = register_memory(pd, message, sizeof(message));

	for (int i = 0; i < ROUNDS; i++) {
		struct self_qp self;
		struct ibv_cq *cq;

		serially(pthread_mutex_lock);
		self = open_self_qp(pd);
		serially(pthread_mutex_unlock);
		cq = self.qp->send_cq;
		send_once(&self, mr);
		serially(pthread_mutex_lock);
		REQUIRE(!ibv_destroy_qp(self.qp));
		serially(pthread_mutex_unlock);
		REQUIRE(!ibv_destroy_ah(self.ah) && !ibv_destroy_cq(cq));
	}
	REQUIRE(!ibv_dereg_mr(mr));
	return NULL;
}

int main(int argc, char **argv)
{
	struct ibv_pd *pd = open_pd();
	pthread_t other;

	is_serial = argc > 1;
	REQUIRE(!pthread_create(&other, NULL, churn, pd));
	churn(pd);
	return pthread_join(other, NULL);
}
