/* The part of libcuda.so.1 that the run-time's stand-in is built on. */
#ifndef SIM_ACCEL_CUDA_API_H
#define SIM_ACCEL_CUDA_API_H

#include "accel/cuda.h"

struct cuda_context;
struct cuda_stream;
struct cuda_event;

struct cuda_ipc_handle {
	char bytes[64];
};

enum { CUDA_MEMORY_HOST = 1, CUDA_MEMORY_DEVICE };

enum pointer_attribute {
	POINTER_CONTEXT = 1,
	POINTER_MEMORY_TYPE,
	POINTER_DEVICE_POINTER,
	POINTER_HOST_POINTER,
	POINTER_SYNC_MEMOPS = 6,
	POINTER_BUFFER_ID,
	POINTER_IS_MANAGED,
	POINTER_DEVICE_ORDINAL,
	POINTER_IS_LEGACY_IPC_CAPABLE,
	POINTER_RANGE_START,
	POINTER_RANGE_SIZE,
	POINTER_MAPPED,
	POINTER_ALLOWED_HANDLE_TYPES,
	POINTER_IS_RDMA_CAPABLE,
	POINTER_ACCESS_FLAGS,
	POINTER_MEMPOOL_HANDLE,
	POINTER_MAPPING_SIZE,
	POINTER_MAPPING_BASE,
};

/* Those that are not 0. */
enum device_attribute {
	DEVICE_MAX_THREADS_PER_BLOCK = 1,
	DEVICE_WARP_SIZE = 10,
	DEVICE_MULTIPROCESSORS = 16,
	DEVICE_CAN_MAP_HOST_MEMORY = 19,
	DEVICE_PCI_BUS = 33,
	DEVICE_ASYNC_ENGINES = 40,
	DEVICE_UNIFIED_ADDRESSING = 41,
	DEVICE_PCI_DOMAIN = 50,
	DEVICE_COMPUTE_MAJOR = 75,
	DEVICE_CAN_USE_HOST_POINTER = 91,
	DEVICE_HOST_REGISTER = 99,
	DEVICE_VMM = 102,
	DEVICE_RDMA_WITH_VMM = 110,
	DEVICE_RDMA = 116,
	DEVICE_RDMA_FLUSH_OPTIONS = 117,
	DEVICE_DMA_BUF = 124,
};

EXPORT int cuInit(unsigned int flags);
EXPORT int cuGetProcAddress_v2(const char *name, void **entry, int version, uint64_t flags, int *status);

EXPORT int cuDeviceGetCount(int *count);
EXPORT int cuDeviceGetAttribute(int *value, int attribute, int device);
EXPORT int cuDeviceGetPCIBusId(char *text, int size, int device);
EXPORT int cuDeviceCanAccessPeer(int *answer, int device, int peer);

EXPORT int cuDevicePrimaryCtxRetain(struct cuda_context **context, int device);
EXPORT int cuDevicePrimaryCtxRelease_v2(int device);
EXPORT int cuDevicePrimaryCtxReset_v2(int device);
EXPORT int cuCtxGetCurrent(struct cuda_context **context);
EXPORT int cuCtxSetCurrent(struct cuda_context *context);
EXPORT int cuCtxGetDevice(int *device);
EXPORT int cuCtxSynchronize(void);

EXPORT int cuMemGetInfo_v2(size_t *available, size_t *total);
EXPORT int cuMemAlloc_v2(uint64_t *address, size_t size);
EXPORT int cuMemFree_v2(uint64_t address);
EXPORT int cuMemHostAlloc(uint64_t *address, size_t size, unsigned int flags);
EXPORT int cuMemFreeHost(uint64_t address);
EXPORT int cuMemHostRegister_v2(uint64_t address, size_t size, unsigned int flags);
EXPORT int cuMemHostUnregister(uint64_t address);
EXPORT int cuMemHostGetDevicePointer_v2(uint64_t *on_device, uint64_t address, unsigned int flags);
EXPORT int cuPointerGetAttributes(unsigned int count, const int *attributes, void **values, uint64_t address);
EXPORT int cuIpcGetMemHandle(struct cuda_ipc_handle *handle, uint64_t address);
EXPORT int cuIpcOpenMemHandle_v2(uint64_t *address, struct cuda_ipc_handle handle, unsigned int flags);
EXPORT int cuIpcCloseMemHandle(uint64_t address);

EXPORT int cuMemcpy(uint64_t to, uint64_t from, size_t size);
EXPORT int cuMemcpyAsync(uint64_t to, uint64_t from, size_t size, struct cuda_stream *stream);
EXPORT int cuMemsetD8_v2(uint64_t address, uint8_t value, size_t size);
EXPORT int cuMemsetD8Async(uint64_t address, uint8_t value, size_t size, struct cuda_stream *stream);

EXPORT int cuStreamCreate(struct cuda_stream **stream, unsigned int flags);
EXPORT int cuStreamSynchronize(struct cuda_stream *stream);
EXPORT int cuStreamDestroy_v2(struct cuda_stream *stream);
EXPORT int cuStreamWaitEvent(struct cuda_stream *stream, struct cuda_event *event, unsigned int flags);
EXPORT int cuEventCreate(struct cuda_event **event, unsigned int flags);
EXPORT int cuEventRecord(struct cuda_event *event, struct cuda_stream *stream);
EXPORT int cuEventSynchronize(struct cuda_event *event);
EXPORT int cuEventDestroy_v2(struct cuda_event *event);

#endif
