/* The accelerator's buffers. Each is a memfd, and a dmabuf of it is a new descriptor of that memfd. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "accel/accel.h"
#include "preload/driver.h"
#include "preload/run.h"
#include "uverbs/peer_memory.h"

struct buffer {
	uint64_t address, size;
	uint64_t backing, mapped_size;
	bool is_mapping; /* made by srdlab_accel_map() */
	int fd;
	LIST_ENTRY(buffer) link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, buffer) buffers;

int srdlab_accel_count(void)
{
	const struct model *model = sim_run_model();

	return model ? (int)model->accels : 0;
}

struct srdlab_accel_location srdlab_accel_location(int device)
{
	return (struct srdlab_accel_location){ (int)sim_run_get()->node, SRDLAB_PCI_DOMAIN,
					       sim_run_model()->accel_buses[device] };
}

/* Under the lock. */
static struct buffer *containing(uint64_t address)
{
	struct buffer *buffer;

	LIST_FOREACH(buffer, &buffers, link)
		if (address - buffer->address < buffer->mapped_size)
			break;
	return buffer;
}

static bool look_up(uint64_t address, struct buffer *copy)
{
	const struct buffer *buffer;

	pthread_mutex_lock(&lock);
	buffer = containing(address);
	if (buffer)
		*copy = *buffer;
	pthread_mutex_unlock(&lock);
	return buffer;
}

uint64_t srdlab_accel_backing(uint64_t address)
{
	struct buffer buffer;

	return look_up(address, &buffer) ? buffer.backing + address - buffer.address : 0;
}

static bool find_peer_memory(uint64_t address, struct peer_memory *memory)
{
	struct buffer buffer;

	if (!look_up(address, &buffer))
		return false;
	*memory = (struct peer_memory){ buffer.address, buffer.mapped_size, buffer.backing };
	return true;
}

int srdlab_accel_reserve(uint64_t size, uint64_t alignment, uint64_t *address)
{
	char *padded = size + alignment < size ? MAP_FAILED :
						 mmap(NULL, size + alignment, PROT_NONE,
						      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	uint64_t lead;

	if (padded == MAP_FAILED)
		return ENOMEM;
	*address = align_up((uintptr_t)padded, alignment);
	lead = *address - (uintptr_t)padded;
	if (lead)
		munmap(padded, lead);
	munmap(padded + lead + size, alignment - lead);
	return 0;
}

/* Takes over fd, also on failure. */
static int add_buffer(int fd, uint64_t address, uint64_t size, bool is_mapping)
{
	const uint64_t mapped_size = align_up(size, ACCEL_PAGE_SIZE);
	struct buffer *buffer = malloc(sizeof(*buffer));
	void *backing = buffer ? mmap(NULL, mapped_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;

	if (backing == MAP_FAILED) {
		free(buffer);
		close(fd);
		return ENOMEM;
	}
	/* Not in a constructor, which would run after those of the program's libraries. */
	sim_peer_memory_register(find_peer_memory);
	*buffer = (struct buffer){ .address = address,
				   .size = size,
				   .backing = (uintptr_t)backing,
				   .mapped_size = mapped_size,
				   .is_mapping = is_mapping,
				   .fd = fd };
	pthread_mutex_lock(&lock);
	LIST_INSERT_HEAD(&buffers, buffer, link);
	pthread_mutex_unlock(&lock);
	return 0;
}

/* Takes over fd, also on failure. */
static int add_at_new_address(int fd, uint64_t size, uint64_t *address)
{
	const uint64_t mapped_size = align_up(size, ACCEL_PAGE_SIZE);
	int error = srdlab_accel_reserve(mapped_size, ACCEL_PAGE_SIZE, address);

	if (error) {
		close(fd);
		return error;
	}
	error = add_buffer(fd, *address, size, false);
	if (error)
		munmap(as_pointer(*address), mapped_size);
	return error;
}

int srdlab_accel_map(int fd, uint64_t address, uint64_t size)
{
	const int own_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);

	return own_fd < 0 ? ENOMEM : add_buffer(own_fd, address, size, true);
}

/* The descriptors are the model's doing, so they should not run the program out of its usual 1024. */
static int create_memfd(void)
{
	const int fd = memfd_create(DMABUF_MEMFD_NAME, MFD_CLOEXEC);
	struct rlimit limit;

	if (fd >= 0 && !getrlimit(RLIMIT_NOFILE, &limit) && (rlim_t)fd > limit.rlim_cur / 2) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(RLIMIT_NOFILE, &limit);
	}
	return fd;
}

