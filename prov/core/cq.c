#include "core/cq.h"

#include <stdio.h>

#include "core/path.h"

#define FIRST_CAPACITY 256

static struct srd_cq_slot *slot_at(const struct srd_cq *cq, size_t position)
{
	return &cq->ring[position & (cq->capacity - 1)];
}

static COLD bool grow(struct srd_cq *cq)
{
	struct srd_cq_slot *ring = reallocarray(cq->ring, 2 * cq->capacity, sizeof(*ring));

	if (!ring)
		return false;
	/* With two copies of the ring side by side, each position finds its entry under the new mask as well. */
	memcpy(ring + cq->capacity, ring, cq->capacity * sizeof(*ring));
	cq->ring = ring;
	cq->capacity *= 2;
	return true;
}

static COLD char *err_data_for(int prov_errno, const struct srd_av_entry *peer)
{
	const struct srd_address address = srd_av_entry_address(peer);
	const bool may_be_blocked = prov_errno == SRD_WC_UNRESPONSIVE && !peer->ah_entry->has_answered;
	const char *advice = may_be_blocked ? ", and has sent no handshake: check that the security group allows all "
					      "traffic to and from itself" :
					      "";
	char name[SRD_ADDRESS_TEXT_SIZE], *text;

	srd_address_text(&address, name);
	return asprintf(&text, "%s%s; the peer is %s", srd_strerror(prov_errno, NULL, NULL, 0), advice, name) < 0 ?
		       NULL :
		       text;
}

static void write_to_owner(struct fid_peer_cq *owner, const struct srd_completion *completion)
{
	const struct fi_cq_tagged_entry *entry = &completion->entry;
	struct fi_cq_err_entry error = { .olen = completion->overflow,
					 .prov_errno = completion->prov_errno,
					 .src_addr = completion->source };

	if (!completion->prov_errno) {
		owner->owner_ops->write(owner, entry->op_context, entry->flags, entry->len, entry->buf, entry->data,
					entry->tag, completion->source);
		return;
	}
	memcpy(&error, entry, sizeof(*entry));
	error.err = srd_errno_of(completion->prov_errno);
	owner->owner_ops->writeerr(owner, &error);
}

/*
 * The ring is full and cannot grow, so an entry is lost, and fi_cq_read() will say -FI_EOVERRUN. An error is kept at
 * the cost of the latest success. Returns whether that has made room.
 */
static COLD bool overrun(struct srd_cq *cq, bool is_error)
{
	size_t position = cq->tail;

	if (!cq->overrun)
		srd_warn(FI_LOG_CQ, "out of memory with %zu entries unread; completions are being lost", cq->capacity);
	cq->overrun = true;
	while (is_error && position != cq->head && slot_at(cq, position - 1)->completion.prov_errno)
		position--;
	if (!is_error || position == cq->head)
		return false;
	for (; position != cq->tail; position++)
		*slot_at(cq, position - 1) = *slot_at(cq, position);
	cq->tail--;
	return true;
}

static NOINLINE void write_slow(struct srd_cq *cq, const struct srd_completion *completion,
				const struct srd_av_entry *peer)
{
	if (cq->owner)
		write_to_owner(cq->owner, completion);
	else if (cq->tail - cq->head < cq->capacity || grow(cq) || overrun(cq, completion->prov_errno))
		*slot_at(cq, cq->tail++) = (struct srd_cq_slot){
			*completion, completion->prov_errno && peer ? err_data_for(completion->prov_errno, peer) : NULL
		};
}

/* Field by field, so that the compiler can keep the original in registers. */
static void copy_completion(struct srd_completion *to, const struct srd_completion *from)
{
	to->entry.op_context = from->entry.op_context;
	to->entry.flags = from->entry.flags;
	to->entry.len = from->entry.len;
	to->entry.buf = from->entry.buf;
	to->entry.data = from->entry.data;
	to->entry.tag = from->entry.tag;
	to->source = from->source;
	to->overflow = from->overflow;
	to->prov_errno = from->prov_errno;
}

void srd_cq_write(struct srd_cq *cq, const struct srd_completion *completion, const struct srd_av_entry *peer)
{
	struct srd_completion copy;

	/* A CQ that has an owner has no capacity. */
	if (likely(!completion->prov_errno && cq->tail - cq->head < cq->capacity)) {
		copy_completion(&slot_at(cq, cq->tail++)->completion, completion);
	} else {
		copy_completion(&copy, completion);
		write_slow(cq, &copy, peer);
	}
	srd_wait_wake(&cq->wait);
}

