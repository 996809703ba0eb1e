/*
 * A work request's time on the wire, in a run that has model->wire set. Each arrow is a wait:
 *
 *     initiator                                target
 *     (its turn in the QP)
 *        | ---- first packet ----------------> |   a send; the start of a write; the request of a read
 *        | <--- pieces, in any order --------> |   the rest of an RDMA transfer
 *        | <--- acknowledgement -------------- |
 *
 * The pieces follow the first packet back to back, so they wait for the links and not for a path.
 */
#ifndef SIM_DEVICE_FLIGHT_H
#define SIM_DEVICE_FLIGHT_H

#include "device/work_request.h"

/* These three return false while the work request has to wait, as a state's handler does. */

/* Takes the current attempt to the target. */
bool sim_flight_to_target(struct engine *engine, struct work_request *wr);
/* Sets copied and copy_end to the next piece of an RDMA transfer, which must have one left. */
bool sim_flight_next_piece(struct engine *engine, struct work_request *wr);
/* Brings the target's answer back, if the work request got that far. */
bool sim_flight_to_initiator(struct engine *engine, struct work_request *wr);

/* Cuts an RDMA transfer that its target has accepted into pieces. */
void sim_flight_cut(struct engine *engine, struct work_request *wr);

#endif
