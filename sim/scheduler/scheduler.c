/* The running node draws its successor from the seed, so no process is in charge that could be late. */
#include "scheduler/thread.h"

#include <errno.h>
#include <sys/prctl.h>

#include "device/dma.h"
#include "preload/run.h"

#define LONGEST_SLICE_NS (8 * NS_PER_US)
#define LONGEST_LEAP_NS NS_PER_S
/* Time starts to leap once every node has had this many slices without progress. */
#define IDLE_SLICES 4
#define DEATH_CHECK_NS NS_PER_MS

__thread bool sim_sched_joined;
static void (*scheduled_callback)(void);

/* A node's process has the slot of that number. */
static struct process *process_of(uint32_t node)
{
	return &sim_driver.engine.fabric->processes[node];
}

bool srdlab_sched_node_alive(uint32_t node)
{
	return sim_process_alive(process_of(node));
}

static uint32_t first_alive_from(const struct fabric *fabric, uint64_t start)
{
	while (!srdlab_sched_node_alive(start % fabric->node_count))
		start++;
	return start % fabric->node_count;
}

uint64_t srdlab_sched_bytes_delivered(void)
{
	struct model *model = sim_driver.engine.model;
	uint64_t sum = 0;

	for (const struct card *card = model->cards; card < model->cards + model->card_count; card++)
		sum += sim_counter_value(model, card, COUNTER_recv_bytes) +
		       sim_counter_value(model, card, COUNTER_rdma_read_resp_bytes) +
		       sim_counter_value(model, card, COUNTER_rdma_write_recv_bytes);
	return sum;
}

void srdlab_sched_note_progress(void)
{
	sim_driver.engine.fabric->schedule.idle_slices = 0;
}

/* While the run makes progress, the seed decides when to switch nodes. When idle, they go in turn, and time leaps. */
static void schedule_next(struct fabric *fabric)
{
	struct schedule *schedule = &fabric->schedule;
	const uint64_t draw = mix(fabric->seed, schedule->slices++), delivered = srdlab_sched_bytes_delivered();
	const uint64_t switch_odds = 1 << mix(fabric->seed, UINT64_MAX - 1) % 4;
	uint64_t next = load_relaxed(&schedule->running), time_ns = NS_PER_US + (draw >> 32) % LONGEST_SLICE_NS;

	schedule->idle_slices = delivered == schedule->delivered ? schedule->idle_slices + 1 : 0;
	schedule->delivered = delivered;
	if (schedule->idle_slices / fabric->node_count >= IDLE_SLICES) {
		const uint64_t doublings = schedule->idle_slices / fabric->node_count - IDLE_SLICES;

		time_ns = MIN(time_ns << MIN(doublings, 32), LONGEST_LEAP_NS / fabric->node_count);
		next++;
	} else if (draw % switch_odds == 0) {
		next = (uint16_t)(draw >> 16);
	}
	add_relaxed(&fabric->virtual_ns, time_ns);
	next = first_alive_from(fabric, next);
	store_release(&schedule->running, next);
	if (next != sim_driver.engine.node)
		sim_process_wake(process_of(next));
}

static void wait_until_scheduled(struct fabric *fabric)
{
	for (;;) {
		const uint32_t futex_seen = atomic_load(&sim_driver.engine.self->wake_futex);

		if (load_acquire(&fabric->schedule.joined) == fabric->node_count) {
			const uint32_t running = load_acquire(&fabric->schedule.running);

			if (running == sim_driver.engine.node)
				return;
			/*
			 * If the running node has died, the first live one schedules for it. The second read rules out
			 * that it had chosen a successor before it died.
			 */
			if (!srdlab_sched_node_alive(running) &&
			    first_alive_from(fabric, 0) == sim_driver.engine.node &&
			    load_acquire(&fabric->schedule.running) == running) {
				schedule_next(fabric);
				continue;
			}
		}
		sim_process_sleep(sim_driver.engine.self, futex_seen, DEATH_CHECK_NS);
	}
}

static void step_device(void)
{
	if (sim_driver_lock()) {
		sim_engine_step(&sim_driver.engine);
		sim_driver_unlock();
	}
}

void srdlab_sched_yield(void)
{
	schedule_next(sim_driver.engine.fabric);
	wait_until_scheduled(sim_driver.engine.fabric);
	step_device();
	scheduled_callback();
}

struct srdlab_fabric *srdlab_sched_join(void (*on_scheduled)(void))
{
	static struct srdlab_fabric handle = { .fd = -1 };
	struct model *model = sim_run_model();
	struct process *self;

	if (!model)
		return NULL;
	self = &model->fabric.processes[sim_run_get()->node];
	if (!model->fabric.virtual_clock || !sim_attach_process_at(model, self, sim_run_get()->node)) {
		errno = EINVAL;
		return NULL;
	}
	prctl(PR_SET_PTRACER, (unsigned long)model->fabric.launcher_pid);
	sim_dma_install_guard();
	store_relaxed(&sim_driver.oversubscribed, true);
	sim_driver_start_engine(model, self, sim_run_get()->node);
	scheduled_callback = on_scheduled;

	atomic_fetch_add(&model->fabric.schedule.joined, 1);
	sim_process_wake(process_of(0));
	wait_until_scheduled(&model->fabric);
	sim_sched_joined = true;
	handle.model = model;
	return &handle;
}

/* A process that has not joined cannot be given a card. */
static int refuse_start(struct model *model, uint32_t node)
{
	return ENODEV;
}

static void yield_if_joined(void)
{
	if (sim_sched_joined)
		srdlab_sched_yield();
}

__attribute__((constructor)) static void replace_progress_thread(void)
{
	static const struct progress_ops ops = { .start = refuse_start, .yield = yield_if_joined };

	sim_driver.progress = &ops;
}

uint64_t srdlab_sched_now_ns(void)
{
	return sim_fabric_now_ns(sim_driver.engine.fabric);
}

bool srdlab_sched_read_memory(uint32_t node, uint64_t address, void *copy, size_t length)
{
	return srdlab_sched_node_alive(node) &&
	       !sim_dma_copy_remote(process_of(node)->pid, address, copy, length, false);
}

static uint32_t count_own(enum object_kind kind)
{
	struct model *model = sim_driver.engine.model;
	const struct card *card = sim_card_at(model, sim_driver.engine.node, 0);
	uint32_t found = 0;

	for (uint32_t index = 0; sim_object_next(model, card, kind, &index);)
		found++;
	return found;
}

struct srdlab_object_counts srdlab_sched_count_objects(void)
{
	return (struct srdlab_object_counts){ count_own(OBJECT_AH), count_own(OBJECT_MR), count_own(OBJECT_CQ),
					      count_own(OBJECT_QP) };
}