void srd_cq_reader_put(struct srd_cq_reader *reader, const struct fi_cq_tagged_entry *entry)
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

static ssize_t take_entries(struct srd_cq *cq, void *buffer, size_t count, fi_addr_t *sources)
{
	struct srd_cq_reader reader = { cq, buffer, 0 };

	if (srd_cq_is_empty(cq))
		return srd_cq_empty_status(cq);
	do {
		const struct srd_completion *completion = &slot_at(cq, cq->head)->completion;

		if (unlikely(completion->prov_errno))
			return (ssize_t)reader.taken ?: -FI_EAVAIL;
		if (unlikely(!count))
			break;
		cq->head++;
		if (sources)
			sources[reader.taken] = completion->source;
		srd_cq_reader_put(&reader, &completion->entry);
	} while (reader.taken < count && !srd_cq_is_empty(cq));
	return (ssize_t)reader.taken;
}

static ssize_t progress_and_take(struct srd_cq *cq, void *buffer, size_t count, fi_addr_t *sources)
{
	if (unlikely(!buffer) && count)
		return -FI_EINVAL;
	if (likely(cq->tail - cq->head < count || !count))
		srd_wait_progress(&cq->wait);
	return take_entries(cq, buffer, count, sources);
}

static HOT ssize_t read_from(struct fid_cq *fid, void *buffer, size_t count, fi_addr_t *sources)
{
	struct srd_cq *cq = srd_to_cq(&fid->fid);
	SRD_LOCK(cq->wait.domain);

	return progress_and_take(cq, buffer, count, sources);
}

static HOT ssize_t read_entries(struct fid_cq *fid, void *buffer, size_t count)
{
	return read_from(fid, buffer, count, NULL);
}

HOT NOINLINE ssize_t srd_cq_read(struct srd_cq *cq, void *buffer, size_t count)
{
	return progress_and_take(cq, buffer, count, NULL);
}

/*
 * Copies err_data into the caller's buffer, if there is one. Some callers leave err_data and its size uninitialised, so
 * those fields are not read when there is no text.
 */
static void fill_err_data(struct srd_cq *cq, const char *text, struct fi_cq_err_entry *error)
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
	struct srd_cq *cq = srd_to_cq(&fid->fid);
	struct srd_cq_slot *slot;
	SRD_LOCK(cq->wait.domain);

	if (!error)
		return -FI_EINVAL;
	slot = slot_at(cq, cq->head);
	if (srd_cq_is_empty(cq) || !slot->completion.prov_errno)
		return -FI_EAGAIN;
	cq->head++;
	memcpy(error, &slot->completion.entry, sizeof(slot->completion.entry));
	error->olen = slot->completion.overflow;
	error->err = srd_errno_of(slot->completion.prov_errno);
	error->prov_errno = slot->completion.prov_errno;
	fill_err_data(cq, slot->text, error);
	if (FI_VERSION_GE(cq->wait.domain->fabric->fid.api_version, FI_VERSION(1, 20)))
		error->src_addr = slot->completion.source;
	free(slot->text);
	return 1;
}

struct goal {
	const struct srd_cq *cq;
	size_t entries, signals_before;
};

static bool is_reached(const void *argument)
{
	const struct goal *goal = argument;
	const struct srd_cq *cq = goal->cq;

	for (size_t position = cq->head; position != cq->tail; position++)
		if (position - cq->head + 1 >= goal->entries || slot_at(cq, position)->completion.prov_errno)
			return true;
	return cq->signals != goal->signals_before || cq->keeps_signal || cq->overrun;
}

static ssize_t wait_and_read_from(struct fid_cq *fid, void *buffer, size_t count, fi_addr_t *sources,
				  const void *condition, int timeout_ms)
{
	struct srd_cq *cq = srd_to_cq(&fid->fid);
	const size_t threshold = cq->waits_for_threshold ? (size_t)condition : 1; /* the pointer's value is the count */
	SRD_LOCK(cq->wait.domain);

	if (cq->wait.wait_obj == FI_WAIT_NONE)
		return -FI_ENOSYS;
	if (count && !buffer)
		return -FI_EINVAL;
	cq->waiters++;
	srd_wait_until(&cq->wait, timeout_ms, is_reached, &(struct goal){ cq, MIN(threshold, count), cq->signals });
	cq->waiters--;
	if (srd_cq_is_empty(cq))
		cq->keeps_signal = false;
	return take_entries(cq, buffer, count, sources);
}

