/*
 * A provider that drives the rings goes past every verbs hook. But the calls in which it looks at its CQs go through
 * libfabric's public tables of functions, which these hooks reach by way of the objects that lead to them:
 *
 *     fi_fabric() --> fi_trywait(), fi_domain() --> fi_cq_open()   --> fi_cq_read(), fi_cq_sread(), ...
 *                                                   fi_cntr_open() --> fi_cntr_read(), fi_cntr_wait()
 *                                                   fi_av_open()   --> fi_av_remove()
 *                                                   fi_endpoint()  --> fi_trecvmsg(), which may peek
 *
 * If a program bypasses the hooks, by looking fi_fabric() up in libfabric's own handle, the progress thread does their
 * work.
 */
#include "preload/ring_hooks.h"

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_tagged.h>

#include "device/dma.h"
#include "preload/efa_consumer.h"
#include "preload/polling.h"

/* Providers have several functions for one slot, and perhaps a table in each object. Each function gets its own hook.
 */
#define VARIANT_COUNT 8
#define VARIANTS(X, ...) \
	X(0, __VA_ARGS__) \
	X(1, __VA_ARGS__) \
	X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__) X(5, __VA_ARGS__) X(6, __VA_ARGS__) X(7, __VA_ARGS__)

static _Atomic bool is_enabled;
/* One read may call another: fi_cq_read() may call fi_cq_readfrom(), and a provider may read its peer's CQ. */
static __thread bool is_reading __attribute__((tls_model("initial-exec")));

void sim_ring_hooks_enable(void)
{
	store_relaxed(&is_enabled, true);
}

/* The tables are patched in place, since a provider may tell its kinds of CQ apart by their address. */
static void patch_slot(void **slot, void *originals[VARIANT_COUNT], void *const hooks[VARIANT_COUNT])
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	size_t i = 0;

	pthread_mutex_lock(&lock);
	while (i < VARIANT_COUNT && originals[i] && *slot != originals[i] && *slot != hooks[i])
		i++;
	if (i < VARIANT_COUNT && *slot && *slot != hooks[i]) {
		if (!originals[i])
			originals[i] = *slot;
		atomic_thread_fence(memory_order_release);
		/* A table in read-only memory stays as it is. */
		sim_dma_copy_by_syscall(slot, &hooks[i], sizeof(hooks[i]));
	}
	pthread_mutex_unlock(&lock);
}

