/* The hooks on libefa's polling functions. They run the engine first, and count the CQEs that the program reads. */
#include <errno.h>
#include <infiniband/verbs.h>

#include "preload/polling.h"
#include "util/hook.h"

/* libefa has extended polling functions for one sub-CQ and for several, each with its lock and without. */
#define VARIANTS(X) X(0) X(1) X(2) X(3)

struct poll_ops {
	__typeof__(((struct ibv_cq_ex *)0)->start_poll) start_poll;
	__typeof__(((struct ibv_cq_ex *)0)->next_poll) next_poll;
};

/* libefa's own functions. */
static struct {
	__typeof__(((struct ibv_context_ops *)0)->poll_cq) poll_cq;
	__typeof__(((struct ibv_context_ops *)0)->req_notify_cq) req_notify_cq;
	struct poll_ops variants[4];
} libefa;

static __attribute__((noinline)) void make_progress(void)
{
	if (sim_driver_lock()) {
		sim_engine_progress(&sim_driver.engine);
		sim_driver_unlock();
	}
}

static ALWAYS_INLINE void before_poll(void)
{
	if (!load_acquire(&sim_driver.attached))
		return;
	if (unlikely(!load_relaxed(&sim_driver.polling.recent))) {
		store_relaxed(&sim_driver.polling.recent, true);
		store_relaxed(&sim_driver.polling.access, RING_VERBS);
	}
	if (sim_engine_has_work(&sim_driver.engine))
		make_progress();
}

/* After an overflow, the CQ may look empty from the first poll on. Only that poll shows that nobody else reads it. */
static void note_empty_poll(uint32_t cq_handle)
{
	struct cq *cq = unlikely(load_relaxed(&sim_driver.engine.overflow_suspected)) ?
				sim_own_object(OBJECT_CQ, cq_handle) :
				NULL;

	store_relaxed(&sim_driver.engine.polled_in_vain, true);
	if (cq && sim_ring_is_direct(&cq->access) && sim_driver_lock()) {
		store_relaxed(&cq->access, RING_VERBS);
		sim_cq_review_suspicion(&sim_driver.engine, cq, false);
		sim_driver_unlock();
	}
	sim_poll_found_nothing();
}

/* Counts a CQE as read from its sub-CQ, if its QP or its queue tells which that is. polled must count it first. */
static __attribute__((cold)) void note_sub_cq(struct cq *cq, uint32_t cq_handle, uint32_t qpn,
					      enum ibv_wc_opcode opcode)
{
	const bool receive = opcode & IBV_WC_RECV;
	const uint32_t candidates = receive ? cq->recv_sub_cqs : cq->send_sub_cqs;
	const struct qp *qp = sim_own_object(OBJECT_QP, cq_handle - cq->obj.index + qpn);

	if (candidates && powerof2(candidates))
		add_relaxed(&cq->polled_by_sub[__builtin_ctz(candidates)], 1);
	else if (qp && (receive ? qp->recv_cq : qp->send_cq) == cq)
		add_relaxed(&cq->polled_by_sub[receive ? qp->recv_sub_cq : qp->send_sub_cq], 1);
}

static ALWAYS_INLINE struct cq *after_fruitful_poll(uint32_t cq_handle)
{
	struct cq *cq = sim_own_object(OBJECT_CQ, cq_handle);

	sim_poll_found_something();
	/* The target of unsolicited writes never posts, so only a poll shows that it goes through verbs. */
	if (cq)
		store_relaxed(&cq->access, RING_VERBS);
	return cq;
}

static int poll_cq(struct ibv_cq *verbs_cq, int capacity, struct ibv_wc *completions)
{
	struct cq *cq;
	int found;

	before_poll();
	found = libefa.poll_cq(verbs_cq, capacity, completions);
	if (!found) {
		note_empty_poll(verbs_cq->handle);
		return 0;
	}
	cq = after_fruitful_poll(verbs_cq->handle);
	if (!cq)
		return found;
	/*
	 * libefa consumes a CQE whose QP is gone, and returns an error or leaves the CQE out. The doorbell counts such
	 * CQEs too, but is not rung after an error, and a CQ in external memory has none.
	 */
	if (unlikely(found < 0 || cq->external.start))
		add_relaxed(&cq->polled, MAX(found, 1));
	else
		store_relaxed(&cq->polled, load_relaxed(cq->doorbell));
	for (int i = 0; unlikely(cq->sub_count > 1) && i < found; i++)
		note_sub_cq(cq, verbs_cq->handle, completions[i].qp_num, completions[i].opcode);
	return found;
}

