/* The system calls that can replace a process's pages, and the hooks by which the model sees them. */
#ifndef SIM_PRELOAD_MEMORY_CALLS_H
#define SIM_PRELOAD_MEMORY_CALLS_H

#include <stdbool.h>
#include <stdint.h>

struct system_call {
	long number;
	uint64_t arguments[6];
	bool by_libc; /* and not by the program directly */
};

/* memory_calls.c: makes the call, and tells the card of pages that it replaced. Returns the result or a negative errno.
 */
long sim_memory_call(const struct system_call *call);

/* Warns the run that a replacement of registered pages may go unseen in this process. */
void sim_note_unwatched(const char *reason);

/* memory_hooks.c */
/* Whether the system has refused to let a hook be written. */
bool sim_memory_hooks_have_failed(void);
/* The same result, past every hook. */
long sim_raw_call(const struct system_call *call);
/* Puts back the hooks that another library has taken out with its own. Cheap if nothing has changed. */
void sim_memory_hooks_refresh(void);

static inline bool sim_call_failed(long result)
{
	return (unsigned long)result > -4096UL;
}

#endif
