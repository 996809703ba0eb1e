/* Accelerator memory, against a mock of CUDA's driver that refuses what the real one refuses. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <errno.h>
#include <sys/eventfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "mr/hmem.h"
#include "test/fixture.h"

/* Never dereferenced. The second is as from cuMemCreate(), which has no SYNC_MEMOPS attribute. */
#define PLAIN_MEMORY 0x10000000UL
#define VMM_MEMORY 0x20000000UL
#define SIZE (4 << 20)

enum { INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_CONTEXT = 201, NOT_SUPPORTED = 801 };
enum { CONTEXT_BLOCKING_SYNC = 0x4, CONTEXT_SYNC_MEMOPS = 0x80, MAPPING_PCIE = 1 };

static struct {
	int init_result, device_count;
	void *context;
	unsigned int context_flags;
	bool pointer_syncs, refuses_context_flags, refuses_pcie;
	uint64_t exported_start, exported_size, exported_flags, dmabuf_offset;
	int dmabuf_errno;
	size_t dmabuf_count;
} cuda;

static struct srd_fixture fixture;

static int init(unsigned int flags)
{
	return cuda.init_result;
}

static int count_devices(int *count)
{
	*count = cuda.device_count;
	return 0;
}

static int get_context(void **context)
{
	*context = cuda.context;
	return 0;
}

static int get_device(int *device)
{
	*device = 0;
	return cuda.context ? 0 : INVALID_CONTEXT;
}

static int push_context(void *context)
{
	assert_null(cuda.context);
	cuda.context = context;
	return 0;
}

static int pop_context(void **context)
{
	*context = cuda.context;
	cuda.context = NULL;
	return 0;
}

static int retain_context(void **context, int device)
{
	*context = &cuda;
	return 0;
}

static int get_context_flags(unsigned int *flags)
{
	*flags = cuda.context_flags;
	return cuda.context ? 0 : INVALID_CONTEXT;
}

static int set_context_flags(unsigned int flags)
{
	if (!cuda.context || cuda.refuses_context_flags)
		return INVALID_CONTEXT;
	cuda.context_flags = flags;
	return 0;
}

static int set_attribute(const unsigned int *value, int attribute, uint64_t address)
{
	if (address >= VMM_MEMORY)
		return NOT_SUPPORTED;
	cuda.pointer_syncs = *value;
	return 0;
}

static int export_range(int *fd, uint64_t start, size_t size, int type, uint64_t flags)
{
	if (!cuda.context || (start | size) % sysconf(_SC_PAGESIZE) || (flags && cuda.refuses_pcie))
		return INVALID_VALUE;
	cuda.exported_start = start;
	cuda.exported_size = size;
	cuda.exported_flags = flags;
	*fd = eventfd(0, EFD_CLOEXEC);
	return 0;
}

static int succeed(void)
{
	return 0;
}

/* The linker's --wrap sends the provider's calls here. */
void *__wrap_dlopen(const char *name, int flags);
void *__wrap_dlsym(void *library, const char *name);

void *__wrap_dlopen(const char *name, int flags)
{
	return &cuda;
}

void *__wrap_dlsym(void *library, const char *name)
{
	static const struct {
		const char *name;
		void *function;
	} calls[] = {
		{ "cuInit", init },
		{ "cuDeviceGetCount", count_devices },
		{ "cuCtxGetCurrent", get_context },
		{ "cuCtxGetDevice", get_device },
		{ "cuCtxPushCurrent_v2", push_context },
		{ "cuCtxPopCurrent_v2", pop_context },
		{ "cuDevicePrimaryCtxRetain", retain_context },
		{ "cuCtxGetFlags", get_context_flags },
		{ "cuCtxSetFlags", set_context_flags },
		{ "cuPointerSetAttribute", set_attribute },
		{ "cuMemGetHandleForAddressRange", export_range },
	};

	for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
		if (!strcmp(calls[i].name, name))
			return calls[i].function;
	return succeed;
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
	errno = offset + length > cuda.exported_size ? EINVAL : cuda.dmabuf_errno;
	if (errno)
		return NULL;
	cuda.dmabuf_offset = offset;
	cuda.dmabuf_count++;
	return ibv_reg_mr(pd, as_pointer(iova), length, access);
}

static int open_fixture(void **state)
{
	cuda = (__typeof__(cuda)){ .device_count = 1, .context_flags = CONTEXT_BLOCKING_SYNC };
	srd_fixture_reset();
	srd_fixture_open(&fixture, 0);
	return 0;
}

static int close_fixture(void **state)
{
	srd_fixture_close(&fixture);
	return cuda.context ? -1 : 0;
}

