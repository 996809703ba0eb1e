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

#define MAX_BUFFER_SIZE (80ULL << 30)

struct allocation {
	struct srdlab_accel_buffer buffer;
	int fd;
	LIST_ENTRY(allocation) link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, allocation) allocations;
static _Atomic uint64_t last_id;

int srdlab_accel_count(void)
{
	const struct model *model = sim_run_model();

	return model ? (int)model->accels : 0;
}

struct srdlab_accel_pci srdlab_accel_pci(int device)
{
	return (struct srdlab_accel_pci){ SRDLAB_PCI_DOMAIN, sim_run_model()->accel_buses[device] };
}

int *srdlab_accel_current(void)
{
	static __thread int device;

	return &device;
}

/* Under the lock. */
static struct allocation *containing(uint64_t address)
{
	struct allocation *allocation;

	LIST_FOREACH(allocation, &allocations, link)
		if (address - allocation->buffer.address < allocation->buffer.mapped_size)
			break;
	return allocation;
}

static bool look_up(uint64_t address, struct allocation *copy)
{
	const struct allocation *allocation;

	/* Most programs have no accelerator memory, and so need never mind this lock across a fork. */
	if (!load_acquire(&last_id))
		return false;
	pthread_mutex_lock(&lock);
	allocation = containing(address);
	if (allocation)
		*copy = *allocation;
	pthread_mutex_unlock(&lock);
	return allocation;
}

bool srdlab_accel_find(uint64_t address, struct srdlab_accel_buffer *buffer)
{
	struct allocation allocation;

	if (!look_up(address, &allocation))
		return false;
	*buffer = allocation.buffer;
	return true;
}

static bool find_peer_memory(uint64_t address, struct peer_memory *memory)
{
	struct srdlab_accel_buffer buffer;

	if (!srdlab_accel_find(address, &buffer))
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
static int add_buffer(int fd, struct srdlab_accel_buffer buffer)
{
	struct allocation *allocation = malloc(sizeof(*allocation));
	void *backing;

	buffer.mapped_size = align_up(buffer.size, ACCEL_PAGE_SIZE);
	backing = allocation ? mmap(NULL, buffer.mapped_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;
	if (backing == MAP_FAILED) {
		free(allocation);
		close(fd);
		return ENOMEM;
	}
	/* Not in a constructor, which would run after those of the program's libraries. */
	sim_peer_memory_register(find_peer_memory);
	buffer.backing = (uintptr_t)backing;
	buffer.id = atomic_fetch_add(&last_id, 1) + 1;
	*allocation = (struct allocation){ .buffer = buffer, .fd = fd };
	pthread_mutex_lock(&lock);
	LIST_INSERT_HEAD(&allocations, allocation, link);
	pthread_mutex_unlock(&lock);
	return 0;
}

/* Takes over fd, also on failure. */
static int add_at_new_address(int fd, uint64_t size, int device, uint64_t *address)
{
	const uint64_t mapped_size = align_up(size, ACCEL_PAGE_SIZE);
	int error = srdlab_accel_reserve(mapped_size, ACCEL_PAGE_SIZE, address);

	if (error) {
		close(fd);
		return error;
	}
	error = add_buffer(fd, (struct srdlab_accel_buffer){ .address = *address, .size = size, .device = device });
	if (error)
		munmap(as_pointer(*address), mapped_size);
	return error;
}

int srdlab_accel_map(int fd, uint64_t address, uint64_t size, int device, void *vmm_handle)
{
	const struct srdlab_accel_buffer buffer = {
		.address = address, .size = size, .device = device, .vmm_handle = vmm_handle
	};
	const int own_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);

	return own_fd < 0 ? ENOMEM : add_buffer(own_fd, buffer);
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
	if (!srdlab_accel_count())
		return ENODEV;
	if (!size)
		return EINVAL;
	*fd = size <= MAX_BUFFER_SIZE ? create_memfd() : -1;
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

	return srdlab_accel_create(size, &fd) ?: add_at_new_address(fd, size, *srdlab_accel_current(), address);
}

static int remove_buffer(uint64_t address, bool by_vmm)
{
	struct allocation *allocation;

	pthread_mutex_lock(&lock);
	allocation = containing(address);
	if (allocation && allocation->buffer.address == address && by_vmm == !!allocation->buffer.vmm_handle)
		LIST_REMOVE(allocation, link);
	else
		allocation = NULL;
	pthread_mutex_unlock(&lock);
	if (!allocation)
		return EINVAL;

	sim_driver_revoke(allocation->buffer.backing, allocation->buffer.mapped_size);
	munmap(as_pointer(allocation->buffer.backing), allocation->buffer.mapped_size);
	if (!by_vmm)
		munmap(as_pointer(address), allocation->buffer.mapped_size);
	close(allocation->fd);
	free(allocation);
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

/* Where the CPU can reach these bytes; NULL if they run past the end of a buffer. */
static void *cpu_address(uint64_t address, uint64_t size)
{
	struct srdlab_accel_buffer buffer;
	uint64_t offset;

	if (!srdlab_accel_find(address, &buffer))
		return as_pointer(address);
	offset = address - buffer.address;
	return offset <= buffer.size && size <= buffer.size - offset ? as_pointer(buffer.backing + offset) : NULL;
}

int srdlab_accel_copy(uint64_t to, uint64_t from, uint64_t size)
{
	void *destination = cpu_address(to, size);
	const void *source = cpu_address(from, size);

	if (!destination || !source)
		return size ? EINVAL : 0;
	memmove(destination, source, size);
	return 0;
}

int srdlab_accel_fill(uint64_t address, uint8_t value, uint64_t size)
{
	void *destination = cpu_address(address, size);

	if (!destination)
		return size ? EINVAL : 0;
	memset(destination, value, size);
	return 0;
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
	struct srdlab_accel_buffer buffer;

	for (uint64_t next = address; next - address < size; next = buffer.address + buffer.mapped_size)
		if (!srdlab_accel_find(next, &buffer) || !buffer.vmm_handle)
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
	struct allocation allocation;
	uint64_t offset;

	if (!look_up(address, &allocation) || !size || (address | size) % sysconf(_SC_PAGESIZE))
		return EINVAL;
	offset = address - allocation.buffer.address;
	if (size > allocation.buffer.mapped_size - offset)
		return export_range(address, size, fd);
	*fd = reopen(getpid(), allocation.fd);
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
	struct allocation allocation;

	if (!look_up(address, &allocation))
		return EINVAL;
	*share = (struct srdlab_accel_share){ getpid(), allocation.fd, allocation.buffer.device,
					      allocation.buffer.size };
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
	return add_at_new_address(fd, share->size, share->device, address);
}
