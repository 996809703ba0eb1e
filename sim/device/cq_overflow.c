/*
 * Noticing that a CQE overwrites an unread one. A card gives no sign of it, so the model goes by what it can see of the
 * CQ's reader (enum ring_access):
 *
 *     RING_VERBS      the hooks count every CQE that is read, and the overflow is reported as it happens
 *     RING_EXPOSED    the page tables show whether the program has looked at the ring at all
 *     RING_DOORBELL   the same; and an overflow by the doorbell's count is a suspicion until the doorbell is overdue
 *     RING_DIRECT     nothing, until the CQ is first full and the model looks for the program's mapping of the ring
 *
 * Two more sources are exact. libfabric's efa provider keeps a count that the model reads. Any other program is caught
 * at its next look at a ring that may be half full, and the entry that it looks at tells how far it has read.
 */
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "device/engine.h"
#include "device/mappings.h"
#include "device/misuse.h"

/* Long enough for a reader that was descheduled between reading its CQEs and ringing the doorbell. */
#define DOORBELL_OVERDUE_NS NS_PER_S
#define LOOKS_PER_LAP 16
#define PAGEMAP_PRESENT_OR_SWAPPED (3ULL << 62)

static void report(struct engine *engine, struct cq *cq, const struct misuse_site *site)
{
	cq->overflowed = true;
	cq->suspicion.qp = NULL;
	sim_report_misuse(engine, site, MISUSE_CQ_OVERFLOW,
			  "its completion overwrote an unread one in CQ %u, which holds %u", cq->obj.index, cq->depth);
}

static void report_suspicion(struct engine *engine, struct cq *cq, const struct cq_suspicion *suspicion)
{
	report(engine, cq,
	       &(struct misuse_site){ suspicion->qp->card, suspicion->qp, suspicion->sequence, suspicion->receive });
}

static void suspect(struct engine *engine, struct cq *cq, uint32_t sub, const struct misuse_site *site)
{
	if (cq->suspicion.qp)
		return;
	cq->suspicion = (struct cq_suspicion){ site->qp, site->sequence, site->receive, sub,
					       sim_fabric_now_ns(engine->fabric) };
	store_relaxed(&engine->overflow_suspected, true);
}

static enum ring_access access_of(struct cq *cq)
{
	const uint32_t doorbell = load_relaxed(cq->doorbell);
	enum ring_access access = load_relaxed(&cq->access);

	/* A program that rings only to arm the CQ does not keep the card up to date. */
	if (access == RING_EXPOSED && !cq->doorbell_is_stale && doorbell != cq->doorbell_when_seen &&
	    !(doorbell & CQ_DOORBELL_ARM))
		atomic_compare_exchange_strong(&cq->access, &access, RING_DOORBELL);
	return load_relaxed(&cq->access);
}

static uint16_t unread_in_all(const struct cq *cq, enum ring_access access)
{
	return access == RING_VERBS ? sim_cq_unread(cq) :
				      load_relaxed(&cq->produced_total) - load_relaxed(cq->doorbell);
}

/* What the other sub-CQs cannot account for must be in this one. */
static int32_t unread_in_sub_cq(const struct cq *cq, uint32_t sub, int32_t unread)
{
	for (uint32_t other = 0; other < cq->sub_count; other++)
		if (other != sub)
			unread -= MIN(cq->produced[other] - load_relaxed(&cq->polled_by_sub[other]), cq->depth);
	return unread;
}

/* Raw calls, which neither a memory monitor's hooks nor a thread's cancellation can catch in the engine. */
static bool any_page_mapped(const struct engine *engine, const struct cq *cq, const void *ring)
{
	const size_t page_size = engine->fabric->page_size, pages = howmany(sim_cq_ring_size(cq), page_size);
	const long fd = syscall(SYS_openat, AT_FDCWD, "/proc/thread-self/pagemap", O_RDONLY | O_CLOEXEC);
	bool mapped = fd < 0;
	uint64_t entries[128];

	for (size_t done = 0; done < pages && !mapped; done += ARRAY_SIZE(entries)) {
		const size_t count = MIN(pages - done, ARRAY_SIZE(entries)), size = count * sizeof(entries[0]);
		const uint64_t offset = ((uintptr_t)ring / page_size + done) * sizeof(entries[0]);

		mapped = syscall(SYS_pread64, fd, entries, size, offset) != (long)size;
		for (size_t i = 0; i < count && !mapped; i++)
			mapped = entries[i] & PAGEMAP_PRESENT_OR_SWAPPED;
	}
	if (fd >= 0)
		syscall(SYS_close, fd);
	return mapped;
}

