#ifndef PROV_UTIL_THREAD_H
#define PROV_UTIL_THREAD_H

#include <pthread.h>
#include <signal.h>

/* Starts a thread that takes none of the application's signals. Returns an errno. */
static inline int srd_thread_start(pthread_t *thread, void *(*run)(void *), void *argument)
{
	sigset_t all, before;
	int error;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	error = pthread_create(thread, NULL, run, argument);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return error;
}

#endif
