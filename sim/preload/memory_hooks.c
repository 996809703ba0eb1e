/*
 * libc's allocator calls munmap() and the like directly, so a preloaded symbol would not see it. Worse, libfabric's
 * memhooks monitor could take that symbol for libc's, and then miss free() itself. The hooks are therefore jumps,
 * written over the start of libc's own functions.
 *
 * memhooks, UCX and Open MPI write their jumps in the same places. Theirs win, whichever came first: they end in
 * syscall(), which has a hook too.
 */
#include <dlfcn.h>
#include <errno.h>
#include <gnu/lib-names.h>
#include <link.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "device/dma.h"
#include "preload/memory_calls.h"
#include "util/util.h"

#ifdef __x86_64__

#define BY_LIBC ((uintptr_t)__builtin_return_address(0) - libc_start < libc_size)
#define MEMORY_CALL(name, ...) sim_memory_call(&(struct system_call){ SYS_##name, { __VA_ARGS__ }, BY_LIBC })

/* sbrk() reads this, and brk() must keep it right. */
EXPORT extern void *__curbrk;
static uintptr_t libc_start, libc_size;
static _Atomic bool functions_known, has_failed;

long sim_raw_call(const struct system_call *call)
{
	const uint64_t *arguments = call->arguments;
	register uint64_t r10 __asm__("r10") = arguments[3];
	register uint64_t r8 __asm__("r8") = arguments[4];
	register uint64_t r9 __asm__("r9") = arguments[5];
	long result;

	__asm__ volatile("syscall"
			 : "=a"(result)
			 : "a"(call->number), "D"(arguments[0]), "S"(arguments[1]), "d"(arguments[2]), "r"(r10),
			   "r"(r8), "r"(r9)
			 : "rcx", "r11", "memory");
	return result;
}

static long with_errno(long result)
{
	if (!sim_call_failed(result))
		return result;
	errno = (int)-result;
	return -1;
}

/* The hooks take every argument as the register that it comes in. */

static long hooked_mmap(long address, long length, long protection, long flags, long fd, long offset)
{
	return with_errno(MEMORY_CALL(mmap, address, length, (int)protection, (int)flags, (int)fd, offset));
}

static long hooked_munmap(long address, long length)
{
	return with_errno(MEMORY_CALL(munmap, address, length));
}

static long hooked_mremap(long address, long length, long new_length, long flags, long new_address)
{
	const bool has_address = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP);

	return with_errno(MEMORY_CALL(mremap, address, length, new_length, (int)flags, has_address ? new_address : 0));
}

static long hooked_madvise(long address, long length, long advice)
{
	return with_errno(MEMORY_CALL(madvise, address, length, (int)advice));
}

static long hooked_mprotect(long address, long length, long protection)
{
	return with_errno(MEMORY_CALL(mprotect, address, length, (int)protection));
}

static long hooked_shmat(long id, long address, long flags)
{
	return with_errno(MEMORY_CALL(shmat, (int)id, address, (int)flags));
}

static long hooked_shmdt(long address)
{
	return with_errno(MEMORY_CALL(shmdt, address));
}

static long hooked_brk(long address)
{
	__curbrk = as_pointer(MEMORY_CALL(brk, address));
	return with_errno((uintptr_t)__curbrk < (uintptr_t)address ? -ENOMEM : 0);
}

static long hooked_ucx_brk(long address)
{
	return MEMORY_CALL(brk, address);
}

/* Variadic, since the compiler may write to a named parameter's place on the stack, which few callers have made. */
__attribute__((no_sanitize_address)) static long hooked_syscall(long number, ...)
{
	struct system_call call = { .number = number };
	va_list arguments;

	va_start(arguments, number);
	for (size_t i = 0; i < ARRAY_SIZE(call.arguments); i++)
		call.arguments[i] = va_arg(arguments, uint64_t);
	va_end(arguments);
	switch (number) {
	case SYS_mmap:
	case SYS_munmap:
	case SYS_mremap:
	case SYS_madvise:
	case SYS_mprotect:
	case SYS_shmat:
	case SYS_shmdt:
	case SYS_brk:
		return with_errno(sim_memory_call(&call));
	default:
		return with_errno(sim_raw_call(&call));
	}
}

static struct hook {
	const char *name;
	void *replacement;
	uint8_t *function;
	_Atomic uint64_t code_seen; /* the function's first bytes, as install_all() last left them */
} hooks[] = {
	{ "mmap", .replacement = hooked_mmap },		{ "munmap", .replacement = hooked_munmap },
	{ "mremap", .replacement = hooked_mremap },	{ "madvise", .replacement = hooked_madvise },
	{ "shmat", .replacement = hooked_shmat },	{ "shmdt", .replacement = hooked_shmdt },
	{ "mprotect", .replacement = hooked_mprotect }, { "brk", .replacement = hooked_brk },
	{ "syscall", .replacement = hooked_syscall },
};