/* The card writes through a mapping of its own, so only a read by the program brings back a page of the program's. */
static bool program_has_looked(const struct engine *engine, const struct cq *cq)
{
	const bool looked = any_page_mapped(engine, cq, cq->exposed_ring);

	if (looked)
		syscall(SYS_madvise, cq->exposed_ring, sim_cq_ring_size(cq), MADV_DONTNEED);
	return looked;
}

/* libefa's read-only mapping of the CQ's part of the fabric, or NULL. */
static const void *find_ring(const struct engine *engine, const struct cq *cq)
{
	const uint64_t size = align_up(sim_cq_ring_size(cq), engine->fabric->page_size);
	const uint64_t offset = cq->rings - (const char *)engine->fabric;
	struct mapping mapping = { 0 };
	struct mapping_list list;
	bool found = false;

	if (sim_mappings_open(&list, false)) {
		while (!found && sim_mappings_next(&list, mapping.end, &mapping))
			found = mapping.shared && !mapping.writable && mapping.offset == offset &&
				mapping.end - mapping.start == size;
		sim_mappings_close(&list);
	}
	return found ? as_pointer(mapping.start) : NULL;
}

/* A program can come by the ring past the hook on efadv_query_cq(), as with dlsym(), and may still post by verbs. */
static void look_for_unseen_reader(struct engine *engine, struct cq *cq)
{
	const bool verbs = !sim_ring_is_direct(&cq->access);
	const void *ring;

	if (cq->exposed_ring || cq->external.start || cq->overflowed || cq->suspicion.qp ||
	    (verbs && (load_relaxed(&cq->polled) || load_relaxed(&engine->polled_in_vain))))
		return;
	ring = find_ring(engine, cq);
	if (ring && (!verbs || any_page_mapped(engine, cq, ring)))
		sim_cq_expose(cq, ring, true);
}

/* The program has read nothing since the trap was set, so its position is at most what had been written by then. */
static void take_sample(struct engine *engine, struct cq *cq, size_t offset)
{
	struct cq_sampling *sampling = &cq->sampling;
	const uint32_t behind = (sampling->produced_when_set - offset / cq->entry_size) & (cq->depth - 1);
	const uint32_t position = sampling->produced_when_set - behind;

	/* A program that does not read the ring in order gives no position. */
	sampling->is_given_up = (int32_t)(position - sampling->position) < 0;
	sampling->position = position;
	if (!sampling->is_given_up && !cq->overflowed && cq->produced[0] - position > cq->depth)
		report_suspicion(engine, cq, &sampling->latest);
}

static void serve_trap(struct engine *engine, struct cq *cq, bool last_chance)
{
	const int saved_errno = errno;
	size_t offset;
	const bool has_caught = sim_ring_trap_has_caught(&cq->sampling.trap, &offset);

	if (has_caught)
		take_sample(engine, cq, offset);
	if (has_caught || last_chance)
		sim_ring_trap_lift(&cq->sampling.trap);
	errno = saved_errno;
}

/* These return how many CQEs may be written before the next check, the present one included. */

static uint32_t check_counted(struct engine *engine, struct cq *cq, uint32_t sub, enum ring_access access,
			      const struct misuse_site *site)
{
	const uint32_t unread = unread_in_all(cq, access);
	const int32_t depth = (int32_t)cq->depth, ahead = unread_in_sub_cq(cq, sub, (int32_t)unread);

	if (ahead >= depth && access == RING_VERBS) {
		report(engine, cq, site);
	} else if (ahead >= depth && !cq->overflowed) {
		suspect(engine, cq, sub, site);
		/* Two laps on, the phase is right again for a reader that has lost CQEs, and it reads on. */
		if (ahead >= MIN(2 * depth, UINT16_MAX))
			sim_cq_review_suspicion(engine, cq, true);
	}
	return unread < cq->depth ? cq->depth - unread : 1;
}

static uint32_t check_exposed(struct engine *engine, struct cq *cq, uint32_t sub, const struct misuse_site *site)
{
	const bool looked = program_has_looked(engine, cq);
	const uint32_t doorbell = load_relaxed(cq->doorbell);
	uint32_t unseen = 0;

	/* The program may have read CQEs without ringing, so its doorbell counts for nothing until it rings again. */
	if (looked && doorbell == cq->doorbell_when_seen && !cq->suspicion.qp)
		atomic_compare_exchange_strong(&cq->access, &(enum ring_access){ RING_DOORBELL }, RING_EXPOSED);
	cq->doorbell_when_seen = doorbell;

	for (uint32_t each = 0; each < cq->sub_count; each++) {
		if (looked)
			cq->produced_when_seen[each] = cq->produced[each];
		unseen = MAX(unseen, cq->produced[each] - cq->produced_when_seen[each]);
	}
	if (cq->produced[sub] - cq->produced_when_seen[sub] >= cq->depth)
		report(engine, cq, site);
	return unseen < cq->depth ? MIN(cq->depth - unseen, howmany(cq->depth, LOOKS_PER_LAP)) : 1;
}

