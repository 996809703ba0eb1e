/* libcuda.so.1: the memory side of CUDA's driver API. */
#include "accel/cuda.h"

enum pointer_attribute {
	POINTER_CONTEXT = 1,
	POINTER_MEMORY_TYPE,
	POINTER_DEVICE_POINTER,
	POINTER_SYNC_MEMOPS = 6,
	POINTER_BUFFER_ID,
	POINTER_IS_MANAGED,
	POINTER_DEVICE_ORDINAL,
	POINTER_RANGE_START = 11,
	POINTER_RANGE_SIZE,
};

enum { HANDLE_DMA_BUF_FD = 1 };

/* A context is its device's number plus one. */
static void *context_of(int device)
{
	return as_pointer(device + 1);
}

static int enter_context(void *context)
{
	return context ? select_device((int)(uintptr_t)context - 1) : CUDA_OK;
}

static int create_context(void **context, int device)
{
	return select_device(device) ?: STORE(context, context_of(device));
}

/* For host memory, buffer is all zero and so is every answer. */
static int read_attribute(void *value, int attribute, uint64_t address, const struct srdlab_accel_buffer *buffer)
{
	const bool on_device = buffer->id;

	switch (attribute) {
	case POINTER_CONTEXT:
		return STORE((void **)value, on_device ? context_of(buffer->device) : NULL);
	case POINTER_MEMORY_TYPE:
		return STORE((uint32_t *)value, on_device ? CUDA_MEMORY_DEVICE : 0);
	case POINTER_DEVICE_POINTER:
		return STORE((uint64_t *)value, on_device ? address : 0);
	case POINTER_SYNC_MEMOPS:
		return STORE((uint32_t *)value, on_device);
	case POINTER_BUFFER_ID:
		return STORE((uint64_t *)value, buffer->id);
	case POINTER_IS_MANAGED:
		return STORE((uint32_t *)value, 0);
	case POINTER_DEVICE_ORDINAL:
		return STORE((int *)value, buffer->device);
	case POINTER_RANGE_START:
		return STORE((uint64_t *)value, buffer->address);
	case POINTER_RANGE_SIZE:
		return STORE((uint64_t *)value, buffer->size);
	default:
		return CUDA_INVALID_VALUE;
	}
}

static int get_attribute(void *value, int attribute, uint64_t address)
{
	struct srdlab_accel_buffer buffer;

	return srdlab_accel_find(address, &buffer) ? read_attribute(value, attribute, address, &buffer) :
						     CUDA_INVALID_VALUE;
}

/* Unlike the call for one attribute, this succeeds on host memory. */
static int get_attributes(unsigned int count, const int *attributes, void **values, uint64_t address)
{
	struct srdlab_accel_buffer buffer = { 0 };
	int result = CUDA_OK;

	srdlab_accel_find(address, &buffer);
	for (unsigned int i = 0; i < count && !result; i++)
		result = read_attribute(values[i], attributes[i], address, &buffer);
	return result;
}

static int set_attribute(int attribute, uint64_t address)
{
	struct srdlab_accel_buffer buffer;

	return attribute == POINTER_SYNC_MEMOPS && srdlab_accel_find(address, &buffer) ? CUDA_OK : CUDA_INVALID_VALUE;
}

static int address_range(uint64_t *base, size_t *size, uint64_t address)
{
	struct srdlab_accel_buffer buffer;

	if (!srdlab_accel_find(address, &buffer))
		return CUDA_NOT_FOUND;
	if (base)
		*base = buffer.address;
	if (size)
		*size = buffer.size;
	return CUDA_OK;
}

static int device_name(char *name, int size, int device)
{
	if (!device_exists(device))
		return CUDA_INVALID_DEVICE;
	snprintf(name, size, "srdlab model accelerator");
	return CUDA_OK;
}

/* Nothing is ever captured, but callers put back the mode that they were told. */
static int exchange_capture_mode(int *mode)
{
	static __thread int current;
	const int previous = current;

	if (mode)
		current = *mode;
	return STORE(mode, previous);
}

#define COPY(to, from, size) from_errno(srdlab_accel_copy(to, from, size))

// clang-format off
ENTRY(cuInit, (unsigned int flags), srdlab_accel_count() ? CUDA_OK : CUDA_NO_DEVICE)
ENTRY(cuDriverGetVersion, (int *version), STORE(version, CUDA_VERSION))
ENTRY(cuGetErrorName, (int result, const char **name), STORE(name, describe_result(result)->driver_name))
ENTRY(cuGetErrorString, (int result, const char **text), STORE(text, describe_result(result)->text))
ENTRY(cuGetProcAddress, (const char *name, void **entry, int version, uint64_t flags), find_driver_entry(name, entry, NULL))
ENTRY(cuGetProcAddress_v2, (const char *name, void **entry, int version, uint64_t flags, int *missing),
      find_driver_entry(name, entry, missing))

ENTRY(cuDeviceGetCount, (int *count), STORE(count, srdlab_accel_count()))
ENTRY(cuDeviceGet, (int *device, int ordinal), device_exists(ordinal) ? STORE(device, ordinal) : CUDA_INVALID_DEVICE)
ENTRY(cuDeviceGetName, (char *name, int size, int device), device_name(name, size, device))
ENTRY(cuDeviceGetAttribute, (int *value, int attribute, int device), device_attribute(value, attribute, device))
ENTRY(cuDeviceGetPCIBusId, (char *text, int size, int device), pci_bus_id(text, size, device))
ENTRY(cuDeviceCanAccessPeer, (int *answer, int device, int peer), can_access_peer(answer, device, peer))

