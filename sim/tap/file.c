#include "tap/file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC 0x3170617462616c73

static int map_file(const char *path, int flags, struct srdlab_tap **tap)
{
	const int fd = open(path, O_RDWR | O_CLOEXEC | flags, 0600);
	struct stat status;
	int error = 0;

	if (fd < 0)
		return -errno;
	/* Blocks are taken now, so that a full disk is an error here and not SIGBUS later. */
	if (flags & O_CREAT)
		error = posix_fallocate(fd, 0, sizeof(**tap));
	else if (fstat(fd, &status) || status.st_size != sizeof(**tap))
		error = EPROTO;
	if (!error && (*tap = mmap(NULL, sizeof(**tap), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED)
		error = errno;
	close(fd);
	return -error;
}

int sim_tap_create(const char *path, uint32_t node, uint64_t seed, struct srdlab_tap **tap)
{
	const int error = node < SRDLAB_MAX_NODES ? map_file(path, O_CREAT | O_EXCL, tap) : -EINVAL;

	if (!error) {
		(*tap)->node = node;
		(*tap)->seed = seed;
		(*tap)->magic = MAGIC;
	}
	return error;
}

int sim_tap_open(const char *path, struct srdlab_tap **tap)
{
	const int error = map_file(path, 0, tap);

	if (error || (*tap)->magic == MAGIC)
		return error;
	sim_tap_close(*tap);
	return -EPROTO;
}

void sim_tap_close(struct srdlab_tap *tap)
{
	munmap(tap, sizeof(*tap));
}

void sim_tap_count(struct tap_counters *counters, int64_t requests, uint64_t length)
{
	add_relaxed(&counters->requests, requests);
	add_relaxed(&counters->bytes, requests * length);
}

uint64_t sim_tap_log(struct srdlab_tap *tap, const struct srdlab_post *post)
{
	const uint64_t index = add_relaxed(&tap->post_count, 1);
	struct logged_post *entry = &tap->posts[index % SRDLAB_TAP_POSTS];

	store_relaxed(&entry->number, 0);
	atomic_thread_fence(memory_order_release);
	entry->post = *post;
	store_release(&entry->number, index + 1);
	return index;
}

void sim_tap_log_failure(struct srdlab_tap *tap, uint64_t index, uint8_t status)
{
	struct logged_post *entry = &tap->posts[index % SRDLAB_TAP_POSTS];

	if (load_relaxed(&entry->number) == index + 1)
		entry->post.status = status;
}
