/* Completion counters: pairs of words in the program's memory, in which the card counts successes and errors. */
#ifndef SIM_DEVICE_COMP_CNTR_H
#define SIM_DEVICE_COMP_CNTR_H

#include "device/work_request.h"

/* As a p5en's card reports them. */
#define MAX_COMP_CNTRS 512
#define COMP_CNTR_MAX_VALUE 0x7fffffff
#define COMP_CNTR_OPS ((1 << COUNTED_OPS) - 1 - (1 << COUNTED_REMOTE_READ))

enum comp_cntr_entry { COMP_CNTR_SUCCESSES, COMP_CNTR_ERRORS, COMP_CNTR_ENTRIES };

struct comp_cntr {
	struct object obj;
	uint32_t users; /* pairs of a QP and an operation */
	uint64_t values[COMP_CNTR_ENTRIES];
	struct external_memory words[COMP_CNTR_ENTRIES]; /* the card only ever writes them */
};

/* On success, the counter owns the words' mappings. */
int sim_comp_cntr_create(struct engine *engine, struct context *context,
			 const struct external_memory words[COMP_CNTR_ENTRIES], struct comp_cntr **cntr);
int sim_comp_cntr_destroy(struct comp_cntr *cntr);
int sim_comp_cntr_modify(struct engine *engine, struct comp_cntr *cntr, enum comp_cntr_entry entry, bool add,
			 uint64_t value);
/* ops has a bit for each enum counted_op. */
int sim_comp_cntr_attach(struct comp_cntr *cntr, struct qp *qp, uint32_t ops);
void sim_comp_cntr_detach_all(struct qp *qp);

void sim_comp_cntr_count_cqe(struct engine *engine, const struct qp *qp, const struct cqe *cqe);
/* Ends a read, or a write without immediate, whose data has arrived. Its target gets no CQE, but may count it. */
bool sim_comp_cntr_finish_rdma(struct engine *engine, struct work_request *wr);
/* In the target's process. */
void sim_comp_cntr_count_write(struct engine *engine, const struct inbox_entry *entry);

#endif
