#include "device/pages.h"

#include <infiniband/verbs.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "device/engine.h"
#include "device/inbox_lock.h"
#include "device/mappings.h"

/* A signal handler may unmap memory while its thread has the lock. */
static __thread bool holds_lock __attribute__((tls_model("initial-exec")));

/* No mutex, since libc unmaps memory at times when a sanitizer's wrapper of mutexes has let go of the thread. */
static void lock(struct pins *pins)
{
	holds_lock = true;
	while (atomic_exchange(&pins->locked, true))
		sched_yield();
}

static void unlock(struct pins *pins)
{
	store_release(&pins->locked, false);
	holds_lock = false;
}

/* The next MR with pages in the range. The one before may have left the tree. */
static struct mr *next_pinning(struct engine *engine, uint64_t start, uint64_t end, const struct mr *after)
{
	struct interval *next =
		sim_interval_next(load_relaxed(&engine->pins.root), start, end, after ? &after->pages : NULL);

	return next ? container_of(next, struct mr, pages) : NULL;
}

static void leave_tree(struct pins *pins, const struct mr *mr)
{
	store_relaxed(&pins->root, sim_interval_remove(load_relaxed(&pins->root), &mr->pages));
}

static void enter_tree(struct pins *pins, struct mr *mr)
{
	store_relaxed(&pins->root, sim_interval_insert(load_relaxed(&pins->root), &mr->pages));
}

static void leave_moved(struct pins *pins, struct mr *mr)
{
	if (!mr->moved_link.le_prev)
		return;
	LIST_REMOVE(mr, moved_link);
	mr->moved_link.le_prev = NULL;
	store_relaxed(&pins->has_moved, !LIST_EMPTY(&pins->moved));
}

/* NULL for the number 0. */
static struct replacement *pooled(struct model *model, uint32_t owner, uint32_t number)
{
	if (!owner || !number)
		return NULL;
	return (struct replacement *)sim_fabric_element(&model->fabric, &model->replacements, owner - 1) + number - 1;
}

static struct replacement *next_of(struct engine *engine, const struct replacement *replacement)
{
	return pooled(engine->model, engine->number, load_relaxed(&replacement->next));
}

/* 0 if the pool is empty. */
static uint32_t take_from_pool(struct engine *engine)
{
	struct pins *pins = &engine->pins;
	const uint32_t number = pins->first_free;

	if (!number)
		return pins->pool_used < MAX_REPLACEMENTS ? ++pins->pool_used : 0;
	pins->first_free = load_relaxed(&pooled(engine->model, engine->number, number)->next);
	return number;
}

static void return_to_pool(struct engine *engine, const struct mr *mr)
{
	struct replacement *last = next_of(engine, &mr->replacement);

	if (!last)
		return;
	while (next_of(engine, last))
		last = next_of(engine, last);
	store_relaxed(&last->next, engine->pins.first_free);
	engine->pins.first_free = load_relaxed(&mr->replacement.next);
}

void sim_pages_pin(struct engine *engine, struct mr *mr)
{
	const uint64_t page_size = engine->fabric->page_size;
	struct pins *pins = &engine->pins;

	mr->pages.start = mr->address - mr->address % page_size;
	mr->pages.end = align_up(mr->address + mr->length, page_size);
	pins->bytes += mr->pages.end - mr->pages.start;
	lock(pins);
	mr->pages.id = ++pins->registrations;
	enter_tree(pins, mr);
	unlock(pins);
}

void sim_pages_unpin(struct engine *engine, struct mr *mr)
{
	struct pins *pins = &engine->pins;

	pins->bytes -= mr->pages.end - mr->pages.start;
	lock(pins);
	leave_tree(pins, mr);
	leave_moved(pins, mr);
	return_to_pool(engine, mr);
	unlock(pins);
}

static bool may_lock(const struct engine *engine)
{
	return !holds_lock && (uint32_t)getpid() == engine->self->pid;
}

bool sim_pages_are_pinned(struct engine *engine, uint64_t start, uint64_t end)
{
	bool pinned;

	if (start >= end || !load_relaxed(&engine->pins.root) || !may_lock(engine))
		return false;
	lock(&engine->pins);
	pinned = next_pinning(engine, start, end, NULL);
	unlock(&engine->pins);
	return pinned;
}

