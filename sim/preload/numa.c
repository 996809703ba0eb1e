/*
 * Makes the kernel's NUMA calls agree with the instance's sysfs. libnuma and hwloc make them through syscall().
 *
 * A memory policy goes to the kernel with MPOL_F_RELATIVE_NODES. The kernel then folds the instance's nodes onto the
 * host's, and yet keeps the mask as given: for each thread and range, and across fork() and exec().
 */
#include "preload/numa.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "preload/paths.h"
#include "preload/run.h"
#include "util/hook.h"

#define SYSCALL_ARGUMENTS 6
#define MASK_BITS 1024 /* the most nodes that a kernel has */
#define WORD_BITS (8 * sizeof(long))
#define MEMS_ALLOWED "Mems_allowed:\t"
#define MEMS_ALLOWED_LIST "Mems_allowed_list:\t"

/* The instance */

static __attribute__((format(printf, 1, 2))) bool is_in_sysfs(const char *format, ...)
{
	const int saved_errno = errno;
	char name[64], path[MAX_RUN_PATH + 2 * sizeof(name)];
	va_list arguments;
	bool exists;

	va_start(arguments, format);
	vsnprintf(name, sizeof(name), format, arguments);
	va_end(arguments);
	snprintf(path, sizeof(path), "%s/sys/devices/system/%s", sim_run_get()->root, name);
	exists = !access(path, F_OK);
	errno = saved_errno;
	return exists;
}

int sim_numa_node_count(void)
{
	static _Atomic int known = -1;
	int count = load_relaxed(&known);

	if (count >= 0 || !sim_run_get())
		return MAX(count, 0);
	for (count = 0; is_in_sysfs("node/node%d", count);)
		count++;
	store_relaxed(&known, count);
	return count;
}

static unsigned long all_nodes(void)
{
	return (1UL << sim_numa_node_count()) - 1;
}

static int node_of_cpu(unsigned int cpu)
{
	int node = sim_numa_node_count() - 1;

	while (node > 0 && !is_in_sysfs("cpu/cpu%u/node%d", cpu, node))
		node--;
	return node;
}

/* Memory policies */

/* The instance's nodes in a mask. The kernel looks at one bit fewer than it is told. */
static unsigned long nodes_in(const unsigned long *mask, unsigned long bits)
{
	return !mask || !bits ? 0 : *mask & all_nodes() & (bits > WORD_BITS ? ~0UL : (1UL << (bits - 1)) - 1);
}

/* set_mempolicy() or mbind(), whose arguments from the mode on are alike. */
static long set_policy(long number, long address, long length, int mode, const unsigned long *mask, unsigned long bits,
		       long flags)
{
	const unsigned long nodes = nodes_in(mask, bits);

	if (nodes) {
		mode = (mode & ~MPOL_F_STATIC_NODES) | MPOL_F_RELATIVE_NODES;
		mask = &nodes;
		bits = WORD_BITS + 1;
	} else if (mask && bits > 1 && *mask) {
		errno = EINVAL;
		return -1;
	}
	if (number == SYS_set_mempolicy)
		return NEXT(syscall)(number, mode, mask, bits);
	/* Strictness would compare the pages' real nodes with the instance's. */
	return NEXT(syscall)(number, address, length, mode, mask, bits, flags & ~MPOL_MF_STRICT);
}

/* The first node of the range's policy, or of the thread's for NULL; -1 if it names none. */
static int first_node_of_policy(const void *address)
{
	unsigned long mask[MASK_BITS / WORD_BITS] = { 0 };
	int mode = 0;

	NEXT(syscall)(SYS_get_mempolicy, &mode, mask, MASK_BITS + 1, address, address ? MPOL_F_ADDR : 0);
	return mode & MPOL_F_RELATIVE_NODES ? __builtin_ffsl((long)*mask) - 1 : -1;
}

/* Without a policy, a page is near the thread's first CPU. The current CPU would give a new answer each time. */
static int node_of_page(const void *address)
{
	int node = first_node_of_policy(address);
	cpu_set_t cpus;

	if (node < 0)
		node = first_node_of_policy(NULL);
	if (node < 0 && !sched_getaffinity(0, sizeof(cpus), &cpus))
		for (unsigned int cpu = 0; cpu < CPU_SETSIZE; cpu++)
			if (CPU_ISSET(cpu, &cpus))
				return node_of_cpu(cpu);
	return MAX(node, 0);
}