static uint64_t code_at(const uint8_t *function)
{
	uint64_t code;

	memcpy(&code, function, sizeof(code));
	return code;
}

/* Whether the code starts with a hook, ours or another library's, or with a debugger's breakpoint. */
static bool is_taken(const uint8_t *code)
{
	const bool loads_address = (code[0] == 0x48 && code[1] == 0xb8) || (code[0] == 0x49 && code[1] == 0xbb);

	return loads_address || code[0] == 0xe9 || (code[0] == 0xff && code[1] == 0x25) || code[0] == 0xcc;
}

static void write_jump(uint8_t *code, const void *target)
{
	struct __attribute__((packed)) {
		uint8_t jmp;
		int32_t distance;
	} near = { 0xe9, 0 };
	const struct __attribute__((packed)) {
		uint8_t mov_to_rax[2];
		const void *target;
		uint8_t jmp_to_rax[2];
	} far = { { 0x48, 0xb8 }, target, { 0xff, 0xe0 } };
	const intptr_t distance = (intptr_t)target - (intptr_t)(code + sizeof(near));
	uint8_t *page = code - (uintptr_t)code % sysconf(_SC_PAGESIZE);
	const size_t length = code + sizeof(far) - page;
	uint64_t word = code_at(code);

	near.distance = (int32_t)distance;
	/* A policy that forbids writable code may still allow what a debugger does. */
	if (mprotect(page, length, PROT_READ | PROT_WRITE | PROT_EXEC)) {
		if (!(near.distance == distance ? sim_dma_force_write((uintptr_t)code, &near, sizeof(near)) :
						  sim_dma_force_write((uintptr_t)code, &far, sizeof(far))))
			store_relaxed(&has_failed, true);
		return;
	}
	if (near.distance == distance) {
		/* One store, since another thread may be about to run this code. */
		memcpy(&word, &near, sizeof(near));
		__asm__ volatile("movq %1, (%0)" : : "r"(code), "r"(word) : "memory");
	} else {
		memcpy(code, &far, sizeof(far));
	}
	mprotect(page, length, PROT_READ | PROT_EXEC);
}

/* False if the function has a hook already. */
static bool install(uint8_t *function, const void *replacement)
{
	static const uint8_t endbr64[] = { 0xf3, 0x0f, 0x1e, 0xfa };
	uint8_t *code = function + (memcmp(function, endbr64, sizeof(endbr64)) ? 0 : sizeof(endbr64));

	if (is_taken(code))
		return false;
	write_jump(code, replacement);
	return true;
}

/* UCX's hook on brk() ends in a function of its own, and not in syscall(). */
static void install_in_ucx(void)
{
	void *ucx = dlopen("libucm.so.0", RTLD_LAZY | RTLD_NOLOAD);
	void *function = ucx ? dlsym(ucx, "ucm_brk_syscall") : NULL;

	if (function)
		install(function, hooked_ucx_brk);
	if (ucx)
		dlclose(ucx);
	/* The program must not take a failure here for its own. */
	dlerror();
}

static void install_all(void)
{
	static _Atomic bool busy;
	bool has_company = false;

	if (atomic_exchange(&busy, true))
		return;
	for (struct hook *hook = hooks; hook < hooks + ARRAY_SIZE(hooks); hook++) {
		has_company |= !install(hook->function, hook->replacement);
		store_relaxed(&hook->code_seen, code_at(hook->function));
	}
	if (has_company)
		install_in_ucx();
	store_release(&busy, false);
}

void sim_memory_hooks_refresh(void)
{
	bool changed = false;

	if (!load_acquire(&functions_known))
		return;
	for (const struct hook *hook = hooks; hook < hooks + ARRAY_SIZE(hooks); hook++)
		changed |= code_at(hook->function) != load_relaxed(&hook->code_seen);
	if (changed)
		install_all();
}

bool sim_memory_hooks_have_failed(void)
{
	return load_relaxed(&has_failed);
}

/* Before main(), when there is seldom another thread that could be in the middle of these functions. */
__attribute__((constructor)) static void find_functions(void)
{
	void *libc = dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD);
	const struct link_map *map;

	if (!libc || dlinfo(libc, RTLD_DI_LINKMAP, &map))
		return;
	/* A library's code lies below its dynamic section. */
	libc_start = map->l_addr;
	libc_size = (uintptr_t)map->l_ld - map->l_addr;
	for (struct hook *hook = hooks; hook < hooks + ARRAY_SIZE(hooks); hook++)
		hook->function = dlsym(libc, hook->name);
	install_all();
	store_release(&functions_known, true);
}

#else

long sim_raw_call(const struct system_call *call)
{
	const uint64_t *arguments = call->arguments;
	const long result = syscall(call->number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4],
				    arguments[5]);

	return result == -1 ? -errno : result;
}

void sim_memory_hooks_refresh(void)
{
}

bool sim_memory_hooks_have_failed(void)
{
	return false;
}

#endif
