/*
 * The long tail of chaos. A lost packet comes again long after its successors, when the peer has acted on those. So a
 * request in the tail is held for a quarter of the tail's time, and if a later request goes to the same peer, until the
 * whole time after that.
 *
 * A correct program waits out each such hold, so the odds fall as a process goes on: the number of holds grows with the
 * logarithm of the number of requests. Writes are counted apart, since they may begin after any number of sends.
 */
#include "device/engine.h"
#include "device/faults.h"

#define DEFAULT_TAIL_NS (20 * NS_PER_MS)
/* The odds of a process's Nth request are p * ODDS_SCALE / (N + ODDS_OFFSET), until N has reached SETTLED_AFTER. */
#define ODDS_SCALE 8
#define ODDS_OFFSET 3
#define SETTLED_AFTER 32768
#define MAX_ODDS 0.5
/* A stream of later requests ends the hold after this many of them, or after this many times the tail's time. */
#define MAX_PASSES 1024
#define MAX_TAILS 4

bool sim_tail_draw(struct engine *engine, const struct srdlab_fault *fault, const struct work_request *wr,
		   uint64_t draw)
{
	uint32_t *seen = &engine->seen_by_tail[wr->op == SRDLAB_OP_WRITE || wr->op == SRDLAB_OP_WRITE_IMM];
	const double odds = fault->probability * ODDS_SCALE / (*seen + ODDS_OFFSET);

	*seen += *seen < SETTLED_AFTER;
	return sim_draw_hits(mix(draw, 1), MIN(odds, MAX_ODDS));
}

void sim_tail_extend(struct engine *engine, struct work_request *held, const struct work_request *later)
{
	if (held->qp == later->qp && held->to_card == later->to_card && held->wqe.qpn == later->wqe.qpn)
		held->wait.due_ns = MIN(sim_fabric_now_ns(engine->fabric) + held->wait.tail_ns, held->wait.tail_end_ns);
}

bool sim_tail_hold(struct engine *engine, const struct srdlab_fault *fault, struct work_request *wr)
{
	const uint64_t now_ns = sim_fabric_now_ns(engine->fabric);
	const uint64_t tail_ns = MIN(fault->tail_ns ?: DEFAULT_TAIL_NS, (NEVER - now_ns) / MAX_TAILS);

	/* Else two requests in the tail would leave in order. */
	for_each_blocked(engine, earlier, next)
		if (earlier->wait.tail_ns)
			sim_tail_extend(engine, earlier, wr);
	wr->wait.tail_ns = tail_ns;
	wr->wait.tail_end_ns = now_ns + MAX_TAILS * tail_ns;
	wr->wait.passes_left = MAX_PASSES;
	return sim_wr_wait(wr, SRDLAB_WAIT_HELD, now_ns + tail_ns / 4);
}
