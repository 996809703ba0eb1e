/*
 * kernel_rules CASE STEP_MS: checks what the kernel promises of the calls that a deterministic run emulates. It
 * passes without the supervisor too. Sleeps and timers last a few steps.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/times.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define LONG_S 100000
#define LARGE (1 << 20)

static long step_ms;

#define check(condition) ((condition) ? (void)0 : errx(1, "line %d: not so: %s", __LINE__, #condition))

static struct timespec steps(long count)
{
	return (struct timespec){ count * step_ms / 1000, count * step_ms % 1000 * 1000000 };
}

static void sleep_steps(long count)
{
	const struct timespec length = steps(count);

	check(!nanosleep(&length, NULL));
}

static long ms_of(clockid_t clock)
{
	struct timespec now;

	check(!clock_gettime(clock, &now));
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void check_exits_well(pid_t child)
{
	int status;

	check(waitpid(child, &status, 0) == child && !status);
}

static void clocks(void)
{
	const long start_ms = ms_of(CLOCK_REALTIME), hertz = sysconf(_SC_CLK_TCK);
	const clock_t start = times(NULL);
	struct timeval of_day;
	struct rusage usage;
	struct tms used;
	time_t seconds;
	clock_t end;

	sleep_steps(4);
	check(!gettimeofday(&of_day, NULL) && time(&seconds) > 0 && !getrusage(RUSAGE_SELF, &usage));
	end = times(&used);
	check(of_day.tv_sec * 1000 + of_day.tv_usec / 1000 >= start_ms + 4 * step_ms);
	check(of_day.tv_sec * 1000 + of_day.tv_usec / 1000 <= ms_of(CLOCK_REALTIME));
	check(seconds >= of_day.tv_sec - 1 && seconds <= ms_of(CLOCK_REALTIME) / 1000);
	check(end - start >= 4 * step_ms * hertz / 1000 - 1);
	check(usage.ru_utime.tv_sec * 1000 <= ms_of(CLOCK_PROCESS_CPUTIME_ID));
	check(used.tms_utime * 1000 / hertz <= ms_of(CLOCK_PROCESS_CPUTIME_ID));
	check(syscall(SYS_getrusage, RUSAGE_SELF, NULL) < 0 && errno == EFAULT);
	check(syscall(SYS_getrandom, NULL, 1, 0) < 0 && errno == EFAULT);
}

static void check_time_left(time_t interval_s, time_t left_s)
{
	check(interval_s == 7 && left_s < LONG_S - 4 * step_ms / 1000 && left_s > LONG_S - 4 * step_ms / 1000 - 60);
}

static void time_left(void)
{
	const struct itimerspec setting = { { 7, 0 }, { LONG_S, 0 } };
	const int fd = timerfd_create(CLOCK_MONOTONIC, 0);
	struct itimerspec left;
	struct itimerval alarm_left;
	timer_t timer;

	check(!timer_create(CLOCK_MONOTONIC, NULL, &timer) && !timer_settime(timer, 0, &setting, NULL));
	check(!timerfd_settime(fd, 0, &setting, NULL));
	check(!setitimer(ITIMER_REAL, &(struct itimerval){ { 7, 0 }, { LONG_S, 0 } }, NULL));
	sleep_steps(4);
	check(!timer_gettime(timer, &left));
	check_time_left(left.it_interval.tv_sec, left.it_value.tv_sec);
	check(!timerfd_gettime(fd, &left));
	check_time_left(left.it_interval.tv_sec, left.it_value.tv_sec);
	check(!getitimer(ITIMER_REAL, &alarm_left));
	check_time_left(alarm_left.it_interval.tv_sec, alarm_left.it_value.tv_sec);
	check(!getitimer(ITIMER_PROF, &alarm_left) && !alarm_left.it_value.tv_sec && !alarm_left.it_interval.tv_sec);

	check(!timerfd_settime(fd, 0, &(struct itimerspec){ 0 }, &left));
	check_time_left(left.it_interval.tv_sec, left.it_value.tv_sec);
	check(!timerfd_gettime(fd, &left) && !left.it_value.tv_sec && !left.it_value.tv_nsec);
}

/* A setting that is refused leaves the timer as it was. */
static void bad_setting(void)
{
	const int fd = timerfd_create(CLOCK_MONOTONIC, 0);
	struct itimerspec left;

	check(!timerfd_settime(fd, 0, &(struct itimerspec){ .it_value.tv_sec = LONG_S }, NULL));
	check(timerfd_settime(fd, 0, &(struct itimerspec){ .it_value.tv_nsec = -1 }, NULL) < 0 && errno == EINVAL);
	check(!timerfd_gettime(fd, &left) && left.it_value.tv_sec > LONG_S - 60);
}

