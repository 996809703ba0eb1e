/* The tap's hooks on polling. They count receives, and match send completions to the outstanding work requests. */
#include "tap/tap.h"
#include "util/hook.h"

static struct ibv_context_ops context_driver;

/* The statuses of the log are an EFA card's, which has them in vendor_err. A connected QP's are translated. */
static uint8_t status_of(const struct ibv_wc *completion)
{
	switch (completion->status) {
	case IBV_WC_WR_FLUSH_ERR:
		return STATUS_FLUSHED;
	case IBV_WC_REM_ACCESS_ERR:
		return STATUS_BAD_ADDRESS;
	case IBV_WC_RNR_RETRY_EXC_ERR:
		return STATUS_RNR;
	case IBV_WC_RETRY_EXC_ERR:
		return STATUS_UNRESPONSIVE;
	default:
		return completion->vendor_err;
	}
}

static int poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *completions)
{
	const int found = context_driver.poll_cq(cq, capacity, completions);

	for (const struct ibv_wc *each = completions; each < completions + found && !sim_tap_cq_is_ignored(cq);
	     each++) {
		if (!each->status && each->opcode & IBV_WC_RECV)
			sim_tap_count(&sim_tap_get()->received, 1, each->byte_len);
		sim_tap_wr_completed(cq, each->wr_id, each->status, status_of(each));
	}
	return found;
}

static int polled(struct ibv_cq_ex *cq, int error)
{
	if (!error && !cq->status && ibv_wc_read_opcode(cq) & IBV_WC_RECV)
		sim_tap_count(&sim_tap_get()->received, 1, cq->read_byte_len ? ibv_wc_read_byte_len(cq) : 0);
	if (!error)
		sim_tap_wr_completed(cq, cq->wr_id, cq->status, cq->status ? ibv_wc_read_vendor_err(cq) : 0);
	return error;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attributes)
{
	return polled(cq, sim_tap_originals(cq)->cq.start_poll(cq, attributes));
}

static int next_poll(struct ibv_cq_ex *cq)
{
	return polled(cq, sim_tap_originals(cq)->cq.next_poll(cq));
}

void sim_tap_hook_completions(struct ibv_qp *qp, bool extended)
{
	/* A driver with extended QPs gives every CQ room for the extended struct. */
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)qp->send_cq;

	WRAP(context_driver, &qp->context->ops, poll_cq);
	if (extended && cq->start_poll != start_poll) {
		struct ibv_cq_ex *driver = &sim_tap_new_originals(cq)->cq;

		WRAP(*driver, cq, start_poll);
		WRAP(*driver, cq, next_poll);
	}
}
