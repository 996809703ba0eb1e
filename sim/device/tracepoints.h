/* What the card records in the trace. */
#ifndef SIM_DEVICE_TRACEPOINTS_H
#define SIM_DEVICE_TRACEPOINTS_H

#include "device/engine.h"

/* payload is the send as it arrived, or NULL to read it from the send buffers. flags are of enum trace_flag. */
void sim_trace_packet(struct engine *engine, const struct work_request *wr, enum status status, uint8_t flags,
		      const uint8_t *payload);
/* The packet that this process recorded last has not arrived after all. */
void sim_trace_lose_last_packet(struct engine *engine);
/* Records a command, a fault or a misuse as text. */
__attribute__((format(printf, 5, 6))) void sim_trace_note(struct engine *engine, enum trace_kind kind,
							  const struct card *card, uint32_t qpn, const char *format,
							  ...);

static inline void sim_trace_outcome(struct engine *engine, const struct work_request *wr, enum status status,
				     const uint8_t *payload)
{
	if (unlikely(engine->model->trace.capacity))
		sim_trace_packet(engine, wr, status, 0, payload);
}

static inline void sim_trace_rnr_nak(struct engine *engine, const struct work_request *wr)
{
	sim_trace_packet(engine, wr, STATUS_RNR, TRACE_WILL_RETRY, NULL);
}

static inline void sim_trace_drop(struct engine *engine, const struct work_request *wr)
{
	sim_trace_packet(engine, wr, STATUS_OK, TRACE_LOST, NULL);
}

#endif
