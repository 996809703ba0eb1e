/* The clocks, sleeps, remote copies and random bytes of the thread that has joined the scheduler. */
#include <errno.h>
#include <sched.h>
#include <string.h>
#include <sys/random.h>
#include <sys/uio.h>
#include <unistd.h>

#include "scheduler/thread.h"
#include "util/hook.h"
#include "virtual/virtual.h"

static struct fabric *before_reading(void)
{
	return sim_sched_joined ? sim_driver.engine.fabric : NULL;
}

__attribute__((constructor)) static void use_virtual_clocks(void)
{
	sim_virtual = (struct virtual_ops){ .before_reading = before_reading, .names_by_node = true };
}

EXPORT int nanosleep(const struct timespec *length, struct timespec *left)
{
	uint64_t end_ns;

	if (!sim_sched_joined)
		return NEXT(nanosleep)(length, left);
	end_ns = srdlab_sched_now_ns() + length->tv_sec * NS_PER_S + length->tv_nsec;
	while (srdlab_sched_now_ns() < end_ns)
		srdlab_sched_yield();
	return 0;
}

EXPORT int usleep(useconds_t length_us)
{
	const uint64_t length_ns = length_us * NS_PER_US;

	return nanosleep(&(struct timespec){ (time_t)(length_ns / NS_PER_S), (long)(length_ns % NS_PER_S) }, NULL);
}

/* The model's own waits are for other processes' kernels, and so must not depend on the schedule. */
static bool is_in_model(const void *address)
{
	Dl_info own, found;

	return dladdr(&sim_driver, &own) && dladdr(address, &found) && own.dli_fbase == found.dli_fbase;
}

/* A provider may wait for the card in a loop of its own. If it polls through verbs, the poll's hook has yielded. */
EXPORT int sched_yield(void)
{
	if (!sim_sched_joined || !sim_ring_is_direct(&sim_driver.polling.access) ||
	    is_in_model(__builtin_return_address(0)))
		return NEXT(sched_yield)();
	sim_sched_yield_if_joined();
	return 0;
}

static bool remote_copies_are_forbidden;

void srdlab_sched_forbid_remote_copies(void)
{
	remote_copies_are_forbidden = true;
}

/* Other processes run between a provider's checks and its copy, and again before it acts on the result. */
static ssize_t copy_between_yields(__typeof__(&process_vm_readv) copy, pid_t pid, const struct iovec *local,
				   unsigned long local_count, const struct iovec *remote, unsigned long remote_count,
				   unsigned long flags)
{
	ssize_t result;

	if (remote_copies_are_forbidden) {
		errno = EPERM;
		return -1;
	}
	sim_sched_yield_if_joined();
	result = copy(pid, local, local_count, remote, remote_count, flags);
	sim_sched_yield_if_joined();
	return result;
}

EXPORT ssize_t process_vm_readv(pid_t pid, const struct iovec *local, unsigned long local_count,
				const struct iovec *remote, unsigned long remote_count, unsigned long flags)
{
	return copy_between_yields(NEXT(process_vm_readv), pid, local, local_count, remote, remote_count, flags);
}

EXPORT ssize_t process_vm_writev(pid_t pid, const struct iovec *local, unsigned long local_count,
				 const struct iovec *remote, unsigned long remote_count, unsigned long flags)
{
	return copy_between_yields(NEXT(process_vm_writev), pid, local, local_count, remote, remote_count, flags);
}

EXPORT ssize_t getrandom(void *bytes, size_t length, unsigned int flags)
{
	static uint64_t draws;

	if (!sim_sched_joined)
		return NEXT(getrandom)(bytes, length, flags);
	for (size_t done = 0; done < length; done += sizeof(uint64_t)) {
		const uint64_t word = mix(mix(~sim_driver.engine.fabric->seed, sim_sched_rank), draws++);

		memcpy((char *)bytes + done, &word, MIN(sizeof(word), length - done));
	}
	return (ssize_t)length;
}
