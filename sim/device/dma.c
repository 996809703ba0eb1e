#include "device/dma.h"

#include <errno.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "util/util.h"

/* Up to this size, faulting the pages in is quicker than reading the list of mappings. */
#define POPULATE_LIMIT (256 << 10)

int sim_dma_copy_remote(uint32_t tid, uint64_t remote, void *local, size_t length, bool write)
{
	const struct iovec local_iov = { local, length }, remote_iov = { as_pointer(remote), length };
	/* The kernel reads whole words, and clang leaves the upper half of an int that it passes on the stack. */
	const unsigned long iov_count = 1, flags = 0;
	/* A raw call, so that sanitizers do not take DMA for the program's own access. */
	const long copied = syscall(write ? SYS_process_vm_writev : SYS_process_vm_readv, tid, &local_iov, iov_count,
				    &remote_iov, iov_count, flags);

	if (copied >= 0)
		return (size_t)copied == length ? 0 : EFAULT;
	return errno == EFAULT || errno == ESRCH ? errno : EPERM;
}

bool sim_dma_copy_by_syscall(void *to, const void *from, size_t length)
{
	const int saved_errno = errno;
	const int error = sim_dma_copy_remote(syscall(SYS_gettid), (uintptr_t)from, to, length, false);

	errno = saved_errno;
	return error == EPERM ? sim_dma_copy_guarded(to, from, length) : !error;
}

static __thread sigjmp_buf *recovery __attribute__((tls_model("initial-exec")));
static struct sigaction earlier_action;

static void on_fault(int number, siginfo_t *info, void *context)
{
	const bool sent = info->si_code <= 0;

	if (recovery && !sent)
		siglongjmp(*recovery, 1);
	/* On return the instruction faults again, and meets the program's own handler. */
	sigaction(number, &earlier_action, NULL);
	if (sent)
		raise(number);
}

void sim_dma_install_guard(void)
{
	static bool installed;
	const struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK };

	if (!installed)
		sigaction(SIGSEGV, &action, &earlier_action);
	installed = true;
}

bool sim_dma_copy_guarded(void *to, const void *from, size_t length)
{
	sigjmp_buf landing;
	sigset_t segv;

	/* Saving the signal mask would cost a system call. */
	if (!sigsetjmp(landing, 0)) {
		recovery = &landing;
		atomic_signal_fence(memory_order_seq_cst);
		memcpy(to, from, length);
		atomic_signal_fence(memory_order_seq_cst);
		recovery = NULL;
		return true;
	}
	recovery = NULL;
	sigemptyset(&segv);
	sigaddset(&segv, SIGSEGV);
	sigprocmask(SIG_UNBLOCK, &segv, NULL);
	return false;
}

static bool mappings_cover(uint64_t start, uint64_t end, bool writable)
{
	FILE *maps = fopen("/proc/thread-self/maps", "re");
	char *line = NULL, *rest;
	size_t size = 0;

	/* The process is out of descriptors, which is no reason to fail a registration. */
	if (!maps)
		return true;
	while (start < end && getline(&line, &size, maps) > 0) {
		const uint64_t low = strtoull(line, &rest, 16), high = strtoull(rest + 1, &rest, 16);

		if (high <= start)
			continue;
		if (low > start || rest[1] != 'r' || (writable && rest[2] != 'w'))
			break;
		start = high;
	}
	free(line);
	fclose(maps);
	return start >= end;
}

bool sim_dma_is_pinnable(uint64_t address, uint64_t length, bool writable)
{
	const uint64_t lead = address % sysconf(_SC_PAGESIZE);

	if (length <= POPULATE_LIMIT &&
	    !madvise(as_pointer(address - lead), lead + length, writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ))
		return true;
	return mappings_cover(address, address + length, writable);
}