ENTRY(cuCtxCreate_v2, (void **context, unsigned int flags, int device), create_context(context, device))
ENTRY(cuCtxCreate_v4, (void **context, void *options, unsigned int flags, int device), create_context(context, device))
ENTRY(cuCtxDestroy_v2, (void *context), CUDA_OK)
ENTRY(cuCtxGetCurrent, (void **context), STORE(context, context_of(*srdlab_accel_current())))
ENTRY(cuCtxSetCurrent, (void *context), enter_context(context))
ENTRY(cuCtxGetDevice, (int *device), STORE(device, *srdlab_accel_current()))
ENTRY(cuCtxSynchronize, (void), CUDA_OK)
ENTRY(cuDevicePrimaryCtxRetain, (void **context, int device),
      device_exists(device) ? STORE(context, context_of(device)) : CUDA_INVALID_DEVICE)
ENTRY(cuDevicePrimaryCtxRelease_v2, (int device), CUDA_OK)

ENTRY(cuMemAlloc_v2, (uint64_t *address, size_t size), from_errno(srdlab_accel_allocate(size, address)))
ENTRY(cuMemFree_v2, (uint64_t address), from_errno(srdlab_accel_free(address)))
ENTRY(cuMemAllocHost_v2, (void **pointer, size_t size), allocate_host(pointer, size))
ENTRY(cuMemHostAlloc, (void **pointer, size_t size, unsigned int flags), allocate_host(pointer, size))
ENTRY(cuMemFreeHost, (void *pointer), free_host(pointer))
ENTRY(cuMemHostRegister_v2, (void *pointer, size_t size, unsigned int flags), CUDA_OK)
ENTRY(cuMemHostGetDevicePointer_v2, (uint64_t *address, uint64_t pointer, unsigned int flags), STORE(address, pointer))
ENTRY(cuMemHostUnregister, (void *pointer), CUDA_OK)
ENTRY(cuMemGetAddressRange_v2, (uint64_t *base, size_t *size, uint64_t address), address_range(base, size, address))
ENTRY(cuMemGetHandleForAddressRange, (int *fd, uint64_t address, size_t size, int type, uint64_t flags),
      type == HANDLE_DMA_BUF_FD ? from_errno(srdlab_accel_export_dmabuf(address, size, fd)) : CUDA_INVALID_VALUE)

ENTRY(cuMemcpy, (uint64_t to, uint64_t from, size_t size), COPY(to, from, size))
ENTRY(cuMemcpyHtoD_v2, (uint64_t to, uint64_t from, size_t size), COPY(to, from, size))
ENTRY(cuMemcpyDtoH_v2, (uint64_t to, uint64_t from, size_t size), COPY(to, from, size))
ENTRY(cuMemcpyDtoD_v2, (uint64_t to, uint64_t from, size_t size), COPY(to, from, size))
ENTRY(cuMemcpyAsync, (uint64_t to, uint64_t from, size_t size, void *stream), COPY(to, from, size))
ENTRY(cuMemcpyHtoDAsync_v2, (uint64_t to, uint64_t from, size_t size, void *stream), COPY(to, from, size))
ENTRY(cuMemcpyDtoHAsync_v2, (uint64_t to, uint64_t from, size_t size, void *stream), COPY(to, from, size))
ENTRY(cuMemcpyDtoDAsync_v2, (uint64_t to, uint64_t from, size_t size, void *stream), COPY(to, from, size))
ENTRY(cuMemsetD8_v2, (uint64_t address, uint8_t value, size_t size), from_errno(srdlab_accel_fill(address, value, size)))

ENTRY(cuPointerGetAttribute, (void *value, int attribute, uint64_t address), get_attribute(value, attribute, address))
ENTRY(cuPointerGetAttributes, (unsigned int count, const int *attributes, void **values, uint64_t address),
      get_attributes(count, attributes, values, address))
ENTRY(cuPointerSetAttribute, (const void *value, int attribute, uint64_t address), set_attribute(attribute, address))

ENTRY(cuIpcGetMemHandle, (struct cuda_ipc_handle *handle, uint64_t address), make_ipc_handle(handle, address))
ENTRY(cuIpcOpenMemHandle_v2, (uint64_t *address, struct cuda_ipc_handle handle, unsigned int flags),
      open_ipc_handle(address, &handle))
ENTRY(cuIpcCloseMemHandle, (uint64_t address), from_errno(srdlab_accel_free(address)))

ENTRY(cuFlushGPUDirectRDMAWrites, (int target, int scope), CUDA_OK)
ENTRY(cuThreadExchangeStreamCaptureMode, (int *mode), exchange_capture_mode(mode))
ENTRY(cuStreamCreate, (void **stream, unsigned int flags), STORE(stream, TOKEN))
ENTRY(cuStreamSynchronize, (void *stream), CUDA_OK)
ENTRY(cuStreamDestroy_v2, (void *stream), CUDA_OK)
ENTRY(cuEventCreate, (void **event, unsigned int flags), STORE(event, TOKEN))
ENTRY(cuEventRecord, (void *event, void *stream), CUDA_OK)
ENTRY(cuEventQuery, (void *event), CUDA_OK)
ENTRY(cuEventSynchronize, (void *event), CUDA_OK)
ENTRY(cuEventDestroy_v2, (void *event), CUDA_OK)
// clang-format on
