#ifndef PROV_UTIL_BASICS_H
#define PROV_UTIL_BASICS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#ifndef container_of
#define container_of(pointer, type, field) ((type *)((char *)(pointer)-offsetof(type, field)))
#endif

/*
 * A HOT function has all that it calls inlined, across files, except for NOINLINE and COLD functions. The path of a
 * small message thus costs no calls, however finely it is divided for the reader.
 */
#define HOT __attribute__((flatten))
#define NOINLINE __attribute__((noinline))
#define COLD __attribute__((noinline, cold))

#define NS_PER_US 1000ULL
#define NS_PER_MS 1000000ULL
#define NS_PER_S 1000000000ULL
#define NEVER UINT64_MAX

static inline uint64_t clock_ns(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * NS_PER_S + now.tv_nsec;
}

static inline uint64_t now_ns(void)
{
	return clock_ns(CLOCK_MONOTONIC);
}

static inline struct timespec as_timespec(uint64_t ns)
{
	return (struct timespec){ (time_t)(ns / NS_PER_S), (long)(ns % NS_PER_S) };
}

static inline size_t align_down(size_t value, size_t alignment)
{
	return value & ~(alignment - 1);
}

/* memcpy(), without the call for 8 to 32 bytes, where that would cost more than the copy. */
static inline void srd_copy(void *to, const void *from, size_t size)
{
	if (size - 8 <= 8) {
		memcpy(to, from, 8);
		memcpy((char *)to + size - 8, (const char *)from + size - 8, 8);
	} else if (size - 16 <= 16) {
		memcpy(to, from, 16);
		memcpy((char *)to + size - 16, (const char *)from + size - 16, 16);
	} else if (size) {
		memcpy(to, from, size);
	}
}

static inline void *as_pointer(uint64_t address)
{
	return (void *)(uintptr_t)address;
}

#endif
