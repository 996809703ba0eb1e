#include "device/flight.h"

#include "device/engine.h"
#include "device/link.h"

#define WIRE_STREAM 0x77697265
/* A transfer has this many pieces, unless they would be smaller than a packet or larger than MAX_PIECE_PACKETS. */
#define USUAL_PIECES 8
#define MAX_PIECE_PACKETS 128
/* No piece ends within an aligned block of this size, which a card with in_order_128 places in order. */
#define PIECE_ALIGNMENT 128

enum choice { CHOICE_PATH_OUT, CHOICE_PATH_BACK, CHOICE_FIRST_PIECE, CHOICE_STRIDE };

/* Depends on which request of which QP this is, and not on what other requests have drawn. */
static uint64_t draw(const struct engine *engine, const struct work_request *wr, enum choice choice)
{
	const uint64_t of_qp = mix(mix(mix(engine->fabric->seed, WIRE_STREAM), wr->qp->card->index), wr->qp->obj.index);

	return mix(mix(mix(of_qp, wr->sequence), wr->rnr_naks), choice);
}

static struct card *target_card(const struct engine *engine, const struct work_request *wr)
{
	return &engine->model->cards[wr->to_card];
}

/* A process that runs late catches up: each leg starts when the last one was due, and not when that was noticed. */
static uint64_t wire_time_ns(const struct engine *engine)
{
	return engine->waiting.resumed_at_ns ?: sim_fabric_now_ns(engine->fabric);
}

static struct load first_packet(const struct work_request *wr)
{
	return (struct load){ wr->op == SRDLAB_OP_READ ? 0 : MIN(wr->length, wr->qp->card->profile.mtu), 1 };
}

static bool depart(struct engine *engine, struct work_request *wr, uint64_t now_ns)
{
	struct card *from = wr->qp->card, *to = target_card(engine, wr);
	const uint64_t through_ns = sim_link_reserve(from, to, first_packet(wr), now_ns);

	wr->leg = LEG_OUT;
	return sim_wr_wait(wr, SRDLAB_WAIT_WIRE,
			   through_ns + sim_link_path_ns(from, to, draw(engine, wr, CHOICE_PATH_OUT)));
}

/* A QP's backlog stays in the QP. If all of it were queued at the links at once, no other QP would get between. */
static bool take_turn(struct engine *engine, struct work_request *wr)
{
	struct qp *qp = wr->qp;
	const uint64_t now_ns = wire_time_ns(engine), turn_ns = MAX(now_ns, qp->next_turn_ns);

	/* A program that does not poll leaves its packets to the progress thread. */
	if (!engine->waiting.timed && !wr->wait.queued)
		sim_process_wake_if_asked(engine->self);
	qp->next_turn_ns = turn_ns + sim_link_time_ns(qp->card, first_packet(wr));
	if (turn_ns == now_ns)
		return depart(engine, wr, now_ns);
	wr->leg = LEG_TURN;
	return sim_wr_wait(wr, SRDLAB_WAIT_WIRE, turn_ns);
}

bool sim_flight_to_target(struct engine *engine, struct work_request *wr)
{
	if (wr->leg == LEG_NONE)
		return take_turn(engine, wr);
	if (wr->leg == LEG_TURN)
		return depart(engine, wr, wire_time_ns(engine));
	wr->leg = LEG_AT_TARGET;
	return true;
}

bool sim_flight_to_initiator(struct engine *engine, struct work_request *wr)
{
	uint64_t path_ns;

	if (wr->leg != LEG_AT_TARGET || wr->qp->datagram)
		return true;
	path_ns = sim_link_path_ns(target_card(engine, wr), wr->qp->card, draw(engine, wr, CHOICE_PATH_BACK));
	wr->leg = LEG_BACK;
	return sim_wr_wait(wr, SRDLAB_WAIT_WIRE, wire_time_ns(engine) + path_ns);
}

static uint32_t greatest_common_divisor(uint32_t one, uint32_t other)
{
	while (other) {
		const uint32_t rest = one % other;

		one = other;
		other = rest;
	}
	return one;
}

static uint64_t mtu_of_data(const struct engine *engine, const struct work_request *wr)
{
	return (wr->op == SRDLAB_OP_READ ? target_card(engine, wr) : wr->qp->card)->profile.mtu;
}

void sim_flight_cut(struct engine *engine, struct work_request *wr)
{
	const uint64_t destination = wr->op == SRDLAB_OP_READ ? wr->sgl[0].address : wr->wqe.rdma.remote.address;
	const uint64_t mtu = mtu_of_data(engine, wr);
	const uint64_t packets = MIN(howmany(wr->length, mtu * USUAL_PIECES), MAX_PIECE_PACKETS);
	struct pieces *pieces = &wr->pieces;

	*pieces = (struct pieces){ .size = wr->length, .count = 1, .stride = 1 };
	if (wr->length > mtu) {
		pieces->size = MAX(packets * mtu / PIECE_ALIGNMENT, 1) * PIECE_ALIGNMENT;
		pieces->lead = destination % PIECE_ALIGNMENT;
		pieces->count = howmany((uint64_t)pieces->lead + wr->length, pieces->size);
		pieces->next = draw(engine, wr, CHOICE_FIRST_PIECE) % pieces->count;
		pieces->stride = draw(engine, wr, CHOICE_STRIDE) % pieces->count;
		while (greatest_common_divisor(pieces->stride, pieces->count) != 1)
			pieces->stride++;
	}
	pieces->bytes_left = wr->length;
	wr->copy_end = 0;
}

/* What the links carry while the bytes that have arrived grow from before to after, besides the first packet. */
static struct load load_between(const struct work_request *wr, uint64_t mtu, uint64_t before, uint64_t after)
{
	before = MAX(before, first_packet(wr).bytes);
	after = MAX(after, before);
	return (struct load){ after - before, howmany(after, mtu) - howmany(before, mtu) };
}

bool sim_flight_next_piece(struct engine *engine, struct work_request *wr)
{
	struct card *initiator = wr->qp->card, *target = target_card(engine, wr);
	struct pieces *pieces = &wr->pieces;
	const uint64_t start = (uint64_t)pieces->next * pieces->size, arrived = wr->length - pieces->bytes_left;
	const bool read = wr->op == SRDLAB_OP_READ;
	struct load load;

	wr->copied = MAX(start, pieces->lead) - pieces->lead;
	wr->copy_end = MIN(start + pieces->size - pieces->lead, wr->length);
	pieces->next = (pieces->next + pieces->stride) % pieces->count;
	pieces->bytes_left -= wr->copy_end - wr->copied;

	load = load_between(wr, mtu_of_data(engine, wr), arrived, wr->length - pieces->bytes_left);
	if (!load.bytes)
		return true;
	return sim_wr_wait(
		wr, SRDLAB_WAIT_WIRE,
		sim_link_reserve(read ? target : initiator, read ? initiator : target, load, wire_time_ns(engine)));
}
