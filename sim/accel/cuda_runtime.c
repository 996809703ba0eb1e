/* libcudart.so: the memory side of CUDA's run-time API. */
#include "accel/cuda.h"

struct pointer_attributes {
	int type, device;
	void *device_pointer, *host_pointer;
};

static __thread int last_error;

static int remember(int result)
{
	if (result)
		last_error = result;
	return result;
}

static int take_last_error(void)
{
	const int result = last_error;

	last_error = CUDA_OK;
	return result;
}

static int get_attributes(struct pointer_attributes *attributes, void *pointer)
{
	struct srdlab_accel_buffer buffer;

	if (srdlab_accel_find((uintptr_t)pointer, &buffer))
		*attributes = (struct pointer_attributes){ CUDA_MEMORY_DEVICE, buffer.device, pointer, NULL };
	else
		*attributes = (struct pointer_attributes){ .device = -2, .host_pointer = pointer };
	return CUDA_OK;
}

EXPORT const char *cudaGetErrorName(int result);
EXPORT const char *cudaGetErrorString(int result);

const char *cudaGetErrorName(int result)
{
	return describe_result(result)->runtime_name;
}

const char *cudaGetErrorString(int result)
{
	return describe_result(result)->text;
}

#define CALL(name, parameters, result) ENTRY(name, parameters, remember(result))
#define COPY(to, from, size) from_errno(srdlab_accel_copy(to, from, size))
#define FILL(address, value, size) from_errno(srdlab_accel_fill(address, value, size))

// clang-format off
ENTRY(cudaGetLastError, (void), take_last_error())
CALL(cudaDriverGetVersion, (int *version), STORE(version, CUDA_VERSION))
CALL(cudaRuntimeGetVersion, (int *version), STORE(version, CUDA_VERSION))
CALL(cudaGetDriverEntryPoint, (const char *name, void **entry, uint64_t flags, int *missing),
     find_driver_entry(name, entry, missing))
CALL(cudaGetDriverEntryPointByVersion, (const char *name, void **entry, unsigned int version, uint64_t flags, int *missing),
     find_driver_entry(name, entry, missing))

CALL(cudaGetDeviceCount, (int *count), STORE(count, srdlab_accel_count()) ?: srdlab_accel_count() ? CUDA_OK : CUDA_NO_DEVICE)
CALL(cudaGetDevice, (int *device), STORE(device, *srdlab_accel_current()))
CALL(cudaSetDevice, (int device), select_device(device))
CALL(cudaDeviceGetAttribute, (int *value, int attribute, int device), device_attribute(value, attribute, device))
CALL(cudaDeviceGetPCIBusId, (char *text, int size, int device), pci_bus_id(text, size, device))
CALL(cudaDeviceCanAccessPeer, (int *answer, int device, int peer), can_access_peer(answer, device, peer))
CALL(cudaDeviceSynchronize, (void), CUDA_OK)

CALL(cudaMalloc, (uint64_t *address, size_t size), size ? from_errno(srdlab_accel_allocate(size, address)) : STORE(address, 0))
CALL(cudaFree, (uint64_t address), address ? from_errno(srdlab_accel_free(address)) : CUDA_OK)
CALL(cudaMallocHost, (void **pointer, size_t size), allocate_host(pointer, size))
CALL(cudaHostAlloc, (void **pointer, size_t size, unsigned int flags), allocate_host(pointer, size))
CALL(cudaFreeHost, (void *pointer), free_host(pointer))
CALL(cudaHostRegister, (void *pointer, size_t size, unsigned int flags), CUDA_OK)
CALL(cudaHostUnregister, (void *pointer), CUDA_OK)
CALL(cudaPointerGetAttributes, (struct pointer_attributes *attributes, void *pointer), get_attributes(attributes, pointer))

CALL(cudaMemcpy, (uint64_t to, uint64_t from, size_t size, int direction), COPY(to, from, size))
CALL(cudaMemcpyAsync, (uint64_t to, uint64_t from, size_t size, int direction, void *stream), COPY(to, from, size))
CALL(cudaMemset, (uint64_t address, int value, size_t size), FILL(address, value, size))
CALL(cudaMemsetAsync, (uint64_t address, int value, size_t size, void *stream), FILL(address, value, size))

CALL(cudaIpcGetMemHandle, (struct cuda_ipc_handle *handle, uint64_t address), make_ipc_handle(handle, address))
CALL(cudaIpcOpenMemHandle, (uint64_t *address, struct cuda_ipc_handle handle, unsigned int flags),
     open_ipc_handle(address, &handle))
CALL(cudaIpcCloseMemHandle, (uint64_t address), from_errno(srdlab_accel_free(address)))

CALL(cudaStreamCreate, (void **stream), STORE(stream, TOKEN))
CALL(cudaStreamCreateWithFlags, (void **stream, unsigned int flags), STORE(stream, TOKEN))
CALL(cudaStreamQuery, (void *stream), CUDA_OK)
CALL(cudaStreamSynchronize, (void *stream), CUDA_OK)
CALL(cudaStreamDestroy, (void *stream), CUDA_OK)
CALL(cudaEventCreate, (void **event), STORE(event, TOKEN))
CALL(cudaEventCreateWithFlags, (void **event, unsigned int flags), STORE(event, TOKEN))
CALL(cudaEventRecord, (void *event, void *stream), CUDA_OK)
CALL(cudaEventQuery, (void *event), CUDA_OK)
CALL(cudaEventSynchronize, (void *event), CUDA_OK)
CALL(cudaEventDestroy, (void *event), CUDA_OK)
// clang-format on
