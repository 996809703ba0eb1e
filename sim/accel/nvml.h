/* The part of libnvidia-ml.so.1 that nvidia-smi's stand-in is built on. */
#ifndef SIM_ACCEL_NVML_H
#define SIM_ACCEL_NVML_H

#include "accel/cuda.h"

struct nvml_device;

struct nvml_pci {
	char short_bus_id[16];
	unsigned int domain, bus, device, device_id, subsystem_id;
	char bus_id[32];
};

struct nvml_memory {
	uint64_t total, available, used;
};

EXPORT int nvmlInit_v2(void);
EXPORT int nvmlDeviceGetCount_v2(unsigned int *count);
EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned int index, struct nvml_device **device);
EXPORT int nvmlDeviceGetName(const struct nvml_device *device, char *name, unsigned int size);
EXPORT int nvmlDeviceGetUUID(const struct nvml_device *device, char *uuid, unsigned int size);
EXPORT int nvmlDeviceGetPciInfo_v3(const struct nvml_device *device, struct nvml_pci *pci);
EXPORT int nvmlDeviceGetMemoryInfo(const struct nvml_device *device, struct nvml_memory *memory);
EXPORT int nvmlSystemGetDriverVersion(char *version, unsigned int size);

#endif
