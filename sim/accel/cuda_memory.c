/* libcuda.so.1: allocations on the device and on the host, and their export as a dmabuf or an IPC handle. */
#include <unistd.h>

#include "accel/cuda_driver.h"

enum { HANDLE_DMA_BUF_FD = 1, DMA_BUF_MAPPING_PCIE = 1 };

static LIST_HEAD(, allocation) allocations;

struct allocation *sim_cuda_find(uint64_t address)
{
	struct allocation *allocation;

	LIST_FOREACH(allocation, &allocations, link)
		if (address - allocation->address < allocation->size)
			break;
	return allocation;
}

static void free_bytes(const struct allocation *allocation)
{
	if (allocation->kind == ALLOCATION_MAPPING)
		srdlab_accel_unmap(allocation->address);
	else if (is_on_device(allocation))
		srdlab_accel_free(allocation->address);
	else if (allocation->kind == ALLOCATION_PINNED)
		free(as_pointer(allocation->address));
}

int sim_cuda_add(struct allocation allocation)
{
	static uint64_t last_id;
	struct allocation *kept = malloc(sizeof(*kept));

	if (!kept) {
		free_bytes(&allocation);
		return CUDA_OUT_OF_MEMORY;
	}
	*kept = allocation;
	kept->backing = is_on_device(kept) ? srdlab_accel_backing(kept->address) : kept->address;
	kept->id = ++last_id;
	LIST_INSERT_HEAD(&allocations, kept, link);
	return CUDA_OK;
}

void sim_cuda_remove(struct allocation *allocation)
{
	sim_cuda_synchronize();
	LIST_REMOVE(allocation, link);
	free_bytes(allocation);
	free(allocation);
}

void sim_cuda_remove_all_of(const struct cuda_context *context)
{
	for (struct allocation *each = LIST_FIRST(&allocations), *next; each; each = next) {
		next = LIST_NEXT(each, link);
		if (each->context == context)
			sim_cuda_remove(each);
	}
}

static int add_to_context(enum allocation_kind kind, uint64_t address, uint64_t size, int device)
{
	return sim_cuda_add((struct allocation){
		.kind = kind, .address = address, .size = size, .context = sim_cuda_current(), .device = device });
}

static int remove_at(uint64_t address, enum allocation_kind kind)
{
	struct allocation *allocation = sim_cuda_find(address);

	if (!allocation || allocation->kind != kind || allocation->address != address)
		return kind == ALLOCATION_REGISTERED && !allocation ? CUDA_NOT_REGISTERED : CUDA_INVALID_VALUE;
	sim_cuda_remove(allocation);
	return CUDA_OK;
}

static int allocate(uint64_t *address, size_t size)
{
	if (!address)
		return CUDA_INVALID_VALUE;
	return from_errno(srdlab_accel_allocate(size, address)) ?:
		       add_to_context(ALLOCATION_DEVICE, *address, size, sim_cuda_current()->device);
}

static size_t available_bytes(int device)
{
	const struct allocation *each;
	uint64_t used = 0;

	LIST_FOREACH(each, &allocations, link)
		used += is_on_device(each) && each->device == device ? each->size : 0;
	return ACCEL_MEMORY_SIZE - MIN(used, ACCEL_MEMORY_SIZE);
}

static int allocate_host(uint64_t *address, size_t size)
{
	void *bytes;

	if (!address || !size)
		return STORE(address, 0);
	if (posix_memalign(&bytes, sysconf(_SC_PAGESIZE), size))
		return CUDA_OUT_OF_MEMORY;
	*address = (uintptr_t)bytes;
	return add_to_context(ALLOCATION_PINNED, *address, size, sim_cuda_current()->device);
}

static int register_host(uint64_t address, size_t size)
{
	const struct allocation *each;

	if (!address || !size || address + size < address)
		return CUDA_INVALID_VALUE;
	LIST_FOREACH(each, &allocations, link)
		if (each->address < address + size && address < each->address + each->size)
			return each->kind == ALLOCATION_REGISTERED ? CUDA_ALREADY_REGISTERED : CUDA_INVALID_VALUE;
	return add_to_context(ALLOCATION_REGISTERED, address, size, sim_cuda_current()->device);
}

static int host_device_pointer(uint64_t *on_device, uint64_t address)
{
	const struct allocation *allocation = sim_cuda_find(address);

	return allocation && !is_on_device(allocation) ? STORE(on_device, address) : CUDA_INVALID_VALUE;
}

