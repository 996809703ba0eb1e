/* Memory regions. A local key is a generation above the slot's index. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "device/engine.h"
#include "device/inbox_lock.h"
#include "device/misuse.h"
#include "device/refusal.h"

#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

static uint64_t pages_spanned(uint64_t address, uint64_t length, uint64_t page_size)
{
	return howmany(address % page_size + length, page_size);
}

static uint64_t pages_pinned(struct model *model, const struct card *card)
{
	const struct context *context;
	uint64_t pages = 0;

	for (uint32_t index = 0; (context = sim_object_next(model, card, OBJECT_CONTEXT, &index));)
		pages += atomic_load(&context->pinned_pages);
	return pages;
}

static uint32_t key_of(const struct card *card, const struct mr *mr)
{
	const uint32_t generations = KEY_MASK >> card->key_index_bits;

	return ((mr->obj.generation - 1) % generations + 1) << card->key_index_bits | mr->obj.index;
}

int sim_mr_check_access(const struct card *card, uint32_t access)
{
	uint32_t offered = IBV_ACCESS_LOCAL_WRITE | IB_UVERBS_ACCESS_OPTIONAL_RANGE;

	if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) && !(access & IBV_ACCESS_LOCAL_WRITE))
		return sim_refuse(EINVAL, "remote write access needs local write access");
	if (card->profile.rdma_read)
		offered |= IBV_ACCESS_REMOTE_READ;
	if (card->profile.rdma_write)
		offered |= IBV_ACCESS_REMOTE_WRITE;
	return access & ~offered ? sim_refuse(EOPNOTSUPP, "the card lacks the access flags %#x", access & ~offered) : 0;
}

/* As in the kernel, a page counts once for each MR that has it, and all of a process's cards count together. */
static int check_memlock(const struct engine *engine, const struct card *card, const struct mr_range *range)
{
	const uint64_t page_size = engine->fabric->page_size;
	struct rlimit limit = { card->profile.memlock ?: RLIM_INFINITY, 0 };

	if (card->profile.memlock == SRDLAB_MEMLOCK_INHERIT)
		getrlimit(RLIMIT_MEMLOCK, &limit);
	if (engine->pins.bytes + pages_spanned(range->address, range->length, page_size) * page_size <= limit.rlim_cur)
		return 0;
	return sim_refuse(limit.rlim_cur ? ENOMEM : EPERM, "the process's memlock of %lu bytes ran out",
			  limit.rlim_cur);
}

int sim_mr_create(struct engine *engine, struct context *context, struct pd *pd, const struct mr_range *range,
		  struct mr **mr)
{
	struct card *card = &engine->model->cards[context->card];
	const uint64_t pages = pages_spanned(range->iova, range->length, range->page_size ?: engine->fabric->page_size);
	const int error = range->is_host_memory ? check_memlock(engine, card, range) : 0;

	if (range->length > card->profile.max_mr_size)
		return sim_refuse(EINVAL, "the card's max_mr_size is %lu", card->profile.max_mr_size);
	if (error)
		return error;
	*mr = sim_object_claim(engine, card, OBJECT_MR, context);
	if (!*mr)
		return ENOMEM;
	atomic_fetch_add(&context->pinned_pages, pages);
	if (pages_pinned(engine->model, card) > card->profile.max_mr_pages) {
		atomic_fetch_sub(&context->pinned_pages, pages);
		sim_object_free(&(*mr)->obj);
		return sim_refuse(ENOMEM, "the card's max_mr_pages of %lu ran out", card->profile.max_mr_pages);
	}

	(*mr)->obj.pd = sim_pd_id(pd);
	(*mr)->access = range->access & (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS);
	(*mr)->owns_mapping = range->owns_mapping;
	(*mr)->iova = range->iova;
	(*mr)->length = range->length;
	(*mr)->address = range->address;
	(*mr)->budget_pages = pages;
	if (range->is_host_memory)
		sim_pages_pin(engine, *mr);
	store_release(&(*mr)->lkey, key_of(card, *mr));
	sim_object_publish(&(*mr)->obj);
	return 0;
}

static bool uses_key(const struct work_request *wr, uint32_t lkey)
{
	uint32_t count;
	const struct wqe_sge *sgl = sim_wr_wqe_sgl(wr, &count);

	for (uint32_t i = 0; i < count; i++)
		if (sgl[i].length && (sgl[i].key & KEY_MASK) == lkey)
			return true;
	return false;
}

/* Once this returns, nothing reads or writes memory through this MR. */
static void invalidate(struct engine *engine, const struct card *card, struct mr *mr)
{
	const uint32_t lkey = load_relaxed(&mr->lkey);

	if (!lkey)
		return;
	atomic_store(&mr->lkey, 0);
	sim_inbox_await_sender(engine->model, engine->inbox, &engine->self->hazard);
	sim_engine_drain_inbox(engine);
	if (mr->access & REMOTE_ACCESS)
		sim_hazard_end_copies(engine->fabric, mr);

	for_each_waiting(engine, wr, next) {
		if (wr->qp->card != card || !uses_key(wr, lkey))
			continue;
		report_wr_misuse(engine, wr, MISUSE_MR_DESTROYED,
				 "the MR with lkey %#x went away before the request completed", lkey);
		sim_engine_abort(engine, wr, STATUS_INVALID_LKEY);
	}
}

