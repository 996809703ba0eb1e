/* NVIDIA GPUs, through the driver API. Its library is opened at run time, so no toolkit is needed to build this. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>

#include "mr/hmem.h"

#define ATTRIBUTE_CONTEXT 1
#define ATTRIBUTE_MEMORY_TYPE 2
#define ATTRIBUTE_SYNC_MEMOPS 6
#define ATTRIBUTE_DEVICE 9
#define CONTEXT_SYNC_MEMOPS 0x80
#define HANDLE_TYPE_DMABUF 1
#define DMABUF_MAPPING_PCIE 1
#define MAX_DEVICES 64

/* X(name, parameters...). Each returns 0 for success. */
// clang-format off
#define CALLS(X) \
	X(cuInit, unsigned int) \
	X(cuDeviceGetCount, int *) \
	X(cuCtxGetCurrent, void **) \
	X(cuCtxGetDevice, int *) \
	X(cuCtxPushCurrent_v2, void *) \
	X(cuCtxPopCurrent_v2, void **) \
	X(cuDevicePrimaryCtxRetain, void **, int) \
	X(cuDevicePrimaryCtxRelease_v2, int) \
	X(cuPointerGetAttribute, void *, int, uint64_t) \
	X(cuPointerGetAttributes, unsigned int, const int *, void **, uint64_t) \
	X(cuPointerSetAttribute, const void *, int, uint64_t) \
	X(cuMemAlloc_v2, uint64_t *, size_t) \
	X(cuMemFree_v2, uint64_t) \
	X(cuStreamSynchronize, void *) \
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

/* Keeps one reference for good, since the last release destroys a primary context along with its flags. */
static void *primary_context(int device)
{
	static atomic_bool is_kept[MAX_DEVICES];
	void *context = NULL;

	if (device < 0 || device >= MAX_DEVICES || driver.cuDevicePrimaryCtxRetain(&context, device))
		return NULL;
	if (atomic_exchange(&is_kept[device], true))
		driver.cuDevicePrimaryCtxRelease_v2(device);
	return context;
}

/* Memory from cuMemCreate() belongs to no context, and may be accessible to its own device alone. */
static void *context_for(uintptr_t address)
{
	static const int attributes[] = { ATTRIBUTE_CONTEXT, ATTRIBUTE_DEVICE };
	int device = 0, current_device = 0;
	void *context = NULL;

	if (driver.cuPointerGetAttributes(ARRAY_SIZE(attributes), attributes, (void *[]){ &context, &device }, address))
		return NULL;
	if (!context && !driver.cuCtxGetDevice(&current_device) && current_device == device)
		driver.cuCtxGetCurrent(&context);
	return context ?: primary_context(device);
}

/* Progress may be made by a thread that has no context, or another device's. If this succeeds, call leave(). */
static bool enter(uintptr_t address)
{
	void *context = context_for(address);

	return context && !driver.cuCtxPushCurrent_v2(context);
}

static void leave(void)
{
	driver.cuCtxPopCurrent_v2(&(void *){ NULL });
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

/* Memory from cuMemCreate() has no SYNC_MEMOPS attribute, so there the contexts that may copy take the flag. */
static bool synchronize_copies(uintptr_t address)
{
	bool has_attribute, has_flag;

	if (!enter(address))
		return false;
	has_attribute = !driver.cuPointerSetAttribute(&(unsigned int){ 1 }, ATTRIBUTE_SYNC_MEMOPS, address);
	has_flag = !has_attribute && synchronize_context();
	leave();
	if (has_flag)
		synchronize_context(); /* the caller's, if it has one */
	return has_attribute || has_flag;
}

/* In a context without SYNC_MEMOPS, a copy to the device may return before its data has landed. */
static bool copy(void *to, const void *from, size_t length, bool to_device)
{
	int error;

	if (!enter((uintptr_t)(to_device ? to : from)))
		return false;
	if (to_device)
		error = driver.cuMemcpyHtoD_v2((uintptr_t)to, from, length) ?: driver.cuStreamSynchronize(NULL);
	else
		error = driver.cuMemcpyDtoH_v2(to, (uintptr_t)from, length);
	leave();
	return !error;
}

/* Where a GPU also has a link to the CPU, a card can use only the PCIe mapping. Other GPUs may refuse that flag. */
static int export_dmabuf(uintptr_t start, size_t length)
{
	int fd = -1;

	if (!driver.cuMemGetHandleForAddressRange || !enter(start))
		return -1;
	if (driver.cuMemGetHandleForAddressRange(&fd, start, length, HANDLE_TYPE_DMABUF, DMABUF_MAPPING_PCIE) &&
	    driver.cuMemGetHandleForAddressRange(&fd, start, length, HANDLE_TYPE_DMABUF, 0))
		fd = -1;
	leave();
	return fd;
}

/* A thread without a context borrows device 0's for the probe. It is not kept: the program may never use that GPU. */
static __thread bool probe_has_borrowed;

static void release(uintptr_t address)
{
	if (address)
		driver.cuMemFree_v2(address);
	if (probe_has_borrowed) {
		leave();
		driver.cuDevicePrimaryCtxRelease_v2(0);
	}
}

static uintptr_t allocate(size_t length)
{
	void *context = NULL;
	uint64_t address = 0;

	probe_has_borrowed =
		!driver.cuCtxGetCurrent(&context) && !context && !driver.cuDevicePrimaryCtxRetain(&context, 0);
	if (probe_has_borrowed)
		driver.cuCtxPushCurrent_v2(context);
	if (!driver.cuMemAlloc_v2(&address, length))
		return address;
	release(0);
	return 0;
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
