#include "uverbs/peer_memory.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "device/objects.h"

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

static bool link_starts_with(int fd, const char *prefix)
{
	char path[32], target[64] = "";

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	return readlink(path, target, sizeof(target) - 1) > 0 && !strncmp(target, prefix, strlen(prefix));
}

bool sim_dmabuf_is_valid(int fd)
{
	return link_starts_with(fd, "/memfd:" DMABUF_MEMFD_NAME);
}

/* With an old size of 0, mremap() maps a buffer's shared pages a second time. */
static int map_range(int fd, uint64_t offset, uint64_t length, void **mapping)
{
	struct dmabuf_range range;
	struct peer_memory memory;

	if (pread(fd, &range, sizeof(range), 0) != sizeof(range) || range.pid != getpid() || offset > range.size ||
	    length > range.size - offset)
		return EINVAL;
	*mapping = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (*mapping == MAP_FAILED)
		return ENOMEM;
	for (uint64_t done = 0, size; done < length; done += size) {
		const uint64_t address = range.address + offset + done;
		const bool is_mapped = sim_peer_memory_find(address, &memory);

		size = is_mapped ? MIN(length - done, memory.address + memory.size - address) : 0;
		if (!is_mapped || mremap(as_pointer(memory.backing + address - memory.address), 0, size,
					 MREMAP_MAYMOVE | MREMAP_FIXED, (char *)*mapping + done) == MAP_FAILED) {
			munmap(*mapping, length);
			return EINVAL;
		}
	}
	return 0;
}

int sim_dmabuf_map(int fd, uint64_t offset, uint64_t length, void **mapping)
{
	struct stat status;
	off_t start;

	if (fstat(fd, &status))
		return EBADF;
	if (link_starts_with(fd, "/memfd:" DMABUF_RANGE_NAME))
		return map_range(fd, offset, length, mapping);
	start = sim_dmabuf_is_valid(fd) ? lseek(fd, 0, SEEK_CUR) : -1;
	if (start < 0 || start > status.st_size || offset + length > (uint64_t)(status.st_size - start))
		return EINVAL;
	*mapping = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, start + (off_t)offset);
	return *mapping == MAP_FAILED ? ENOMEM : 0;
}

int sim_dmabuf_pin(int fd, uint64_t offset, uint64_t length, struct external_memory *memory)
{
	const uint64_t lead = offset % sysconf(_SC_PAGESIZE);
	void *mapping;
	const int error =
		offset + length < offset ? EINVAL : sim_dmabuf_map(fd, offset - lead, lead + length, &mapping);

	if (!error)
		*memory = (struct external_memory){ (char *)mapping + lead, mapping, lead + length };
	return error;
}
