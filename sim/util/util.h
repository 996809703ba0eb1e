/* Atomics, arithmetic and units for every layer. */
#ifndef SIM_UTIL_UTIL_H
#define SIM_UTIL_UTIL_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/param.h>

/* The kernel's, which older releases of glibc do not name. */
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

#define CACHE_LINE 64
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define EXPORT __attribute__((visibility("default")))
/* For the few steps of a healthy send. With LTO, this inlines a function in other files too. */
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

#define NEVER UINT64_MAX
#define NS_PER_US 1000ULL
#define NS_PER_MS 1000000ULL
#define NS_PER_S 1000000000ULL

#define load_relaxed(object) atomic_load_explicit(object, memory_order_relaxed)
#define load_acquire(object) atomic_load_explicit(object, memory_order_acquire)
#define store_relaxed(object, value) atomic_store_explicit(object, value, memory_order_relaxed)
#define store_release(object, value) atomic_store_explicit(object, value, memory_order_release)
#define add_relaxed(object, amount) atomic_fetch_add_explicit(object, amount, memory_order_relaxed)

static inline uint64_t align_up(uint64_t value, uint64_t alignment)
{
	return (value + alignment - 1) & ~(alignment - 1);
}

static inline uint32_t ceil_log2(uint64_t value)
{
	return value <= 1 ? 0 : 64 - __builtin_clzll(value - 1);
}

static inline void raise_to(_Atomic uint32_t *mark, uint32_t value)
{
	uint32_t seen = atomic_load(mark);

	while (seen < value && !atomic_compare_exchange_weak(mark, &seen, value))
		;
}

static inline void *as_pointer(uint64_t address)
{
	return (void *)(uintptr_t)address;
}

/* The SplitMix64 finaliser over two words. Seeds in users' reproducers depend on it staying as it is. */
static inline uint64_t mix(uint64_t state, uint64_t input)
{
	uint64_t bits = state + (input + 1) * 0x9e3779b97f4a7c15;

	bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
	bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
	return bits ^ (bits >> 31);
}

/* For plain x86-64, __builtin_prefetch() asks only for a shared copy of the line. */
static inline void prefetch_to_write(const void *address)
{
#ifdef __x86_64__
	__asm__ volatile("prefetchw %0" : : "m"(*(const char *)address));
#else
	__builtin_prefetch(address, 1);
#endif
}

#endif
