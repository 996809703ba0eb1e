/* libcuda.so.1: virtual memory management, in which memory and addresses are allocated separately, and then mapped. */
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "accel/cuda_driver.h"

#define GRANULARITY (2 << 20)

enum { TYPE_PINNED = 1, LOCATION_DEVICE = 1 };

struct location {
	int type, device;
};

struct properties {
	int type, handle_types;
	struct location location;
	void *windows_only;
	uint8_t compression, is_rdma_capable, rest[6];
};

struct access {
	struct location location;
	int flags;
};

/* Memory, whose handle is this struct's address; or a reservation of addresses. */
struct vmm_object {
	uint64_t key, size;
	int fd;
	uint32_t references; /* its handles and its mappings */
	struct properties properties;
	LIST_ENTRY(vmm_object) link;
};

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

static bool has_mapping(uint64_t address, uint64_t size)
{
	for (uint64_t offset = 0; offset < size; offset += GRANULARITY)
		if (sim_cuda_find(address + offset))
			return true;
	return false;
}

/* Whether the range is made of whole mappings. */
static bool is_mapped(uint64_t address, uint64_t size)
{
	const uint64_t end = address + size;
	const struct allocation *each;

	while (address < end && (each = sim_cuda_find(address)) && each->kind == ALLOCATION_MAPPING &&
	       each->address == address)
		address += each->size;
	return size && address == end;
}

static int check_location(const struct location *location)
{
	if (location->type != LOCATION_DEVICE)
		return location->type ? CUDA_NOT_SUPPORTED : CUDA_INVALID_VALUE;
	return device_exists(location->device) ? CUDA_OK : CUDA_INVALID_DEVICE;
}

static int create(uint64_t *handle, size_t size, const struct properties *properties)
{
	struct vmm_object *memory;
	int error;

	if (!handle || !properties || properties->type != TYPE_PINNED || !is_granular(0, size))
		return CUDA_INVALID_VALUE;
	error = check_location(&properties->location);
	if (error)
		return error;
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
	const struct allocation *allocation = sim_cuda_find(address);
	struct vmm_object *memory = allocation ? memory_of(allocation->mapping.handle) : NULL;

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

	if (!range || range->size != size || has_mapping(address, size))
		return CUDA_INVALID_VALUE;
	munmap(as_pointer(address), size);
	LIST_REMOVE(range, link);
	free(range);
	return CUDA_OK;
}

/* A new mapping is of no use to any device until cuMemSetAccess(). */
static int map(uint64_t address, size_t size, size_t offset, struct vmm_object *memory)
{
	const struct vmm_object *range = reservation_around(address, size);
	int result;

	if (!memory || offset || size > memory->size || !is_granular(address, size) || !range ||
	    has_mapping(address, size))
		return CUDA_INVALID_VALUE;
	result = from_errno(srdlab_accel_map(memory->fd, address, size));
	if (result)
		return result;
	result = sim_cuda_add((struct allocation){
		.kind = ALLOCATION_MAPPING,
		.address = address,
		.size = size,
		.device = memory->properties.location.device,
		.mapping = { .handle = memory->key,
			     .reservation = range->key,
			     .reservation_size = range->size,
			     .handle_types = memory->properties.handle_types,
			     .is_rdma_capable = memory->properties.is_rdma_capable },
	});
	memory->references += !result;
	return result;
}

static int unmap(uint64_t address, size_t size)
{
	if (!is_mapped(address, size))
		return CUDA_INVALID_VALUE;
	for (const uint64_t end = address + size; address < end;) {
		struct allocation *allocation = sim_cuda_find(address);

		address += allocation->size;
		release(memory_of(allocation->mapping.handle));
		sim_cuda_remove(allocation);
	}
	return CUDA_OK;
}

static int check_access(const struct access *access)
{
	if (access->flags && access->flags != ACCESS_READ && access->flags != ACCESS_READ_WRITE)
		return CUDA_INVALID_VALUE;
	return check_location(&access->location);
}

static int set_access(uint64_t address, size_t size, const struct access *list, size_t count)
{
	int result = list && count && is_mapped(address, size) ? CUDA_OK : CUDA_INVALID_VALUE;

	for (size_t i = 0; i < count && !result; i++)
		result = check_access(&list[i]);
	for (const uint64_t end = address + size; address < end && !result;) {
		struct allocation *allocation = sim_cuda_find(address);

		for (size_t i = 0; i < count; i++)
			allocation->mapping.access[list[i].location.device] = list[i].flags;
		address += allocation->size;
	}
	return result;
}

static int get_access(uint64_t *flags, const struct location *location, uint64_t address)
{
	const struct allocation *allocation = sim_cuda_find(address);

	if (!location || !allocation || allocation->kind != ALLOCATION_MAPPING)
		return CUDA_INVALID_VALUE;
	return check_location(location) ?: STORE(flags, access_from(allocation, location->device));
}

// clang-format off
CALL(10020, cuMemGetAllocationGranularity, (size_t *size, const struct properties *properties, int option), STORE(size, GRANULARITY))
CALL(10020, cuMemCreate, (uint64_t *handle, size_t size, const struct properties *properties, uint64_t flags),
     create(handle, size, properties))
CALL(10020, cuMemRelease, (uint64_t handle), release(memory_of(handle)))
CALL(11000, cuMemRetainAllocationHandle, (uint64_t *handle, uint64_t address), retain(handle, address))
CALL(10020, cuMemGetAllocationPropertiesFromHandle, (struct properties *properties, uint64_t handle),
     get_properties(properties, memory_of(handle)))
CALL(10020, cuMemAddressReserve, (uint64_t *address, size_t size, size_t alignment, uint64_t hint, uint64_t flags),
     reserve(address, size, alignment))
CALL(10020, cuMemAddressFree, (uint64_t address, size_t size), unreserve(address, size))
CALL(10020, cuMemMap, (uint64_t address, size_t size, size_t offset, uint64_t handle, uint64_t flags),
     map(address, size, offset, memory_of(handle)))
CALL(10020, cuMemUnmap, (uint64_t address, size_t size), unmap(address, size))
CALL(10020, cuMemSetAccess, (uint64_t address, size_t size, const struct access *list, size_t count),
     set_access(address, size, list, count))
CALL(10020, cuMemGetAccess, (uint64_t *flags, const struct location *location, uint64_t address),
     get_access(flags, location, address))
// clang-format on
