/* What the stand-ins for CUDA's libraries share. The driver and the run-time agree on these numbers. */
#ifndef SIM_ACCEL_CUDA_H
#define SIM_ACCEL_CUDA_H

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "accel/accel.h"

#define CUDA_DRIVER_VERSION 13000
#define DEVICE_NAME "srdlab model accelerator"
#define COMPUTE_MAJOR 9
#define UUID_SIZE 16

enum cuda_result {
	CUDA_OK = 0,
	CUDA_INVALID_VALUE = 1,
	CUDA_OUT_OF_MEMORY = 2,
	CUDA_NOT_INITIALIZED = 3,
	CUDA_NO_DEVICE = 100,
	CUDA_INVALID_DEVICE = 101,
	CUDA_INVALID_CONTEXT = 201,
	CUDA_INVALID_HANDLE = 400,
	CUDA_NOT_FOUND = 500,
	CUDA_CONTEXT_IS_DESTROYED = 709,
	CUDA_ALREADY_REGISTERED = 712,
	CUDA_NOT_REGISTERED = 713,
	CUDA_NOT_SUPPORTED = 801,
};

/* Defines an entry point whose whole body is one expression. */
#define ENTRY(name, parameters, result) \
	EXPORT int name parameters; \
	int name parameters \
	{ \
		return result; \
	}

#define STORE(pointer, value) ((pointer) ? (*(pointer) = (value), CUDA_OK) : CUDA_INVALID_VALUE)

static inline bool device_exists(int device)
{
	return device >= 0 && device < srdlab_accel_count();
}

/* Differs for each accelerator of a run. */
static inline void device_uuid(int device, uint8_t uuid[UUID_SIZE])
{
	const uint64_t high = mix(srdlab_accel_location(device).node, device);

	memcpy(uuid, (uint64_t[]){ high, mix(high, 0) }, UUID_SIZE);
}

struct cuda_error {
	int result;
	const char *driver_name, *runtime_name, *text;
};

/* NULL for a result that the stand-ins never give. */
static inline const struct cuda_error *describe_result(int result)
{
	static const struct cuda_error errors[] = {
		{ CUDA_OK, "CUDA_SUCCESS", "cudaSuccess", "no error" },
		{ CUDA_INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "cudaErrorInvalidValue", "invalid argument" },
		{ CUDA_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "cudaErrorMemoryAllocation", "out of memory" },
		{ CUDA_NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED", "cudaErrorInitializationError",
		  "cuInit was not called, or was called before fork" },
		{ CUDA_NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "cudaErrorNoDevice", "the run has no accelerator" },
		{ CUDA_INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE", "cudaErrorInvalidDevice", "no such accelerator" },
		{ CUDA_INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT", "cudaErrorDeviceUninitialized",
		  "invalid device context" },
		{ CUDA_INVALID_HANDLE, "CUDA_ERROR_INVALID_HANDLE", "cudaErrorInvalidResourceHandle",
		  "invalid resource handle" },
		{ CUDA_NOT_FOUND, "CUDA_ERROR_NOT_FOUND", "cudaErrorSymbolNotFound", "not found" },
		{ CUDA_CONTEXT_IS_DESTROYED, "CUDA_ERROR_CONTEXT_IS_DESTROYED", "cudaErrorContextIsDestroyed",
		  "context is destroyed" },
		{ CUDA_ALREADY_REGISTERED, "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
		  "cudaErrorHostMemoryAlreadyRegistered", "the host memory is already registered" },
		{ CUDA_NOT_REGISTERED, "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED", "cudaErrorHostMemoryNotRegistered",
		  "the host memory is not registered" },
		{ CUDA_NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED", "cudaErrorNotSupported", "operation not supported" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(errors); i++)
		if (errors[i].result == result)
			return &errors[i];
	return NULL;
}

#endif
