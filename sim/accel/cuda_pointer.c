/* libcuda.so.1: the attributes of a pointer. */
#include "accel/cuda_driver.h"

#define NO_DEVICE (-2)

/* For pageable memory, allocation is NULL and each attribute gets its default. */
static int read_attribute(void *value, int attribute, uint64_t address, const struct allocation *allocation)
{
	static const struct allocation none = { .kind = ALLOCATION_REGISTERED, .device = NO_DEVICE };
	const struct allocation *known = allocation ?: &none;
	const struct cuda_context *context = sim_cuda_current();
	const bool on_device = is_on_device(allocation), is_mapping = known->kind == ALLOCATION_MAPPING;

	switch (attribute) {
	case POINTER_CONTEXT:
		return STORE((void **)value, known->context);
	case POINTER_MEMORY_TYPE:
		return STORE((uint32_t *)value, on_device ? CUDA_MEMORY_DEVICE : allocation ? CUDA_MEMORY_HOST : 0);
	case POINTER_DEVICE_POINTER:
		return STORE((uint64_t *)value, allocation ? address : 0);
	case POINTER_HOST_POINTER:
		return STORE((uint64_t *)value, on_device ? 0 : address);
	case POINTER_SYNC_MEMOPS:
		return STORE((uint32_t *)value, known->sync_memops);
	case POINTER_BUFFER_ID:
		return STORE((uint64_t *)value, known->id);
	case POINTER_IS_MANAGED:
		return STORE((uint32_t *)value, false);
	case POINTER_DEVICE_ORDINAL:
		return STORE((int *)value, known->device);
	case POINTER_IS_LEGACY_IPC_CAPABLE:
		return STORE((uint32_t *)value, known->kind == ALLOCATION_DEVICE);
	case POINTER_RANGE_START:
		return STORE((uint64_t *)value, is_mapping ? known->mapping.reservation : known->address);
	case POINTER_RANGE_SIZE:
		return STORE((uint64_t *)value, is_mapping ? known->mapping.reservation_size : known->size);
	case POINTER_MAPPED:
		return STORE((uint32_t *)value, allocation != NULL);
	case POINTER_ALLOWED_HANDLE_TYPES:
		return STORE((uint32_t *)value, known->mapping.handle_types);
	case POINTER_IS_RDMA_CAPABLE:
		return STORE((uint32_t *)value, is_mapping ? known->mapping.is_rdma_capable : on_device);
	case POINTER_ACCESS_FLAGS:
		return STORE((uint32_t *)value, allocation && context ? access_from(allocation, context->device) : 0);
	case POINTER_MEMPOOL_HANDLE:
		return STORE((void **)value, NULL);
	case POINTER_MAPPING_SIZE:
		return STORE((uint64_t *)value, known->size);
	case POINTER_MAPPING_BASE:
		return STORE((uint64_t *)value, known->address);
	default:
		return CUDA_INVALID_VALUE;
	}
}

static int get_attribute(void *value, int attribute, uint64_t address)
{
	const struct allocation *allocation = sim_cuda_find(address);
	const bool needs_context = attribute == POINTER_DEVICE_POINTER || attribute == POINTER_ACCESS_FLAGS;

	if (!allocation || (attribute == POINTER_HOST_POINTER && is_on_device(allocation)))
		return CUDA_INVALID_VALUE;
	return (needs_context ? sim_cuda_check_context(sim_cuda_current()) : CUDA_OK) ?:
		       read_attribute(value, attribute, address, allocation);
}

/* Unlike the call for one attribute, this succeeds on any address. */
static int get_attributes(unsigned int count, const int *attributes, void **values, uint64_t address)
{
	const struct allocation *allocation = sim_cuda_find(address);
	int result = attributes && values ? CUDA_OK : CUDA_INVALID_VALUE;

	for (unsigned int i = 0; i < count && !result; i++)
		result = read_attribute(values[i], attributes[i], address, allocation);
	return result;
}

static int set_attribute(const unsigned int *value, int attribute, uint64_t address)
{
	struct allocation *allocation = sim_cuda_find(address);

	if (!value || attribute != POINTER_SYNC_MEMOPS || !allocation)
		return CUDA_INVALID_VALUE;
	if (allocation->kind == ALLOCATION_MAPPING)
		return CUDA_NOT_SUPPORTED;
	allocation->sync_memops = *value;
	return *value ? sim_cuda_synchronize() : CUDA_OK;
}

// clang-format off
CALL(4000, cuPointerGetAttribute, (void *value, int attribute, uint64_t address), get_attribute(value, attribute, address))
CALL(7000, cuPointerGetAttributes, (unsigned int count, const int *attributes, void **values, uint64_t address),
     get_attributes(count, attributes, values, address))
CALL(6000, cuPointerSetAttribute, (const void *value, int attribute, uint64_t address), set_attribute(value, attribute, address))
// clang-format on
