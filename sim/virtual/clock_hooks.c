#include <sys/time.h>

#include "util/hook.h"
#include "virtual/virtual.h"

struct virtual_ops sim_virtual;

EXPORT int clock_gettime(clockid_t clock, struct timespec *now)
{
	struct fabric *fabric = sim_virtual.before_reading ? sim_virtual.before_reading() : NULL;

	if (!fabric)
		return NEXT(clock_gettime)(clock, now);
	*now = sim_timespec_of(sim_virtual_clock_read(fabric, clock));
	return 0;
}

/* Under another name in C, since glibc changed the second parameter's type in 2.31. */
EXPORT int hooked_gettimeofday(struct timeval *now, void *zone) __asm__("gettimeofday");

int hooked_gettimeofday(struct timeval *now, void *zone)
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
