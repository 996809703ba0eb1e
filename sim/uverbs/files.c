/* Which of the process's descriptors are the model's. Every close() asks, so looking is lock-free. */
#include <errno.h>
#include <unistd.h>

#include "uverbs/uverbs.h"

#define MAX_FILES 8192

static struct file files[MAX_FILES];
static _Atomic uint32_t high_water;

struct file *file_find(int fd)
{
	for (uint32_t i = 0; fd >= 0 && i < load_acquire(&high_water); i++)
		if (load_acquire(&files[i].fd_plus_one) - 1 == fd)
			return &files[i];
	return NULL;
}

int file_add(int fd, struct card *card, int event_fd)
{
	for (uint32_t i = 0; i < MAX_FILES; i++) {
		if (load_relaxed(&files[i].fd_plus_one))
			continue;
		files[i].card = card;
		files[i].family = 0;
		files[i].context = NULL;
		files[i].event_fd = event_fd;
		store_release(&files[i].fd_plus_one, fd + 1);
		raise_to(&high_water, i + 1);
		return 0;
	}
	return EMFILE;
}

void file_release(struct engine *engine, struct file *file)
{
	store_release(&file->fd_plus_one, 0);
	if (file->context) {
		engine_step(engine);
		context_destroy(engine, file->context);
	}
	if (file->event_fd >= 0)
		close(file->event_fd);
}

void files_forget_contexts(void)
{
	for (uint32_t i = 0; i < load_relaxed(&high_water); i++)
		files[i].context = NULL;
}
