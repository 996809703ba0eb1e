/* Posts to its own QP in each way that verbs has. Each work request has a length of its own. Prints the QP's number. */
#include <err.h>
#include <infiniband/efadv.h>
#include <stdio.h>

#define QKEY 0x1234
#define RECEIVE_SIZE 64
#define check(condition) ((condition) ? (void)0 : errx(1, "line %d: not so: %s", __LINE__, #condition))

static char text[4096] = "0123456789", *const inbox = text + 2048;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_qp_ex *extended;
static struct ibv_ah *ah;
static struct ibv_mr *mr;

static void open_qp(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;
	struct ibv_qp_init_attr_ex attr = {
		.cap = { 16, 16, 2, 1, 32 },
		.qp_type = IBV_QPT_DRIVER,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ |
				  IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
	};
	struct efadv_qp_init_attr efa = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };
	struct ibv_ah_attr route = { .is_global = 1, .port_num = 1 };

	check(context);
	attr.pd = ibv_alloc_pd(context);
	attr.send_cq = attr.recv_cq = cq = ibv_create_cq(context, 64, NULL, NULL, 0);
	check(attr.pd && cq && !ibv_query_gid(context, 1, 0, &route.grh.dgid));
	qp = efadv_create_qp_ex(context, &attr, &efa, sizeof(efa));
	ah = ibv_create_ah(attr.pd, &route);
	mr = ibv_reg_mr(attr.pd, text, sizeof(text),
			IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
	check(qp && ah && mr);
	check(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY },
			     IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	check(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR }, IBV_QP_STATE));
	check(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS }, IBV_QP_STATE | IBV_QP_SQ_PSN));
	extended = ibv_qp_to_qp_ex(qp);
	extended->wr_flags = IBV_SEND_SIGNALED;
}

static struct ibv_sge sge_of(const char *start, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)start, length, mr->lkey };
}

static void expect(int count, enum ibv_wc_status status)
{
	for (struct ibv_wc wc; count; count--) {
		while (!ibv_poll_cq(cq, 1, &wc))
			continue;
		check(wc.status == status);
	}
}

/* Ends a work request, with one SGE unless start is NULL. */
static void finish(const char *start, uint32_t length)
{
	if (start)
		ibv_wr_set_sge(extended, mr->lkey, (uintptr_t)start, length);
	ibv_wr_set_ud_addr(extended, ah, qp->qp_num, QKEY);
	extended->wr_id++;
}

static void post_by_calls(void)
{
	ibv_wr_start(extended);
	ibv_wr_send_imm(extended, 1);
	ibv_wr_set_inline_data(extended, text, 1);
	finish(NULL, 0);
	ibv_wr_rdma_read(extended, mr->rkey, (uintptr_t)text);
	finish(inbox, 2);
	ibv_wr_rdma_write(extended, mr->rkey, (uintptr_t)inbox);
	finish(text, 3);
	ibv_wr_rdma_write_imm(extended, mr->rkey, (uintptr_t)inbox, 1);
	finish(text, 4);
	check(!ibv_wr_complete(extended));
	expect(6, IBV_WC_SUCCESS);

	ibv_wr_start(extended);
	ibv_wr_send(extended);
	finish(text, 99);
	ibv_wr_abort(extended);

	ibv_wr_start(extended);
	ibv_wr_rdma_write(extended, ~mr->rkey, (uintptr_t)inbox);
	finish(text, 5);
	check(!ibv_wr_complete(extended));
	expect(1, IBV_WC_REM_ACCESS_ERR);
}

/* The driver takes the first and refuses the second, since this call cannot do RDMA. */
static void post_as_a_list(void)
{
	struct ibv_sge sges[] = { sge_of(text + 8, 2), sge_of(text, 4), sge_of(text, 7) };
	struct ibv_send_wr *bad, wrs[] = {
		{ 100, &wrs[1], sges, 2, IBV_WR_SEND, IBV_SEND_SIGNALED, .wr.ud = { ah, qp->qp_num, QKEY } },
		{ 101, NULL, sges + 2, 1, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, .wr.ud = { ah, qp->qp_num, QKEY } },
	};

	check(ibv_post_send(qp, wrs, &bad) && bad == &wrs[1]);
	expect(2, IBV_WC_SUCCESS);
}

int main(void)
{
	open_qp();
	for (int i = 0; i < 3; i++) {
		struct ibv_sge sge = sge_of(inbox, RECEIVE_SIZE);
		struct ibv_recv_wr *bad, wr = { .wr_id = 200 + i, .sg_list = &sge, .num_sge = 1 };

		check(!ibv_post_recv(qp, &wr, &bad));
	}
	post_by_calls();
	post_as_a_list();
	printf("%u\n", qp->qp_num);
	return 0;
}
