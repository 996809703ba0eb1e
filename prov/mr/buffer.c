#include "mr/buffer.h"

struct srd_iov srd_buffer_iov_at(const struct srd_buffer *buffer, size_t offset)
{
	const struct srd_iov *iov = buffer->iovs;

	for (; offset >= iov->length; iov++)
		offset -= iov->length;
	return (struct srd_iov){ iov->start + offset, iov->length - offset, iov->mr };
}

void srd_buffer_slice(struct srd_buffer *slice, const struct srd_buffer *whole, size_t offset, size_t length)
{
	srd_buffer_init(slice);
	while (slice->length < length) {
		const struct srd_iov iov = srd_buffer_iov_at(whole, offset + slice->length);

		srd_buffer_add(slice, iov.start, MIN(iov.length, length - slice->length), iov.mr);
	}
}

bool srd_buffer_is_open(const struct srd_buffer *buffer)
{
	for (size_t i = 0; i < buffer->count; i++)
		if (buffer->iovs[i].mr && buffer->iovs[i].mr->closed)
			return false;
	return true;
}

bool srd_buffer_is_hmem(const struct srd_buffer *buffer)
{
	for (size_t i = 0; i < buffer->count; i++)
		if (buffer->iovs[i].mr && buffer->iovs[i].mr->hmem)
			return true;
	return false;
}

static NOINLINE int copy_iovs(const struct srd_buffer *buffer, size_t offset, char *bytes, size_t length,
			      bool into_buffer)
{
	if (!srd_buffer_is_open(buffer))
		return FI_SRD_ERR_MR_CLOSED;
	while (length && offset < buffer->length) {
		const struct srd_iov iov = srd_buffer_iov_at(buffer, offset);
		const size_t size = MIN(iov.length, length);
		char *to = into_buffer ? iov.start : bytes, *from = into_buffer ? bytes : iov.start;

		if (!iov.mr || !iov.mr->hmem)
			memcpy(to, from, size);
		else if (!iov.mr->hmem->copy(to, from, size, into_buffer))
			return FI_SRD_ERR_ACCELERATOR;
		offset += size;
		bytes += size;
		length -= size;
	}
	return 0;
}

static int copy(const struct srd_buffer *buffer, size_t offset, char *bytes, size_t length, bool into_buffer)
{
	const struct srd_iov *only = buffer->iovs;

	if (unlikely(buffer->count != 1 || offset > only->length || length > only->length - offset ||
		     (only->mr && (only->mr->closed || only->mr->hmem))))
		return copy_iovs(buffer, offset, bytes, length, into_buffer);
	srd_copy(into_buffer ? only->start + offset : bytes, into_buffer ? bytes : only->start + offset, length);
	return 0;
}

int srd_buffer_read(const struct srd_buffer *buffer, size_t offset, void *to, size_t length)
{
	return copy(buffer, offset, to, length, false);
}

int srd_buffer_write(const struct srd_buffer *buffer, size_t offset, const void *from, size_t length)
{
	return copy(buffer, offset, (char *)from, length, true);
}

/* An MR for the iov that has this access, with a reference; or NULL. */
static struct srd_mr *get_mr(const struct srd_iov *iov, struct srd_mr_table *table, int ibv_access)
{
	struct srd_mr *mr = iov->mr;

	if (ibv_access == IBV_ACCESS_REMOTE_READ && mr && srd_mr_is_applications(mr) &&
	    srd_mr_covers(mr, (uintptr_t)iov->start, iov->length))
		return srd_mr_readable_alias(mr);
	if (mr && mr->hmem)
		return NULL;
	return srd_mr_cache_get(&table->cache, (uintptr_t)iov->start, iov->length, ibv_access, &mr) ? NULL : mr;
}

NOINLINE bool srd_buffer_register(struct srd_buffer *buffer, struct srd_mr_table *table, int ibv_access)
{
	if (!srd_buffer_is_open(buffer))
		return false;
	for (struct srd_iov *iov = buffer->iovs; iov < buffer->iovs + buffer->count; iov++) {
		struct srd_mr *mr;

		if (srd_iov_is_registered(iov, ibv_access))
			continue;
		mr = get_mr(iov, table, ibv_access);
		if (!mr)
			return false;
		srd_mr_put(iov->mr);
		iov->mr = mr;
	}
	return true;
}
