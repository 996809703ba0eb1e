/* NVIDIA GPUs, through the driver API. Its library is opened at run time, so no toolkit is needed to build this. */
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "mr/hmem.h"

#define ATTRIBUTE_MEMORY_TYPE 2
#define ATTRIBUTE_SYNC_MEMOPS 6
#define HANDLE_TYPE_DMABUF 1

/* X(name, parameters...). Each returns 0 for success. */
// clang-format off
#define CALLS(X) \
	X(cuInit, unsigned int) \
	X(cuCtxGetCurrent, void **) \
	X(cuCtxSetCurrent, void *) \
	X(cuDevicePrimaryCtxRetain, void **, int) \
	X(cuDevicePrimaryCtxRelease_v2, int) \
	X(cuPointerGetAttribute, void *, int, uint64_t) \
	X(cuPointerSetAttribute, const void *, int, uint64_t) \
	X(cuMemAlloc_v2, uint64_t *, size_t) \
	X(cuMemFree_v2, uint64_t) \
	X(cuMemGetAddressRange_v2, uint64_t *, size_t *, uint64_t) \
	X(cuMemcpyHtoD_v2, uint64_t, const void *, size_t) \
	X(cuMemcpyDtoH_v2, void *, uint64_t, size_t)
// clang-format on

#define AS_POINTER(name, ...) int (*name)(__VA_ARGS__); // NOLINT(bugprone-macro-parentheses)
static struct {
	CALLS(AS_POINTER)
	int (*export_range)(int *fd, uint64_t address, size_t size, int type, uint64_t flags); /* from CUDA 11.7 on */
	bool is_loaded;
} driver;

static void open_library(void)
{
	void *library = dlopen("libcuda.so.1", RTLD_NOW);

#define AS_LOOKUP(name, ...) &&(driver.name = dlsym(library, #name))
	driver.is_loaded = library CALLS(AS_LOOKUP);
	driver.export_range = library ? dlsym(library, "cuMemGetHandleForAddressRange") : NULL;
}

static bool load(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, open_library);
	return driver.is_loaded;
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

/* Without SYNC_MEMOPS, a copy may return while the card can still read the old bytes. */
static bool adopt(uintptr_t address)
{
	const unsigned int on = 1;
	uint64_t type = 0;

	if (driver.cuPointerGetAttribute(&type, ATTRIBUTE_MEMORY_TYPE, address))
		return false;
	driver.cuPointerSetAttribute(&on, ATTRIBUTE_SYNC_MEMOPS, address);
	return true;
}

static bool copy(int device, void *to, const void *from, size_t length, bool to_device)
{
	const bool entered = enter(device);
	const int error = to_device ? driver.cuMemcpyHtoD_v2((uintptr_t)to, from, length) :
				      driver.cuMemcpyDtoH_v2(to, (uintptr_t)from, length);

	leave(device, entered);
	return !error;
}

static bool export_dmabuf(int device, uintptr_t address, int *fd, uint64_t *offset)
{
	const size_t page_size = sysconf(_SC_PAGESIZE);
	const bool entered = enter(device);
	bool exported = false;
	uint64_t base;
	size_t size;

	if (driver.export_range && !driver.cuMemGetAddressRange_v2(&base, &size, address)) {
		const uint64_t first_page = align_down(base, page_size);

		*offset = address - first_page;
		exported = !driver.export_range(fd, first_page, roundup(base + size - first_page, page_size),
						HANDLE_TYPE_DMABUF, 0);
	}
	leave(device, entered);
	return exported;
}

/* The context that holds the probe's memory must last until release(). */
static __thread bool probe_entered;

static uintptr_t allocate(size_t length)
{
	uint64_t address = 0;

	probe_entered = !driver.cuInit(0) && enter(0);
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

const struct srd_hmem_ops srd_cuda_ops = { FI_HMEM_CUDA, load, adopt, copy, export_dmabuf, allocate, release };
