/* Which of the process's descriptors are the model's. Every close() asks, so looking is lock-free. */
#include <errno.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "uverbs/uverbs.h"

#define MAX_FILES 8192

static struct uverbs_file files[MAX_FILES];
static _Atomic uint32_t high_water;

/* 0 for a descriptor that is not open. */
static uint64_t identity_of(int fd)
{
	const int saved_errno = errno;
	struct stat status;
	const long failed = syscall(SYS_fstat, fd, &status);

	errno = saved_errno;
	return failed ? 0 : mix(status.st_dev, status.st_ino);
}

struct uverbs_file *sim_uverbs_file_find(int fd)
{
	for (uint32_t i = 0; fd >= 0 && i < load_acquire(&high_water); i++)
		if (load_acquire(&files[i].fd_plus_one) - 1 == fd && files[i].identity == identity_of(fd))
			return &files[i];
	return NULL;
}

int sim_uverbs_file_add(struct engine *engine, int fd, struct card *card, int event_fd)
{
	struct uverbs_file *file = files;

	/* Any older entry for this number was closed by a call that has no hook. */
	for (uint32_t i = 0; i < load_relaxed(&high_water); i++)
		if (load_relaxed(&files[i].fd_plus_one) - 1 == fd)
			sim_uverbs_file_release(engine, &files[i]);

	while (load_relaxed(&file->fd_plus_one))
		if (++file == files + MAX_FILES)
			return EMFILE;
	file->card = card;
	file->file_id = 0;
	file->context = NULL;
	file->identity = identity_of(fd);
	file->event_fd = event_fd;
	file->event_identity = identity_of(event_fd);
	store_release(&file->fd_plus_one, fd + 1);
	raise_to(&high_water, file - files + 1);
	return 0;
}

void sim_uverbs_file_release(struct engine *engine, struct uverbs_file *file)
{
	store_release(&file->fd_plus_one, 0);
	if (file->context) {
		sim_engine_step(engine);
		sim_context_destroy(engine, file->context);
	}
	if (file->event_fd >= 0 && file->event_identity == identity_of(file->event_fd))
		close(file->event_fd);
}

void sim_uverbs_forget_contexts(void)
{
	for (uint32_t i = 0; i < load_relaxed(&high_water); i++)
		files[i].context = NULL;
}
