/* Completion queues and their events. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "device/comp_cntr.h"
#include "device/engine.h"
#include "device/misuse.h"
#include "device/refusal.h"

/* A raw call, since send() would let the program's thread be cancelled in the middle of the engine. */
static bool post_event(const struct cq *cq, uint64_t user_handle)
{
	return syscall(SYS_sendto, cq->event_fd, &user_handle, sizeof(user_handle), MSG_DONTWAIT | MSG_NOSIGNAL, NULL,
		       0) > 0;
}

static void close_channel(const struct cq *cq)
{
	if (cq->event_fd >= 0)
		close(cq->event_fd);
	if (cq->channel_fd >= 0)
		close(cq->channel_fd);
}

static bool open_channel(struct cq *cq, const struct cq_config *config)
{
	cq->event_fd = cq->channel_fd = -1;
	if (config->event_fd < 0)
		return true;
	cq->event_fd = fcntl(config->event_fd, F_DUPFD_CLOEXEC, 0);
	cq->channel_fd = fcntl(config->channel_fd, F_DUPFD_CLOEXEC, 0);
	return cq->event_fd >= 0 && cq->channel_fd >= 0;
}

static bool config_valid(const struct srdlab_profile *profile, const struct cq_config *config)
{
	return config->entries >= 1 && powerof2(config->entries) && config->sub_count == profile->sub_cqs &&
	       (config->entry_size == sizeof(struct cqe) ||
		(config->entry_size == SHORT_CQE_SIZE && !config->with_sgid));
}

int sim_cq_create(struct engine *engine, struct context *context, const struct cq_config *config, struct cq **created)
{
	struct card *card = &engine->model->cards[context->card];
	struct cq *cq;

	if (config->entries > card->profile.max_cqe)
		return sim_refuse(EINVAL, "the card's max_cqe is %lu", card->profile.max_cqe);
	if (!config_valid(&card->profile, config))
		return EINVAL;
	if ((uintptr_t)config->external.start % config->entry_size)
		return sim_refuse(EINVAL, "a CQ's external memory must be aligned to its entries");
	cq = sim_object_claim(engine, card, OBJECT_CQ, context);
	if (!cq)
		return ENOMEM;
	if (!open_channel(cq, config)) {
		close_channel(cq);
		sim_object_free(&cq->obj);
		return EMFILE;
	}

	/* libefa unmaps a CQ only after destroying it, so the slot's last user may have written here since. */
	sim_fabric_clear_element(engine->fabric, &card->cq_memory, cq->obj.index);
	cq->depth = config->entries;
	cq->entry_size = config->entry_size;
	cq->sub_count = config->sub_count;
	cq->with_sgid = config->with_sgid;
	cq->request_id_64 = config->request_id_64;
	cq->user_handle = config->user_handle;
	cq->doorbell = sim_fabric_element(engine->fabric, &card->cq_memory, cq->obj.index);
	cq->external = config->external;
	cq->rings = cq->external.start ?: (char *)cq->doorbell + engine->fabric->page_size;
	cq->access = cq->external.start ? RING_EXPOSED : RING_DIRECT;
	cq->writes_until_check = 1;
	LIST_INSERT_HEAD(&engine->cqs, cq, link);
	sim_object_publish(&cq->obj);
	*created = cq;
	return 0;
}

/* Takes the CQ's unread events out of its channel, as the kernel does, and says how many there were. */
static uint32_t withdraw_events(const struct cq *cq)
{
	uint64_t handles[1024];
	const ssize_t size = recv(cq->channel_fd, handles, sizeof(handles), MSG_DONTWAIT);
	uint32_t withdrawn = 0;

	for (ssize_t i = 0; i < size / (ssize_t)sizeof(handles[0]); i++) {
		if (handles[i] == cq->user_handle)
			withdrawn++;
		else
			post_event(cq, handles[i]);
	}
	return withdrawn;
}

int sim_cq_destroy(struct engine *engine, struct card *card, struct cq *cq, uint32_t *events_read)
{
	if (cq->users)
		return EBUSY;
	*events_read = cq->events ? cq->events - withdraw_events(cq) : 0;
	close_channel(cq);
	sim_external_memory_release(&cq->external);
	LIST_REMOVE(cq, link);
	sim_fabric_clear_element(engine->fabric, &card->cq_memory, cq->obj.index);
	sim_object_free(&cq->obj);
	return 0;
}

/* For a direct CQ, the arming doorbell's consumer count is all there is to go by. */
static bool has_unread(const struct cq *cq, uint32_t doorbell)
{
	if (sim_ring_is_direct(&cq->access))
		return load_relaxed(&cq->produced_total) != (uint16_t)doorbell;
	return sim_cq_unread(cq);
}

/*
 * A program that rings the doorbell itself may have overwritten an arming before the model saw it. An event too many
 * does less harm than a missing one. A libfabric provider arms only inside the calls that wait.
 */
