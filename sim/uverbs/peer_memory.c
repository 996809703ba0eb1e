#include "uverbs/peer_memory.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "util/util.h"

static peer_memory_client *_Atomic client;

void sim_peer_memory_register(peer_memory_client *find)
{
	store_release(&client, find);
}

bool sim_peer_memory_find(uint64_t address, struct peer_memory *memory)
{
	peer_memory_client *find = load_acquire(&client);

	return find && find(address, memory);
}

bool sim_dmabuf_is_valid(int fd)
{
	char path[32], target[sizeof("/memfd:" DMABUF_MEMFD_NAME)] = "";

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	return readlink(path, target, sizeof(target) - 1) > 0 && !strcmp(target, "/memfd:" DMABUF_MEMFD_NAME);
}

int sim_dmabuf_map(int fd, uint64_t offset, uint64_t length, void **mapping)
{
	struct stat status;
	off_t start;

	if (fstat(fd, &status))
		return EBADF;
	start = sim_dmabuf_is_valid(fd) ? lseek(fd, 0, SEEK_CUR) : -1;
	if (start < 0 || start > status.st_size || offset + length > (uint64_t)(status.st_size - start))
		return EINVAL;
	*mapping = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, start + (off_t)offset);
	return *mapping == MAP_FAILED ? ENOMEM : 0;
}