#define PATCH(table, slot, name) \
	do { \
		if ((table) && (table)->size > offsetof(__typeof__(*(table)), slot)) \
			patch_slot((void **)&(table)->slot, name##_originals, name##_hooks); \
	} while (0)

// NOLINTBEGIN(bugprone-macro-parentheses): parameter lists cannot have more of them
#define DEFINE_VARIANT(variant, type, name, parameters, arguments, around) \
	static type name##_##variant parameters \
	{ \
		type(*const original) parameters = name##_originals[variant]; \
\
		return around(original arguments); \
	}
#define AS_HOOK(variant, name) name##_##variant,
/* around is a macro that takes the call of the provider's function, and gives its result. */
#define HOOK(type, name, parameters, arguments, around) \
	static void *name##_originals[VARIANT_COUNT]; \
	VARIANTS(DEFINE_VARIANT, type, name, parameters, arguments, around) \
	static void *const name##_hooks[VARIANT_COUNT] = { VARIANTS(AS_HOOK, name) }
// NOLINTEND(bugprone-macro-parentheses)

/* The calls that look at the rings */

static ALWAYS_INLINE bool run_engine(void)
{
	return sim_poll_run_engine();
}

static ALWAYS_INLINE bool before_read(void)
{
	is_reading = true;
	return run_engine();
}

/* This run is for what the provider has posted as it progressed. With many QPs it costs too much for an idle read. */
static ALWAYS_INLINE void after_read(bool found_work)
{
	if (load_relaxed(&sim_driver.engine.polls_per_scan) ? found_work : sim_engine_may_have_wqes(&sim_driver.engine))
		found_work |= run_engine();
	is_reading = false;
	/* If the provider polls through verbs, the verbs hooks have counted this poll already. */
	if (!sim_ring_is_direct(&sim_driver.polling.access))
		return;
	if (found_work)
		sim_poll_found_something();
	else
		sim_poll_found_nothing();
}

#define AS_READ(call, has_news) \
	!load_relaxed(&is_enabled) || is_reading ? (call) : ({ \
		const bool found = before_read(); \
		const __typeof__(call) result = (call); \
\
		after_read(found || (has_news)); \
		result; \
	})
/* An error entry is no news: a loop of peeks, as in MPI_Probe, gets one from every read. */
#define AS_CQ_READ(call) AS_READ(call, result > 0)
#define AS_CNTR_READ(call) AS_READ(call, false)

static void before_look(void)
{
	if (load_relaxed(&is_enabled))
		run_engine();
}

#define AFTER_ENGINE(call) (before_look(), call)

/* The program may be about to sleep, and leave its rings and its inbox to the progress thread. */
static void before_sleep(void)
{
	if (!load_relaxed(&is_enabled) || !load_acquire(&sim_driver.attached))
		return;
	run_engine();
	store_relaxed(&sim_driver.polling.recent, false);
	store_relaxed(&sim_driver.engine.self->wants_wake, true);
	if (load_relaxed(&sim_driver.engine.waiting.occupied))
		sim_process_wake(sim_driver.engine.self);
}

static bool begin_wait(void)
{
	if (!load_relaxed(&is_enabled) || !load_acquire(&sim_driver.attached) || !sim_driver_lock())
		return false;
	sim_cq_begin_provider_wait(&sim_driver.engine);
	sim_driver_unlock();
	return true;
}

static void end_wait(bool has_begun, bool may_sleep)
{
	if (has_begun && sim_driver_lock()) {
		sim_cq_end_provider_wait(&sim_driver.engine, may_sleep);
		sim_driver_unlock();
	}
	if (may_sleep)
		before_sleep();
}

#define AS_ARMING(call, may_sleep) \
	({ \
		const bool has_begun = begin_wait(); \
		const __typeof__(call) result = (call); \
\
		end_wait(has_begun, may_sleep); \
		result; \
	})
#define AS_WAIT(call) (before_sleep(), AS_ARMING(call, false))
#define AS_TRYWAIT(call) AFTER_ENGINE(AS_ARMING(call, !result))

HOOK(ssize_t, cq_read, (struct fid_cq * cq, void *entries, size_t count), (cq, entries, count), AS_CQ_READ);
HOOK(ssize_t, cq_readfrom, (struct fid_cq * cq, void *entries, size_t count, fi_addr_t *sources),
     (cq, entries, count, sources), AS_CQ_READ);
HOOK(ssize_t, cq_sread, (struct fid_cq * cq, void *entries, size_t count, const void *condition, int timeout),
     (cq, entries, count, condition, timeout), AS_WAIT);
HOOK(ssize_t, cq_sreadfrom,
     (struct fid_cq * cq, void *entries, size_t count, fi_addr_t *sources, const void *condition, int timeout),
     (cq, entries, count, sources, condition, timeout), AS_WAIT);
HOOK(uint64_t, cntr_read, (struct fid_cntr * cntr), (cntr), AS_CNTR_READ);
HOOK(int, cntr_wait, (struct fid_cntr * cntr, uint64_t threshold, int timeout), (cntr, threshold, timeout), AS_WAIT);
HOOK(int, trywait, (struct fid_fabric * fabric, struct fid **fids, int count), (fabric, fids, count), AS_TRYWAIT);
HOOK(int, av_remove, (struct fid_av * av, fi_addr_t *addresses, size_t count, uint64_t flags),
     (av, addresses, count, flags), AFTER_ENGINE);

#define AS_PEEK(call) (flags & FI_PEEK ? AFTER_ENGINE(call) : (call))
HOOK(ssize_t, trecvmsg, (struct fid_ep * ep, const struct fi_msg_tagged *message, uint64_t flags), (ep, message, flags),
     AS_PEEK);

/* The calls that lead to them. Each has its new object in *opened. */

static void patch_cq(struct fid_cq *cq)
{
	PATCH(cq->ops, read, cq_read);
	PATCH(cq->ops, readfrom, cq_readfrom);
	PATCH(cq->ops, sread, cq_sread);
	PATCH(cq->ops, sreadfrom, cq_sreadfrom);
	sim_efa_consumer_find(cq);
}

static void patch_cntr(struct fid_cntr *cntr)
{
	PATCH(cntr->ops, read, cntr_read);
	PATCH(cntr->ops, readerr, cntr_read);
	PATCH(cntr->ops, wait, cntr_wait);
}

static void patch_av(struct fid_av *av)
{
	PATCH(av->ops, remove, av_remove);
}

static void patch_ep(struct fid_ep *ep)
{
	PATCH(ep->tagged, recvmsg, trecvmsg);
}

static void patch_domain(struct fid_domain *domain);

#define AS_OPEN(call) \
	({ \
		const int error = (call); \
\
		if (!error && *opened) \
			_Generic(*opened, struct fid_cq * \
				 : patch_cq, struct fid_cntr * \
				 : patch_cntr, struct fid_av * \
				 : patch_av, struct fid_ep * \
				 : patch_ep, struct fid_domain * \
				 : patch_domain)(*opened); \
		error; \
	})
#define OPEN_HOOK(name, parent_type, attr_type, type) \
	HOOK(int, name, (struct parent_type * parent, struct attr_type * attr, struct type * *opened, void *context), \
	     (parent, attr, opened, context), AS_OPEN)

OPEN_HOOK(cq_open, fid_domain, fi_cq_attr, fid_cq);
OPEN_HOOK(cntr_open, fid_domain, fi_cntr_attr, fid_cntr);
OPEN_HOOK(av_open, fid_domain, fi_av_attr, fid_av);
OPEN_HOOK(ep_open, fid_domain, fi_info, fid_ep);
OPEN_HOOK(domain_open, fid_fabric, fi_info, fid_domain);

static void patch_domain(struct fid_domain *domain)
{
	PATCH(domain->ops, cq_open, cq_open);
	PATCH(domain->ops, cntr_open, cntr_open);
	PATCH(domain->ops, av_open, av_open);
	PATCH(domain->ops, endpoint, ep_open);
}

void sim_ring_hooks_install(struct fid_fabric *fabric)
{
	PATCH(fabric->ops, domain, domain_open);
	PATCH(fabric->ops, trywait, trywait);
}
