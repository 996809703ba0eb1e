/* Raw calls, which neither a memory monitor's hooks nor a thread's cancellation can catch in the engine. */
#include "device/ring_trap.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Values that older headers lack. */
#define USER_MODE_ONLY 1
#define FEATURE_MINOR_SHMEM (1 << 10)
#define FEATURE_EXACT_ADDRESS (1 << 11)
#define REGISTER_MODE_MINOR (1 << 2)

static struct uffdio_range range_of(const struct ring_trap *trap)
{
	return (struct uffdio_range){ (uintptr_t)trap->ring, trap->size };
}

bool sim_ring_trap_set(struct ring_trap *trap, const void *ring, size_t size)
{
	struct uffdio_api api = { .api = UFFD_API, .features = FEATURE_MINOR_SHMEM | FEATURE_EXACT_ADDRESS };
	const int fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | USER_MODE_ONLY);

	if (fd < 0)
		return false;
	*trap = (struct ring_trap){ true, fd, ring, size };
	if (syscall(SYS_ioctl, fd, UFFDIO_API, &api) ||
	    syscall(SYS_ioctl, fd, UFFDIO_REGISTER,
		    &(struct uffdio_register){ .range = range_of(trap), .mode = REGISTER_MODE_MINOR }))
		sim_ring_trap_lift(trap);
	return trap->is_set;
}

bool sim_ring_trap_has_caught(const struct ring_trap *trap, size_t *offset)
{
	struct uffd_msg message;

	if (syscall(SYS_read, trap->fd, &message, sizeof(message)) != sizeof(message))
		return false;
	*offset = message.arg.pagefault.address - (uintptr_t)trap->ring;
	return true;
}

/* Closing alone would not do, since a forked child may have the descriptor too. */
void sim_ring_trap_lift(struct ring_trap *trap)
{
	struct uffdio_range range = range_of(trap);

	syscall(SYS_ioctl, trap->fd, UFFDIO_UNREGISTER, &range);
	syscall(SYS_ioctl, trap->fd, UFFDIO_WAKE, &range);
	syscall(SYS_close, trap->fd);
	trap->is_set = false;
}
