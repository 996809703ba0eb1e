/*
 * Registers memory, does something to it, and sends from it with the old key, in each of many ways. Prints each way's
 * name, QP number and status. The arguments bring other libraries' memory hooks in: "efa" opens a domain of
 * libfabric's, "efa-closed" closes it again, and a path is a library to load.
 */
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "checked.h"
#include "self_qp.h"

#define PAGE 4096L
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define LARGE (4 << 20)

static struct ibv_pd *pd;
static struct ibv_mr *mr;

static char *map(void *address, size_t length, int flags)
{
	char *mapping = mmap(address, length, READ_WRITE, flags, -1, 0);

	REQUIRE(mapping != MAP_FAILED);
	return mapping;
}

static char *registered(char *page)
{
	mr = register_memory(pd, page, PAGE);
	return page;
}

/* The middle one of three. */
static char *registered_page(int flags)
{
	return registered(map(NULL, 3 * PAGE, flags) + PAGE);
}

static int new_segment(void **address)
{
	const int id = shmget(IPC_PRIVATE, 2 * PAGE, 0600);

	*address = shmat(id, NULL, 0);
	REQUIRE(!shmctl(id, IPC_RMID, NULL));
	return id;
}

static void unmap(void)
{
	REQUIRE(!munmap(registered_page(ANONYMOUS), 1));
}

static void unmap_by_syscall(void)
{
	REQUIRE(!syscall(SYS_munmap, registered_page(ANONYMOUS), PAGE));
}

static void unmap_unseen_and_map(void)
{
	char *page = registered_page(ANONYMOUS);
	long result;

	__asm__ volatile("syscall" : "=a"(result) : "a"(SYS_munmap), "D"(page), "S"(PAGE) : "rcx", "r11", "memory");
	REQUIRE(!result && map(page, PAGE, ANONYMOUS) == page);
}

static void map_over(void)
{
	map(registered_page(ANONYMOUS), PAGE, ANONYMOUS | MAP_FIXED);
}

static void discard(void)
{
	REQUIRE(!madvise(registered_page(ANONYMOUS), PAGE, MADV_DONTNEED));
}

static void discard_across_a_gap(void)
{
	char *page = registered_page(ANONYMOUS);

	REQUIRE(!munmap(page - PAGE, PAGE) && madvise(page - PAGE, 2 * PAGE, MADV_DONTNEED));
}

static void remove_shared(void)
{
	REQUIRE(!madvise(registered_page(MAP_SHARED | MAP_ANONYMOUS), PAGE, MADV_REMOVE));
}

static void move_away(void)
{
	char *page = registered_page(ANONYMOUS);

	REQUIRE(mremap(page, PAGE, 2 * PAGE, MREMAP_MAYMOVE) != page);
	map(page, PAGE, ANONYMOUS | MAP_FIXED);
}

static void move_onto(void)
{
	char *page = registered_page(ANONYMOUS);

	REQUIRE(mremap(map(NULL, PAGE, ANONYMOUS), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, page) == page);
}

static void shrink(void)
{
	REQUIRE(mremap(registered_page(ANONYMOUS) - PAGE, 3 * PAGE, PAGE, 0) != MAP_FAILED);
}

static void attach_over(void)
{
	char *page = registered_page(ANONYMOUS);
	void *segment;

	REQUIRE(shmat(new_segment(&segment), page - PAGE, SHM_REMAP) == page - PAGE);
}

static void detach(void)
{
	void *segment;

	new_segment(&segment);
	registered((char *)segment + PAGE);
	REQUIRE(!mprotect(segment, PAGE, PROT_READ) && !shmdt(segment));
}

static void free_mapping(void)
{
	free(registered(malloc(64 << 20)));
}

static void *free_top_of_heap(void *unused)
{
	char *room_for_mr = malloc(PAGE), *block = malloc(LARGE);

	free(room_for_mr);
	registered(block + LARGE - PAGE);
	free(block);
	return NULL;
}

static void free_in_main_heap(void)
{
	free_top_of_heap(NULL);
}

static void free_in_thread_heap(void)
{
	pthread_t thread;

	REQUIRE(!pthread_create(&thread, NULL, free_top_of_heap, NULL) && !pthread_join(thread, NULL));
}

