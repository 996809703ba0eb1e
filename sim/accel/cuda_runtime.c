/* libcudart.so: CUDA's run-time API, on top of the driver's. A thread without a context gets a primary one. */
#include "accel/cuda_runtime.h"

#include "srdlab.h"

#define UNRECOGNIZED "unrecognized error code"

struct pointer_attributes {
	int type, device;
	void *device_pointer, *host_pointer;
};

static struct cuda_context *_Atomic primaries[SRDLAB_MAX_ACCELS]; /* the run-time holds one reference to each */
static __thread int last_error, chosen_device;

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

/* Retains each time, since that is what revives a context that has been reset. */
static int set_device(int device)
{
	struct cuda_context *context;
	const int result = cuDevicePrimaryCtxRetain(&context, device);

	if (result)
		return result;
	if (atomic_exchange(&primaries[device], context))
		cuDevicePrimaryCtxRelease_v2(device);
	chosen_device = device;
	return cuCtxSetCurrent(context);
}

static int get_device(int *device)
{
	return cuCtxGetDevice(device) ? STORE(device, chosen_device) : CUDA_OK;
}

static int need_context(void)
{
	struct cuda_context *current = NULL;
	int device;
	const int result = cuCtxGetDevice(&device);

	if (!result)
		return CUDA_OK;
	cuCtxGetCurrent(&current);
	return !current || current == load_relaxed(&primaries[chosen_device]) ? set_device(chosen_device) : result;
}

static int reset_device(void)
{
	int device;

	return get_device(&device) ?: cuDevicePrimaryCtxReset_v2(device);
}

static int get_attributes(struct pointer_attributes *attributes, uint64_t address)
{
	static const int which[] = { POINTER_MEMORY_TYPE, POINTER_DEVICE_ORDINAL, POINTER_DEVICE_POINTER,
				     POINTER_HOST_POINTER };

	if (!attributes)
		return CUDA_INVALID_VALUE;
	return cuPointerGetAttributes(ARRAY_SIZE(which), which,
				      (void *[]){ &attributes->type, &attributes->device, &attributes->device_pointer,
						  &attributes->host_pointer },
				      address);
}

EXPORT const char *cudaGetErrorName(int result);
EXPORT const char *cudaGetErrorString(int result);

const char *cudaGetErrorName(int result)
{
	return describe_result(result) ? describe_result(result)->runtime_name : UNRECOGNIZED;
}

const char *cudaGetErrorString(int result)
{
	return describe_result(result) ? describe_result(result)->text : UNRECOGNIZED;
}

#define CALL(name, parameters, result) ENTRY(name, parameters, remember(cuInit(0) ?: (result)))
#define CONTEXT_CALL(name, parameters, result) CALL(name, parameters, need_context() ?: (result))

// clang-format off
ENTRY(cudaGetLastError, (void), take_last_error())
ENTRY(cudaPeekAtLastError, (void), last_error)
ENTRY(cudaDriverGetVersion, (int *version), remember(STORE(version, CUDA_DRIVER_VERSION)))
ENTRY(cudaRuntimeGetVersion, (int *version), remember(STORE(version, sim_cudart_version)))
CALL(cudaGetDriverEntryPoint, (const char *name, void **entry, uint64_t flags, int *status),
     cuGetProcAddress_v2(name, entry, sim_cudart_version, flags, status))
CALL(cudaGetDriverEntryPointByVersion, (const char *name, void **entry, int version, uint64_t flags, int *status),
     cuGetProcAddress_v2(name, entry, version, flags, status))

ENTRY(cudaGetDeviceCount, (int *count), remember(STORE(count, 0) ?: cuInit(0) ?: cuDeviceGetCount(count)))
CALL(cudaGetDevice, (int *device), get_device(device))
CALL(cudaSetDevice, (int device), set_device(device))
CALL(cudaDeviceReset, (void), reset_device())
/* CUDA 12's headers add the suffix, and CUDA 13's do not. */
CALL(cudaGetDeviceProperties_v2, (void *properties, int device), sim_cudart_device_properties(properties, device, 12))
CALL(cudaGetDeviceProperties, (void *properties, int device), sim_cudart_device_properties(properties, device, 13))
CALL(cudaDeviceGetAttribute, (int *value, int attribute, int device), cuDeviceGetAttribute(value, attribute, device))
CALL(cudaDeviceGetPCIBusId, (char *text, int size, int device), cuDeviceGetPCIBusId(text, size, device))
CALL(cudaDeviceCanAccessPeer, (int *answer, int device, int peer), cuDeviceCanAccessPeer(answer, device, peer))
CONTEXT_CALL(cudaDeviceSynchronize, (void), cuCtxSynchronize())

