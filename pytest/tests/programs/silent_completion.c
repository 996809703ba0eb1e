/*
 * silent_completion PROVIDER FABRIC: sleeps on a CQ whose ring held only an inject's CQE when fi_trywait armed it. The
 * provider polls that CQE after arming, and has no completion to show for it. Exits with 1 if a message does not wake
 * it.
 */
#include <err.h>
#include <poll.h>

#include "checked.h"

#define ROUNDS 20
#define PATIENCE_MS 2000

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;

struct side {
	struct fid_ep *ep;
	struct fid_cq *cq;
	fi_addr_t address;
	struct fi_context2 contexts[ROUNDS];
};

static struct side open_side(enum fi_wait_obj wait_obj)
{
	char name[FI_NAME_MAX];
	struct side side = { 0 };

	CHECK(fi_cq_open(domain, &(struct fi_cq_attr){ .wait_obj = wait_obj }, &side.cq, NULL));
	CHECK(fi_endpoint(domain, info, &side.ep, NULL));
	CHECK(fi_ep_bind(side.ep, &av->fid, 0));
	CHECK(fi_ep_bind(side.ep, &side.cq->fid, FI_SEND | FI_RECV));
	CHECK(fi_enable(side.ep));
	CHECK(fi_getname(&side.ep->fid, name, &(size_t){ sizeof(name) }));
	CHECK(fi_av_insert(av, name, 1, &side.address, 0, NULL) - 1);
	return side;
}

static void await_completion(const struct side *side)
{
	ssize_t result;

	while ((result = fi_cq_read(side->cq, &(struct fi_cq_entry){ 0 }, 1)) == -FI_EAGAIN)
		;
	CHECK(result);
}

int main(int argc, char **argv)
{
	static char buffer[8];
	struct fi_info *hints = hints_for(FI_MSG);
	struct pollfd wait = { .events = POLLIN };
	struct side sleeper, waker;
	struct fid_mr *mr;

	if (argc != 3)
		errx(2, "usage: silent_completion PROVIDER FABRIC");
	hints->fabric_attr->prov_name = argv[1];
	hints->fabric_attr->name = argv[2];
	hints->ep_attr->type = FI_EP_RDM;
	hints->mode = FI_CONTEXT2;
	hints->domain_attr->mr_mode |= FI_MR_LOCAL;
	CHECK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &info));
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(fi_domain(fabric, info, &domain, NULL));
	CHECK(fi_av_open(domain, &(struct fi_av_attr){ 0 }, &av, NULL));
	CHECK(fi_mr_reg(domain, buffer, sizeof(buffer), FI_RECV, 0, 0, 0, &mr, NULL));
	sleeper = open_side(FI_WAIT_FD);
	waker = open_side(FI_WAIT_NONE);
	CHECK(fi_control(&sleeper.cq->fid, FI_GETWAIT, &wait.fd));

	for (int round = 0; round < ROUNDS; round++) {
		CHECK(fi_recv(sleeper.ep, buffer, sizeof(buffer), fi_mr_desc(mr), FI_ADDR_UNSPEC,
			      &sleeper.contexts[round]));
		CHECK(fi_recv(waker.ep, buffer, sizeof(buffer), fi_mr_desc(mr), FI_ADDR_UNSPEC,
			      &waker.contexts[round]));
		CHECK(fi_inject(sleeper.ep, "ping", 4, waker.address));
		await_completion(&waker);
		while (fi_trywait(fabric, &(struct fid *){ &sleeper.cq->fid }, 1))
			fi_cq_read(sleeper.cq, NULL, 0);
		CHECK(fi_inject(waker.ep, "pong", 4, sleeper.address));
		if (poll(&wait, 1, PATIENCE_MS) != 1)
			errx(1, "nothing woke the sleeper in round %d", round);
		await_completion(&sleeper);
	}
	puts("woken");
	return 0;
}