uint64_t sim_pages_freeze(struct engine *engine, uint64_t start, uint64_t end)
{
	uint64_t registrations;

	lock(&engine->pins);
	atomic_fetch_add(&engine->inbox->freezes, 1);
	for (struct mr *mr = NULL; (mr = next_pinning(engine, start, end, mr));) {
		atomic_store(&mr->was_frozen, true);
		if (mr->access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE))
			sim_hazard_end_copies(engine->fabric, mr);
	}
	sim_inbox_await_sender(engine->model, engine->inbox, &engine->self->freeze_hazard);
	registrations = engine->pins.registrations;
	unlock(&engine->pins);
	return registrations;
}

bool sim_pages_are_frozen(const struct inbox *inbox, const struct mr *mr)
{
	return atomic_load(&inbox->freezes) && mr && atomic_load(&mr->was_frozen);
}

void sim_pages_thaw(struct engine *engine)
{
	atomic_fetch_sub(&engine->inbox->freezes, 1);
}

static bool covers(const struct replacement *replacement, uint64_t start, uint64_t end)
{
	return load_relaxed(&replacement->start) <= start && end <= load_relaxed(&replacement->end);
}

/* A heap that shrinks in many steps then takes one record. */
static bool extend(struct replacement *old, const struct replacement *new)
{
	if (old->call != new->call || old->by_libc != new->by_libc || new->start > old->end || old->start > new->end)
		return false;
	store_relaxed(&old->start, MIN(old->start, new->start));
	store_relaxed(&old->end, MAX(old->end, new->end));
	return true;
}

static void fill(struct replacement *record, const struct replacement *new)
{
	store_relaxed(&record->start, new->start);
	store_relaxed(&record->end, new->end);
	store_relaxed(&record->next, 0);
	record->call = new->call;
	record->by_libc = new->by_libc;
}

/* An MR's records are in the order of their calls, so that a search finds the call which took the pinned page. */
static void add_replacement(struct engine *engine, struct mr *mr, const struct replacement *new)
{
	const uint64_t start = MAX(new->start, mr->pages.start), end = MIN(new->end, mr->pages.end);
	struct replacement *last = NULL;
	uint32_t number;

	if (!load_relaxed(&mr->has_lost_pages)) {
		fill(&mr->replacement, new);
		store_release(&mr->has_lost_pages, true);
		return;
	}
	for (struct replacement *each = &mr->replacement; each; each = next_of(engine, each)) {
		if (covers(each, start, end))
			return;
		last = each;
	}
	if (extend(last, new))
		return;
	number = take_from_pool(engine);
	if (number) {
		fill(pooled(engine->model, engine->number, number), new);
		store_release(&last->next, number);
	} else {
		store_relaxed(&engine->pins.has_overflowed, true);
	}
}

void sim_pages_replace(struct engine *engine, const struct replacement *replacement, uint64_t registrations)
{
	if (replacement->start >= replacement->end)
		return;
	lock(&engine->pins);
	for (struct mr *mr = NULL; (mr = next_pinning(engine, replacement->start, replacement->end, mr));) {
		if (mr->pages.id > registrations)
			continue;
		add_replacement(engine, mr, replacement);
		/* MADV_REMOVE takes the pages out of the shared object too. */
		if (replacement->call == REPLACED_BY_MADVISE)
			mr->backing.device = 0;
		if (!mr->backing.device && covers(replacement, mr->pages.start, mr->pages.end))
			leave_tree(&engine->pins, mr);
	}
	unlock(&engine->pins);
}

static void move(struct pins *pins, struct mr *mr, uint64_t distance)
{
	leave_tree(pins, mr);
	leave_moved(pins, mr);
	mr->address += distance;
	mr->pages.start += distance;
	mr->pages.end += distance;
	mr->moved_by += distance;
	enter_tree(pins, mr);
	if (mr->moved_by) {
		LIST_INSERT_HEAD(&pins->moved, mr, moved_link);
		store_relaxed(&pins->has_moved, true);
	}
}

void sim_pages_move(struct engine *engine, uint64_t start, uint64_t end, uint64_t to, uint64_t registrations)
{
	struct interval *next, place = { 0 };

	lock(&engine->pins);
	while ((next = sim_interval_next(load_relaxed(&engine->pins.root), start, end, &place))) {
		struct mr *mr = container_of(next, struct mr, pages);

		place = *next;
		if (place.id <= registrations && start <= place.start && place.end <= end &&
		    !load_relaxed(&mr->has_lost_pages))
			move(&engine->pins, mr, to - start);
	}
	unlock(&engine->pins);
}

static bool is_free(uint64_t start, uint64_t end)
{
	struct mapping_list list;
	struct mapping mapping;
	bool is_taken;

	if (!sim_mappings_open(&list, false))
		return false;
	is_taken = sim_mappings_next(&list, start, &mapping) && mapping.start < end;
	sim_mappings_close(&list);
	return !is_taken;
}

