/* The scheduler. Whoever has the turn draws the next holder, so there is no process in charge that could be late. */
#include "scheduler/turns.h"

#include <errno.h>
#include <sys/prctl.h>

#include "device/memory.h"
#include "preload/run.h"

#define LONGEST_TURN_NS (8 * NS_PER_US)
#define LONGEST_LEAP_NS NS_PER_S
/* Turns with nothing happening, for each node, before time starts to leap. */
#define IDLE_TURNS 4
#define DEATH_CHECK_NS NS_PER_MS

__thread bool takes_turns;
static void (*turn_callback)(void);

/* A node's process has the slot of that number. */
static struct process *process_of(uint32_t node)
{
	return &driver.engine.fabric->processes[node];
}

bool srdlab_sched_node_alive(uint32_t node)
{
	return process_alive(process_of(node));
}

static uint32_t first_alive_from(const struct fabric *fabric, uint64_t start)
{
	while (!srdlab_sched_node_alive(start % fabric->node_count))
		start++;
	return start % fabric->node_count;
}

uint64_t srdlab_sched_bytes_delivered(void)
{
	struct fabric *fabric = driver.engine.fabric;
	uint64_t sum = 0;

	for (const struct card *card = fabric->cards; card < fabric->cards + fabric->card_count; card++)
		sum += counter_value(fabric, card, COUNTER_recv_bytes) +
		       counter_value(fabric, card, COUNTER_rdma_read_resp_bytes) +
		       counter_value(fabric, card, COUNTER_rdma_write_recv_bytes);
	return sum;
}

void srdlab_sched_note_progress(void)
{
	driver.engine.fabric->turns.idle = 0;
}

/* While things happen, a node keeps the turn for as long as the seed likes. Otherwise it goes round, and time leaps. */
static void hand_on(struct fabric *fabric)
{
	struct turns *turns = &fabric->turns;
	const uint64_t draw = mix(fabric->seed, turns->count++), carried = srdlab_sched_bytes_delivered();
	const uint64_t switch_odds = 1 << mix(fabric->seed, UINT64_MAX - 1) % 4;
	uint64_t next = load_relaxed(&turns->holder), time_ns = NS_PER_US + (draw >> 32) % LONGEST_TURN_NS;

	turns->idle = carried == turns->carried ? turns->idle + 1 : 0;
	turns->carried = carried;
	if (turns->idle / fabric->node_count >= IDLE_TURNS) {
		const uint64_t doublings = turns->idle / fabric->node_count - IDLE_TURNS;

		time_ns = MIN(time_ns << MIN(doublings, 32), LONGEST_LEAP_NS / fabric->node_count);
		next++;
	} else if (draw % switch_odds == 0) {
		next = (uint16_t)(draw >> 16);
	}
	add_relaxed(&fabric->virtual_ns, time_ns);
	next = first_alive_from(fabric, next);
	store_release(&turns->holder, next);
	if (next != driver.engine.node)
		process_wake(process_of(next));
}

static void await_turn(struct fabric *fabric)
{
	for (;;) {
		const uint32_t futex_seen = atomic_load(&driver.engine.self->wake_futex);

		if (load_acquire(&fabric->turns.joined) == fabric->node_count) {
			const uint32_t holder = load_acquire(&fabric->turns.holder);

			if (holder == driver.engine.node)
				return;
			/* The second look tells one that died with the turn from one that handed it on and then died.
			 */
			if (!srdlab_sched_node_alive(holder) && first_alive_from(fabric, 0) == driver.engine.node &&
			    load_acquire(&fabric->turns.holder) == holder) {
				hand_on(fabric);
				continue;
			}
		}
		process_sleep(driver.engine.self, futex_seen, DEATH_CHECK_NS);
	}
}

static void step_device(void)
{
	if (driver_lock()) {
		engine_step(&driver.engine);
		driver_unlock();
	}
}

void srdlab_sched_yield(void)
{
	hand_on(driver.engine.fabric);
	await_turn(driver.engine.fabric);
	step_device();
	turn_callback();
}

struct srdlab_fabric *srdlab_sched_join(void (*on_turn)(void))
{
	struct srdlab_fabric *fabric = run_fabric();
	struct process *self;

	if (!fabric)
		return NULL;
	self = &fabric->shared->processes[current_run()->node];
	if (!fabric->shared->virtual_clock || !process_attach_to(fabric->shared, self, current_run()->node)) {
		errno = EINVAL;
		return NULL;
	}
	prctl(PR_SET_PTRACER, (unsigned long)fabric->shared->launcher_pid);
	memory_guard_copies();
	engine_init(&driver.engine, fabric->shared, self, current_run()->node);
	store_relaxed(&driver.crowded, true);
	store_release(&driver.attached, true);
	turn_callback = on_turn;

	atomic_fetch_add(&fabric->shared->turns.joined, 1);
	process_wake(process_of(0));
	await_turn(fabric->shared);
	takes_turns = true;
	return fabric;
}

/* A process that has not joined cannot be given a card. */
int pacer_start(struct fabric *fabric, uint32_t node)
{
	return ENODEV;
}

void pacer_give_way(void)
{
	if (takes_turns)
		srdlab_sched_yield();
}

uint64_t srdlab_sched_now_ns(void)
{
	return fabric_now_ns(driver.engine.fabric);
}

bool srdlab_sched_read_memory(uint32_t node, uint64_t address, void *copy, size_t length)
{
	return srdlab_sched_node_alive(node) &&
	       !memory_copy_remote(process_of(node)->pid, address, copy, length, false);
}

static uint32_t count_own(enum object_kind kind)
{
	struct fabric *fabric = driver.engine.fabric;
	const struct card *card = fabric_card(fabric, driver.engine.node, 0);
	uint32_t found = 0;

	for (uint32_t index = 0; object_next(fabric, card, kind, &index);)
		found++;
	return found;
}

struct srdlab_object_counts srdlab_sched_count_objects(void)
{
	return (struct srdlab_object_counts){ count_own(OBJECT_AH), count_own(OBJECT_MR), count_own(OBJECT_CQ),
					      count_own(OBJECT_QP) };
}
