#include "core/cq.h"

#include <stdio.h>

#include "core/endpoint.h"

#define FIRST_CAPACITY 256

static struct cq_slot *slot_at(const struct cq *cq, size_t position)
{
	return &cq->ring[position & (cq->capacity - 1)];
}

static RARE bool grow(struct cq *cq)
{
	struct cq_slot *ring = reallocarray(cq->ring, 2 * cq->capacity, sizeof(*ring));

	if (!ring)
		return false;
	/* With two copies side by side, each position finds its entry under either mask. */
	memcpy(ring + cq->capacity, ring, cq->capacity * sizeof(*ring));
	cq->ring = ring;
	cq->capacity *= 2;
	return true;
}

static RARE char *text_about(int cause, const struct place *peer)
{
	const struct address address = place_address(peer);
	char name[ADDRESS_TEXT_SIZE], *text;

	address_text(&address, name);
	return asprintf(&text, "%s; the peer is %s", cause_explain(cause, NULL, NULL, 0), name) < 0 ? NULL : text;
}

static void write_to_owner(struct fid_peer_cq *owner, const struct completion *completion)
{
	const struct fi_cq_tagged_entry *entry = &completion->entry;
	struct fi_cq_err_entry error = { .olen = completion->overflow,
					 .prov_errno = completion->cause,
					 .src_addr = completion->source };

	if (!completion->cause) {
		owner->owner_ops->write(owner, entry->op_context, entry->flags, entry->len, entry->buf, entry->data,
					entry->tag, completion->source);
		return;
	}
	memcpy(&error, entry, sizeof(*entry));
	error.err = cause_errno(completion->cause);
	owner->owner_ops->writeerr(owner, &error);
}

static APART void write_with_care(struct cq *cq, const struct completion *completion, const struct place *peer)
{
	if (cq->owner)
		write_to_owner(cq->owner, completion);
	else if (cq->tail - cq->head == cq->capacity && !grow(cq))
		cq->overrun = true;
	else
		*slot_at(cq, cq->tail++) =
			(struct cq_slot){ *completion,
					  completion->cause && peer ? text_about(completion->cause, peer) : NULL };
}

/* Field by field, so that the original need never be in memory. */
static void copy_completion(struct completion *to, const struct completion *from)
{
	to->entry.op_context = from->entry.op_context;
	to->entry.flags = from->entry.flags;
	to->entry.len = from->entry.len;
	to->entry.buf = from->entry.buf;
	to->entry.data = from->entry.data;
	to->entry.tag = from->entry.tag;
	to->source = from->source;
	to->overflow = from->overflow;
	to->cause = from->cause;
}

void cq_write(struct cq *cq, const struct completion *completion, const struct place *peer)
{
	struct completion unusual;

	if (likely(!completion->cause && !cq->owner && cq->tail - cq->head < cq->capacity)) {
		copy_completion(&slot_at(cq, cq->tail++)->completion, completion);
	} else {
		copy_completion(&unusual, completion);
		write_with_care(cq, &unusual, peer);
	}
	driven_wake(&cq->driven);
}

void cq_hand_over(struct cq_reader *reader, const struct fi_cq_tagged_entry *entry)
{
	const size_t size = reader->cq->entry_size;
	struct fi_cq_tagged_entry *to = (void *)reader->buffer;

	reader->buffer += size;
	reader->taken++;
	to->op_context = entry->op_context;
	if (size < sizeof(struct fi_cq_msg_entry))
		return;
	to->flags = entry->flags;
	to->len = entry->len;
	if (size < sizeof(struct fi_cq_data_entry))
		return;
	to->buf = entry->buf;
	to->data = entry->data;
	if (size == sizeof(struct fi_cq_tagged_entry))
		to->tag = entry->tag;
}

static ssize_t take_entries(struct cq *cq, void *buffer, size_t count, fi_addr_t *sources)
{
	struct cq_reader reader = { cq, buffer, 0 };

	if (cq_is_empty(cq))
		return cq_why_none(cq);
	do {
		const struct completion *completion = &slot_at(cq, cq->head)->completion;

		if (unlikely(completion->cause))
			return (ssize_t)reader.taken ?: -FI_EAVAIL;
		if (unlikely(!count))
			break;
		cq->head++;
		if (sources)
			sources[reader.taken] = completion->source;
		cq_hand_over(&reader, &completion->entry);
	} while (reader.taken < count && !cq_is_empty(cq));
	return (ssize_t)reader.taken;
}

