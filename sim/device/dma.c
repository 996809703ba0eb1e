#include "device/dma.h"

#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define STREAM_PARTS 4
#define STREAM_STEP ((size_t)STREAM_PARTS * CACHE_LINE)

int sim_dma_copy_remote(uint32_t tid, const struct shared_iovec *remote, void *local, size_t length, bool write)
{
	const struct iovec local_iov = { local, length };
	/* The kernel reads whole words, and clang leaves the upper half of an int that it passes on the stack. */
	const unsigned long iov_count = 1, flags = 0;
	/* A raw call, so that sanitizers do not take DMA for the program's own access. */
	const long copied = syscall(write ? SYS_process_vm_writev : SYS_process_vm_readv, tid, &local_iov, iov_count,
				    remote, iov_count, flags);

	if (copied >= 0)
		return (size_t)copied == length ? 0 : EFAULT;
	return errno == EFAULT || errno == ESRCH ? errno : EPERM;
}

bool sim_dma_copy_by_syscall(void *to, const void *from, size_t length)
{
	const int saved_errno = errno;
	const struct shared_iovec source = { (uintptr_t)from, length };
	const int error = sim_dma_copy_remote(syscall(SYS_gettid), &source, to, length, false);

	errno = saved_errno;
	return error == EPERM ? sim_dma_copy_guarded(to, from, length) : !error;
}

static __thread sigjmp_buf *recovery __attribute__((tls_model("initial-exec")));

void sim_dma_recover(const siginfo_t *info, const ucontext_t *context)
{
	const bool sent = info->si_code <= 0;

	if (!recovery || sent)
		return;
	pthread_sigmask(SIG_SETMASK, &context->uc_sigmask, NULL);
	siglongjmp(*recovery, 1);
}

/* Runs the statement, and returns whether it got to its end. Saving the signal mask would cost a system call. */
#define RETURN_GUARDED(statement) \
	do { \
		sigjmp_buf landing; \
\
		if (sigsetjmp(landing, 0)) { \
			recovery = NULL; \
			return false; \
		} \
		recovery = &landing; \
		atomic_signal_fence(memory_order_seq_cst); \
		statement; \
		atomic_signal_fence(memory_order_seq_cst); \
		recovery = NULL; \
		return true; \
	} while (0)

bool sim_dma_copy_guarded(void *to, const void *from, size_t length)
{
	RETURN_GUARDED(memcpy(to, from, length));
}

/* A receive buffer is in no cache, and memory serves one core faster at several places than in sequence. */
static __attribute__((noinline)) void copy_and_prefetch(char *to, const char *from, size_t length, uint64_t next)
{
	const size_t whole = length - length % STREAM_STEP, part = whole / STREAM_PARTS;

	for (size_t done = 0; done < whole; done += STREAM_STEP, next += CACHE_LINE) {
#pragma GCC unroll 4
		for (size_t i = 0; i < STREAM_PARTS; i++)
			__builtin_prefetch(as_pointer(next + i * part), 0, 2);
		memcpy(to + done, from + done, STREAM_STEP);
	}
	memcpy(to + whole, from + whole, length - whole);
}

bool sim_dma_stream(void *to, const void *from, size_t length, uint64_t next)
{
	RETURN_GUARDED(copy_and_prefetch(to, from, length, next));
}

/* Raw calls from here on, which are no cancellation points. */
static bool copy_by_file(long call, uint64_t address, const void *buffer, size_t length)
{
	const long fd = syscall(SYS_openat, AT_FDCWD, "/proc/thread-self/mem", O_RDWR | O_CLOEXEC);
	const bool copied = fd >= 0 && syscall(call, fd, buffer, length, address) == (long)length;

	if (fd >= 0)
		syscall(SYS_close, fd);
	return copied;
}

/* The kernel forces no write to a shared mapping, but it maps the same page again, and that may be made writable. */
static bool write_shared_page(uint64_t address, const void *from, size_t length, size_t page_size)
{
	const uint64_t offset = address % page_size;
	const long alias = syscall(SYS_mremap, address - offset, 0L, page_size, (long)MREMAP_MAYMOVE);
	bool written;

	if (alias == -1)
		return false;
	written = !syscall(SYS_mprotect, alias, page_size, (long)(PROT_READ | PROT_WRITE)) &&
		  sim_dma_copy_by_syscall(as_pointer(alias + offset), from, length);
	syscall(SYS_munmap, alias, page_size);
	return written;
}

static bool write_each_page(uint64_t address, const char *from, size_t length)
{
	const size_t page_size = sysconf(_SC_PAGESIZE);

	for (size_t size; length; address += size, from += size, length -= size) {
		size = MIN(length, page_size - address % page_size);
		if (!copy_by_file(SYS_pwrite64, address, from, size) &&
		    !write_shared_page(address, from, size, page_size))
			return false;
	}
	return true;
}

bool sim_dma_force_read(void *to, uint64_t address, size_t length)
{
	const int saved_errno = errno;
	const bool copied = copy_by_file(SYS_pread64, address, to, length);

	errno = saved_errno;
	return copied;
}

bool sim_dma_force_write(uint64_t address, const void *from, size_t length)
{
	const int saved_errno = errno;
	const bool written =
		copy_by_file(SYS_pwrite64, address, from, length) || write_each_page(address, from, length);

	errno = saved_errno;
	return written;
}
