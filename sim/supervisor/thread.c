/* The births and deaths of threads. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "supervisor/timers.h"
#include "supervisor/tracee.h"
#include "supervisor/world.h"

struct thread_list sim_threads = TAILQ_HEAD_INITIALIZER(sim_threads);

static void *allocate(size_t size)
{
	void *object = calloc(1, size);

	if (!object)
		err(EXIT_FAILURE, "calloc");
	return object;
}

struct thread *sim_thread_find(pid_t tid)
{
	struct thread *thread;

	TAILQ_FOREACH(thread, &sim_threads, link)
	if (thread->tid == tid && !thread->has_ended)
		return thread;
	return NULL;
}

static void open_memory(struct thread_group *group)
{
	char path[sizeof("/proc/4294967295/mem")];

	snprintf(path, sizeof(path), "/proc/%d/mem", group->pid);
	group->memory_fd = open(path, O_RDWR | O_CLOEXEC);
	if (group->memory_fd < 0 && errno != ESRCH)
		err(EXIT_FAILURE, "%s", path);
}

struct thread *sim_thread_add(pid_t tid, const struct thread *parent)
{
	static uint64_t count;
	struct thread *thread = allocate(sizeof(*thread));

	*thread = (struct thread){ .tid = tid, .number = count++, .new_tcp_socket = -1, .is_before_exec = !parent };
	if (parent && sim_tracee_number(tid, "status", "Tgid:", 10) == (uint64_t)parent->group->pid) {
		thread->group = parent->group;
	} else {
		thread->group = allocate(sizeof(*thread->group));
		*thread->group = (struct thread_group){ .pid = tid,
							.command = parent ? parent->group->command : tid,
							.leader = thread,
							.card_due_ns = NEVER };
		open_memory(thread->group);
	}
	thread->group->thread_count++;
	TAILQ_INSERT_TAIL(&sim_threads, thread, link);
	sim_world.progress++;
	return thread;
}

/* The kernel has closed descriptors, woken futexes and signalled the parent. */
static void wake_all(struct thread_group *group)
{
	if (group->vfork_parent)
		group->vfork_parent->wait = WAIT_NOTHING;
	group->vfork_parent = NULL;
	sim_world.effects++;
	sim_world.signals++;
	sim_world.progress++;
}

static void end(struct thread *thread)
{
	struct thread_group *group = thread->group;
	struct thread *other;

	thread->has_ended = true;
	group->thread_count--;
	if (group->card_thread == thread)
		group->card_thread = NULL;
	TAILQ_FOREACH(other, &sim_threads, link)
	if (other->group->vfork_parent == thread)
		other->group->vfork_parent = NULL;
	if (group->thread_count) {
		sim_world.signals++;
		return;
	}
	wake_all(group);
	sim_timers_forget(group, true);
	if (group->pid == group->command) {
		sim_launcher_tell("exit %d %lu", group->pid, sim_world_now_ns());
		sim_world.must_pause = true;
	}
}

void sim_thread_has_executed(struct thread *thread)
{
	struct thread_group *group = thread->group;

	/* Any thread that executes a program takes the place of the main thread. */
	if (group->leader != thread) {
		end(group->leader);
		group->leader = thread;
		thread->tid = group->pid;
	}
	thread->is_before_exec = false;
	thread->spin_length = 0;
	group->card_thread = NULL;
	group->card_due_ns = NEVER;
	close(group->memory_fd);
	open_memory(group);
	sim_timers_forget(group, false);
	wake_all(group);
}

pid_t sim_threads_wait(int *status)
{
	const pid_t tid = waitpid(-1, status, __WALL);
	struct thread *thread;

	if (tid < 0 && errno != EINTR)
		err(EXIT_FAILURE, "waitpid");
	if (tid > 0 && !WIFSTOPPED(*status) && (thread = sim_thread_find(tid)))
		end(thread);
	return MAX(tid, 0);
}

/* SIGKILL takes a thread out of its ptrace stop at once, and ptrace then refuses it. */
static bool is_dying(const struct thread *thread)
{
	unsigned long unused;

	if (thread->has_ended)
		return false;
	if (thread->wait == WAIT_SIBLINGS)
		return thread->group->thread_count == 1;
	return ptrace(PTRACE_GETEVENTMSG, thread->tid, NULL, &unused);
}

static const struct thread *first_dying(void)
{
	const struct thread *thread;

	TAILQ_FOREACH(thread, &sim_threads, link)
	if (is_dying(thread))
		return thread;
	return NULL;
}

void sim_threads_settle(void)
{
	int status;

	for (const struct thread *thread; (thread = first_dying());)
		while (!thread->has_ended)
			sim_threads_wait(&status);
}

void sim_threads_free_ended(void)
{
	for (struct thread *thread = TAILQ_FIRST(&sim_threads), *next; thread; thread = next) {
		struct thread_group *group = thread->group;

		next = TAILQ_NEXT(thread, link);
		if (!thread->has_ended || group->leader == thread)
			continue;
		TAILQ_REMOVE(&sim_threads, thread, link);
		free(thread);
	}
	/* The main thread is the last to end, and the group goes with it. */
	for (struct thread *thread = TAILQ_FIRST(&sim_threads), *next; thread; thread = next) {
		next = TAILQ_NEXT(thread, link);
		if (!thread->has_ended)
			continue;
		TAILQ_REMOVE(&sim_threads, thread, link);
		close(thread->group->memory_fd);
		free(thread->group);
		free(thread);
	}
}