static int address_range(uint64_t *base, size_t *size, uint64_t address)
{
	const struct allocation *allocation = sim_cuda_find(address);

	if (!allocation)
		return CUDA_NOT_FOUND;
	if (base)
		*base = allocation->address;
	if (size)
		*size = allocation->size;
	return CUDA_OK;
}

static int export_dmabuf(int *fd, uint64_t address, size_t size, int type, uint64_t flags)
{
	const struct allocation *first = sim_cuda_find(address);

	if (!fd || type != HANDLE_DMA_BUF_FD || (flags & ~DMA_BUF_MAPPING_PCIE) || !is_on_device(first))
		return CUDA_INVALID_VALUE;
	for (const struct allocation *each = first; each && each->address < address + size;
	     each = sim_cuda_find(each->address + each->size))
		if (each->device != first->device)
			return CUDA_INVALID_VALUE;
	return from_errno(srdlab_accel_export_dmabuf(address, size, fd));
}

struct ipc_handle {
	struct srdlab_accel_share share;
	int device;
};

static int make_ipc_handle(struct cuda_ipc_handle *handle, uint64_t address)
{
	const struct allocation *allocation = sim_cuda_find(address);
	struct ipc_handle content;

	memset(&content, 0, sizeof(content)); /* padding too: programs compare handles */
	if (!handle || !allocation || allocation->kind != ALLOCATION_DEVICE ||
	    srdlab_accel_share(address, &content.share))
		return CUDA_INVALID_VALUE;
	content.device = allocation->device;
	memcpy(memset(handle, 0, sizeof(*handle)), &content, sizeof(content));
	return CUDA_OK;
}

static int open_ipc_handle(uint64_t *address, const struct cuda_ipc_handle *handle)
{
	struct ipc_handle content;

	memcpy(&content, handle, sizeof(content));
	if (!address || !device_exists(content.device))
		return CUDA_INVALID_VALUE;
	return from_errno(srdlab_accel_import(&content.share, address)) ?:
		       add_to_context(ALLOCATION_IMPORTED, *address, content.share.size, content.device);
}

// clang-format off
CONTEXT_CALL(3020, cuMemGetInfo_v2, (size_t *available, size_t *total),
	     STORE(available, available_bytes(sim_cuda_current()->device)) ?: STORE(total, ACCEL_MEMORY_SIZE))
CONTEXT_CALL(3020, cuMemAlloc_v2, (uint64_t *address, size_t size), allocate(address, size))
CONTEXT_CALL(3020, cuMemFree_v2, (uint64_t address), address ? remove_at(address, ALLOCATION_DEVICE) : CUDA_OK)
CONTEXT_CALL(3020, cuMemGetAddressRange_v2, (uint64_t *base, size_t *size, uint64_t address), address_range(base, size, address))
CONTEXT_CALL(11070, cuMemGetHandleForAddressRange, (int *fd, uint64_t address, size_t size, int type, uint64_t flags),
	     export_dmabuf(fd, address, size, type, flags))

CONTEXT_CALL(3020, cuMemAllocHost_v2, (uint64_t *address, size_t size), allocate_host(address, size))
CONTEXT_CALL(2020, cuMemHostAlloc, (uint64_t *address, size_t size, unsigned int flags), allocate_host(address, size))
CONTEXT_CALL(2000, cuMemFreeHost, (uint64_t address), address ? remove_at(address, ALLOCATION_PINNED) : CUDA_OK)
CONTEXT_CALL(6050, cuMemHostRegister_v2, (uint64_t address, size_t size, unsigned int flags), register_host(address, size))
CONTEXT_CALL(4000, cuMemHostUnregister, (uint64_t address), remove_at(address, ALLOCATION_REGISTERED))
CONTEXT_CALL(3020, cuMemHostGetDevicePointer_v2, (uint64_t *on_device, uint64_t address, unsigned int flags),
	     host_device_pointer(on_device, address))

CONTEXT_CALL(4010, cuIpcGetMemHandle, (struct cuda_ipc_handle *handle, uint64_t address), make_ipc_handle(handle, address))
CONTEXT_CALL(4010, cuIpcOpenMemHandle, (uint64_t *address, struct cuda_ipc_handle handle, unsigned int flags),
	     open_ipc_handle(address, &handle))
CONTEXT_CALL(11000, cuIpcOpenMemHandle_v2, (uint64_t *address, struct cuda_ipc_handle handle, unsigned int flags),
	     open_ipc_handle(address, &handle))
CONTEXT_CALL(4010, cuIpcCloseMemHandle, (uint64_t address), remove_at(address, ALLOCATION_IMPORTED))
// clang-format on