CONTEXT_CALL(cudaMemGetInfo, (size_t *available, size_t *total), cuMemGetInfo_v2(available, total))
CONTEXT_CALL(cudaMalloc, (uint64_t *address, size_t size), size ? cuMemAlloc_v2(address, size) : STORE(address, 0))
CONTEXT_CALL(cudaFree, (uint64_t address), cuMemFree_v2(address))
CONTEXT_CALL(cudaMallocHost, (uint64_t *address, size_t size), cuMemHostAlloc(address, size, 0))
CONTEXT_CALL(cudaHostAlloc, (uint64_t *address, size_t size, unsigned int flags), cuMemHostAlloc(address, size, flags))
CONTEXT_CALL(cudaFreeHost, (uint64_t address), cuMemFreeHost(address))
CONTEXT_CALL(cudaHostRegister, (uint64_t address, size_t size, unsigned int flags), cuMemHostRegister_v2(address, size, flags))
CONTEXT_CALL(cudaHostUnregister, (uint64_t address), cuMemHostUnregister(address))
CONTEXT_CALL(cudaHostGetDevicePointer, (uint64_t *on_device, uint64_t address, unsigned int flags),
	     cuMemHostGetDevicePointer_v2(on_device, address, flags))
CONTEXT_CALL(cudaPointerGetAttributes, (struct pointer_attributes *attributes, uint64_t address), get_attributes(attributes, address))

CONTEXT_CALL(cudaMemcpy, (uint64_t to, uint64_t from, size_t size, int direction), cuMemcpy(to, from, size))
CONTEXT_CALL(cudaMemcpyAsync, (uint64_t to, uint64_t from, size_t size, int direction, struct cuda_stream *stream),
	     cuMemcpyAsync(to, from, size, stream))
CONTEXT_CALL(cudaMemset, (uint64_t address, int value, size_t size), cuMemsetD8_v2(address, value, size))
CONTEXT_CALL(cudaMemsetAsync, (uint64_t address, int value, size_t size, struct cuda_stream *stream),
	     cuMemsetD8Async(address, value, size, stream))

CONTEXT_CALL(cudaIpcGetMemHandle, (struct cuda_ipc_handle *handle, uint64_t address), cuIpcGetMemHandle(handle, address))
CONTEXT_CALL(cudaIpcOpenMemHandle, (uint64_t *address, struct cuda_ipc_handle handle, unsigned int flags),
	     cuIpcOpenMemHandle_v2(address, handle, flags))
CONTEXT_CALL(cudaIpcCloseMemHandle, (uint64_t address), cuIpcCloseMemHandle(address))

CONTEXT_CALL(cudaStreamCreate, (struct cuda_stream **stream), cuStreamCreate(stream, 0))
CONTEXT_CALL(cudaStreamCreateWithFlags, (struct cuda_stream **stream, unsigned int flags), cuStreamCreate(stream, flags))
CONTEXT_CALL(cudaStreamQuery, (struct cuda_stream *stream), cuStreamSynchronize(stream))
CONTEXT_CALL(cudaStreamSynchronize, (struct cuda_stream *stream), cuStreamSynchronize(stream))
CONTEXT_CALL(cudaStreamWaitEvent, (struct cuda_stream *stream, struct cuda_event *event, unsigned int flags),
	     cuStreamWaitEvent(stream, event, flags))
CALL(cudaStreamDestroy, (struct cuda_stream *stream), cuStreamDestroy_v2(stream))
CONTEXT_CALL(cudaEventCreate, (struct cuda_event **event), cuEventCreate(event, 0))
CONTEXT_CALL(cudaEventCreateWithFlags, (struct cuda_event **event, unsigned int flags), cuEventCreate(event, flags))
CONTEXT_CALL(cudaEventRecord, (struct cuda_event *event, struct cuda_stream *stream), cuEventRecord(event, stream))
CALL(cudaEventQuery, (struct cuda_event *event), cuEventSynchronize(event))
CALL(cudaEventSynchronize, (struct cuda_event *event), cuEventSynchronize(event))
CALL(cudaEventDestroy, (struct cuda_event *event), cuEventDestroy_v2(event))
// clang-format on
