/* libcuda.so.1: initialisation, finding calls by name, and devices. */
#include "accel/cuda_driver.h"

#include <pthread.h>

#define LAST_DEVICE_ATTRIBUTE 147

enum { LOOKUP_FOUND, LOOKUP_NO_SYMBOL, LOOKUP_VERSION_TOO_OLD };
enum { LOOKUP_PER_THREAD_STREAM = 2 };

extern const struct entry_point __start_sim_cuda_entry_points[], __stop_sim_cuda_entry_points[];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic enum { UNINITIALIZED, READY, FORKED } state;

int sim_cuda_enter(void)
{
	if (load_acquire(&state) != READY)
		return CUDA_NOT_INITIALIZED;
	pthread_mutex_lock(&lock);
	return CUDA_OK;
}

int sim_cuda_leave(int result)
{
	pthread_mutex_unlock(&lock);
	return result;
}

static void after_fork_in_child(void)
{
	store_relaxed(&state, FORKED);
}

static void start(void)
{
	pthread_atfork(NULL, NULL, after_fork_in_child);
	store_release(&state, READY);
}

static int initialize(unsigned int flags)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (flags)
		return CUDA_INVALID_VALUE;
	if (!srdlab_accel_count())
		return CUDA_NO_DEVICE;
	pthread_once(&once, start);
	return load_acquire(&state) == READY ? CUDA_OK : CUDA_NOT_INITIALIZED;
}

/* Finds the newest signature that the version knows. A name is a symbol without its suffix, such as _v2. */
static int look_up(const char *name, void **function, int version, uint64_t flags, int *status)
{
	const struct entry_point *best = NULL;
	bool exists = false;

	if (!name || !function || version > CUDA_DRIVER_VERSION || flags > LOOKUP_PER_THREAD_STREAM)
		return CUDA_INVALID_VALUE;
	for (const struct entry_point *each = __start_sim_cuda_entry_points; each < __stop_sim_cuda_entry_points;
	     each++) {
		const size_t length = strcspn(each->symbol, "_");

		if (strncmp(each->symbol, name, length) != 0 || name[length])
			continue;
		exists = true;
		if (each->since <= version && (!best || each->since > best->since))
			best = each;
	}
	*function = best ? best->function : NULL;
	if (status)
		*status = best ? LOOKUP_FOUND : exists ? LOOKUP_VERSION_TOO_OLD : LOOKUP_NO_SYMBOL;
	return CUDA_OK;
}

static int error_text(int result, const char **text, bool wants_name)
{
	const struct cuda_error *error = describe_result(result);

	if (text)
		*text = !error ? NULL : wants_name ? error->driver_name : error->text;
	return text && error ? CUDA_OK : CUDA_INVALID_VALUE;
}

static int device_attribute(int *value, int attribute, int device)
{
	switch (attribute) {
	case DEVICE_PCI_DOMAIN:
		return STORE(value, srdlab_accel_location(device).domain);
	case DEVICE_PCI_BUS:
		return STORE(value, srdlab_accel_location(device).bus);
	case DEVICE_COMPUTE_MAJOR:
		return STORE(value, COMPUTE_MAJOR);
	case DEVICE_MAX_THREADS_PER_BLOCK:
		return STORE(value, 1024);
	case DEVICE_WARP_SIZE:
		return STORE(value, 32);
	case DEVICE_MULTIPROCESSORS:
		return STORE(value, 132);
	case DEVICE_ASYNC_ENGINES:
	case DEVICE_CAN_MAP_HOST_MEMORY:
	case DEVICE_UNIFIED_ADDRESSING:
	case DEVICE_CAN_USE_HOST_POINTER:
	case DEVICE_HOST_REGISTER:
	case DEVICE_VMM:
	case DEVICE_RDMA_WITH_VMM:
	case DEVICE_RDMA:
	case DEVICE_RDMA_FLUSH_OPTIONS:
	case DEVICE_DMA_BUF:
		return STORE(value, 1);
	default:
		return attribute > 0 && attribute <= LAST_DEVICE_ATTRIBUTE ? STORE(value, 0) : CUDA_INVALID_VALUE;
	}
}

static int store_text(char *room, int size, const char *text)
{
	if (!room || size < 1)
		return CUDA_INVALID_VALUE;
	snprintf(room, size, "%s", text);
	return CUDA_OK;
}

static int pci_bus_id(char *room, int size, int device)
{
	const struct srdlab_accel_location location = srdlab_accel_location(device);
	char text[32];

	snprintf(text, sizeof(text), "%04X:%02X:00.0", location.domain, location.bus);
	return store_text(room, size, text);
}

static int store_uuid(uint8_t *uuid, int device)
{
	if (uuid)
		device_uuid(device, uuid);
	return uuid ? CUDA_OK : CUDA_INVALID_VALUE;
}

// clang-format off
EARLY_CALL(2000, cuInit, (unsigned int flags), initialize(flags))
EARLY_CALL(2020, cuDriverGetVersion, (int *version), STORE(version, CUDA_DRIVER_VERSION))
EARLY_CALL(6000, cuGetErrorName, (int result, const char **name), error_text(result, name, true))
EARLY_CALL(6000, cuGetErrorString, (int result, const char **text), error_text(result, text, false))
EARLY_CALL(11030, cuGetProcAddress, (const char *name, void **entry, int version, uint64_t flags),
	   look_up(name, entry, version, flags, NULL) ?: *entry ? CUDA_OK : CUDA_NOT_FOUND)
EARLY_CALL(12000, cuGetProcAddress_v2, (const char *name, void **entry, int version, uint64_t flags, int *status),
	   look_up(name, entry, version, flags, status))

CALL(2000, cuDeviceGetCount, (int *count), STORE(count, srdlab_accel_count()))
DEVICE_CALL(2000, cuDeviceGet, (int *handle, int device), STORE(handle, device))
DEVICE_CALL(2000, cuDeviceGetName, (char *name, int size, int device), store_text(name, size, DEVICE_NAME))
DEVICE_CALL(9020, cuDeviceGetUuid, (uint8_t *uuid, int device), store_uuid(uuid, device))
DEVICE_CALL(11040, cuDeviceGetUuid_v2, (uint8_t *uuid, int device), store_uuid(uuid, device))
DEVICE_CALL(3020, cuDeviceTotalMem_v2, (size_t *size, int device), STORE(size, ACCEL_MEMORY_SIZE))
DEVICE_CALL(2000, cuDeviceGetAttribute, (int *value, int attribute, int device), device_attribute(value, attribute, device))
DEVICE_CALL(4010, cuDeviceGetPCIBusId, (char *text, int size, int device), pci_bus_id(text, size, device))
DEVICE_CALL(4000, cuDeviceCanAccessPeer, (int *answer, int device, int peer),
	    device_exists(peer) ? STORE(answer, device != peer) : CUDA_INVALID_DEVICE)
// clang-format on
