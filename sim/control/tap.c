/* The control API: the reader's end of a tap. */
#include <errno.h>
#include <string.h>

#include "tap/file.h"

int srdlab_tap_create(const char *path, uint32_t node, uint64_t seed, struct srdlab_tap **tap)
{
	return sim_tap_create(path, node, seed, tap);
}

void srdlab_tap_close(struct srdlab_tap *tap)
{
	sim_tap_close(tap);
}

int srdlab_tap_add_card(struct srdlab_tap *tap, const uint8_t gid[16], uint32_t node)
{
	const uint32_t count = load_relaxed(&tap->card_count);

	if (node >= SRDLAB_MAX_NODES)
		return -EINVAL;
	if (count == SRDLAB_MAX_CARDS)
		return -ENOSPC;
	memcpy(tap->cards[count].gid, gid, sizeof(tap->cards[count].gid));
	tap->cards[count].node = node;
	store_release(&tap->card_count, count + 1);
	return 0;
}

static bool tap_supports(const struct srdlab_fault *fault)
{
#define AS_BIT(name) | 1U << VERB_##name
	if (fault->nics)
		return false;
	if (fault->kind == SRDLAB_FAULT_FAIL)
		return (0 TAPPED_VERBS(AS_BIT)) >> fault->verb & 1;
	return fault->kind == SRDLAB_FAULT_MR_EXHAUSTED || fault->kind == SRDLAB_FAULT_NO_P2P;
}

int srdlab_tap_fault_add(struct srdlab_tap *tap, const struct srdlab_fault *fault)
{
	if (!sim_fault_valid(fault, SRDLAB_MAX_NODES))
		return -EINVAL;
	return tap_supports(fault) ? sim_rule_table_add(&tap->rules, fault) : -EOPNOTSUPP;
}

int srdlab_tap_fault_remove(struct srdlab_tap *tap, int id)
{
	return sim_rule_table_remove(&tap->rules, id);
}

int srdlab_tap_fault_get(const struct srdlab_tap *tap, int id, struct srdlab_fault_state *state)
{
	return sim_rule_table_get(&tap->rules, id, tap->node + 1, state);
}

uint64_t srdlab_tap_packet_count(const struct srdlab_tap *tap, uint8_t type)
{
	return load_relaxed(&tap->packets[type]);
}

static struct srdlab_tap_tally read_counters(const struct tap_counters *counters)
{
	return (struct srdlab_tap_tally){ load_relaxed(&counters->requests), load_relaxed(&counters->bytes),
					  load_relaxed(&counters->errors) };
}

struct srdlab_tap_tally srdlab_tap_sent(const struct srdlab_tap *tap, enum srdlab_op op)
{
	return op < ARRAY_SIZE(tap->sent) ? read_counters(&tap->sent[op]) : (struct srdlab_tap_tally){ 0 };
}

struct srdlab_tap_tally srdlab_tap_received(const struct srdlab_tap *tap)
{
	return read_counters(&tap->received);
}

uint64_t srdlab_tap_post_count(const struct srdlab_tap *tap)
{
	return load_relaxed(&tap->post_count);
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
