/* Reading a work request's send buffers, which the card may do at any time until it completes. */
#include "device/dma.h"
#include "device/engine.h"
#include "device/misuse.h"

bool sim_payload_check_pages(struct engine *engine, const struct work_request *wr)
{
	const struct misuse_site site = { wr->qp->card, wr->qp, wr->sequence, false };
	uint32_t count;
	const struct wqe_sge *sgl = sim_wr_wqe_sgl(wr, &count);

	for (uint32_t i = 0; i < count; i++)
		if (sim_mr_report_stale(engine, &site, site.card, &sgl[i], false))
			return false;
	return true;
}

bool sim_payload_find_again(struct engine *engine, const struct work_request *wr, struct sge *sgl)
{
	uint32_t count;
	const struct wqe_sge *keyed = sim_wr_wqe_sgl(wr, &count);

	for (uint32_t i = 0; i < count; i++) {
		uint64_t address = sgl[i].address;

		if (sim_mr_resolve(engine->model, wr->qp->card, wr->qp, &keyed[i], 0, &address) == KEY_PAGES_REPLACED &&
		    !sim_payload_check_pages(engine, wr))
			return false;
		sgl[i].address = address;
	}
	return true;
}

static __attribute__((cold, noinline)) bool read_protected(struct engine *engine, const struct work_request *wr,
							   const struct sge *sge, uint32_t offset, void *into,
							   uint32_t length)
{
	if (sim_dma_force_read(into, sge->address + offset, length))
		return true;
	report_wr_misuse(engine, wr, MISUSE_BUFFER_UNMAPPED, "its send buffer at %#lx can no longer be read",
			 (uint64_t)sge->address);
	return false;
}

static ALWAYS_INLINE bool gather_from(struct engine *engine, const struct work_request *wr, const struct sge *sgl,
				      uint32_t offset, void *into, uint32_t length)
{
	for (const struct sge *sge = sgl; length; sge++) {
		const uint32_t skipped = MIN(offset, sge->length), size = MIN(length, sge->length - skipped);

		if (size && !sim_dma_copy(into, as_pointer(sge->address + skipped), size, engine->copy_by_syscall) &&
		    !read_protected(engine, wr, sge, skipped, into, size))
			return false;
		into = (char *)into + size;
		offset -= skipped;
		length -= size;
	}
	return true;
}

static __attribute__((noinline)) bool gather_late(struct engine *engine, const struct work_request *wr, uint32_t offset,
						  void *into, uint32_t length)
{
	struct sge sgl[MAX_SEND_SGE];

	memcpy(sgl, wr->sgl, sizeof(sgl));
	return sim_payload_find_again(engine, wr, sgl) && gather_from(engine, wr, sgl, offset, into, length);
}

static bool gather(struct engine *engine, const struct work_request *wr, uint32_t offset, void *into, uint32_t length)
{
	if (unlikely(wr->wait.queued))
		return gather_late(engine, wr, offset, into, length);
	return gather_from(engine, wr, wr->sgl, offset, into, length);
}

ALWAYS_INLINE bool sim_payload_read(struct engine *engine, const struct work_request *wr, uint32_t offset, void *into,
				    uint32_t length)
{
	if (!length || !sim_wr_is_inline(wr))
		return gather(engine, wr, offset, into, length);
	memcpy(into, as_pointer(wr->sgl[0].address + offset), length);
	return true;
}

void sim_payload_corrupt(const struct work_request *wr, uint32_t offset, uint8_t *bytes, uint32_t length)
{
	const uint64_t start = wr->faults.corrupt_offset, end = start + wr->faults.corrupt_bytes;

	for (uint64_t at = MAX(start, offset); at < MIN(end, (uint64_t)offset + length); at++)
		bytes[at - offset] ^= 0xff;
}

static bool compute_checksum(struct engine *engine, const struct work_request *wr, uint64_t *checksum)
{
	uint64_t words[1024];

	*checksum = 0;
	for (uint32_t offset = 0, size; offset < wr->length; offset += size) {
		size = MIN(sizeof(words), wr->length - offset);
		words[(size - 1) / sizeof(words[0])] = 0;
		if (!sim_payload_read(engine, wr, offset, words, size))
			return false;
		for (size_t i = 0; i * sizeof(words[0]) < size; i++)
			*checksum = mix(*checksum, words[i]);
	}
	return true;
}

void sim_payload_check_unchanged(struct engine *engine, struct work_request *wr)
{
	const bool was_by_syscall = engine->copy_by_syscall;
	uint64_t checksum;
	bool readable;

	if (wr->op == SRDLAB_OP_READ || sim_wr_is_inline(wr) || wr->status != STATUS_OK)
		return;
	engine->copy_by_syscall = true;
	readable = compute_checksum(engine, wr, &checksum);
	engine->copy_by_syscall = was_by_syscall;

	if (readable && wr->faults.has_checksum && checksum != wr->faults.checksum)
		report_wr_misuse(engine, wr, MISUSE_BUFFER_CHANGED,
				 "its send buffer (%u bytes at %#lx) changed before it completed", wr->length,
				 (uint64_t)wr->sgl[0].address);
	wr->faults.checksum = checksum;
	wr->faults.has_checksum = readable;
}