void sim_pages_check_moved(struct engine *engine)
{
	struct pins *pins = &engine->pins;

	if (!load_relaxed(&pins->has_moved) || !may_lock(engine))
		return;
	lock(pins);
	for (struct mr *mr = LIST_FIRST(&pins->moved), *next; mr; mr = next) {
		next = LIST_NEXT(mr, moved_link);
		if (is_free(mr->pages.start - mr->moved_by, mr->pages.end - mr->moved_by))
			continue;
		add_replacement(engine, mr,
				&(struct replacement){ mr->pages.start, mr->pages.end, .call = REPLACED_BY_MREMAP });
		leave_tree(pins, mr);
		leave_moved(pins, mr);
	}
	unlock(pins);
}

/* Calls visit for each MR in the range, with what is now mapped at its pages. */
static void visit_backings(struct engine *engine, uint64_t start, uint64_t end,
			   void (*visit)(struct engine *engine, struct mr *mr, struct backing now))
{
	struct mapping mapping = { 0 };
	struct mapping_list list;

	if (!sim_pages_are_pinned(engine, start, end) || !sim_mappings_open(&list, false))
		return;
	lock(&engine->pins);
	for (struct mr *mr = NULL; (mr = next_pinning(engine, start, end, mr));) {
		const uint64_t first = mr->pages.start;
		struct backing now = { 0 };

		if (first >= mapping.end && !sim_mappings_next(&list, first, &mapping))
			break;
		if (mapping.shared && mapping.start <= first && mr->pages.end <= mapping.end)
			now = (struct backing){ mapping.device, mapping.inode, mapping.offset + first - mapping.start };
		visit(engine, mr, now);
	}
	unlock(&engine->pins);
	sim_mappings_close(&list);
}

static void note_backing(struct engine *engine, struct mr *mr, struct backing now)
{
	if (!load_relaxed(&mr->has_lost_pages))
		mr->backing = now;
}

static void regain(struct engine *engine, struct mr *mr, struct backing now)
{
	if (!now.device || memcmp(&now, &mr->backing, sizeof(now)) != 0)
		return;
	store_release(&mr->has_lost_pages, false);
	return_to_pool(engine, mr);
	store_relaxed(&mr->replacement.next, 0);
}

void sim_pages_note_backing(struct engine *engine, uint64_t start, uint64_t end)
{
	visit_backings(engine, start, end, note_backing);
}

void sim_pages_regain(struct engine *engine, uint64_t start, uint64_t end)
{
	visit_backings(engine, start, end, regain);
}

/*
 * The child shares each private page that it may write, and whichever process writes first moves to a copy. The model
 * cannot see that write, so it counts the page as lost from the fork on.
 */
void sim_pages_share_with_child(struct engine *engine)
{
	struct mapping_list list;
	struct mapping mapping;

	if (!load_relaxed(&engine->pins.root) || !sim_mappings_open(&list, true))
		return;
	for (uint64_t address = 0; sim_mappings_next(&list, address, &mapping); address = mapping.end) {
		const struct replacement shared = { mapping.start, mapping.end, .call = REPLACED_BY_FORK };

		if (mapping.writable && !mapping.shared && !mapping.dont_fork)
			sim_pages_replace(engine, &shared, UINT64_MAX);
	}
	sim_mappings_close(&list);
}

const struct replacement *sim_pages_find_replacement(struct model *model, const struct mr *mr, uint64_t address,
						     uint64_t length)
{
	const struct replacement *each = length && load_acquire(&mr->has_lost_pages) ? &mr->replacement : NULL;

	/* If the MR is deregistered meanwhile, its list leads anywhere in the pool. */
	for (uint32_t steps = 0; each && steps <= MAX_REPLACEMENTS; steps++) {
		if (load_relaxed(&each->start) < address + length && address < load_relaxed(&each->end))
			return each;
		each = pooled(model, load_relaxed(&mr->obj.owner), load_acquire(&each->next));
	}
	return NULL;
}

const char *sim_replacing_call_name(enum replacing_call call)
{
	static const char *const names[] = {
		[REPLACED_BY_MUNMAP] = "munmap",   [REPLACED_BY_MMAP] = "mmap", [REPLACED_BY_MREMAP] = "mremap",
		[REPLACED_BY_MADVISE] = "madvise", [REPLACED_BY_BRK] = "brk",	[REPLACED_BY_SHMAT] = "shmat",
		[REPLACED_BY_SHMDT] = "shmdt",	   [REPLACED_BY_FORK] = "fork",
	};

	return names[call];
}
