#include "control/layout.h"

#include <string.h>
#include <sys/random.h>

#include "device/bounce.h"
#include "device/comp_cntr.h"
#include "device/inbox_lock.h"

static bool within(uint64_t value, uint64_t low, uint64_t high)
{
	return value >= low && value <= high;
}

/* Only what the layout and the ring formats depend on. */
static bool profile_fits(const struct srdlab_profile *profile)
{
	return within(profile->max_contexts, 1, 4096) && within(profile->max_pd, 1, 4096) &&
	       within(profile->max_ah, 1, UNKNOWN_AH) && within(profile->max_qp, 1, 4096) &&
	       within(profile->max_cq, 1, 8192) && within(profile->max_cqe, 1, 32768) &&
	       within(profile->max_mr, 1, 1 << 20) && within(profile->max_sq_wr, 1, 32768) &&
	       within(profile->max_rq_wr, 1, 32768) && within(profile->max_sq_sge, 1, MAX_SEND_SGE) &&
	       within(profile->max_rq_sge, 1, MAX_RECV_SGE) && within(profile->sub_cqs, 1, MAX_SUB_CQS) &&
	       within(profile->max_llq_size, WQE_SIZE, 4 << 20) && within(profile->mtu, 1, MAX_MTU) &&
	       profile->inline_size <= MAX_INLINE && profile->inline_size_ex <= MAX_WIDE_INLINE;
}

bool sim_layout_fits(const struct srdlab_config *config)
{
	if (!within(config->nodes, 1, SRDLAB_MAX_NODES) || !within(config->nics, 1, SRDLAB_MAX_NICS) ||
	    config->nodes * config->nics > SRDLAB_MAX_CARDS || config->accels > SRDLAB_MAX_ACCELS || !config->profiles)
		return false;
	for (uint32_t node = 0; node < config->nodes; node++)
		if (!profile_fits(&config->profiles[node]))
			return false;
	return true;
}

static void lay_out_card(struct fabric *fabric, struct card *card, uint32_t card_count)
{
	const struct srdlab_profile *profile = &card->profile;
	const uint64_t page = fabric->page_size;
	const struct {
		uint64_t capacity, size;
	} tables[OBJECT_KINDS] = {
		[OBJECT_CONTEXT] = { profile->max_contexts, sizeof(struct context) },
		[OBJECT_PD] = { profile->max_pd, sizeof(struct pd) + card_count * sizeof(uint16_t) },
		[OBJECT_AH] = { profile->max_ah, sizeof(struct ah) },
		[OBJECT_MR] = { profile->max_mr, sizeof(struct mr) },
		[OBJECT_CQ] = { profile->max_cq, sizeof(struct cq) },
		[OBJECT_COMP_CNTR] = { profile->comp_counters ? MAX_COMP_CNTRS : 0, sizeof(struct comp_cntr) },
		[OBJECT_QP] = { profile->max_qp, sizeof(struct qp) },
	};

	for (int kind = 0; kind < OBJECT_KINDS; kind++) {
		card->tables[kind].capacity = tables[kind].capacity;
		card->tables[kind].slots =
			sim_fabric_add_array(fabric, tables[kind].capacity, align_up(tables[kind].size, CACHE_LINE));
	}
	card->qp_counters = sim_fabric_add_array(fabric, profile->max_qp, sizeof(struct qp_counters));
	card->received = sim_fabric_add_array(fabric, MAX_PROCESSES, CACHE_LINE);
	card->key_index_bits = ceil_log2(profile->max_mr);

	/* A QP: doorbell page, send ring, receive ring, work requests. A CQ: doorbell page, rings. */
	card->rq_offset = page + align_up(profile->max_llq_size, page);
	card->wrs_offset = card->rq_offset + align_up(profile->max_rq_wr * sizeof(struct rx_desc), page);
	card->qp_memory = sim_fabric_add_array(
		fabric, profile->max_qp,
		align_up(card->wrs_offset + profile->max_sq_wr * sizeof(struct work_request), page));
	card->cq_memory = sim_fabric_add_array(
		fabric, profile->max_cq,
		page + align_up((profile->sub_cqs * sizeof(struct cqe)) << ceil_log2(profile->max_cqe), page));
}

/* A link-local EUI-64 address, as on EC2, made of the run's id and the card's index. */
static void make_gid(uint8_t gid[16], uint32_t run_id, uint32_t index)
{
	const uint8_t bytes[16] = {
		0xfe, 0x80, [8] = run_id >> 24, run_id >> 16, run_id >> 8, 0xff, 0xfe, run_id, index >> 8, index,
	};

	memcpy(gid, bytes, sizeof(bytes));
}

static void lay_out_inboxes(struct model *model)
{
	struct fabric *fabric = &model->fabric;

	model->segments = sim_fabric_add_array(fabric, SEGMENTS, SEGMENT_SIZE);
	model->bounce_buffers =
		sim_fabric_add_array(fabric, MAX_PROCESSES, align_up(sizeof(struct bounce), fabric->page_size));
	if (getrandom(&model->inbox_salt, sizeof(model->inbox_salt), GRND_NONBLOCK) < 0)
		model->inbox_salt = mix(fabric->start_ns, fabric->launcher_pid);
	for (uint32_t index = 0; index < MAX_PROCESSES; index++)
		sim_inbox_init(model, &model->inboxes[index]);
}

void sim_layout_model(struct model *model, const struct srdlab_config *config)
{
	sim_fabric_init(&model->fabric, config, sizeof(*model));
	model->nics = config->nics;
	model->card_count = config->nodes * config->nics;
	model->wire = config->wire != 0;
	/* Counting the wire as a rule saves the healthy path a branch of its own. */
	model->rules.active = model->wire;
	model->accels = config->accels;
	for (uint32_t accel = 0; accel < config->accels; accel++)
		model->accel_buses[accel] = config->accel_buses ? config->accel_buses[accel] : FIRST_ACCEL_BUS + accel;

	lay_out_inboxes(model);
	model->replacements =
		sim_fabric_add_array(&model->fabric, MAX_PROCESSES,
				     align_up(MAX_REPLACEMENTS * sizeof(struct replacement), model->fabric.page_size));
	for (uint32_t index = 0; index < model->card_count; index++) {
		struct card *card = &model->cards[index];

		card->index = index;
		card->node = index / config->nics;
		card->nic = index % config->nics;
		card->pci_bus = config->nic_buses ? config->nic_buses[card->nic] : FIRST_NIC_BUS + card->nic;
		card->profile = config->profiles[card->node];
		make_gid(card->gid, config->run_id, index);
		lay_out_card(&model->fabric, card, model->card_count);
	}
	sim_trace_init(&model->fabric, &model->trace, config->trace_bytes);
	model->fabric.magic = sim_model_magic();
}
