#include "device/resends.h"

#include "device/engine.h"

#define PROBES 16
#define HEADER_WORDS 16

/* Of the target and the payload's start, which holds any protocol's header. A resend may come from another buffer. */
static uint32_t fingerprint_of(struct engine *engine, const struct work_request *wr)
{
	uint64_t header[HEADER_WORDS] = { 0 };
	uint64_t hash = mix(mix(wr->qp->card->index, wr->qp->obj.index), mix(wr->to_card, wr->wqe.qpn));

	if (wr->op == SRDLAB_OP_SEND)
		sim_payload_read(engine, wr, 0, header, MIN(sizeof(header), wr->length));
	else
		header[0] = wr->wqe.rdma.remote.address;
	hash = mix(mix(hash, wr->op), wr->length);
	if (wr->wqe.kind & WQE_HAS_IMM)
		hash = mix(hash, wr->wqe.immediate);
	for (size_t i = 0; i < HEADER_WORDS; i++)
		hash = mix(hash, header[i]);
	return hash;
}

/* The entry with that fingerprint; or else a free one for it, or NULL. */
static struct refused *find_entry(struct refused_table *table, uint32_t fingerprint)
{
	struct refused *free_entry = NULL;

	for (uint32_t probe = 0; probe < PROBES; probe++) {
		struct refused *entry = &table->entries[(fingerprint + probe) % MAX_REFUSED];

		if (!entry->copies)
			free_entry = free_entry ?: entry;
		else if (entry->fingerprint == fingerprint)
			return entry;
	}
	return free_entry;
}

void sim_resend_expect(struct engine *engine, const struct work_request *wr)
{
	const uint32_t fingerprint = fingerprint_of(engine, wr);
	struct refused *entry = find_entry(&engine->refused, fingerprint);

	if (!entry || entry->copies == UINT16_MAX)
		return;
	engine->refused.used += !entry->copies;
	*entry = (struct refused){ wr->faults.first_draw, fingerprint, wr->faults.resends, entry->copies + 1 };
}

void sim_resend_recognise(struct engine *engine, struct work_request *wr)
{
	struct refused *entry = engine->refused.used ? find_entry(&engine->refused, fingerprint_of(engine, wr)) : NULL;

	if (!entry || !entry->copies)
		return;
	/* Counting in the entry gives different draws to resends that look alike. */
	entry->resends = entry->resends % UINT16_MAX + 1;
	wr->faults.resends = entry->resends;
	wr->faults.first_draw = entry->first_draw;
	engine->refused.used -= !--entry->copies;
}