static ssize_t wait_and_read(struct fid_cq *fid, void *buffer, size_t count, const void *condition, int timeout_ms)
{
	return wait_and_read_from(fid, buffer, count, NULL, condition, timeout_ms);
}

static int signal_waiters(struct fid_cq *fid)
{
	struct srd_cq *cq = srd_to_cq(&fid->fid);
	SRD_LOCK(cq->wait.domain);

	if (cq->wait.wait_obj == FI_WAIT_NONE)
		return -FI_ENOSYS;
	cq->signals++;
	cq->keeps_signal = !cq->waiters;
	srd_wait_wake_now(&cq->wait);
	return 0;
}

int srd_cq_try_wait(struct srd_cq *cq)
{
	SRD_LOCK(cq->wait.domain);

	if (cq->wait.wait_obj != FI_WAIT_FD)
		return -FI_EINVAL;
	return srd_wait_prepare_to_sleep(&cq->wait) && srd_cq_is_empty(cq) ? 0 : -FI_EAGAIN;
}

static const char *explain(struct fid_cq *fid, int prov_errno, const void *detail, char *buffer, size_t size)
{
	return srd_strerror(prov_errno, detail, buffer, size);
}

static int control(struct fid *fid, int command, void *argument)
{
	return srd_wait_control(&srd_to_cq(fid)->wait, command, argument);
}

static int close_cq(struct fid *fid)
{
	struct srd_cq *cq = srd_to_cq(fid);
	int error;
	SRD_LOCK(cq->wait.domain);

	error = srd_wait_close(&cq->wait);
	if (error)
		return error;
	for (; cq->head != cq->tail; cq->head++)
		if (slot_at(cq, cq->head)->completion.prov_errno)
			free(slot_at(cq, cq->head)->text);
	list_remove(&cq->group.cqs); /* the card's CQ of an endpoint that lingers is still in the group */
	free(cq->ring);
	free(cq);
	return 0;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_cq, SRD_NO_BIND, control, SRD_NO_OPS_OPEN, NULL, NULL };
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

static struct fi_ops_cq ops_for(const struct srd_domain *domain, bool has_owner)
{
	struct fi_ops_cq ops = cq_ops;

	if (has_owner) {
		ops.readerr = SRD_UNSUPPORTED(struct fi_ops_cq, readerr);
		ops.sread = SRD_UNSUPPORTED(struct fi_ops_cq, sread);
		ops.sreadfrom = SRD_UNSUPPORTED(struct fi_ops_cq, sreadfrom);
	} else if (domain->prov_info.path->efa_cq_read && domain->nic.card->ops == &srd_efa_ops) {
		ops.read = domain->prov_info.path->efa_cq_read;
	}
	return ops;
}

int srd_cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **fid, void *context)
{
	static const size_t entry_sizes[] = {
		[FI_CQ_FORMAT_UNSPEC] = sizeof(struct fi_cq_entry),
		[FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
		[FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
		[FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
		[FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
	};
	struct srd_cq *cq;
	int error;
	SRD_LOCK(srd_to_domain(domain));

	if (!attr || attr->format >= ARRAY_SIZE(entry_sizes) || attr->wait_cond > FI_CQ_COND_THRESHOLD)
		return -FI_EINVAL;
	if (attr->flags & ~(FI_AFFINITY | FI_PEER))
		return -FI_EBADFLAGS;
	if (attr->flags & FI_PEER && !context)
		return -FI_EINVAL;
	cq = calloc(1, sizeof(*cq));
	if (!cq)
		return -FI_ENOMEM;
	cq->capacity = attr->flags & FI_PEER ? 0 : FIRST_CAPACITY;
	cq->ring = calloc(FIRST_CAPACITY, sizeof(*cq->ring));
	error = cq->ring ? srd_wait_open(&cq->wait, srd_to_domain(domain), attr->wait_obj) : -FI_ENOMEM;
	if (error) {
		free(cq->ring);
		free(cq);
		return error;
	}
	cq->fid = (struct fid_cq){ { FI_CLASS_CQ, context, &fid_ops }, &cq->ops };
	cq->ops = ops_for(srd_to_domain(domain), attr->flags & FI_PEER);
	list_init(&cq->group.cqs);
	cq->wait.yields_to_interrupts = true;
	cq->owner = attr->flags & FI_PEER ? ((struct fi_peer_cq_context *)context)->cq : NULL;
	cq->entry_size = entry_sizes[attr->format];
	cq->waits_for_threshold = attr->wait_cond == FI_CQ_COND_THRESHOLD;
	*fid = &cq->fid;
	return 0;
}
