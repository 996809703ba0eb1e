/* A tap's file: its rules, its counts and its log of posts. */
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tap/tap.h"

#define MAGIC 0x3170617462616c73

static int map_file(const char *path, int flags, struct srdlab_tap **tap)
{
	const int fd = open(path, O_RDWR | O_CLOEXEC | flags, 0600);
	struct stat status;
	int error = 0;

	if (fd < 0)
		return -errno;
	/* Blocks are taken now, so that a full disk is an error here and not SIGBUS later. */
	if (flags & O_CREAT)
		error = posix_fallocate(fd, 0, sizeof(**tap));
	else if (fstat(fd, &status) || status.st_size != sizeof(**tap))
		error = EPROTO;
	if (!error && (*tap = mmap(NULL, sizeof(**tap), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED)
		error = errno;
	close(fd);
	return -error;
}

int srdlab_tap_create(const char *path, uint32_t node, uint64_t seed, struct srdlab_tap **tap)
{
	const int error = node < SRDLAB_MAX_NODES ? map_file(path, O_CREAT | O_EXCL, tap) : -EINVAL;

	if (!error) {
		(*tap)->node = node;
		(*tap)->seed = seed;
		(*tap)->magic = MAGIC;
	}
	return error;
}

int tap_open(const char *path, struct srdlab_tap **tap)
{
	const int error = map_file(path, 0, tap);

	if (error || (*tap)->magic == MAGIC)
		return error;
	srdlab_tap_close(*tap);
	return -EPROTO;
}

void srdlab_tap_close(struct srdlab_tap *tap)
{
	munmap(tap, sizeof(*tap));
}

static bool can_carry_out(const struct srdlab_fault *fault)
{
#define AS_BIT(name) | 1U << VERB_##name
	if (fault->nics)
		return false;
	if (fault->kind == SRDLAB_FAULT_FAIL)
		return (0 TAPPED_VERBS(AS_BIT)) >> fault->verb & 1;
	return fault->kind == SRDLAB_FAULT_MR_EXHAUSTED || fault->kind == SRDLAB_FAULT_NO_P2P;
}

static uint32_t rules_added(const struct srdlab_tap *tap)
{
	const uint32_t claimed = load_acquire(&tap->rule_count);

	return MIN(claimed, SRDLAB_MAX_FAULTS);
}

int srdlab_tap_fault_add(struct srdlab_tap *tap, const struct srdlab_fault *fault)
{
	uint32_t index;

	if (!fault_valid(fault, SRDLAB_MAX_NODES))
		return -EINVAL;
	if (!can_carry_out(fault))
		return -EOPNOTSUPP;
	index = atomic_fetch_add(&tap->rule_count, 1);
	if (index >= SRDLAB_MAX_FAULTS)
		return -ENOSPC;
	rule_activate(&tap->rules[index], fault);
	return (int)index + 1;
}

int srdlab_tap_fault_remove(struct srdlab_tap *tap, int id)
{
	return id >= 1 && (uint32_t)id <= rules_added(tap) && atomic_exchange(&tap->rules[id - 1].active, false) ?
		       0 :
		       -ENOENT;
}

int srdlab_tap_fault_get(const struct srdlab_tap *tap, int id, struct srdlab_fault_state *state)
{
	if (id < 1 || (uint32_t)id > rules_added(tap))
		return -ENOENT;
	rule_get_state(&tap->rules[id - 1], tap->node + 1, state);
	return 0;
}

int tap_fault_command(struct srdlab_tap *tap, const struct command_facts *facts)
{
	for (uint32_t id = 1; id <= rules_added(tap); id++) {
		struct rule *rule = &tap->rules[id - 1];
		const int error = load_acquire(&rule->active) ? fault_error_for(&rule->fault, tap->node, facts) : 0;
		struct decision decision;

		if (error && rule_fires(rule, tap->seed, id, tap->node, &decision))
			return error;
	}
	return 0;
}

uint64_t srdlab_tap_packet_count(const struct srdlab_tap *tap, uint8_t type)
{
	return load_relaxed(&tap->packets[type]);
}

void tally_add(struct tally *tally, int64_t requests, uint64_t length)
{
	add_relaxed(&tally->requests, requests);
	add_relaxed(&tally->bytes, requests * length);
}

static struct srdlab_tap_tally read_tally(const struct tally *tally)
{
	return (struct srdlab_tap_tally){ load_relaxed(&tally->requests), load_relaxed(&tally->bytes),
					  load_relaxed(&tally->errors) };
}

struct srdlab_tap_tally srdlab_tap_sent(const struct srdlab_tap *tap, enum srdlab_op op)
{
	return op < ARRAY_SIZE(tap->sent) ? read_tally(&tap->sent[op]) : (struct srdlab_tap_tally){ 0 };
}

struct srdlab_tap_tally srdlab_tap_received(const struct srdlab_tap *tap)
{
	return read_tally(&tap->received);
}

uint64_t srdlab_tap_post_count(const struct srdlab_tap *tap)
{
	return load_relaxed(&tap->post_count);
}

uint64_t tap_log(struct srdlab_tap *tap, const struct srdlab_post *post)
{
	const uint64_t index = add_relaxed(&tap->post_count, 1);
	struct logged_post *entry = &tap->posts[index % SRDLAB_TAP_POSTS];

	store_relaxed(&entry->number, 0);
	atomic_thread_fence(memory_order_release);
	entry->post = *post;
	store_release(&entry->number, index + 1);
	return index;
}

void tap_log_failure(struct srdlab_tap *tap, uint64_t index, uint8_t status)
{
	struct logged_post *entry = &tap->posts[index % SRDLAB_TAP_POSTS];

	if (load_relaxed(&entry->number) == index + 1)
		entry->post.status = status;
}

int srdlab_tap_post_get(const struct srdlab_tap *tap, uint64_t index, struct srdlab_post *post)
{
	const struct logged_post *entry = &tap->posts[index % SRDLAB_TAP_POSTS];

	if (load_acquire(&entry->number) != index + 1)
		return -ENOENT;
	*post = entry->post;
	atomic_thread_fence(memory_order_acquire);
	return load_relaxed(&entry->number) == index + 1 ? 0 : -ENOENT;
}