static void unmap_neighbours(void)
{
	char *page = registered_page(ANONYMOUS);

	REQUIRE(!munmap(page - PAGE, PAGE) && !munmap(page + PAGE, PAGE));
}

static void fail_to_unmap(void)
{
	REQUIRE(munmap(registered_page(ANONYMOUS) + 1, PAGE));
}

static void map_with_a_hint(void)
{
	char *page = registered_page(ANONYMOUS);

	REQUIRE(map(page, PAGE, ANONYMOUS) != page);
}

static void discard_shared(void)
{
	REQUIRE(!madvise(registered_page(MAP_SHARED | MAP_ANONYMOUS), PAGE, MADV_DONTNEED));
}

static void free_lazily(void)
{
	REQUIRE(!madvise(registered_page(ANONYMOUS), PAGE, MADV_FREE));
}

static void shrink_and_grow_in_place(void)
{
	char *start = registered_page(ANONYMOUS) - PAGE;

	REQUIRE(mremap(start, 3 * PAGE, 2 * PAGE, 0) == start && mremap(start, 2 * PAGE, 3 * PAGE, 0) == start);
}

static void register_again(void)
{
	map_over();
	registered(mr->addr);
}

/* A raw fork() runs no handlers, so the child still looks like the MR's owner. */
static void unmap_in_child(void)
{
	char *page = registered_page(ANONYMOUS);
	const long child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
	int status;

	if (!child)
		syscall(SYS_exit_group, syscall(SYS_munmap, page, PAGE));
	REQUIRE(waitpid((pid_t)child, &status, 0) == child && !status);
}

static void bring_in(const char *what)
{
	struct fixture efa;

	if (strchr(what, '/')) {
		REQUIRE(dlopen(what, RTLD_NOW));
		return;
	}
	efa = fixture_open_on("efa", FI_MSG, (struct fi_av_attr){ 0 }, (struct fi_cq_attr){ 0 });
	if (strcmp(what, "efa-closed") != 0)
		return;
	CHECK(fi_close(&efa.endpoint->fid));
	CHECK(fi_close(&efa.cq->fid));
	CHECK(fi_close(&efa.av->fid));
	CHECK(fi_close(&efa.domain->fid));
}

int main(int argc, char **argv)
{
#define WAY(name) \
	{ \
#name, name \
	}
	static const struct {
		const char *name;
		void (*run)(void);
	} ways[] = {
		WAY(unmap),
		WAY(unmap_by_syscall),
		WAY(unmap_unseen_and_map),
		WAY(map_over),
		WAY(discard),
		WAY(discard_across_a_gap),
		WAY(remove_shared),
		WAY(move_away),
		WAY(move_onto),
		WAY(shrink),
		WAY(attach_over),
		WAY(detach),
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
		WAY(free_mapping),
		WAY(free_in_main_heap),
		WAY(free_in_thread_heap),
#endif
		WAY(unmap_neighbours),
		WAY(fail_to_unmap),
		WAY(map_with_a_hint),
		WAY(discard_shared),
		WAY(free_lazily),
		WAY(shrink_and_grow_in_place),
		WAY(register_again),
		WAY(unmap_in_child),
	};
	static char inbox[UD_PREFIX + MESSAGE_SIZE];
	const uint64_t *munmap_code = dlsym(dlopen("libc.so.6", RTLD_NOW), "munmap"), code_before = *munmap_code;
	struct ibv_mr *into;

	mallopt(M_MMAP_THRESHOLD, 2 * LARGE);
	for (int i = 1; i < argc; i++)
		bring_in(argv[i]);
	printf("hooked-by-others %d 0\n", *munmap_code != code_before);
	pd = open_pd();
	into = register_memory(pd, inbox, sizeof(inbox));
	for (size_t i = 0; i < sizeof(ways) / sizeof(ways[0]); i++) {
		const struct self_qp self = open_self_qp(pd);

		ways[i].run();
		printf("%s %u %u\n", ways[i].name, self.qp->qp_num, send_to_self(&self, mr, into));
	}
	return 0;
}