static int register_memory(uintptr_t start, uint64_t flags, struct fid_mr **mr)
{
	const struct fi_mr_attr attr = { .mr_iov = &(struct iovec){ as_pointer(start), SIZE },
					 .iov_count = 1,
					 .access = FI_RECV,
					 .iface = FI_HMEM_CUDA };

	return fi_mr_regattr(fixture.domain, &attr, flags, mr);
}

/* Returns whether the card had the memory. */
static bool register_and_close(uintptr_t start, uint64_t flags)
{
	struct fid_mr *mr;
	uint64_t key;

	assert_int_equal(register_memory(start, flags, &mr), 0);
	key = fi_mr_key(mr);
	assert_int_equal(fi_close(&mr->fid), 0);
	return key <= UINT32_MAX;
}

/* A process looks for devices only once. */
static bool is_present_in_a_child(int init_result, int device_count)
{
	int status;

	if (!fork()) {
		cuda.init_result = init_result;
		cuda.device_count = device_count;
		_exit(srd_hmem_is_present());
	}
	wait(&status);
	return status;
}

static void a_library_without_a_device_is_no_accelerator(void **state)
{
	assert_false(is_present_in_a_child(NO_DEVICE, 1));
	assert_false(is_present_in_a_child(0, 0));
	assert_true(is_present_in_a_child(0, 1));
}

static void the_dmabuf_is_of_the_callers_pages(void **state)
{
	const size_t page_size = sysconf(_SC_PAGESIZE);

	assert_true(register_and_close(VMM_MEMORY + page_size + 8, 0));
	assert_int_equal(cuda.dmabuf_count, 1);
	assert_int_equal(cuda.exported_start, VMM_MEMORY + page_size);
	assert_int_equal(cuda.exported_size, SIZE + page_size);
	assert_int_equal(cuda.dmabuf_offset, 8);
}

static void the_pcie_mapping_comes_first_and_the_pointer_last(void **state)
{
	assert_true(register_and_close(PLAIN_MEMORY, 0));
	assert_int_equal(cuda.exported_flags, MAPPING_PCIE);
	cuda.refuses_pcie = true;
	assert_true(register_and_close(PLAIN_MEMORY, 0));
	assert_int_equal(cuda.exported_flags, 0);
	cuda.dmabuf_errno = ENOMEM;
	assert_true(register_and_close(PLAIN_MEMORY, 0));
	assert_int_equal(cuda.dmabuf_count, 2);
}

static void the_context_synchronizes_where_the_pointer_cannot(void **state)
{
	struct fid_mr *mr;

	register_and_close(PLAIN_MEMORY, 0);
	assert_true(cuda.pointer_syncs);
	assert_int_equal(cuda.context_flags, CONTEXT_BLOCKING_SYNC);
	cuda.refuses_context_flags = true;
	assert_int_equal(register_memory(VMM_MEMORY, 0, &mr), -FI_EINVAL);
	cuda.refuses_context_flags = false;
	register_and_close(VMM_MEMORY, 0);
	assert_int_equal(cuda.context_flags, CONTEXT_BLOCKING_SYNC | CONTEXT_SYNC_MEMOPS);
}

static void permit_cuda_calls(bool permits)
{
	assert_int_equal(
		fi_setopt(&fixture.ep->fid, FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED, &permits, sizeof(permits)), 0);
}

static void nothing_is_set_until_an_endpoint_permits_it(void **state)
{
	struct fid_mr *mr;

	permit_cuda_calls(false);
	assert_int_equal(register_memory(PLAIN_MEMORY, 0, &mr), 0);
	assert_false(cuda.pointer_syncs);
	permit_cuda_calls(true);
	assert_true(cuda.pointer_syncs);
	assert_int_equal(fi_close(&mr->fid), 0);

	srd_fixture_close_ep(&fixture);
	register_and_close(VMM_MEMORY, 0);
	assert_int_equal(cuda.context_flags, CONTEXT_BLOCKING_SYNC);
}

static void the_hint_of_relaxed_ordering_is_taken(void **state)
{
	assert_true(register_and_close(PLAIN_MEMORY, 1ULL << 61));
}

#define WITH_FIXTURE(test) cmocka_unit_test_setup_teardown(test, open_fixture, close_fixture)

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_library_without_a_device_is_no_accelerator),
		WITH_FIXTURE(the_dmabuf_is_of_the_callers_pages),
		WITH_FIXTURE(the_pcie_mapping_comes_first_and_the_pointer_last),
		WITH_FIXTURE(the_context_synchronizes_where_the_pointer_cannot),
		WITH_FIXTURE(nothing_is_set_until_an_endpoint_permits_it),
		WITH_FIXTURE(the_hint_of_relaxed_ordering_is_taken),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
