/* stuck [epoll]: two threads that wait for ever, each in a function of its own. Exits if a wait is interrupted. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <unistd.h>

static pthread_barrier_t started;

static inline __attribute__((always_inline)) void inlined_wait(void)
{
	puts("waiting");
	fflush(stdout);
	pause();
}

static void *second_thread(void *use_epoll)
{
	struct epoll_event event;

	pthread_barrier_wait(&started);
	exit(use_epoll ? epoll_wait(epoll_create1(0), &event, 1, -1) : pause());
}

int main(int argc, char **argv)
{
	pthread_t thread;

	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); /* or Yama would keep a debugger out */
	pthread_barrier_init(&started, NULL, 2);
	pthread_create(&thread, NULL, second_thread, argv[1]);
	pthread_barrier_wait(&started);
	inlined_wait();
	return 1;
}
