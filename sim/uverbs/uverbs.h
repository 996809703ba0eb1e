/* The kernel driver's role: the uverbs ioctl on a descriptor of /dev/infiniband/uverbsN. */
#ifndef SIM_UVERBS_UVERBS_H
#define SIM_UVERBS_UVERBS_H

#include <rdma/rdma_user_ioctl_cmds.h>

#include "device/engine.h"

/* An object's handle names its card too, so that a verbs struct alone leads to it. */
#define HANDLE_INDEX_BITS 22

static inline uint32_t handle_of(const struct card *card, const struct slot *slot)
{
	return card->index << HANDLE_INDEX_BITS | slot->index;
}

static inline void *object_by_handle(struct fabric *fabric, enum object_kind kind, uint32_t handle)
{
	return object_find(fabric, &fabric->cards[handle >> HANDLE_INDEX_BITS], kind,
			   handle & ((1 << HANDLE_INDEX_BITS) - 1));
}

/* An open descriptor of the device, or of a completion channel. */
struct file {
	_Atomic int fd_plus_one;	   /* 0 while the entry is free */
	int event_fd;			   /* a channel's writing end */
	uint64_t identity, event_identity; /* of what they led to; dup2() and close_range() pass the hooks by */
	struct card *card;		   /* NULL for a channel */
	struct context *context;	   /* NULL in a forked child until it uses the descriptor */
	uint32_t family;		   /* 0 until the context is made */
};

/* files.c. Only file_find() may be called without the engine's lock. */
struct file *file_find(int fd);
int file_add(struct engine *engine, int fd, struct card *card, int event_fd);
void file_release(struct engine *engine, struct file *file);
void files_forget_contexts(void);

/* Returns 0 or an errno. *modified is the QP that the call changed, if any. */
int uverbs_ioctl(struct engine *engine, struct file *file, struct ib_uverbs_ioctl_hdr *header, struct qp **modified);

#endif
