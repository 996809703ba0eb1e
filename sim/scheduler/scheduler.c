/* The running rank draws its successor from the seed, so no process is in charge that could be late. */
#include "scheduler/thread.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "device/dma.h"
#include "fabric/policy.h"
#include "preload/run.h"

#define LONGEST_SLICE_NS (8 * NS_PER_US)
#define LONGEST_LEAP_NS NS_PER_S
/* Time starts to leap once every rank has had this many slices without progress. */
#define IDLE_SLICES 4
#define DEATH_CHECK_NS NS_PER_MS
#define EXIT_CHECKS 10000
#define MAX_RANKS 64

__thread bool sim_sched_joined;
uint32_t sim_sched_rank;
static uint32_t ranks;
static void (*scheduled_callback)(void);

/* A rank's process has the slot of that number. */
static struct process *process_of(uint32_t rank)
{
	return &sim_driver.engine.fabric->processes[rank];
}

bool srdlab_sched_rank_alive(uint32_t rank)
{
	return sim_process_alive(process_of(rank));
}

static uint32_t first_alive_from(uint64_t start)
{
	while (!srdlab_sched_rank_alive(start % ranks))
		start++;
	return start % ranks;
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

uint64_t srdlab_sched_cqes_written(void)
{
	const struct cq *cq;
	uint64_t sum = 0;

	LIST_FOREACH(cq, &sim_driver.engine.cqs, link)
		sum += load_relaxed(&cq->produced_total);
	return sum;
}

void srdlab_sched_note_progress(void)
{
	sim_driver.engine.fabric->schedule.idle_slices = 0;
}

/* While the run makes progress, the seed decides when to switch ranks. When idle, they go in turn, and time leaps. */
static void schedule_next(struct fabric *fabric)
{
	struct schedule *schedule = &fabric->schedule;
	const uint64_t draw = mix(fabric->seed, schedule->slices++), delivered = srdlab_sched_bytes_delivered();
	uint64_t next = load_relaxed(&schedule->running), time_ns = NS_PER_US + (draw >> 32) % LONGEST_SLICE_NS;

	schedule->idle_slices = delivered == schedule->delivered ? schedule->idle_slices + 1 : 0;
	schedule->delivered = delivered;
	if (schedule->idle_slices / ranks >= IDLE_SLICES) {
		const uint64_t doublings = schedule->idle_slices / ranks - IDLE_SLICES;

		time_ns = MIN(time_ns << MIN(doublings, 32), LONGEST_LEAP_NS / ranks);
		next++;
	} else if (sim_policy_switches(fabric, draw)) {
		next = sim_policy_pick(draw, ranks);
	}
	add_relaxed(&fabric->virtual_ns, time_ns);
	next = first_alive_from(next);
	store_release(&schedule->running, next);
	if (next != sim_sched_rank)
		sim_process_wake(process_of(next));
}

static void wait_until_scheduled(struct fabric *fabric)
{
	for (;;) {
		const uint32_t futex_seen = atomic_load(&sim_driver.engine.self->wake_futex);

		if (load_acquire(&fabric->schedule.joined) == ranks) {
			const uint32_t running = load_acquire(&fabric->schedule.running);

			if (running == sim_sched_rank)
				return;
			/*
			 * If the running rank has died, the first live one schedules for it. The second read rules out
			 * that it had chosen a successor before it died.
			 */
			if (!srdlab_sched_rank_alive(running) && first_alive_from(0) == sim_sched_rank &&
			    load_acquire(&fabric->schedule.running) == running) {
				schedule_next(fabric);
				continue;
			}
		}
		sim_process_sleep(sim_driver.engine.self, futex_seen, DEATH_CHECK_NS);
	}
}

/*
 * The kernel marks a process's slot as dead before it closes the process's descriptors. Until it has, whether a peer
 * finds the process's sockets open would depend on the machine's timing.
 */
static void wait_for_exits(void)
{
	static bool has_exited[MAX_RANKS];

	for (uint32_t rank = 0; rank < ranks; rank++) {
		if (has_exited[rank] || srdlab_sched_rank_alive(rank))
			continue;
		for (int i = 0; i < EXIT_CHECKS && !kill((pid_t)process_of(rank)->pid, 0); i++)
			syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0,
				&(struct timespec){ .tv_nsec = DEATH_CHECK_NS }, NULL);
		has_exited[rank] = true;
	}
}

/* Returns whether the card had any work. */
static bool step_device(void)
{
	bool found;

	if (!sim_driver_lock())
		return true;
	found = sim_engine_step(&sim_driver.engine);
	sim_driver_unlock();
	return found;
}

static bool yield_and_step(void)
{
	bool found;

	schedule_next(sim_driver.engine.fabric);
	wait_until_scheduled(sim_driver.engine.fabric);
	wait_for_exits();
	found = step_device();
	scheduled_callback();
	return found;
}

void srdlab_sched_yield(void)
{
	yield_and_step();
}

void sim_sched_wait_for_card(void)
{
	bool found = step_device();

	while (!found && load_relaxed(&sim_driver.engine.waiting.occupied))
		found = yield_and_step();
}

struct srdlab_fabric *srdlab_sched_join(uint32_t rank, uint32_t rank_count, void (*on_scheduled)(void))
{
	static struct srdlab_fabric handle = { .fd = -1 };
	struct model *model = sim_run_model();
	struct process *self;

	if (!model)
		return NULL;
	self = rank < rank_count && rank_count <= MAX_RANKS ? &model->fabric.processes[rank] : NULL;
	if (!self || !model->fabric.virtual_clock || !sim_attach_process_at(model, self, sim_run_get()->node)) {
		errno = EINVAL;
		return NULL;
	}
	prctl(PR_SET_PTRACER, (unsigned long)model->fabric.launcher_pid);
	store_relaxed(&sim_driver.oversubscribed, true);
	sim_driver_start_engine(model, self, sim_run_get()->node);
	sim_sched_rank = rank;
	ranks = rank_count;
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

void sim_sched_yield_if_joined(void)
{
	const int saved_errno = errno;

	if (sim_sched_joined)
		srdlab_sched_yield();
	errno = saved_errno;
}

__attribute__((constructor)) static void replace_progress_thread(void)
{
	static const struct progress_ops ops = { .start = refuse_start, .yield = sim_sched_yield_if_joined };

	sim_driver.progress = &ops;
}

uint64_t srdlab_sched_now_ns(void)
{
	return sim_fabric_now_ns(sim_driver.engine.fabric);
}

bool srdlab_sched_read_memory(uint32_t rank, uint64_t address, void *copy, size_t length)
{
	return srdlab_sched_rank_alive(rank) &&
	       !sim_dma_copy_remote(process_of(rank)->pid, &(struct shared_iovec){ address, length }, copy, length,
				    false);
}

static uint32_t count_own(enum object_kind kind)
{
	struct model *model = sim_driver.engine.model;
	const struct card *card = sim_card_at(model, sim_driver.engine.node, 0);
	const struct object *obj;
	uint32_t found = 0;

	for (uint32_t index = 0; (obj = sim_object_next(model, card, kind, &index));)
		found += load_relaxed(&obj->owner) == sim_driver.engine.number;
	return found;
}

struct srdlab_object_counts srdlab_sched_count_objects(void)
{
	return (struct srdlab_object_counts){ count_own(OBJECT_AH), count_own(OBJECT_MR), count_own(OBJECT_CQ),
					      count_own(OBJECT_QP) };
}