static long get_policy(int *mode, unsigned long *mask, unsigned long bits, const void *address, long flags)
{
	if (NEXT(syscall)(SYS_get_mempolicy, mode, mask, bits, address, flags))
		return -1;
	if ((flags & MPOL_F_MEMS_ALLOWED) && mask && bits > 1)
		*mask = all_nodes();
	else if (mode)
		*mode = flags & MPOL_F_NODE ? node_of_page(address) : *mode & ~MPOL_F_RELATIVE_NODES;
	return 0;
}

/* move_pages() without target nodes, which only asks. */
static long locate_pages(unsigned long count, const void *const *pages, int *nodes, long flags)
{
	if (NEXT(syscall)(SYS_move_pages, 0, count, pages, NULL, nodes, flags))
		return -1;
	for (unsigned long i = 0; i < count; i++)
		if (nodes[i] >= 0)
			nodes[i] = node_of_page(pages[i]);
	return 0;
}

/* The hooks */

#if !__GLIBC_PREREQ(2, 29)
/* The program may still run with a glibc that has it. */
EXPORT int getcpu(unsigned int *cpu, unsigned int *node);
#endif

EXPORT int getcpu(unsigned int *cpu, unsigned int *node)
{
	const int current = sim_numa_node_count() && node ? sched_getcpu() : -1;

	if (current < 0)
		return (int)NEXT(syscall)(SYS_getcpu, cpu, node, NULL);
	if (cpu)
		*cpu = current;
	*node = node_of_cpu(current);
	return 0;
}

static bool is_numa_call(long number)
{
	return number == SYS_set_mempolicy || number == SYS_mbind || number == SYS_get_mempolicy ||
	       number == SYS_getcpu || number == SYS_move_pages;
}

/* It reads six arguments whatever the caller passed, as libc's does. */
EXPORT __attribute__((no_sanitize_address)) long syscall(long number, ...)
{
	long args[SYSCALL_ARGUMENTS];
	va_list list;

	va_start(list, number);
	for (int i = 0; i < SYSCALL_ARGUMENTS; i++)
		args[i] = va_arg(list, long);
	va_end(list);
	switch (is_numa_call(number) && sim_numa_node_count() ? number : -1) {
	case SYS_set_mempolicy:
		return set_policy(number, 0, 0, (int)args[0], as_pointer(args[1]), args[2], 0);
	case SYS_mbind:
		return set_policy(number, args[0], args[1], (int)args[2], as_pointer(args[3]), args[4], (int)args[5]);
	case SYS_get_mempolicy:
		return get_policy(as_pointer(args[0]), as_pointer(args[1]), args[2], as_pointer(args[3]), (int)args[4]);
	case SYS_getcpu:
		return getcpu(as_pointer(args[0]), as_pointer(args[1]));
	case SYS_move_pages:
		if (!(int)args[0] && !args[3])
			return locate_pages(args[1], as_pointer(args[2]), as_pointer(args[4]), (int)args[5]);
		break;
	default:
		break;
	}
	return NEXT(syscall)(number, args[0], args[1], args[2], args[3], args[4], args[5]);
}

/* Looks libc's syscall() up now. Memory monitors call it from inside malloc(), where dlsym() is not safe. */
__attribute__((constructor)) static void find_syscall(void)
{
	syscall(SYS_getpid);
}

/* libnuma takes the size of the kernel's node masks from the number of digits, so that stays. */
static void copy_status_line(char *line, int fd)
{
	if (!strncmp(line, MEMS_ALLOWED_LIST, strlen(MEMS_ALLOWED_LIST))) {
		dprintf(fd, MEMS_ALLOWED_LIST "0-%d\n", sim_numa_node_count() - 1);
		return;
	}
	if (!strncmp(line, MEMS_ALLOWED, strlen(MEMS_ALLOWED))) {
		unsigned long nodes = all_nodes();

		for (char *digit = strchrnul(line, '\n') - 1; *digit != '\t'; digit--, nodes >>= 4)
			if (*digit != ',')
				*digit = "0123456789abcdef"[nodes & 0xf];
	}
	dprintf(fd, "%s", line);
}

void sim_numa_fill_status(const char *path, int fd)
{
	FILE *status = !strcmp(path, "/proc/self/status") && sim_numa_node_count() ? NEXT(fopen)(path, "re") : NULL;
	const int copy = status ? memfd_create("status", MFD_CLOEXEC) : -1;
	char *line = NULL;
	size_t size = 0;

	if (copy >= 0) {
		while (getline(&line, &size, status) > 0)
			copy_status_line(line, copy);
		free(line);
		sim_path_replace_file(fd, copy);
	}
	if (status)
		fclose(status);
}
