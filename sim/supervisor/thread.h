/* The processes and threads of a deterministic run. At most one thread runs; the others are in a ptrace stop. */
#ifndef SIM_SUPERVISOR_THREAD_H
#define SIM_SUPERVISOR_THREAD_H

#include <sys/queue.h>
#include <sys/types.h>

#include "supervisor/registers.h"
#include "util/util.h"

#define MAX_SCRATCH 32

struct thread_group {
	pid_t pid;
	pid_t command; /* the process that the launcher started, of which this one descends */
	int memory_fd;
	unsigned int thread_count;
	bool is_stopped; /* by a signal */
	struct thread *leader, *card_thread, *vfork_parent;
	uint64_t card_due_ns;
};

/* What must happen before a thread can go on. A signal or the call's deadline ends any wait but the last two. */
enum wait_kind {
	WAIT_NOTHING,
	WAIT_EFFECT, /* of another thread's system call, on a descriptor or a child */
	WAIT_FUTEX,
	WAIT_TIME,
	WAIT_VFORK_CHILD,
	WAIT_SIBLINGS, /* a main thread that has exited is reaped after them */
};

/* A thread's latest system call. One that must wait is left for the kernel to restart, and so is tried again. */
struct call {
	struct registers entry;
	const struct call_rule *rule; /* NULL for one that the schedule does not see */
	long result;
	bool is_retry, is_skipped, is_woken, awaits_outside;
	uint64_t started_ns, deadline_ns;
	uint64_t transferred; /* by the earlier tries */
	long timeout_result;
	bool is_random_source; /* a read of /dev/urandom */
};

struct thread {
	TAILQ_ENTRY(thread) link;
	pid_t tid;
	uint64_t number; /* in the order of creation; unlike the tid, the same in every run */
	struct thread_group *group;
	bool has_ended, is_in_call, is_before_exec;
	int signal; /* to deliver when it is resumed */

	enum wait_kind wait;
	uint64_t effects_seen, signals_seen;
	struct call call;

	/* A call of the supervisor's that runs ahead of the thread's own. */
	struct {
		bool is_running;
		struct registers entry;
		long restart_code;
		void (*finish)(struct thread *thread, const struct registers *call);
		struct registers call;
	} injection;
	struct {
		uint64_t address;
		size_t size;
		char saved[MAX_SCRATCH];
	} scratch;
	int new_tcp_socket; /* or -1 */

	uint64_t random_draws, draws_for_names;
	/* It has found a name taken, perhaps by another run. What mkstemp() does next must not shift the schedule. */
	bool is_choosing_name;

	/* policy.c */
	uint64_t idle_in_round, starved_until_ns, spent_without_progress, progress_seen;

	/* spin.c */
	bool is_spinning, has_escaped;
	size_t spin_length; /* of its latest spin, in instructions; 0 if it has had none */

	const char *last_warning;
};

TAILQ_HEAD(thread_list, thread);
extern struct thread_list sim_threads;

/* thread.c */

struct thread *sim_thread_find(pid_t tid);
/* parent is NULL for a command. */
struct thread *sim_thread_add(pid_t tid, const struct thread *parent);
void sim_thread_has_executed(struct thread *thread);
/* Waits for the next event of any thread. Notes a death. Returns the tid, or 0 after a signal to the supervisor. */
pid_t sim_threads_wait(int *status);
/* Waits until every thread that has been killed is gone, so that its end has a fixed place in the schedule. */
void sim_threads_settle(void);
void sim_threads_free_ended(void);

#endif
