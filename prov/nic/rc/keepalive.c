#include "nic/rc/keepalive.h"

#define IDLE_TICKS 4

void srd_keepalive_init(struct srd_keepalive *keepalive)
{
	*keepalive = (struct srd_keepalive){ .lock = PTHREAD_MUTEX_INITIALIZER };
	list_init(&keepalive->entries);
}

void srd_keepalive_watch(struct srd_keepalive *keepalive, struct srd_keepalive_entry *entry, struct ibv_qp *qp)
{
	pthread_mutex_lock(&keepalive->lock);
	*entry = (struct srd_keepalive_entry){ .qp = qp, .used_tick = keepalive->tick };
	list_append(&keepalive->entries, &entry->link);
	keepalive->count++;
	pthread_mutex_unlock(&keepalive->lock);
}

void srd_keepalive_unwatch(struct srd_keepalive *keepalive, struct srd_keepalive_entry *entry)
{
	pthread_mutex_lock(&keepalive->lock);
	if (entry->qp) {
		list_remove(&entry->link);
		keepalive->count--;
	}
	*entry = (struct srd_keepalive_entry){ 0 };
	pthread_mutex_unlock(&keepalive->lock);
}

static void post_probe(struct srd_keepalive *keepalive, struct srd_keepalive_entry *entry)
{
	struct ibv_send_wr *bad_wr, wr = { .wr_id = SRD_RC_PROBE_WR_ID, .opcode = IBV_WR_RDMA_WRITE };

	entry->is_probed = !ibv_post_send(entry->qp, &wr, &bad_wr);
	srd_keepalive_note_use(keepalive, entry);
}

void srd_keepalive_probe(struct srd_keepalive *keepalive)
{
	const uint32_t tick = keepalive->tick;
	size_t allowance = SRD_RC_PROBES_PER_TICK;

	if (tick == keepalive->probed_tick)
		return;
	keepalive->probed_tick = tick;
	pthread_mutex_lock(&keepalive->lock);
	/* The list rotates, so that the next tick goes on where the allowance has run out. */
	for (size_t left = keepalive->count; left && allowance; left--) {
		struct srd_keepalive_entry *entry = list_pop(&keepalive->entries, struct srd_keepalive_entry, link);

		list_append(&keepalive->entries, &entry->link);
		if (!entry->is_probed && (int32_t)(tick - entry->used_tick) >= IDLE_TICKS) {
			post_probe(keepalive, entry);
			allowance--;
		}
	}
	pthread_mutex_unlock(&keepalive->lock);
}

bool srd_keepalive_has_failed(struct srd_keepalive_entry *entry, const struct ibv_wc *ibv_wc)
{
	const bool was_probed = entry->is_probed;

	entry->is_probed = false;
	return was_probed && ibv_wc->status;
}
