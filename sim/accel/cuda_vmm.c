/* libcuda.so.1: virtual memory management, in which memory and addresses are allocated separately, and then mapped. */
#include <pthread.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <unistd.h>

#include "accel/cuda.h"

#define GRANULARITY (2 << 20)

enum { LOCATION_DEVICE = 1 };

struct properties {
	int type, handle_types;
	int location, device;
	uint8_t rest[16];
};

/* Memory, whose handle is this struct's address; or a reservation of addresses. */
struct vmm_object {
	uint64_t key, size;
	int fd;
	uint32_t references; /* its handles and its mappings */
	struct properties properties;
	LIST_ENTRY(vmm_object) link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(vmm_objects, vmm_object) memories, reservations;

static struct vmm_object *memory_of(uint64_t handle)
{
	struct vmm_object *memory;

	LIST_FOREACH(memory, &memories, link)
		if (memory->key == handle)
			break;
	return memory;
}

static struct vmm_object *reservation_around(uint64_t address, uint64_t size)
{
	struct vmm_object *range;

	LIST_FOREACH(range, &reservations, link)
		if (address - range->key < range->size && size <= range->size - (address - range->key))
			break;
	return range;
}

static bool is_granular(uint64_t address, uint64_t size)
{
	return size && (address | size) % GRANULARITY == 0;
}

static uint64_t bytes_mapped(uint64_t address, uint64_t size)
{
	struct srdlab_accel_buffer buffer;
	uint64_t mapped = 0;

	for (uint64_t offset = 0; offset < size; offset += GRANULARITY)
		mapped += srdlab_accel_find(address + offset, &buffer) ? GRANULARITY : 0;
	return mapped;
}

/* Whether the range is made of whole mappings. */
static bool is_mapped(uint64_t address, uint64_t size)
{
	struct srdlab_accel_buffer buffer;
	const uint64_t end = address + size;

	if (!size || !reservation_around(address, size))
		return false;
	while (address < end && srdlab_accel_find(address, &buffer) && buffer.address == address)
		address += buffer.size;
	return address == end;
}

static int create(uint64_t *handle, size_t size, const struct properties *properties)
{
	struct vmm_object *memory;
	int error;

	if (!handle || !properties || !is_granular(0, size))
		return CUDA_INVALID_VALUE;
	if (properties->location != LOCATION_DEVICE)
		return CUDA_NOT_SUPPORTED;
	if (!device_exists(properties->device))
		return CUDA_INVALID_DEVICE;
	memory = malloc(sizeof(*memory));
	if (!memory)
		return CUDA_OUT_OF_MEMORY;
	*memory = (struct vmm_object){
		.key = (uintptr_t)memory, .size = size, .references = 1, .properties = *properties
	};
	error = srdlab_accel_create(size, &memory->fd);
	if (error) {
		free(memory);
		return from_errno(error);
	}
	LIST_INSERT_HEAD(&memories, memory, link);
	return STORE(handle, memory->key);
}

static int release(struct vmm_object *memory)
{
	if (!memory)
		return CUDA_INVALID_VALUE;
	if (!--memory->references) {
		LIST_REMOVE(memory, link);
		close(memory->fd);
		free(memory);
	}
	return CUDA_OK;
}

static int retain(uint64_t *handle, uint64_t address)
{
	struct srdlab_accel_buffer buffer;
	struct vmm_object *memory = srdlab_accel_find(address, &buffer) ? buffer.vmm_handle : NULL;

	if (!handle || !memory)
		return CUDA_INVALID_VALUE;
	memory->references++;
	return STORE(handle, memory->key);
}

static int get_properties(struct properties *properties, const struct vmm_object *memory)
{
	return memory ? STORE(properties, memory->properties) : CUDA_INVALID_VALUE;
}

static int reserve(uint64_t *address, size_t size, size_t alignment)
{
	struct vmm_object *range;

	if (!address || !is_granular(0, size) || !powerof2(alignment))
		return CUDA_INVALID_VALUE;
	range = calloc(1, sizeof(*range));
	if (!range || srdlab_accel_reserve(size, MAX(alignment, GRANULARITY), &range->key)) {
		free(range);
		return CUDA_OUT_OF_MEMORY;
	}
	range->size = size;
	LIST_INSERT_HEAD(&reservations, range, link);
	return STORE(address, range->key);
}

static int unreserve(uint64_t address, size_t size)
{
	struct vmm_object *range = reservation_around(address, size);

	if (!range || range->size != size || bytes_mapped(address, size))
		return CUDA_INVALID_VALUE;
	munmap(as_pointer(address), size);
	LIST_REMOVE(range, link);
	free(range);
	return CUDA_OK;
}

static int map(uint64_t address, size_t size, size_t offset, struct vmm_object *memory)
{
	int error;

	if (!memory || offset || size > memory->size || !is_granular(address, size) ||
	    !reservation_around(address, size) || bytes_mapped(address, size))
		return CUDA_INVALID_VALUE;
	error = srdlab_accel_map(memory->fd, address, size, memory->properties.device, memory);
	memory->references += !error;
	return from_errno(error);
}

static int unmap(uint64_t address, size_t size)
{
	struct srdlab_accel_buffer buffer;

	if (!is_mapped(address, size))
		return CUDA_INVALID_VALUE;
	for (uint64_t at = address; at < address + size && srdlab_accel_find(at, &buffer); at += buffer.size) {
		srdlab_accel_unmap(at);
		release(buffer.vmm_handle);
	}
	return CUDA_OK;
}

static int unlock(int result)
{
	pthread_mutex_unlock(&lock);
	return result;
}

#define LOCKED(name, parameters, result) ENTRY(name, parameters, (pthread_mutex_lock(&lock), unlock(result)))

// clang-format off
ENTRY(cuMemGetAllocationGranularity, (size_t *size, const struct properties *properties, int option), STORE(size, GRANULARITY))
LOCKED(cuMemCreate, (uint64_t *handle, size_t size, const struct properties *properties, uint64_t flags),
       create(handle, size, properties))
LOCKED(cuMemRelease, (uint64_t handle), release(memory_of(handle)))
LOCKED(cuMemRetainAllocationHandle, (uint64_t *handle, uint64_t address), retain(handle, address))
LOCKED(cuMemGetAllocationPropertiesFromHandle, (struct properties *properties, uint64_t handle),
       get_properties(properties, memory_of(handle)))
LOCKED(cuMemAddressReserve, (uint64_t *address, size_t size, size_t alignment, uint64_t hint, uint64_t flags),
       reserve(address, size, alignment))
LOCKED(cuMemAddressFree, (uint64_t address, size_t size), unreserve(address, size))
LOCKED(cuMemMap, (uint64_t address, size_t size, size_t offset, uint64_t handle, uint64_t flags),
       map(address, size, offset, memory_of(handle)))
LOCKED(cuMemUnmap, (uint64_t address, size_t size), unmap(address, size))
LOCKED(cuMemSetAccess, (uint64_t address, size_t size, const void *rights, size_t count),
       is_mapped(address, size) ? CUDA_OK : CUDA_INVALID_VALUE)
// clang-format on