void sim_mr_destroy(struct engine *engine, struct card *card, struct mr *mr)
{
	struct context *context = sim_object_at(engine->model, card, OBJECT_CONTEXT, mr->obj.context);

	invalidate(engine, card, mr);
	if (mr->pages.end)
		sim_pages_unpin(engine, mr);
	if (mr->owns_mapping) {
		const uint64_t lead = mr->address % engine->fabric->page_size;

		munmap(as_pointer(mr->address - lead), lead + mr->length);
	}
	atomic_fetch_sub(&context->pinned_pages, mr->budget_pages);
	sim_object_free(&mr->obj);
}

void sim_mr_revoke_range(struct engine *engine, uint64_t address, uint64_t length)
{
	struct card *card;
	struct mr *mr;

	for (uint32_t nic = 0; (card = sim_card_at(engine->model, engine->node, nic)); nic++)
		for (uint32_t index = 0; (mr = sim_object_next(engine->model, card, OBJECT_MR, &index));)
			if (load_relaxed(&mr->obj.owner) == engine->number && mr->address - address < length)
				invalidate(engine, card, mr);
}

ALWAYS_INLINE enum key_status sim_mr_resolve(struct model *model, const struct card *card, const struct qp *qp,
					     const struct wqe_sge *sge, uint32_t access, uint64_t *address)
{
	const uint32_t lkey = access & REMOTE_ACCESS ? sge->key ^ RKEY_TAG : sge->key & KEY_MASK;
	const struct mr *mr = sim_mr_slot(model, card, lkey);
	uint64_t offset;

	if (!mr || !lkey)
		return KEY_UNKNOWN;
	if (load_acquire(&mr->lkey) != lkey || !load_acquire(&mr->obj.live))
		return mr->obj.generation && key_of(card, mr) == lkey ? KEY_STALE : KEY_UNKNOWN;
	if (mr->obj.pd != qp->obj.pd || load_relaxed(&mr->obj.owner) != load_relaxed(&qp->obj.owner))
		return KEY_OTHER_PD;
	if (access & ~mr->access)
		return KEY_NO_ACCESS;
	offset = sge->address - mr->iova;
	if (offset > mr->length || sge->length > mr->length - offset)
		return KEY_OUT_OF_BOUNDS;
	if (unlikely(load_relaxed(&mr->has_lost_pages)) &&
	    sim_pages_find_replacement(model, mr, mr->address + offset, sge->length))
		return KEY_PAGES_REPLACED;
	*address = mr->address + offset;
	return KEY_OK;
}

const char *sim_key_status_text(enum key_status check)
{
	static const char *const texts[] = {
		[KEY_OK] = "is valid",
		[KEY_UNKNOWN] = "names no MR",
		[KEY_STALE] = "names an MR that is gone",
		[KEY_OTHER_PD] = "belongs to another PD or process",
		[KEY_NO_ACCESS] = "lacks the access right",
		[KEY_OUT_OF_BOUNDS] = "does not cover the buffer",
		[KEY_PAGES_REPLACED] = "has lost its pages",
	};

	return texts[check];
}

bool sim_mr_report_stale(struct engine *engine, const struct misuse_site *site, const struct card *card,
			 const struct wqe_sge *sge, bool remote)
{
	const uint32_t key = remote ? sge->key : sge->key & KEY_MASK;
	const struct mr *mr = sim_mr_slot(engine->model, card, key);
	const struct replacement *replacement;
	char place[32] = "", arguments[48] = "";

	if (!mr)
		return false;
	replacement =
		sim_pages_find_replacement(engine->model, mr, mr->address + (sge->address - mr->iova), sge->length);
	if (!replacement || atomic_load(&mr->lkey) != (remote ? key ^ RKEY_TAG : key))
		return false;
	if (remote)
		snprintf(place, sizeof(place), " on node %u", card->node);
	if (replacement->call != REPLACED_BY_FORK)
		snprintf(arguments, sizeof(arguments), " of %lu bytes at %#lx", replacement->end - replacement->start,
			 replacement->start - (replacement->call == REPLACED_BY_MREMAP ? mr->moved_by : 0));
	sim_report_misuse(engine, site, MISUSE_STALE_MR,
			  "%s %#x%s, registered for %lu bytes at %#lx, lost its pages to %s()%s%s",
			  remote ? "rkey" : "lkey", key, place, mr->length, mr->address - mr->moved_by,
			  sim_replacing_call_name(replacement->call), arguments,
			  replacement->by_libc ? " inside libc, as by free()" : "");
	return true;
}
