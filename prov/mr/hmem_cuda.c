/* NVIDIA GPUs, through the driver API. Its library is opened at run time, so no toolkit is needed to build this. */
#include <dlfcn.h>
#include <pthread.h>

#include "mr/hmem.h"

#define ATTRIBUTE_MEMORY_TYPE 2
#define ATTRIBUTE_SYNC_MEMOPS 6
#define CONTEXT_SYNC_MEMOPS 0x80
#define HANDLE_TYPE_DMABUF 1
#define DMABUF_MAPPING_PCIE 1

/* X(name, parameters...). Each returns 0 for success. */
// clang-format off
#define CALLS(X) \
	X(cuInit, unsigned int) \
	X(cuDeviceGetCount, int *) \
	X(cuCtxGetCurrent, void **) \
	X(cuCtxSetCurrent, void *) \
	X(cuDevicePrimaryCtxRetain, void **, int) \
	X(cuDevicePrimaryCtxRelease_v2, int) \
	X(cuPointerGetAttribute, void *, int, uint64_t) \
	X(cuPointerSetAttribute, const void *, int, uint64_t) \
	X(cuMemAlloc_v2, uint64_t *, size_t) \
	X(cuMemFree_v2, uint64_t) \
	X(cuMemcpyHtoD_v2, uint64_t, const void *, size_t) \
	X(cuMemcpyDtoH_v2, void *, uint64_t, size_t)
/* Older drivers lack these: the first came with CUDA 11.7, and the last with 12.1. */
#define OPTIONAL_CALLS(X) \
	X(cuMemGetHandleForAddressRange, int *, uint64_t, size_t, int, uint64_t) \
	X(cuCtxGetFlags, unsigned int *) \
	X(cuCtxSetFlags, unsigned int)
// clang-format on

#define AS_POINTER(name, ...) int (*name)(__VA_ARGS__); // NOLINT(bugprone-macro-parentheses)
static struct {
	CALLS(AS_POINTER)
	OPTIONAL_CALLS(AS_POINTER)
	bool has_device;
} driver;

/* Container images and login nodes often have the library, or its stub, and no GPU. */
static void open_library(void)
{
	void *library = dlopen("libcuda.so.1", RTLD_NOW);
	int count = 0;

#define AS_LOOKUP(name, ...) &&(driver.name = dlsym(library, #name))
	if (!(library CALLS(AS_LOOKUP)))
		return;
#define AS_OPTIONAL_LOOKUP(name, ...) driver.name = dlsym(library, #name);
	OPTIONAL_CALLS(AS_OPTIONAL_LOOKUP)
	driver.has_device = !driver.cuInit(0) && !driver.cuDeviceGetCount(&count) && count > 0;
}

static bool load(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, open_library);
	return driver.has_device;
}

/* Progress may be made by a thread that has never used CUDA. Returns whether leave() must undo something. */
static bool enter(int device)
{
	void *context = NULL;

	if (driver.cuCtxGetCurrent(&context) || context || driver.cuDevicePrimaryCtxRetain(&context, device))
		return false;
	driver.cuCtxSetCurrent(context);
	return true;
}

static void leave(int device, bool entered)
{
	if (entered) {
		driver.cuCtxSetCurrent(NULL);
		driver.cuDevicePrimaryCtxRelease_v2(device);
	}
}

static bool owns(uintptr_t address)
{
	uint64_t type = 0;

	return !driver.cuPointerGetAttribute(&type, ATTRIBUTE_MEMORY_TYPE, address);
}

static bool synchronize_context(void)
{
	unsigned int flags = 0;

	if (!driver.cuCtxSetFlags || (driver.cuCtxGetFlags && driver.cuCtxGetFlags(&flags)))
		return false;
	return flags & CONTEXT_SYNC_MEMOPS || !driver.cuCtxSetFlags(flags | CONTEXT_SYNC_MEMOPS);
}

/* Memory from cuMemCreate() has no SYNC_MEMOPS attribute, so there the whole context takes the flag. */
static bool synchronize_copies(int device, uintptr_t address)
{
	const bool entered = enter(device);
	const bool is_set = !driver.cuPointerSetAttribute(&(unsigned int){ 1 }, ATTRIBUTE_SYNC_MEMOPS, address) ||
			    synchronize_context();

	leave(device, entered);
	return is_set;
}

static bool copy(int device, void *to, const void *from, size_t length, bool to_device)
{
	const bool entered = enter(device);
	const int error = to_device ? driver.cuMemcpyHtoD_v2((uintptr_t)to, from, length) :
				      driver.cuMemcpyDtoH_v2(to, (uintptr_t)from, length);

	leave(device, entered);
	return !error;
}

/* Where a GPU also has a link to the CPU, a card can use only the PCIe mapping. Other GPUs may refuse that flag. */
static int export_dmabuf(int device, uintptr_t start, size_t length)
{
	const bool entered = enter(device);
	int fd = -1;

	if (driver.cuMemGetHandleForAddressRange &&
	    driver.cuMemGetHandleForAddressRange(&fd, start, length, HANDLE_TYPE_DMABUF, DMABUF_MAPPING_PCIE) &&
	    driver.cuMemGetHandleForAddressRange(&fd, start, length, HANDLE_TYPE_DMABUF, 0))
		fd = -1;
	leave(device, entered);
	return fd;
}

/* The context that holds the probe's memory must last until release(). */
static __thread bool probe_entered;

static uintptr_t allocate(size_t length)
{
	uint64_t address = 0;

	probe_entered = enter(0);
	if (!driver.cuMemAlloc_v2(&address, length))
		return address;
	leave(0, probe_entered);
	return 0;
}

static void release(uintptr_t address)
{
	driver.cuMemFree_v2(address);
	leave(0, probe_entered);
}

const struct srd_hmem_ops srd_cuda_ops = {
	.iface = FI_HMEM_CUDA,
	.load = load,
	.owns = owns,
	.synchronize_copies = synchronize_copies,
	.copy = copy,
	.export_dmabuf = export_dmabuf,
	.allocate = allocate,
	.release = release,
};
