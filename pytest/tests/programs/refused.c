/* refused WHAT: asks the card for something that it refuses, and exits with the errno. */
#include <errno.h>
#include <infiniband/efadv.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define SIZE (1 << 20)

int main(int argc, char **argv)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, NULL, 0);
	struct ibv_qp_init_attr_ex qp = {
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { 16, 16, 1, 1, 0 },
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = pd,
	};
	struct efadv_qp_init_attr srd = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };
	char *memory = mmap(NULL, SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	const char *what = argv[1];
	const void *made = NULL;

	if (!strcmp(what, "rc")) {
		made = ibv_create_qp_ex(context, &qp);
	} else if (!strcmp(what, "rc-extended")) {
		qp.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
		made = ibv_create_qp_ex(context, &qp);
	} else if (!strcmp(what, "qps") || !strcmp(what, "sges")) {
		qp.qp_type = IBV_QPT_DRIVER;
		qp.cap.max_send_sge = strcmp(what, "sges") ? 1 : 5;
		while ((made = efadv_create_qp_ex(context, &qp, &srd, sizeof(srd))))
			;
	} else if (!strcmp(what, "cq")) {
		made = ibv_create_cq(context, 4096, NULL, NULL, 0);
	} else if (!strcmp(what, "read-only")) {
		made = ibv_reg_mr(pd, memory, SIZE, IBV_ACCESS_LOCAL_WRITE);
	} else if (!strcmp(what, "mrs")) {
		while (ibv_reg_mr(pd, memory, SIZE, 0))
			;
		made = ibv_reg_mr(pd, memory, SIZE, 0);
	}
	return made ? 0 : errno;
}
