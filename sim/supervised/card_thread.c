/*
 * The progress thread of a supervised process. It needs no polling: the supervisor wakes it whenever another thread of
 * the process has run, and so may have rung a doorbell.
 */
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "preload/progress_thread.h"
#include "supervised/supervised.h"

void sim_supervisor_request(enum request request, uint64_t card_due_ns)
{
	const int saved_errno = errno;

	syscall(SYS_supervisor, (long)request, card_due_ns);
	errno = saved_errno;
}

uint64_t sim_supervised_step_card(bool wants_wake)
{
	struct engine *engine = &sim_driver.engine;
	uint64_t due_ns;
	bool found;

	if (!load_acquire(&sim_driver.attached) || !sim_driver_lock())
		return NEVER;
	engine->copy_by_syscall |= wants_wake;
	store_relaxed(&engine->self->wants_wake, wants_wake);
	found = sim_engine_step(engine);
	due_ns = load_relaxed(&engine->waiting.occupied) ? load_relaxed(&engine->waiting.next_due_ns) : NEVER;
	sim_driver_unlock();
	if (found)
		sim_supervisor_request(REQUEST_PROGRESS, due_ns);
	return due_ns;
}

__attribute__((noreturn)) static void run_card(struct engine *engine)
{
	sim_supervisor_request(REQUEST_CARD_THREAD, NEVER);
	for (;;) {
		const uint32_t futex_seen = atomic_load(&engine->self->wake_futex);
		const uint64_t due_ns = sim_supervised_step_card(true), now_ns = sim_fabric_now_ns(engine->fabric);

		sim_process_sleep(engine->self, futex_seen, due_ns == NEVER ? NEVER : due_ns - MIN(due_ns, now_ns));
		if (load_relaxed(&engine->fabric->schedule.card_is_alone))
			exit(0);
	}
}

int sim_supervised_start_card(struct model *model, uint32_t node)
{
	store_relaxed(&sim_driver.oversubscribed, true);
	return sim_progress_thread_start(model, node, run_card);
}