int srdlab_accel_create(uint64_t size, int *fd)
{
	if (!size)
		return EINVAL;
	*fd = size <= ACCEL_MEMORY_SIZE ? create_memfd() : -1;
	if (*fd < 0)
		return ENOMEM;
	if (ftruncate(*fd, (off_t)align_up(size, ACCEL_PAGE_SIZE))) {
		close(*fd);
		return ENOMEM;
	}
	return 0;
}

int srdlab_accel_allocate(uint64_t size, uint64_t *address)
{
	int fd;

	return srdlab_accel_create(size, &fd) ?: add_at_new_address(fd, size, address);
}

static int remove_buffer(uint64_t address, bool is_mapping)
{
	struct buffer *buffer;

	pthread_mutex_lock(&lock);
	buffer = containing(address);
	if (buffer && buffer->address == address && is_mapping == buffer->is_mapping)
		LIST_REMOVE(buffer, link);
	else
		buffer = NULL;
	pthread_mutex_unlock(&lock);
	if (!buffer)
		return EINVAL;

	sim_driver_revoke(buffer->backing, buffer->mapped_size);
	munmap(as_pointer(buffer->backing), buffer->mapped_size);
	if (!is_mapping)
		munmap(as_pointer(address), buffer->mapped_size);
	close(buffer->fd);
	free(buffer);
	return 0;
}

int srdlab_accel_free(uint64_t address)
{
	return remove_buffer(address, false);
}

int srdlab_accel_unmap(uint64_t address)
{
	return remove_buffer(address, true);
}

static int reopen(int pid, int fd)
{
	char path[48];

	snprintf(path, sizeof(path), "/proc/%d/fd/%d", pid, fd);
	return open(path, O_RDWR | O_CLOEXEC);
}

/* Only mappings of the VMM API can be joined into one dmabuf. */
static int export_range(uint64_t address, uint64_t size, int *fd)
{
	const struct dmabuf_range range = { address, size, getpid() };
	struct buffer buffer;

	for (uint64_t next = address; next - address < size; next = buffer.address + buffer.mapped_size)
		if (!look_up(next, &buffer) || !buffer.is_mapping)
			return EINVAL;
	*fd = memfd_create(DMABUF_RANGE_NAME, MFD_CLOEXEC);
	if (*fd < 0)
		return ENOMEM;
	if (write(*fd, &range, sizeof(range)) == sizeof(range))
		return 0;
	close(*fd);
	return ENOMEM;
}

int srdlab_accel_export_dmabuf(uint64_t address, uint64_t size, int *fd)
{
	struct buffer buffer;
	uint64_t offset;

	if (!look_up(address, &buffer) || !size || (address | size) % sysconf(_SC_PAGESIZE))
		return EINVAL;
	offset = address - buffer.address;
	if (size > buffer.mapped_size - offset)
		return export_range(address, size, fd);
	*fd = reopen(getpid(), buffer.fd);
	if (*fd < 0)
		return ENOMEM;
	lseek(*fd, (off_t)offset, SEEK_SET);
	return 0;
}

int srdlab_accel_map_dmabuf(int fd, uint64_t offset, uint64_t length, void **mapping)
{
	return sim_dmabuf_map(fd, offset, length, mapping);
}

int srdlab_accel_share(uint64_t address, struct srdlab_accel_share *share)
{
	struct buffer buffer;

	if (!look_up(address, &buffer))
		return EINVAL;
	*share = (struct srdlab_accel_share){ getpid(), buffer.fd, buffer.size };
	return 0;
}

int srdlab_accel_import(const struct srdlab_accel_share *share, uint64_t *address)
{
	const int fd = reopen(share->pid, share->fd);

	if (fd < 0)
		return EINVAL;
	if (!sim_dmabuf_is_valid(fd)) {
		close(fd);
		return EINVAL;
	}
	return add_at_new_address(fd, share->size, address);
}
