/* libnvidia-ml.so.1: libfabric counts devices through it first, and a real one would report none. */
#include "accel/nvml.h"

#define DRIVER_RELEASE "580.0" /* the first for CUDA 13 */

enum { NVML_OK, NVML_INVALID_ARGUMENT = 2, NVML_INSUFFICIENT_SIZE = 7 };

/* A handle is the device's index plus one. */
static int index_of(const struct nvml_device *device)
{
	return (int)(uintptr_t)device - 1;
}

static int store_text(char *room, unsigned int size, const char *text)
{
	if (!room)
		return NVML_INVALID_ARGUMENT;
	return (size_t)snprintf(room, size, "%s", text) < size ? NVML_OK : NVML_INSUFFICIENT_SIZE;
}

static int get_uuid(int device, char *room, unsigned int size)
{
	char text[48] = "GPU", *end = text + strlen(text);
	uint8_t uuid[UUID_SIZE];

	device_uuid(device, uuid);
	for (int i = 0; i < UUID_SIZE; i++)
		end += sprintf(end, "%s%02x", i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "", uuid[i]);
	return store_text(room, size, text);
}

static int get_pci(int device, struct nvml_pci *pci)
{
	const struct srdlab_accel_location location = srdlab_accel_location(device);

	if (!pci)
		return NVML_INVALID_ARGUMENT;
	*pci = (struct nvml_pci){ .domain = location.domain, .bus = location.bus };
	snprintf(pci->short_bus_id, sizeof(pci->short_bus_id), "%04X:%02X:00.0", pci->domain, pci->bus);
	snprintf(pci->bus_id, sizeof(pci->bus_id), "%08X:%02X:00.0", pci->domain, pci->bus);
	return NVML_OK;
}

#define ANSWER(pointer, ...) (STORE(pointer, (__VA_ARGS__)) ? NVML_INVALID_ARGUMENT : NVML_OK)
#define DEVICE_CALL(name, parameters, result) \
	ENTRY(name, parameters, device_exists(index_of(device)) ? (result) : NVML_INVALID_ARGUMENT)

// clang-format off
ENTRY(nvmlInit_v2, (void), NVML_OK)
ENTRY(nvmlShutdown, (void), NVML_OK)
ENTRY(nvmlSystemGetDriverVersion, (char *version, unsigned int size), store_text(version, size, DRIVER_RELEASE))
ENTRY(nvmlDeviceGetCount_v2, (unsigned int *count), ANSWER(count, srdlab_accel_count()))
ENTRY(nvmlDeviceGetHandleByIndex_v2, (unsigned int index, struct nvml_device **device),
      device_exists((int)index) ? ANSWER(device, as_pointer(index + 1)) : NVML_INVALID_ARGUMENT)
DEVICE_CALL(nvmlDeviceGetName, (const struct nvml_device *device, char *name, unsigned int size),
	    store_text(name, size, DEVICE_NAME))
DEVICE_CALL(nvmlDeviceGetUUID, (const struct nvml_device *device, char *uuid, unsigned int size),
	    get_uuid(index_of(device), uuid, size))
DEVICE_CALL(nvmlDeviceGetPciInfo_v3, (const struct nvml_device *device, struct nvml_pci *pci), get_pci(index_of(device), pci))
DEVICE_CALL(nvmlDeviceGetMemoryInfo, (const struct nvml_device *device, struct nvml_memory *memory),
	    ANSWER(memory, (struct nvml_memory){ .total = ACCEL_MEMORY_SIZE, .available = ACCEL_MEMORY_SIZE }))
// clang-format on