static ssize_t drive_and_take(struct cq *cq, void *buffer, size_t count, fi_addr_t *sources)
{
	if (unlikely(!buffer) && count)
		return -FI_EINVAL;
	if (likely(cq->tail - cq->head < count || !count))
		driven_progress(&cq->driven);
	return take_entries(cq, buffer, count, sources);
}

static HOT ssize_t read_from(struct fid_cq *fid, void *buffer, size_t count, fi_addr_t *sources)
{
	struct cq *cq = to_cq(&fid->fid);
	LOCK(cq->driven.domain);

	return drive_and_take(cq, buffer, count, sources);
}

static HOT ssize_t read_entries(struct fid_cq *fid, void *buffer, size_t count)
{
	return read_from(fid, buffer, count, NULL);
}

HOT APART ssize_t cq_read(struct cq *cq, void *buffer, size_t count)
{
	return drive_and_take(cq, buffer, count, NULL);
}

/* Into the caller's buffer, if it offers one. Some leave those fields unset, and get away with it while there is no
 * text. */
static void give_text(struct cq *cq, const char *text, struct fi_cq_err_entry *error)
{
	if (!text) {
		error->err_data = NULL;
		error->err_data_size = 0;
		return;
	}
	if (!error->err_data || !error->err_data_size || error->err_data == cq->last_text) {
		error->err_data = cq->last_text;
		error->err_data_size = sizeof(cq->last_text);
	}
	snprintf(error->err_data, error->err_data_size, "%s", text);
	error->err_data_size = strlen(error->err_data) + 1;
}

static ssize_t read_error(struct fid_cq *fid, struct fi_cq_err_entry *error, uint64_t flags)
{
	struct cq *cq = to_cq(&fid->fid);
	struct cq_slot *slot;
	LOCK(cq->driven.domain);

	if (!error)
		return -FI_EINVAL;
	slot = slot_at(cq, cq->head);
	if (cq_is_empty(cq) || !slot->completion.cause)
		return -FI_EAGAIN;
	cq->head++;
	memcpy(error, &slot->completion.entry, sizeof(slot->completion.entry));
	error->olen = slot->completion.overflow;
	error->err = cause_errno(slot->completion.cause);
	error->prov_errno = slot->completion.cause;
	give_text(cq, slot->text, error);
	if (FI_VERSION_GE(cq->driven.domain->fabric->fid.api_version, FI_VERSION(1, 20)))
		error->src_addr = slot->completion.source;
	free(slot->text);
	return 1;
}

struct goal {
	const struct cq *cq;
	size_t entries, signals_before;
};

static bool is_reached(const void *argument)
{
	const struct goal *goal = argument;
	const struct cq *cq = goal->cq;

	for (size_t position = cq->head; position != cq->tail; position++)
		if (position - cq->head + 1 >= goal->entries || slot_at(cq, position)->completion.cause)
			return true;
	return cq->signals != goal->signals_before || cq->keeps_signal || cq->overrun;
}

static ssize_t wait_and_read_from(struct fid_cq *fid, void *buffer, size_t count, fi_addr_t *sources,
				  const void *condition, int timeout_ms)
{
	struct cq *cq = to_cq(&fid->fid);
	const size_t threshold = cq->waits_for_threshold ? (size_t)condition : 1; /* the pointer is the number */
	LOCK(cq->driven.domain);

	if (cq->driven.wait_object == FI_WAIT_NONE)
		return -FI_ENOSYS;
	if (count && !buffer)
		return -FI_EINVAL;
	cq->waiters++;
	driven_wait(&cq->driven, timeout_ms, is_reached, &(struct goal){ cq, MIN(threshold, count), cq->signals });
	cq->waiters--;
	if (cq_is_empty(cq))
		cq->keeps_signal = false;
	return take_entries(cq, buffer, count, sources);
}

static ssize_t wait_and_read(struct fid_cq *fid, void *buffer, size_t count, const void *condition, int timeout_ms)
{
	return wait_and_read_from(fid, buffer, count, NULL, condition, timeout_ms);
}