static __attribute__((cold, noinline)) void note_current_sub_cq(struct cq *cq, struct ibv_cq_ex *verbs_cq)
{
	note_sub_cq(cq, verbs_cq->handle, verbs_cq->read_qp_num ? ibv_wc_read_qp_num(verbs_cq) : UINT16_MAX,
		    ibv_wc_read_opcode(verbs_cq));
}

/* A poll is open, so no other thread reads this CQ. */
static ALWAYS_INLINE void note_cqe_read(struct ibv_cq_ex *verbs_cq, int error)
{
	struct cq *cq = after_fruitful_poll(verbs_cq->handle);

	if (!cq)
		return;
	store_relaxed(&cq->polled, load_relaxed(&cq->polled) + 1);
	if (unlikely(cq->sub_count > 1) && !error)
		note_current_sub_cq(cq, verbs_cq);
}

static ALWAYS_INLINE int start_poll(const struct poll_ops *original, struct ibv_cq_ex *cq,
				    struct ibv_poll_cq_attr *attributes)
{
	int error;

	before_poll();
	error = original->start_poll(cq, attributes);
	if (error == ENOENT)
		note_empty_poll(cq->handle);
	else
		note_cqe_read(cq, error);
	return error;
}

static inline int next_poll(const struct poll_ops *original, struct ibv_cq_ex *cq)
{
	const int error = original->next_poll(cq);

	if (error != ENOENT)
		note_cqe_read(cq, error);
	return error;
}

#define DEFINE_HOOKS(variant) \
	static int start_poll_##variant(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attributes) \
	{ \
		return start_poll(&libefa.variants[variant], cq, attributes); \
	} \
	static int next_poll_##variant(struct ibv_cq_ex *cq) \
	{ \
		return next_poll(&libefa.variants[variant], cq); \
	}
#define AS_HOOKS(variant) { start_poll_##variant, next_poll_##variant },

VARIANTS(DEFINE_HOOKS)

/* The next poll overwrites the CQ's doorbell, so the card must read the arm bit now. */
static int req_notify_cq(struct ibv_cq *verbs_cq, int solicited_only)
{
	const int result = libefa.req_notify_cq(verbs_cq, solicited_only);
	struct cq *cq = sim_own_object(OBJECT_CQ, verbs_cq->handle);

	if (cq && sim_driver_lock()) {
		sim_cq_notify(&sim_driver.engine, cq);
		sim_engine_progress(&sim_driver.engine);
		/* The program is about to sleep, and leave waiting work requests to the progress thread. */
		store_relaxed(&sim_driver.polling.recent, false);
		if (load_relaxed(&sim_driver.engine.waiting.occupied))
			sim_process_wake(sim_driver.engine.self);
		sim_driver_unlock();
	}
	return result;
}

static void wrap_variant(struct ibv_cq_ex *cq)
{
	static const struct poll_ops hooks[ARRAY_SIZE(libefa.variants)] = { VARIANTS(AS_HOOKS) };

	for (size_t i = 0; i < ARRAY_SIZE(hooks); i++) {
		struct poll_ops *original = &libefa.variants[i];

		if (!original->start_poll)
			*original = (struct poll_ops){ cq->start_poll, cq->next_poll };
		if (original->start_poll == cq->start_poll && original->next_poll == cq->next_poll) {
			cq->start_poll = hooks[i].start_poll;
			cq->next_poll = hooks[i].next_poll;
			return;
		}
	}
}

void sim_poll_hooks_install(struct cq *cq, struct ibv_cq *verbs_cq)
{
	/* Only once: a tap that has since wrapped these hooks would look like one more variant. */
	if (cq->hooked)
		return;
	cq->hooked = true;
	wrap_variant((struct ibv_cq_ex *)verbs_cq);
	WRAP(libefa, &verbs_cq->context->ops, poll_cq);
	WRAP(libefa, &verbs_cq->context->ops, req_notify_cq);
}
