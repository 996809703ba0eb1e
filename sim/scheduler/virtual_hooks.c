/* The clocks, sleeps, remote copies and random bytes of the thread that has joined the scheduler. */
#include <errno.h>
#include <string.h>
#include <sys/random.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <unistd.h>

#include "scheduler/thread.h"
#include "util/hook.h"

#define UPTIME_NS (1000 * NS_PER_S)
#define EPOCH_NS (1700000000 * NS_PER_S)
/* Each reading advances the clock, so that a loop which only watches the clock comes to an end. */
#define READING_NS 20

static uint64_t read_clock(bool of_day)
{
	return add_relaxed(&sim_driver.engine.fabric->virtual_ns, READING_NS) + (of_day ? EPOCH_NS : UPTIME_NS);
}

EXPORT int clock_gettime(clockid_t clock, struct timespec *now)
{
	uint64_t now_ns;

	if (!sim_sched_joined)
		return NEXT(clock_gettime)(clock, now);
	now_ns = read_clock(clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE);
	*now = (struct timespec){ (time_t)(now_ns / NS_PER_S), (long)(now_ns % NS_PER_S) };
	return 0;
}

EXPORT int gettimeofday(struct timeval *now, void *zone)
{
	struct timespec precise;

	clock_gettime(CLOCK_REALTIME, &precise);
	*now = (struct timeval){ precise.tv_sec, precise.tv_nsec / (long)NS_PER_US };
	return 0;
}

EXPORT time_t time(time_t *copy)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	if (copy)
		*copy = now.tv_sec;
	return now.tv_sec;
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