static int signal_waiters(struct fid_cq *fid)
{
	struct cq *cq = to_cq(&fid->fid);
	LOCK(cq->driven.domain);

	if (cq->driven.wait_object == FI_WAIT_NONE)
		return -FI_ENOSYS;
	cq->signals++;
	cq->keeps_signal = !cq->waiters;
	driven_wake_now(&cq->driven);
	return 0;
}

int cq_try_wait(struct cq *cq)
{
	LOCK(cq->driven.domain);

	if (cq->driven.wait_object != FI_WAIT_FD)
		return -FI_EINVAL;
	return driven_prepare_to_sleep(&cq->driven) && cq_is_empty(cq) ? 0 : -FI_EAGAIN;
}

static const char *explain(struct fid_cq *fid, int cause, const void *detail, char *buffer, size_t size)
{
	return cause_explain(cause, detail, buffer, size);
}

static int control(struct fid *fid, int command, void *argument)
{
	return driven_control(&to_cq(fid)->driven, command, argument);
}

static int close_cq(struct fid *fid)
{
	struct cq *cq = to_cq(fid);
	int error;
	LOCK(cq->driven.domain);

	error = driven_close(&cq->driven);
	if (error)
		return error;
	for (; cq->head != cq->tail; cq->head++)
		if (slot_at(cq, cq->head)->completion.cause)
			free(slot_at(cq, cq->head)->text);
	free(cq->ring);
	free(cq);
	return 0;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_cq, no_bind, control, no_ops_open, NULL, NULL };
static const struct fi_ops_cq cq_ops = {
	.size = sizeof(cq_ops),
	.read = read_entries,
	.readfrom = read_from,
	.readerr = read_error,
	.sread = wait_and_read,
	.sreadfrom = wait_and_read_from,
	.signal = signal_waiters,
	.strerror = explain,
};

static struct fi_ops_cq ops_for(const struct domain *domain, bool has_owner)
{
	struct fi_ops_cq ops = cq_ops;

	if (has_owner) {
		ops.readerr = UNSUPPORTED(struct fi_ops_cq, readerr);
		ops.sread = UNSUPPORTED(struct fi_ops_cq, sread);
		ops.sreadfrom = UNSUPPORTED(struct fi_ops_cq, sreadfrom);
	} else if (domain->offer.path != PATH_RDM && domain->nic.card->driver == &efa_driver) {
		ops.read = bare_read_cq;
	}
	return ops;
}

int cq_open(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **fid, void *context)
{
	static const size_t entry_sizes[] = {
		[FI_CQ_FORMAT_UNSPEC] = sizeof(struct fi_cq_entry),
		[FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
		[FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
		[FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
		[FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
	};
	struct cq *cq;
	int error;
	LOCK(to_domain(domain));

	if (!attributes || attributes->format >= ARRAY_SIZE(entry_sizes) ||
	    attributes->wait_cond > FI_CQ_COND_THRESHOLD)
		return -FI_EINVAL;
	if (attributes->flags & ~(FI_AFFINITY | FI_PEER))
		return -FI_EBADFLAGS;
	if (attributes->flags & FI_PEER && !context)
		return -FI_EINVAL;
	cq = calloc(1, sizeof(*cq));
	if (!cq)
		return -FI_ENOMEM;
	cq->capacity = FIRST_CAPACITY;
	cq->ring = calloc(cq->capacity, sizeof(*cq->ring));
	error = cq->ring ? driven_open(&cq->driven, to_domain(domain), attributes->wait_obj) : -FI_ENOMEM;
	if (error) {
		free(cq->ring);
		free(cq);
		return error;
	}
	cq->fid = (struct fid_cq){ { FI_CLASS_CQ, context, &fid_ops }, &cq->ops };
	cq->ops = ops_for(to_domain(domain), attributes->flags & FI_PEER);
	cq->driven.yields_to_interrupts = true;
	cq->owner = attributes->flags & FI_PEER ? ((struct fi_peer_cq_context *)context)->cq : NULL;
	cq->entry_size = entry_sizes[attributes->format];
	cq->waits_for_threshold = attributes->wait_cond == FI_CQ_COND_THRESHOLD;
	*fid = &cq->fid;
	return 0;
}
