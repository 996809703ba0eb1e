/* An operation's local memory, as iovs with their MRs. Every access to the application's bytes goes through here. */
#ifndef PROV_MR_BUFFER_H
#define PROV_MR_BUFFER_H

#include <sys/uio.h>

#include "mr/table.h"

/* Holds a reference to the MR of each iov. */
struct srd_buffer {
	size_t length, count;
	struct srd_iov {
		char *start;
		size_t length;
		struct srd_mr *mr; /* or NULL */
	} iovs[SRD_IOV_LIMIT];
};

static inline void srd_buffer_init(struct srd_buffer *buffer)
{
	buffer->length = buffer->count = 0;
}

/* An iov of length 0 is left out. */
static inline void srd_buffer_add(struct srd_buffer *buffer, void *start, size_t length, struct srd_mr *mr)
{
	if (length) {
		buffer->iovs[buffer->count++] = (struct srd_iov){ start, length, srd_mr_hold(mr) };
		buffer->length += length;
	}
}

static inline void srd_buffer_release(struct srd_buffer *buffer)
{
	for (size_t i = 0; i < buffer->count; i++)
		srd_mr_put(buffer->iovs[i].mr);
	srd_buffer_init(buffer);
}

void srd_buffer_slice(struct srd_buffer *slice, const struct srd_buffer *whole, size_t offset, size_t length);
/* The rest of the iov that holds offset, which must be within the buffer. Takes no reference to the MR. */
struct srd_iov srd_buffer_iov_at(const struct srd_buffer *buffer, size_t offset);

/* These skip what lies beyond the buffer's end. They return 0 or a prov_errno, as when an MR has been closed. */
int srd_buffer_read(const struct srd_buffer *buffer, size_t offset, void *to, size_t length);
int srd_buffer_write(const struct srd_buffer *buffer, size_t offset, const void *from, size_t length);
bool srd_buffer_is_hmem(const struct srd_buffer *buffer);
bool srd_buffer_is_open(const struct srd_buffer *buffer);

/* Whether the iov's MR covers it and has that access. */
static inline bool srd_iov_is_registered(const struct srd_iov *iov, int ibv_access)
{
	const struct srd_mr *mr = iov->mr;

	return mr && mr->ibv_mr && !(ibv_access & ~mr->ibv_access) &&
	       srd_mr_covers(mr, (uintptr_t)iov->start, iov->length);
}

/* The SGE for the first bytes of a registered iov. */
static inline struct ibv_sge srd_iov_sge(const struct srd_iov *iov, size_t length)
{
	return (struct ibv_sge){ (uintptr_t)iov->start, length, iov->mr->ibv_mr->lkey };
}

/* Gives each iov an MR with that access: its own MR's alias, or for host memory one from the cache. */
bool srd_buffer_register(struct srd_buffer *buffer, struct srd_mr_table *table, int ibv_access);

#endif
