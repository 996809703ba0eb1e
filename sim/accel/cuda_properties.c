/* libcudart.so: cudaDeviceProp, whose layout changed with CUDA 13. */
#include "accel/cuda_runtime.h"

#define NAME_SIZE 256
#define UUID_OFFSET 256
#define MEMORY_SIZE_OFFSET 288
#define SIZE_12 1032
#define SIZE_13 1008

/* The fields that hold a device attribute, each an int. All others are 0. */
static const struct {
	enum device_attribute attribute;
	uint16_t offset_12, offset_13;
} fields[] = {
	{ DEVICE_WARP_SIZE, 308, 308 },		  { DEVICE_MAX_THREADS_PER_BLOCK, 320, 320 },
	{ DEVICE_COMPUTE_MAJOR, 360, 360 },	  { DEVICE_MULTIPROCESSORS, 388, 384 },
	{ DEVICE_CAN_MAP_HOST_MEMORY, 400, 392 }, { DEVICE_PCI_BUS, 584, 568 },
	{ DEVICE_PCI_DOMAIN, 592, 576 },	  { DEVICE_ASYNC_ENGINES, 600, 584 },
	{ DEVICE_UNIFIED_ADDRESSING, 604, 588 },  { DEVICE_CAN_USE_HOST_POINTER, 684, 664 },
	{ DEVICE_HOST_REGISTER, 728, 704 },	  { DEVICE_RDMA, 748, 724 },
	{ DEVICE_RDMA_FLUSH_OPTIONS, 752, 728 },
};

int sim_cudart_device_properties(void *properties, int device, int major_version)
{
	const bool is_13 = major_version == 13;
	char *bytes = properties;
	int result = CUDA_OK;

	if (!device_exists(device))
		return CUDA_INVALID_DEVICE;
	if (!bytes)
		return CUDA_INVALID_VALUE;
	memset(bytes, 0, is_13 ? SIZE_13 : SIZE_12);
	snprintf(bytes, NAME_SIZE, DEVICE_NAME);
	device_uuid(device, (uint8_t *)bytes + UUID_OFFSET);
	*(size_t *)(bytes + MEMORY_SIZE_OFFSET) = ACCEL_MEMORY_SIZE;
	for (size_t i = 0; i < ARRAY_SIZE(fields) && !result; i++)
		result = cuDeviceGetAttribute((int *)(bytes + (is_13 ? fields[i].offset_13 : fields[i].offset_12)),
					      fields[i].attribute, device);
	return result;
}
