/* supervised CASE: one use of the kernel that a deterministic run must keep right, and repeat. */
#include <errno.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define THREADS 4
#define TURNS 50
#define LARGE (3 << 20)
#define EXCHANGES 6000
#define SLEEPS 3000

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char order[THREADS * TURNS + 1];
static _Atomic int flag;
static volatile sig_atomic_t signals;

static long elapsed_ms(void)
{
	static struct timespec start;
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	if (!start.tv_sec)
		start = now;
	return ((now.tv_sec - start.tv_sec) * 1000000000 + now.tv_nsec - start.tv_nsec) / 100000000 * 100;
}

static void *take_turns(void *name)
{
	for (int i = 0; i < TURNS; i++) {
		pthread_mutex_lock(&lock);
		order[strlen(order)] = *(const char *)name;
		pthread_mutex_unlock(&lock);
	}
	return NULL;
}

static void race(void)
{
	static char names[] = "abcd";
	pthread_t threads[THREADS];

	for (int i = 0; i < THREADS; i++)
		pthread_create(&threads[i], NULL, take_turns, &names[i]);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	puts(order);
}

static void *raise_flag_later(void *unused)
{
	usleep(100);
	flag = 1;
	return NULL;
}

static void spin(void)
{
	pthread_create(&(pthread_t){ 0 }, NULL, raise_flag_later, NULL);
	while (!flag)
		;
	puts("seen");
}

/* The supervisor looks for a spin at each tick of real time now, and some ticks meet a call that is to restart. */
static void sleeps_after_a_spin(void)
{
	spin();
	elapsed_ms();
	for (int i = 0; i < SLEEPS; i++)
		sleep(1);
	printf("%ld\n", elapsed_ms());
}

static void counting_spin(void)
{
	volatile uint64_t count = 0;

	pthread_create(&(pthread_t){ 0 }, NULL, raise_flag_later, NULL);
	while (!flag)
		count++;
	puts("seen");
}

static void count_signal(int number)
{
	signals++;
}

static void timers(void)
{
	const struct itimerspec every_2_s = { { 2, 0 }, { 2, 0 } };
	struct pollfd source = { timerfd_create(CLOCK_MONOTONIC, 0), POLLIN, 0 };
	struct timespec left = { 100, 0 };
	struct timeval timeout = { 3, 0 };
	uint64_t ticks;
	timer_t timer;
	fd_set set;
	int result;

	elapsed_ms();
	timerfd_settime(source.fd, 0, &every_2_s, NULL);
	for (int i = 0; i < 2; i++)
		if (poll(&source, 1, -1) == 1 && read(source.fd, &ticks, sizeof(ticks)) > 0)
			printf("timerfd %ld\n", elapsed_ms());
	timerfd_settime(source.fd, 0, &(struct itimerspec){ 0 }, NULL);
	FD_ZERO(&set);
	FD_SET(source.fd, &set);
	result = select(source.fd + 1, &set, NULL, NULL, &timeout);
	printf("select %d %d %ld %ld\n", result, FD_ISSET(source.fd, &set), timeout.tv_sec, elapsed_ms());

	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = count_signal }, NULL);
	alarm(40);
	result = nanosleep(&left, &left) ? errno : 0;
	printf("alarm %s %ld %ld\n", strerror(result), (left.tv_sec * 1000 + left.tv_nsec / 1000000 + 1) / 1000,
	       elapsed_ms());
	timer_create(CLOCK_MONOTONIC, NULL, &timer);
	timer_settime(timer, 0, &(struct itimerspec){ .it_value.tv_sec = 3 }, NULL);
	result = read(source.fd, &ticks, sizeof(ticks)) < 0 ? errno : 0;
	printf("timer %s %d %ld\n", strerror(result), signals, elapsed_ms());
}

/* One write and one read, each far larger than the socket's buffer; then a timeout. */
static void large_transfer(void)
{
	char *bytes = malloc(LARGE), *copy = calloc(1, LARGE);
	int ends[2], status;
	ssize_t count;

	for (int i = 0; i < LARGE; i++)
		bytes[i] = (char)(i % 251);
	socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
	if (!fork())
		_exit(writev(ends[1],
			     (struct iovec[]){ { bytes, LARGE / 3 }, { bytes + LARGE / 3, LARGE - LARGE / 3 } },
			     2) != LARGE);
	count = recv(ends[0], copy, LARGE, MSG_WAITALL);
	wait(&status);
	printf("%d %d %d\n", count == LARGE, !memcmp(bytes, copy, LARGE), status);
	elapsed_ms();
	setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 7, 0 }, sizeof(struct timeval));
	count = read(ends[0], copy, 1) < 0 ? errno : 0;
	printf("%d %ld\n", count == EAGAIN, elapsed_ms());
	free(bytes);
	free(copy);
}

static void stop_and_kill(void)
{
	_Atomic int *count = mmap(NULL, sizeof(*count), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	const pid_t child = fork();
	int status, seen;

	if (!child)
		for (;; ++*count)
			sleep(1);
	usleep(2500000);
	kill(child, SIGSTOP);
	sleep(10);
	seen = *count;
	kill(child, SIGCONT);
	usleep(1500000);
	kill(child, SIGKILL);
	waitpid(child, &status, 0);
	printf("%d %d %d\n", seen, *count, WTERMSIG(status));
}

/* Nothing but shared memory shows that these two get on. */
static void shared_memory(void)
{
	_Atomic int *turn = mmap(NULL, sizeof(*turn), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	const int me = !fork();

	for (int i = me; i < 2 * EXCHANGES; i += 2, ++*turn)
		while (*turn != i)
			sched_yield();
	if (!me && wait(NULL) > 0)
		printf("%d\n", *turn);
}

static void *outlive_main(void *unused)
{
	sleep(1);
	execlp("echo", "echo", "executed", NULL);
	return NULL;
}

static void main_exits(void)
{
	pthread_create(&(pthread_t){ 0 }, NULL, outlive_main, NULL);
	pthread_exit(NULL);
}

static void crash(void)
{
	usleep(100);
	raise(SIGSEGV);
}

static void deadlock(void)
{
	pthread_mutex_lock(&lock);
	pthread_mutex_lock(&lock);
}

static void livelock(void)
{
	while (!flag)
		sched_yield();
}

int main(int argc, char **argv)
{
#define CASE(name) \
	{ \
#name, name \
	}
	const struct {
		const char *name;
		void (*run)(void);
	} cases[] = { CASE(race),	    CASE(spin),		 CASE(counting_spin), CASE(timers),
		      CASE(large_transfer), CASE(stop_and_kill), CASE(shared_memory), CASE(main_exits),
		      CASE(crash),	    CASE(deadlock),	 CASE(livelock),      CASE(sleeps_after_a_spin) };

	for (size_t i = 0; argc == 2 && i < sizeof(cases) / sizeof(*cases); i++) {
		if (!strcmp(argv[1], cases[i].name)) {
			cases[i].run();
			return 0;
		}
	}
	return 2;
}
