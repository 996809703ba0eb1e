/*
 * A program with a SIGSEGV handler of its own, installed "before" or "after" it opens the card, or by "signal". The
 * handler must get each of the program's faults, and none of the card's. With "once" or "none", its last fault kills
 * it. With "masked", the card faults inside another signal's handler, whose sa_mask is full.
 */
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "self_qp.h"

#define PAGE 4096

static char *trap;
static volatile sig_atomic_t faults;

static void on_signal(int number)
{
	faults++;
	mprotect(trap, PAGE, PROT_READ | PROT_WRITE); /* NOLINT(bugprone-signal-handler) */
}

static void on_fault(int number, siginfo_t *info, void *context)
{
	sigset_t blocked;

	sigprocmask(SIG_BLOCK, NULL, &blocked);
	if (info->si_addr != trap || !sigismember(&blocked, SIGUSR1))
		_exit(2);
	on_signal(number);
}

static void install(int flags)
{
	struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | flags }, old;

	sigaddset(&action.sa_mask, SIGUSR1);
	REQUIRE(!sigaction(SIGSEGV, &action, &old) && old.sa_handler == SIG_DFL);
	REQUIRE(!sigaction(SIGSEGV, NULL, &old) && old.sa_sigaction == on_fault);
}

static void fault(void)
{
	const int before = faults;

	mprotect(trap, PAGE, PROT_NONE);
	*(volatile char *)trap = 1;
	REQUIRE(faults == before + 1);
}

/* As Python's subprocess does. */
static void reset_handler_in_child(void)
{
	const pid_t child = vfork(); /* NOLINT(clang-analyzer-security.insecureAPI.vfork) */

	if (!child) {
		signal(SIGSEGV, SIG_DFL); /* NOLINT(clang-analyzer-unix.Vfork) */
		_exit(0);
	}
	waitpid(child, NULL, 0);
}

static char *map_page(int flags, int fd)
{
	return mmap(NULL, PAGE, PROT_READ | PROT_WRITE, flags, fd, 0);
}

/* Past libc, or the model would know, and copy in a way that cannot fault. */
static long write_protect(char *page)
{
	long result;

	__asm__ volatile("syscall"
			 : "=a"(result)
			 : "a"(SYS_mprotect), "D"(page), "S"((long)PAGE), "d"((long)PROT_READ)
			 : "rcx", "r11", "memory");
	return result;
}

/* The card meets SIGSEGV in write-protected memory, and SIGBUS in a truncated file. */
static void make_card_fault(struct ibv_pd *pd)
{
	static char message[MESSAGE_SIZE] = "message";
	const struct self_qp self = open_self_qp(pd);
	const int fd = memfd_create("truncated", 0), before = faults;
	char *inbox = map_page(MAP_PRIVATE | MAP_ANONYMOUS, -1);
	const struct ibv_mr *into = register_memory(pd, inbox, PAGE), *truncated;
	sigset_t was_blocked = { 0 }, blocked = { 0 };

	sigprocmask(SIG_BLOCK, NULL, &was_blocked);
	REQUIRE(!write_protect(inbox) && !ftruncate(fd, PAGE));
	REQUIRE(!send_to_self(&self, register_memory(pd, message, sizeof(message)), into));
	REQUIRE(!strcmp(inbox + UD_PREFIX, message));
	truncated = register_memory(pd, map_page(MAP_SHARED, fd), PAGE);
	REQUIRE(!ftruncate(fd, 0) && send_to_self(&self, truncated, into) == 5);
	sigprocmask(SIG_BLOCK, NULL, &blocked);
	REQUIRE(faults == before && !memcmp(&blocked, &was_blocked, sizeof(blocked)));
}

static void on_user_signal(int number, siginfo_t *info, void *context)
{
	make_card_fault(info->si_value.sival_ptr);
}

static void make_card_fault_in_handler(struct ibv_pd *pd)
{
	struct sigaction action = { .sa_sigaction = on_user_signal, .sa_flags = SA_SIGINFO };

	sigfillset(&action.sa_mask);
	REQUIRE(!sigaction(SIGUSR2, &action, NULL));
	REQUIRE(!pthread_sigqueue(pthread_self(), SIGUSR2, (union sigval){ .sival_ptr = pd }));
}

int main(int argc, char **argv)
{
	const char *when = argv[1];
	struct ibv_pd *pd;

	trap = map_page(MAP_PRIVATE | MAP_ANONYMOUS, -1);
	if (!strcmp(when, "before") || !strcmp(when, "masked"))
		install(0);
	pd = open_pd();
	if (!strcmp(when, "after") || !strcmp(when, "once"))
		install(strcmp(when, "once") ? 0 : SA_RESETHAND);
	if (!strcmp(when, "signal"))
		REQUIRE(signal(SIGSEGV, on_signal) == SIG_DFL);
	reset_handler_in_child();
	for (int round = 0; round < 2; round++) {
		(strcmp(when, "masked") ? make_card_fault : make_card_fault_in_handler)(pd);
		printf("round %d\n", round);
		fflush(stdout);
		fault();
	}
	return 0;
}
