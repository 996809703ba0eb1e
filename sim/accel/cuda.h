/*
 * What the stand-ins for CUDA's libraries share. Everything completes before its call returns, so streams and events
 * are mere tokens. The numbers are those of CUDA's ABI, in which the driver and the run-time agree on these codes.
 */
#ifndef SIM_ACCEL_CUDA_H
#define SIM_ACCEL_CUDA_H

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "accel/accel.h"

#define CUDA_VERSION 12090

enum cuda_result {
	CUDA_OK = 0,
	CUDA_INVALID_VALUE = 1,
	CUDA_OUT_OF_MEMORY = 2,
	CUDA_NO_DEVICE = 100,
	CUDA_INVALID_DEVICE = 101,
	CUDA_NOT_FOUND = 500,
	CUDA_NOT_SUPPORTED = 801,
};

enum { CUDA_MEMORY_DEVICE = 2 };

struct cuda_ipc_handle {
	char bytes[64];
};

/* Defines an entry point whose whole body is one expression. */
#define ENTRY(name, parameters, result) \
	EXPORT int name parameters; \
	int name parameters \
	{ \
		return result; \
	}

#define STORE(pointer, value) ((pointer) ? (*(pointer) = (value), CUDA_OK) : CUDA_INVALID_VALUE)
#define TOKEN ((void *)0x5bd)

static inline int from_errno(int error)
{
	if (error == ENOMEM || error == ENODEV)
		return error == ENOMEM ? CUDA_OUT_OF_MEMORY : CUDA_NO_DEVICE;
	return error ? CUDA_INVALID_VALUE : CUDA_OK;
}

static inline bool device_exists(int device)
{
	return device >= 0 && device < srdlab_accel_count();
}

static inline int select_device(int device)
{
	return device_exists(device) ? STORE(srdlab_accel_current(), device) : CUDA_INVALID_DEVICE;
}

static inline int allocate_host(void **pointer, size_t size)
{
	return from_errno(posix_memalign(pointer, 4096, size));
}

static inline int free_host(void *pointer)
{
	free(pointer);
	return CUDA_OK;
}

static inline int device_attribute(int *value, int attribute, int device)
{
	enum { PCI_BUS = 33, UNIFIED_ADDRESSING = 41, PCI_DOMAIN_ID = 50, COMPUTE_MAJOR = 75, VMM = 102 };
	enum { GPU_DIRECT_RDMA_WITH_VMM = 110, GPU_DIRECT_RDMA = 116, HOST_CAN_FLUSH_RDMA = 117, DMA_BUF = 124 };

	if (!device_exists(device))
		return CUDA_INVALID_DEVICE;
	switch (attribute) {
	case PCI_DOMAIN_ID:
		return STORE(value, srdlab_accel_pci(device).domain);
	case PCI_BUS:
		return STORE(value, srdlab_accel_pci(device).bus);
	case COMPUTE_MAJOR:
		return STORE(value, 9);
	case UNIFIED_ADDRESSING:
	case VMM:
	case GPU_DIRECT_RDMA_WITH_VMM:
	case GPU_DIRECT_RDMA:
	case HOST_CAN_FLUSH_RDMA:
	case DMA_BUF:
		return STORE(value, 1);
	default:
		return STORE(value, 0);
	}
}

static inline int pci_bus_id(char *text, int size, int device)
{
	if (!device_exists(device))
		return CUDA_INVALID_DEVICE;
	if (!text || size < 1)
		return CUDA_INVALID_VALUE;
	snprintf(text, size, "%04X:%02X:00.0", srdlab_accel_pci(device).domain, srdlab_accel_pci(device).bus);
	return CUDA_OK;
}

/* Libraries that must load without a driver find its calls by name. */
static inline int find_driver_entry(const char *name, void **entry, int *missing)
{
	void *sim_driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NODELETE);
	char second_version[128];

	if (!sim_driver)
		return CUDA_NOT_FOUND;
	snprintf(second_version, sizeof(second_version), "%s_v2", name);
	*entry = dlsym(sim_driver, second_version) ?: dlsym(sim_driver, name);
	dlclose(sim_driver);
	if (missing)
		*missing = !*entry;
	return *entry ? CUDA_OK : CUDA_NOT_FOUND;
}

static inline int can_access_peer(int *answer, int device, int peer)
{
	return device_exists(device) && device_exists(peer) ? STORE(answer, device != peer) : CUDA_INVALID_DEVICE;
}

static inline int make_ipc_handle(struct cuda_ipc_handle *handle, uint64_t address)
{
	struct srdlab_accel_share share;
	const int error = srdlab_accel_share(address, &share);

	memset(handle, 0, sizeof(*handle));
	if (!error)
		memcpy(handle, &share, sizeof(share));
	return from_errno(error);
}

static inline int open_ipc_handle(uint64_t *address, const struct cuda_ipc_handle *handle)
{
	struct srdlab_accel_share share;

	memcpy(&share, handle, sizeof(share));
	return from_errno(srdlab_accel_import(&share, address));
}

struct cuda_error {
	int result;
	const char *driver_name, *runtime_name, *text;
};

static inline const struct cuda_error *describe_result(int result)
{
	static const struct cuda_error errors[] = {
		{ CUDA_OK, "CUDA_SUCCESS", "cudaSuccess", "no error" },
		{ CUDA_INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "cudaErrorInvalidValue", "invalid argument" },
		{ CUDA_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "cudaErrorMemoryAllocation", "out of memory" },
		{ CUDA_NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "cudaErrorNoDevice", "the run has no accelerator" },
		{ CUDA_INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE", "cudaErrorInvalidDevice", "no such accelerator" },
		{ CUDA_NOT_FOUND, "CUDA_ERROR_NOT_FOUND", "cudaErrorSymbolNotFound", "not found" },
		{ CUDA_NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED", "cudaErrorNotSupported", "the model lacks it" },
		{ -1, "CUDA_ERROR_UNKNOWN", "cudaErrorUnknown", "unknown error" },
	};
	size_t i = 0;

	while (errors[i].result != result && i < ARRAY_SIZE(errors) - 1)
		i++;
	return &errors[i];
}

#endif
