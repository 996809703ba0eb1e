/* The kernel driver's role: the uverbs ioctl on a descriptor of /dev/infiniband/uverbsN. */
#ifndef SIM_UVERBS_UVERBS_H
#define SIM_UVERBS_UVERBS_H

#include <rdma/rdma_user_ioctl_cmds.h>

#include "device/engine.h"

/* An object's handle names its card too, so that a hook can find the object from a verbs struct alone. */
#define HANDLE_INDEX_BITS 22

static inline uint32_t sim_object_handle(const struct card *card, const struct object *obj)
{
	return card->index << HANDLE_INDEX_BITS | obj->index;
}

static inline void *sim_object_by_handle(struct model *model, enum object_kind kind, uint32_t handle)
{
	return sim_object_find(model, &model->cards[handle >> HANDLE_INDEX_BITS], kind,
			       handle & ((1 << HANDLE_INDEX_BITS) - 1));
}

/* An open descriptor of the device, or of a completion channel. */
struct uverbs_file {
	_Atomic int fd_plus_one;	   /* 0 while the entry is free */
	int event_fd;			   /* a channel's writing end */
	uint64_t identity, event_identity; /* device and inode, since dup2() and close_range() bypass the hooks */
	struct card *card;		   /* NULL for a channel */
	struct context *context;	   /* NULL in a forked child until it uses the descriptor */
	uint32_t file_id;		   /* the same in forked children; 0 until the context is made */
};

/* files.c. Only sim_uverbs_file_find() may be called without the engine's lock. */
struct uverbs_file *sim_uverbs_file_find(int fd);
int sim_uverbs_file_add(struct engine *engine, int fd, struct card *card, int event_fd);
void sim_uverbs_file_release(struct engine *engine, struct uverbs_file *file);
void sim_uverbs_forget_contexts(void);

/* Returns 0 or an errno. *modified is the QP that the call changed, if any. */
int sim_uverbs_ioctl(struct engine *engine, struct uverbs_file *file, struct ib_uverbs_ioctl_hdr *header,
		     struct qp **modified);

#endif
