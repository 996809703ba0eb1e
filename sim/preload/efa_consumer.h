/* How many CQEs libfabric's efa provider has read from a ring, which its doorbell does not tell. */
#ifndef SIM_PRELOAD_EFA_CONSUMER_H
#define SIM_PRELOAD_EFA_CONSUMER_H

#include <rdma/fi_eq.h>

/* For a CQ that any provider has just opened. If it has such a count, the model's CQ is given its address. */
void sim_efa_consumer_find(const struct fid_cq *opened);

#endif
