/* Memory regions. A local key is a generation above the slot's index. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>

#include "device/engine.h"
#include "device/misuse.h"

#define CARD_PAGE_SIZE 4096
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

static uint64_t pages_spanned(uint64_t address, uint64_t length)
{
	return align_up(address % CARD_PAGE_SIZE + length, CARD_PAGE_SIZE) / CARD_PAGE_SIZE;
}

static uint64_t pages_pinned(struct fabric *fabric, const struct card *card)
{
	const struct context *context;
	uint64_t pages = 0;

	for (uint32_t index = 0; (context = object_next(fabric, card, OBJECT_CONTEXT, &index));)
		pages += atomic_load(&context->pinned_pages);
	return pages;
}

static uint32_t key_of(const struct card *card, const struct mr *mr)
{
	const uint32_t generations = KEY_MASK >> card->key_index_bits;

	return ((mr->slot.generation - 1) % generations + 1) << card->key_index_bits | mr->slot.index;
}

int mr_check_access(const struct card *card, uint32_t access)
{
	uint32_t offered = IBV_ACCESS_LOCAL_WRITE | IB_UVERBS_ACCESS_OPTIONAL_RANGE;

	if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) && !(access & IBV_ACCESS_LOCAL_WRITE))
		return EINVAL;
	if (card->profile.rdma_read)
		offered |= IBV_ACCESS_REMOTE_READ;
	if (card->profile.rdma_write)
		offered |= IBV_ACCESS_REMOTE_WRITE;
	return access & ~offered ? EOPNOTSUPP : 0;
}

int mr_create(struct engine *engine, struct context *context, struct pd *pd, const struct mr_range *range,
	      struct mr **mr)
{
	struct card *card = &engine->fabric->cards[context->card];
	const uint64_t pages = pages_spanned(range->address, range->length);

	if (range->length > card->profile.max_mr_size)
		return EINVAL;
	*mr = object_claim(engine, card, OBJECT_MR, context);
	if (!*mr)
		return ENOMEM;
	atomic_fetch_add(&context->pinned_pages, pages);
	if (pages_pinned(engine->fabric, card) > card->profile.max_mr_pages) {
		atomic_fetch_sub(&context->pinned_pages, pages);
		object_free(&(*mr)->slot);
		return ENOMEM;
	}

	(*mr)->slot.pd = pd_id(pd);
	(*mr)->access = range->access & (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS);
	(*mr)->owns_mapping = range->owns_mapping;
	(*mr)->iova = range->iova;
	(*mr)->length = range->length;
	(*mr)->address = range->address;
	store_release(&(*mr)->lkey, key_of(card, *mr));
	object_publish(&(*mr)->slot);
	return 0;
}

static bool uses_key(const struct request *request, uint32_t lkey)
{
	uint32_t count;
	const struct wqe_buffer *buffers = request_buffers(request, &count);

	for (uint32_t i = 0; i < count; i++)
		if (buffers[i].length && (buffers[i].key & KEY_MASK) == lkey)
			return true;
	return false;
}

/* Once this returns, nothing reads or writes the region's memory through it. */
static void invalidate(struct engine *engine, const struct card *card, struct mr *mr)
{
	const uint32_t lkey = load_relaxed(&mr->lkey);

	if (!lkey)
		return;
	inbox_lock(engine->fabric, engine->self);
	atomic_store(&mr->lkey, 0);
	inbox_unlock(engine->self);
	engine_place(engine);
	if (mr->access & REMOTE_ACCESS)
		process_await_copiers(engine->fabric, mr);

	for_each_waiting(engine, request, next) {
		if (request->qp->card != card || !uses_key(request, lkey))
			continue;
		misuse_by(engine, request, MISUSE_MR_DESTROYED,
			  "the MR with lkey %#x went away before the request completed", lkey);
		engine_abort(engine, request, STATUS_INVALID_LKEY);
	}
}

void mr_destroy(struct engine *engine, struct card *card, struct mr *mr)
{
	struct context *context = object_at(engine->fabric, card, OBJECT_CONTEXT, mr->slot.context);

	invalidate(engine, card, mr);
	if (mr->owns_mapping) {
		const uint64_t lead = mr->address % engine->fabric->page_size;

		munmap(as_pointer(mr->address - lead), lead + mr->length);
	}
	atomic_fetch_sub(&context->pinned_pages, pages_spanned(mr->address, mr->length));
	object_free(&mr->slot);
}

void mr_revoke_range(struct engine *engine, uint64_t address, uint64_t length)
{
	struct card *card;
	struct mr *mr;

	for (uint32_t nic = 0; (card = fabric_card(engine->fabric, engine->node, nic)); nic++)
		for (uint32_t index = 0; (mr = object_next(engine->fabric, card, OBJECT_MR, &index));)
			if (load_relaxed(&mr->slot.owner) == engine->number && mr->address - address < length)
				invalidate(engine, card, mr);
}

enum key_verdict mr_resolve(struct fabric *fabric, const struct card *card, const struct qp *qp,
			    const struct wqe_buffer *buffer, uint32_t access, uint64_t *address)
{
	const uint32_t lkey = access & REMOTE_ACCESS ? buffer->key ^ RKEY_TAG : buffer->key & KEY_MASK;
	const struct mr *mr = mr_slot(fabric, card, lkey);
	uint64_t offset;

	if (!mr || !lkey)
		return KEY_UNKNOWN;
	if (load_acquire(&mr->lkey) != lkey || !load_acquire(&mr->slot.live))
		return mr->slot.generation && key_of(card, mr) == lkey ? KEY_STALE : KEY_UNKNOWN;
	if (mr->slot.pd != qp->slot.pd || load_relaxed(&mr->slot.owner) != load_relaxed(&qp->slot.owner))
		return KEY_OTHER_PD;
	if (access & ~mr->access)
		return KEY_NO_ACCESS;
	offset = buffer->address - mr->iova;
	if (offset > mr->length || buffer->length > mr->length - offset)
		return KEY_OUT_OF_BOUNDS;
	*address = mr->address + offset;
	return KEY_OK;
}

const char *key_verdict_text(enum key_verdict verdict)
{
	static const char *const texts[] = {
		[KEY_OK] = "is valid",
		[KEY_UNKNOWN] = "names no MR",
		[KEY_STALE] = "names an MR that is gone",
		[KEY_OTHER_PD] = "belongs to another PD or process",
		[KEY_NO_ACCESS] = "lacks the access right",
		[KEY_OUT_OF_BOUNDS] = "does not cover the buffer",
	};

	return texts[verdict];
}
