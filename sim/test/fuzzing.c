#include "test/fuzzing.h"

#include <string.h>

#define OBJECTS 3

struct srdlab_fabric *the_fabric;
struct engine engines[NODES];

static const uint8_t *script, *script_end;

bool script_has_more(void)
{
	return script < script_end;
}

uint64_t take(size_t size)
{
	uint64_t value = 0;

	size = MIN(size, (size_t)(script_end - script));
	memcpy(&value, script, size);
	script += size;
	return value;
}

void alter(void *bytes, size_t size)
{
	static const uint64_t limits[] = { 0, 1, MTU, UINT16_MAX, INT32_MAX, UINT32_MAX, INT64_MAX, UINT64_MAX };
	const uint8_t how = take(1);
	const size_t offset = take(1) * sizeof(uint16_t) % (size ?: 1);
	const size_t width = MIN((size_t)1 << how / 4 % 4, size - offset);
	uint64_t value = 0;

	memcpy(&value, (char *)bytes + offset, width);
	if (how % 4 == 0)
		value += (int8_t)take(1);
	else if (how % 4 == 1)
		value ^= 1ULL << take(1) % (8 * width ?: 1);
	else
		value = how % 4 == 2 ? limits[how / 16 % ARRAY_SIZE(limits)] : take(width);
	memcpy((char *)bytes + offset, &value, width);
}

void add_some_fault(void)
{
	/* Not the kinds that end a card, since the fuzzers require a CQE for each work request. */
	const enum srdlab_fault_kind kind = SRDLAB_FAULT_MR_EXHAUSTED + take(1) % SRDLAB_FAULT_UNKNOWN_AH;
	const uint8_t bits = take(1);
	struct srdlab_fault fault;

	srdlab_fault_init(&fault, kind == SRDLAB_FAULT_KILL ? SRDLAB_FAULT_CHAOS : kind);
	fault.every = bits % 2 + 1;
	fault.on_completion = fault.delivered = bits & 2;
	fault.packets[1] = bits & 4 ? UINT64_MAX : 0;
	fault.time_ns = bits & 8 ? NS_PER_US : 0;
	fault.passed = fault.offset = bits / 16 % 4;
	fault.status = fault.error = fault.verb = bits / 16 + 1;
	REQUIRE(srdlab_fault_add(the_fabric, &fault) > 0);
}

static struct srdlab_profile profile_for(uint8_t bits)
{
	return (struct srdlab_profile){
		.device_id = bits & 1 ? FIRST_GENERATION : FIRST_GENERATION + 2,
		.comp_vectors = 1,
		.sub_cqs = 2,
		.max_contexts = OBJECTS,
		.max_pd = OBJECTS,
		.max_ah = OBJECTS,
		.max_qp = OBJECTS,
		.max_cq = OBJECTS,
		.max_mr = OBJECTS,
		.max_cqe = 8UL * DEPTH,
		.max_mr_size = 1 << 16,
		.max_mr_pages = 16,
		.max_sq_wr = DEPTH,
		.max_rq_wr = DEPTH,
		.max_sq_sge = MAX_SEND_SGE,
		.max_rq_sge = MAX_RECV_SGE,
		.max_llq_size = DEPTH * sizeof(struct wqe),
		.max_tx_batch = DEPTH / 2,
		.inline_size = MAX_INLINE,
		.inline_size_ex = MAX_WIDE_INLINE,
		.mtu = MTU,
		.max_rdma_size = 3UL * MTU,
		.rdma_read = (bits & 6) != 6,
		.rdma_write = !(bits & 4),
		.unsolicited_write_recv = true,
		.rnr_retry = true,
		.comp_counters = true,
		.request_id_64 = true,
		.cq_external_memory = true,
		.rnr_delay_ns = NS_PER_US,
		.transport_timeout_ns = NS_PER_MS,
	};
}

static void open_fabric(uint8_t bits)
{
	const struct srdlab_profile profiles[NODES] = { profile_for(bits), profile_for(bits >> 3) };
	const struct srdlab_config config = { .nodes = NODES,
					      .nics = 1,
					      .profiles = profiles,
					      .virtual_clock = true,
					      .trace_bytes = bits & 64 ? 4096 : 0 };

	REQUIRE(!srdlab_create(&config, &the_fabric));
	for (uint32_t node = 0; node < NODES; node++)
		sim_engine_init(&engines[node], the_fabric->model, sim_attach_process(the_fabric->model, node), node);
}

static void close_fabric(void)
{
	for (uint32_t node = 0; node < NODES; node++) {
		for (enum object_kind kind = 0; kind < OBJECT_KINDS; kind++)
			REQUIRE(!sim_object_next(the_fabric->model, sim_card_at(the_fabric->model, node, 0), kind,
						 &(uint32_t){ 0 }));
		REQUIRE(!engines[node].waiting.occupied);
		/* glibc keeps a list of the robust mutexes that a thread holds. */
		sim_process_unlock_slot(engines[node].self);
	}
	srdlab_close(the_fabric);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	script = data;
	script_end = data + size;
	open_fabric(take(1));
	play_script();
	close_fabric();
	return 0;
}
