/* A test bench: two engines in one process, one on each node, on a virtual clock and with no thread behind them. */
#ifndef SIM_TEST_BENCH_H
#define SIM_TEST_BENCH_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
/* cmocka.h needs those first. */
#include <cmocka.h>

#include "device/engine.h"

#define BENCH_DEPTH 256
#define BENCH_SLOT_SIZE 8192
#define BENCH_RNR_DELAY_NS 1000
#define BENCH_TIMEOUT_NS 50000

struct side {
	struct engine engine;
	struct qp *qp;
	struct ah *ah; /* for the other side */
	struct mr *mr;
	uint16_t sq_written, rq_written;
	uint32_t cq_read;
	uint8_t memory[BENCH_DEPTH][BENCH_SLOT_SIZE];
};

struct bench {
	struct srdlab_fabric *fabric;
	struct side sides[2];
};

extern const struct srdlab_profile bench_profile;

int bench_set_up(void **state);
int bench_tear_down(void **state);
/* Joins the fabric as a new process on that node, with a QP in RTS. */
void side_open(struct side *side, struct srdlab_fabric *fabric, uint32_t node);
/* Both use the memory slot that id names, and ring their doorbell. */
void side_post_receive(struct side *side, uint16_t id);
void side_post_send(struct side *side, uint16_t id, uint32_t length);
/* Between the two sides' memory, at the same offset in both. */
void side_post_rdma(struct side *side, const struct side *target, enum wire_op op, uint32_t offset, uint32_t length);
/* The next CQE, or NULL. Does not run the engine. */
const struct cqe *side_next_completion(struct side *side);
void side_expect_completion(struct side *side, uint16_t id, enum status status);
/* Skips the test where no process would learn of another's death. */
void bench_need_robust_lists(void);

#define ON_BENCH(test) cmocka_unit_test_setup_teardown(test, bench_set_up, bench_tear_down)

#endif
