/*
 * Commands take no virtual time, but a card needs longer to destroy a QP than a packet needs to leave it. Without this
 * wait, a program that closes right after its last send would always lose that send.
 */
#include <errno.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#include "preload/symbols.h"
#include "supervised/supervised.h"

#define DESTROY_QP_US 100

EXPORT int ibv_destroy_qp(struct ibv_qp *qp)
{
	const __typeof__(&ibv_destroy_qp) destroy = HIDDEN_DEFINITION(ibv_destroy_qp, "libibverbs.so.1");

	sim_supervised_step_card(false);
	if (load_relaxed(&sim_driver.engine.waiting.occupied))
		usleep(DESTROY_QP_US);
	return destroy ? destroy(qp) : EOPNOTSUPP;
}
