/* What the hooks on the data path share, those of verbs and those of libfabric. */
#ifndef SIM_PRELOAD_POLLING_H
#define SIM_PRELOAD_POLLING_H

#include "preload/driver.h"

/* How many empty polls in a row make a program yield its core. */
#define POLLS_WHEN_OVERSUBSCRIBED 2
#define POLLS_WITH_SPARE_CORES 512

/* NULL for what a forked child has inherited: the parent's progress thread serves that. */
static inline void *sim_own_object(enum object_kind kind, uint32_t handle)
{
	struct object *obj =
		load_acquire(&sim_driver.attached) ? sim_object_by_handle(sim_driver.engine.model, kind, handle) : NULL;

	return obj && load_relaxed(&obj->owner) == sim_driver.engine.number ? obj : NULL;
}

static inline void sim_poll_found_something(void)
{
	store_relaxed(&sim_driver.polling.empty, 0);
}

static inline void sim_poll_found_nothing(void)
{
	const uint32_t polls = load_relaxed(&sim_driver.polling.empty) + 1;
	const uint32_t limit =
		load_relaxed(&sim_driver.oversubscribed) ? POLLS_WHEN_OVERSUBSCRIBED : POLLS_WITH_SPARE_CORES;

	store_relaxed(&sim_driver.polling.empty, polls >= limit ? 0 : polls);
	if (polls >= limit)
		sim_driver.progress->yield();
}

static __attribute__((noinline, unused)) bool sim_poll_enter_engine(void)
{
	bool found;

	if (!sim_driver_lock())
		return false;
	found = sim_engine_scan_sqs(&sim_driver.engine);
	found |= sim_engine_has_work(&sim_driver.engine) && sim_engine_progress(&sim_driver.engine);
	sim_driver.polling.hits += found;
	sim_driver_unlock();
	return found;
}

/* Serves the rings that the program drives itself, and places what the inbox holds. True if there was any work. */
static ALWAYS_INLINE bool sim_poll_run_engine(void)
{
	struct engine *engine = &sim_driver.engine;

	if (!load_acquire(&sim_driver.attached))
		return false;
	store_relaxed(&sim_driver.polling.recent, true);
	return (sim_engine_has_work(engine) || sim_engine_may_have_wqes(engine)) && sim_poll_enter_engine();
}

struct ibv_cq;

/* poll_hooks.c: puts the hooks into the verbs structs of a CQ and its context. */
void sim_poll_hooks_install(struct cq *cq, struct ibv_cq *verbs_cq);

#endif