static bool may_hide_arming(const struct engine *engine, const struct cq *cq, uint32_t doorbell)
{
	if (cq->read_by_provider && !cq->is_handed_on)
		return engine->provider_waits && doorbell != cq->doorbell_when_sampled;
	return cq->was_rung && sim_ring_is_direct(&cq->access);
}

static uint32_t sample_doorbell(const struct engine *engine, struct cq *cq)
{
	const uint32_t doorbell = load_relaxed(cq->doorbell);

	cq->was_rung |= doorbell != 0;
	if (((doorbell & CQ_DOORBELL_ARM) || may_hide_arming(engine, cq, doorbell)) &&
	    !(((doorbell >> CQ_DOORBELL_EVENTS_SHIFT) ^ cq->events) & CQ_DOORBELL_EVENTS_MASK))
		cq->armed = true;
	cq->doorbell_when_sampled = doorbell;
	return doorbell;
}

void sim_cq_notify(struct engine *engine, struct cq *cq)
{
	uint32_t doorbell;

	if (cq->event_fd < 0)
		return;
	/* Pairs with the program, which arms and then polls: the card or the program sees the other's write. */
	atomic_thread_fence(memory_order_seq_cst);
	doorbell = sample_doorbell(engine, cq);
	if (!cq->armed)
		return;
	if (!has_unread(cq, doorbell)) {
		store_relaxed(&engine->self->wants_wake, true);
	} else if (post_event(cq, cq->user_handle)) {
		cq->armed = false;
		cq->events++;
	}
}

static void notify_all(struct engine *engine)
{
	struct cq *cq;

	LIST_FOREACH(cq, &engine->cqs, link)
		sim_cq_notify(engine, cq);
}

void sim_cq_begin_provider_wait(struct engine *engine)
{
	notify_all(engine);
	engine->provider_waits++;
}

void sim_cq_end_provider_wait(struct engine *engine, bool may_sleep)
{
	if (may_sleep)
		notify_all(engine);
	engine->provider_waits--;
}

static inline struct cq *cq_for(const struct qp *qp, const struct cqe *cqe, uint32_t *sub)
{
	const bool receive = cqe->flags & CQE_RECV_QUEUE;

	*sub = receive ? qp->recv_sub_cq : qp->send_sub_cq;
	return receive ? qp->recv_cq : qp->send_cq;
}

static inline void put_cqe(struct cq *cq, uint32_t sub, const struct cqe *cqe)
{
	const uint32_t position = cq->produced[sub]++;
	const uint8_t phase = position & cq->depth ? 0 : CQE_PHASE;
	struct cqe *slot =
		(struct cqe *)(cq->rings + (size_t)(sub * cq->depth + (position & (cq->depth - 1))) * cq->entry_size);
	const size_t body = offsetof(struct cqe, qpn);

	store_relaxed(&cq->produced_total, load_relaxed(&cq->produced_total) + 1);
	slot->id = cqe->id;
	slot->status = cqe->status;
	memcpy((char *)slot + body, (const char *)cqe + body, SHORT_CQE_SIZE - body);
	if (cq->entry_size == sizeof(*cqe))
		memcpy(slot->source_gid, cqe->source_gid, sizeof(slot->source_gid));
	store_release((_Atomic uint8_t *)&slot->flags, cqe->flags | phase);
}

/* Apart from sim_cq_write(), so that the usual CQE is written without a call or a stack frame. */
static __attribute__((noinline)) void write_in_full(struct engine *engine, struct qp *qp, const struct cqe *cqe,
						    uint32_t sequence)
{
	uint32_t sub;
	struct cq *cq = cq_for(qp, cqe, &sub);

	if (!cq->writes_until_check)
		sim_cq_check_overflow(engine, cq, sub,
				      &(struct misuse_site){ qp->card, qp, sequence, cqe->flags & CQE_RECV_QUEUE });
	if (cqe->status) {
		qp->errors++;
		add_relaxed(&qp->card->statuses[cqe->status], 1);
		qp->last_error = cqe->status;
		if (cqe->status != STATUS_RNR && cqe->status != STATUS_FLUSHED)
			store_relaxed(&engine->model->nodes[engine->node].last_error, cqe->status);
	}
	/* Once the CQE is there, another thread may poll it and overwrite the arming. */
	if (cq->event_fd >= 0)
		sample_doorbell(engine, cq);
	put_cqe(cq, sub, cqe);
	if (qp->counted_ops)
		sim_comp_cntr_count_cqe(engine, qp, cqe);
	sim_cq_notify(engine, cq);
}

ALWAYS_INLINE void sim_cq_write(struct engine *engine, struct qp *qp, const struct cqe *cqe, uint32_t sequence)
{
	uint32_t sub;
	struct cq *cq = cq_for(qp, cqe, &sub);

	if (unlikely(!--cq->writes_until_check || (cqe->status | qp->counted_ops) || cq->event_fd >= 0))
		write_in_full(engine, qp, cqe, sequence);
	else
		put_cqe(cq, sub, cqe);
}
