#include "preload/driver.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "preload/guard.h"
#include "preload/memory_calls.h"
#include "preload/run.h"

#define DRAIN_PATIENCE_S 1

/* Not NULL under ThreadSanitizer, which would take the card's memcpy() for a race with the buffer's owner. */
EXPORT __attribute__((weak)) void __tsan_init(void);

struct driver sim_driver = { .lock = ENGINE_LOCK_INITIALIZER, .progress = &sim_progress_thread_ops };

/* Tells a vfork child, which shares this memory but not these descriptors, from its parent. */
static pid_t own_pid;
static __thread bool locked_for_fork;
static _Atomic bool exiting;

static int fail(int error)
{
	errno = error;
	return -1;
}

static __thread int cancel_state;

/* Like a system call, a control command cannot be cancelled halfway. */
static void begin_command(void)
{
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	sim_driver.engine.copy_by_syscall = true;
}

static bool enter_kernel(void)
{
	if (!sim_driver_lock())
		return false;
	begin_command();
	return true;
}

static void leave_kernel(void)
{
	sim_driver_unlock();
	pthread_setcancelstate(cancel_state, NULL);
}

static void note_libefa(struct node *node, const char *path)
{
	uint64_t hash = 1;

	for (const char *next = path; *next; next++)
		hash = mix(hash, *next) | 1;
	for (struct library_record *record = node->libefas; record < node->libefas + MAX_LIBEFAS; record++) {
		uint64_t found = 0;

		if (atomic_compare_exchange_strong(&record->hash, &found, hash)) {
			snprintf(record->path, sizeof(record->path), "%s", path);
			store_release(&record->is_written, true);
		}
		if (!found || found == hash)
			return;
	}
}

static int note_library(struct dl_phdr_info *library, size_t size, void *argument)
{
	const char *name = strrchr(library->dlpi_name, '/') ?: "";
	struct node *node = argument;

	if (!fnmatch("/libfabric.so*", name, 0) && !atomic_exchange(&node->libfabric_known, true))
		snprintf(node->libfabric, sizeof(node->libfabric), "%s", library->dlpi_name);
	/* libibverbs loads it as libefa-rdmavN.so, and a wheel's copy has a hash in its name. */
	if (!fnmatch("/libefa[.-]*", name, 0) && fnmatch("*-fi.so", name, 0))
		note_libefa(node, library->dlpi_name);
	return 0;
}

void sim_driver_start_engine(struct model *model, struct process *self, uint32_t node)
{
	sim_guard_install();
	if (sim_memory_hooks_have_failed())
		sim_note_unwatched("a security policy forbids the model's hooks in libc");
	store_relaxed(&sim_driver.avoids_faults, __tsan_init != NULL);
	sim_engine_init(&sim_driver.engine, model, self, node);
	store_relaxed(&sim_driver.polling.access, RING_DIRECT);
	store_release(&sim_driver.attached, true);
}

static int attach(void)
{
	return load_relaxed(&sim_driver.attached) ? 0 :
						    sim_driver.progress->start(sim_run_model(), sim_run_get()->node);
}

int sim_driver_open(uint32_t nic, int flags)
{
	struct model *model = sim_run_model();
	struct card *card = model ? sim_card_at(model, sim_run_get()->node, nic) : NULL;
	int fd, error = EDEADLK;

	if (!card)
		return model ? fail(ENOENT) : -1;
	fd = open(sim_run_get()->fabric_path, O_RDWR | (flags & O_CLOEXEC));
	if (fd < 0)
		return -1;
	/* The file cannot grow, so from here a stray write() fails and harms nothing. */
	lseek(fd, 0, SEEK_END);
	dl_iterate_phdr(note_library, &model->nodes[card->node]);

	if (enter_kernel()) {
		error = attach() ?: sim_uverbs_file_add(&sim_driver.engine, fd, card, -1);
		leave_kernel();
	}
	if (!error)
		return fd;
	close(fd);
	return fail(error);
}

int sim_driver_ioctl(struct uverbs_file *file, struct ib_uverbs_ioctl_hdr *header)
{
	const int saved_errno = errno;
	struct qp *modified = NULL;
	int error;

	sim_memory_hooks_refresh();
	if (!enter_kernel())
		return fail(EBUSY);
	error = attach();
	if (!error)
		error = sim_uverbs_ioctl(&sim_driver.engine, file, header, &modified);
	/* libefa fills in its structs after creating a QP, and no QP is of use before it has been modified. */
	if (modified)
		sim_verbs_hooks_install(modified);
	leave_kernel();
	errno = saved_errno;
	return error ? fail(error) : 0;
}

void sim_driver_close(struct uverbs_file *file)
{
	/* libfabric's destructor closes its cards. What is still open on them counts as lost with the process. */
	if (load_relaxed(&exiting) || getpid() != own_pid || !enter_kernel())
		return;
	sim_uverbs_file_release(&sim_driver.engine, file);
	leave_kernel();
}

void sim_driver_revoke(uint64_t address, uint64_t length)
{
	if (!load_acquire(&sim_driver.attached) || !enter_kernel())
		return;
	sim_engine_step(&sim_driver.engine);
	sim_mr_revoke_range(&sim_driver.engine, address, length);
	leave_kernel();
}

/* The wait has an end, since a thread in fork() holds the lock and waits for the allocator's, which the caller has. */
void sim_driver_drain_inbox(void)
{
	struct timespec deadline;

	clock_gettime(CLOCK_REALTIME, &deadline);
	deadline.tv_sec += DRAIN_PATIENCE_S;
	if (!sim_lock_acquire_by(&sim_driver.lock, &deadline))
		return;
	begin_command();
	sim_engine_drain_inbox(&sim_driver.engine);
	leave_kernel();
}

static void before_fork(void)
{
	locked_for_fork = enter_kernel();
}

static void after_fork_in_parent(void)
{
	struct engine *engine = &sim_driver.engine;

	if (!locked_for_fork)
		return;
	if (load_relaxed(&sim_driver.attached) && sim_card_at(engine->model, engine->node, 0)->profile.no_copy_on_fork)
		sim_pages_share_with_child(engine);
	leave_kernel();
}

/* Objects and memory stay the parent's. The child gets an engine of its own if it issues a command. */
static void after_fork_in_child(void)
{
	own_pid = getpid();
	if (locked_for_fork)
		pthread_setcancelstate(cancel_state, NULL);
	sim_lock_reset(&sim_driver.lock);
	store_relaxed(&sim_driver.attached, false);
	sim_uverbs_forget_contexts();
}

__attribute__((constructor)) static void driver_init(void)
{
	own_pid = getpid();
	pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* A real card would have served the last doorbells before the process was gone. */
__attribute__((destructor)) static void driver_finish(void)
{
	store_relaxed(&exiting, true);
	struct cq *cq;

	if (!load_acquire(&sim_driver.attached) || !enter_kernel())
		return;
	sim_engine_process_all_sqs(&sim_driver.engine);
	sim_wait_queue_land_packets(&sim_driver.engine, NULL);
	LIST_FOREACH(cq, &sim_driver.engine.cqs, link)
		sim_cq_review_suspicion(&sim_driver.engine, cq, true);
	leave_kernel();
}