static uint32_t check_consumed(struct engine *engine, struct cq *cq, const struct misuse_site *site)
{
	const uint16_t unread = load_relaxed(&cq->produced_total) - load_relaxed(cq->consumed);

	if (unread < cq->depth)
		return cq->depth - unread;
	report(engine, cq, site);
	return 1;
}

/* Providers are not slowed down by traps: they have a count or a doorbell. Only a progress thread can serve one. */
static uint32_t check_sampled(struct engine *engine, struct cq *cq, const struct misuse_site *site)
{
	const size_t size = align_up(sim_cq_ring_size(cq), engine->fabric->page_size);
	struct cq_sampling *sampling = &cq->sampling;
	const uint32_t unread = cq->produced[0] - sampling->position, half = cq->depth / 2;

	if (sampling->is_given_up || (cq->read_by_provider && !cq->is_handed_on) || cq->overflowed ||
	    cq->sub_count > 1 || engine->fabric->virtual_clock)
		return cq->depth;
	if (!sampling->trap.is_set) {
		if (unread < half)
			return half - unread;
		sampling->is_given_up = !sim_ring_trap_set(&sampling->trap, cq->exposed_ring, size);
		sampling->produced_when_set = cq->produced[0];
	}
	sampling->latest =
		(struct cq_suspicion){ .qp = site->qp, .sequence = site->sequence, .receive = site->receive };
	return 1;
}

/* A program that turns out to poll through verbs has read nothing so far, so the end of the first lap is noted. */
static uint32_t check_uncounted(struct engine *engine, struct cq *cq, uint32_t sub, const struct misuse_site *site)
{
	const uint32_t produced = load_relaxed(&cq->produced_total);

	if (cq->suspicion.qp || cq->overflowed)
		return cq->depth;
	if (cq->produced[sub] >= cq->depth)
		suspect(engine, cq, sub, site);
	return produced < cq->depth ? cq->depth - produced : 1;
}

void sim_cq_check_overflow(struct engine *engine, struct cq *cq, uint32_t sub, const struct misuse_site *site)
{
	const int saved_errno = errno;
	enum ring_access access;
	uint32_t by_pages = cq->depth, by_count;

	if (cq->consumed && !cq->is_handed_on && sim_ring_is_direct(&cq->access)) {
		cq->writes_until_check = check_consumed(engine, cq, site);
		return;
	}
	if (cq->produced[sub] == cq->depth)
		look_for_unseen_reader(engine, cq);
	sim_cq_review_suspicion(engine, cq, false);
	if (access_of(cq) != RING_VERBS && cq->exposed_ring) {
		/* The trap is set first, since check_exposed() takes the ring out of the page tables. */
		const uint32_t by_samples = check_sampled(engine, cq, site);

		by_pages = check_exposed(engine, cq, sub, site);
		by_pages = MIN(by_pages, by_samples);
	}
	access = load_relaxed(&cq->access);
	if (access == RING_VERBS || access == RING_DOORBELL)
		by_count = check_counted(engine, cq, sub, access, site);
	else
		by_count = check_uncounted(engine, cq, sub, site);
	cq->writes_until_check = MIN(by_pages, by_count);
	errno = saved_errno;
}

void sim_cq_review_suspicion(struct engine *engine, struct cq *cq, bool last_chance)
{
	struct cq_suspicion suspicion;
	enum ring_access access;

	if (cq->sampling.trap.is_set)
		serve_trap(engine, cq, last_chance);
	suspicion = cq->suspicion;
	if (!suspicion.qp)
		return;
	access = access_of(cq);
	if (access != RING_VERBS && access != RING_DOORBELL) {
		if (last_chance)
			cq->suspicion.qp = NULL;
		return;
	}
	if (unread_in_sub_cq(cq, suspicion.sub, unread_in_all(cq, access)) <= (int32_t)cq->depth)
		cq->suspicion.qp = NULL;
	else if (access == RING_VERBS || last_chance ||
		 sim_fabric_now_ns(engine->fabric) - suspicion.since_ns >= DOORBELL_OVERDUE_NS)
		report_suspicion(engine, cq, &suspicion);
}

void sim_cq_expose(struct cq *cq, const void *ring, bool doorbell_is_stale)
{
	cq->is_handed_on = cq->exposed_ring;
	if (cq->external.start || cq->exposed_ring)
		return;
	cq->exposed_ring = ring;
	cq->doorbell_is_stale = doorbell_is_stale;
	cq->writes_until_check = 1;
	store_relaxed(&cq->access, RING_EXPOSED);
}