static void deleted_timer(void)
{
	sigset_t alarm_only, pending;
	timer_t timer;

	sigemptyset(&alarm_only);
	sigaddset(&alarm_only, SIGALRM);
	sigprocmask(SIG_BLOCK, &alarm_only, NULL);
	check(!timer_create(CLOCK_MONOTONIC, NULL, &timer));
	check(!timer_settime(timer, 0, &(struct itimerspec){ steps(1), steps(1) }, NULL));
	check(sigwaitinfo(&alarm_only, NULL) == SIGALRM);
	check(!timer_delete(timer));
	sigtimedwait(&alarm_only, NULL, &(struct timespec){ 0 });
	sleep_steps(4);
	check(!sigpending(&pending) && !sigismember(&pending, SIGALRM));
}

static void missed_expirations(void)
{
	const int fd = timerfd_create(CLOCK_MONOTONIC, 0);
	const long start_ms = ms_of(CLOCK_MONOTONIC);
	uint64_t count, total = 0;

	check(!timerfd_settime(fd, 0, &(struct itimerspec){ steps(2), steps(2) }, NULL));
	for (uint64_t least = 3; least <= 6; least += 3) {
		sleep_steps(7);
		check(read(fd, &count, sizeof(count)) == sizeof(count));
		total += count;
		check(total >= least && (long)total * 2 * step_ms <= ms_of(CLOCK_MONOTONIC) - start_ms + 1);
	}
}

/* Each call takes several turns, since the message is far larger than the socket's buffer. */
static void message_in_pieces(void)
{
	static char bytes[LARGE], copy[LARGE];
	struct iovec out[] = { { bytes, 5 }, { bytes + 5, LARGE - 5 } };
	struct iovec in[] = { { copy, LARGE / 2 }, { NULL, 0 }, { copy + LARGE / 2, LARGE / 2 } };
	int ends[2];
	pid_t child;

	for (int i = 0; i < LARGE; i++)
		bytes[i] = (char)(i % 251);
	check(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	if (!(child = fork()))
		_exit(sendmsg(ends[1], &(struct msghdr){ .msg_iov = out, .msg_iovlen = 2 }, 0) != LARGE);
	check(recvmsg(ends[0], &(struct msghdr){ .msg_iov = in, .msg_iovlen = 3 }, MSG_WAITALL) == LARGE);
	check(!memcmp(bytes, copy, LARGE));
	check_exits_well(child);
}

static void file_lock(void)
{
	const int fd = memfd_create("locked", 0);
	const long start_ms = ms_of(CLOCK_MONOTONIC);
	struct flock lock = { .l_type = F_WRLCK };
	pid_t child;

	check(!fcntl(fd, F_SETLK, &lock));
	if (!(child = fork()))
		_exit(fcntl(fd, F_SETLKW, &lock) || ms_of(CLOCK_MONOTONIC) < start_ms + 4 * step_ms);
	sleep_steps(4);
	close(fd);
	check_exits_well(child);
}

static _Atomic int words[2];

static void *wait_for_word(void *word)
{
	while (!*(_Atomic int *)word)
		syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, 0, NULL);
	return NULL;
}

static void futex_wakes(void)
{
	const int set_to_1 = FUTEX_OP(FUTEX_OP_SET, 1, FUTEX_OP_CMP_EQ, 0);
	pthread_t threads[2];

	for (int i = 0; i < 2; i++)
		pthread_create(&threads[i], NULL, wait_for_word, &words[i]);
	sleep_steps(1);
	words[0] = 1;
	check(syscall(SYS_futex, &words[0], FUTEX_WAKE_OP_PRIVATE, 1, 1, &words[1], set_to_1) >= 0);
	for (int i = 0; i < 2; i++)
		pthread_join(threads[i], NULL);

	words[0] = 0;
	pthread_create(&threads[0], NULL, wait_for_word, &words[0]);
	sleep_steps(1);
	words[0] = 1;
	check(syscall(SYS_futex, &words[0], FUTEX_CMP_REQUEUE_PRIVATE, 0, 1, &words[1], 1) >= 0);
	syscall(SYS_futex, &words[1], FUTEX_WAKE_PRIVATE, 1);
	pthread_join(threads[0], NULL);
}

static void own_core(void)
{
	unsigned int core = -1, node = -1;

	check(!syscall(SYS_getcpu, &core, &node, NULL));
	check(core < CPU_SETSIZE && node < CPU_SETSIZE);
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
	} cases[] = { CASE(clocks),	   CASE(time_left),	     CASE(bad_setting),
		      CASE(deleted_timer), CASE(missed_expirations), CASE(message_in_pieces),
		      CASE(file_lock),	   CASE(futex_wakes),	     CASE(own_core) };

	for (size_t i = 0; argc == 3 && i < sizeof(cases) / sizeof(*cases); i++) {
		if (!strcmp(argv[1], cases[i].name)) {
			step_ms = strtol(argv[2], NULL, 10);
			cases[i].run();
			return 0;
		}
	}
	return 2;
}
