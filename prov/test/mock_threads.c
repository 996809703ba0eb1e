#include "test/mock_threads.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>

#include "util/list.h"

struct thread {
	struct list link;
	pthread_t id;
	void *(*start)(void *argument);
	void *argument;
	sem_t resumed, yielded;
	struct pollfd *fds;
	nfds_t fd_count;
	uint64_t due_ns;
	bool has_ended;
};

static struct list threads = { &threads, &threads };
static uint64_t time_ns = NS_PER_S;
static _Thread_local struct thread *self;

__typeof__(clock_gettime) __wrap_clock_gettime;
__typeof__(poll) __wrap_poll, __real_poll;
__typeof__(pthread_create) __wrap_pthread_create, __real_pthread_create;
__typeof__(pthread_join) __wrap_pthread_join, __real_pthread_join;

int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
	*now = as_timespec(time_ns);
	return 0;
}

int __wrap_poll(struct pollfd *fds, nfds_t count, int timeout_ms)
{
	if (self) {
		self->fds = fds;
		self->fd_count = count;
		self->due_ns = timeout_ms < 0 ? NEVER : time_ns + timeout_ms * NS_PER_MS;
		sem_post(&self->yielded);
		sem_wait(&self->resumed);
	}
	return __real_poll(fds, count, 0);
}

static void *run_thread(void *thread)
{
	self = thread;
	self->start(self->argument);
	self->has_ended = true;
	sem_post(&self->yielded);
	return NULL;
}

int __wrap_pthread_create(pthread_t *id, const pthread_attr_t *attr, void *(*start)(void *), void *argument)
{
	struct thread *thread = malloc(sizeof(*thread));

	if (!thread)
		return EAGAIN;
	*thread = (struct thread){ .start = start, .argument = argument };
	sem_init(&thread->resumed, 0, 0);
	sem_init(&thread->yielded, 0, 0);
	list_append(&threads, &thread->link);
	if (__real_pthread_create(&thread->id, attr, run_thread, thread))
		abort();
	sem_wait(&thread->yielded);
	*id = thread->id;
	return 0;
}

static bool resume_if_woken(struct thread *thread)
{
	if (time_ns < thread->due_ns && !__real_poll(thread->fds, thread->fd_count, 0))
		return false;
	sem_post(&thread->resumed);
	sem_wait(&thread->yielded);
	return true;
}

int __wrap_pthread_join(pthread_t id, void **result)
{
	list_for_each(struct thread, thread, &threads, link) {
		if (!pthread_equal(thread->id, id))
			continue;
		while (!thread->has_ended)
			if (!resume_if_woken(thread))
				abort(); /* the join would hang */
		__real_pthread_join(id, result);
		list_remove(&thread->link);
		free(thread);
		return 0;
	}
	return ESRCH;
}

void mock_clock_advance(uint64_t ms)
{
	time_ns += ms * NS_PER_MS;
}

bool mock_threads_run(void)
{
	bool has_run = false;

	list_for_each(struct thread, thread, &threads, link)
		has_run |= resume_if_woken(thread);
	return has_run;
}
