/*
 * The work requests of one process that have failed with RNR, so that each is recognised when the program posts it
 * again. How often that happens depends on timing, so a resend must not use up any of a rule's random draws.
 */
#ifndef SIM_DEVICE_RESENDS_H
#define SIM_DEVICE_RESENDS_H

#include "device/work_request.h"

#define MAX_REFUSED 4096

/* A hash table. If it is too full to take a request, that request's resend counts as a new request. */
struct refused_table {
	uint32_t used;
	struct refused {
		uint64_t first_draw; /* as in struct work_request */
		uint32_t fingerprint;
		uint16_t resends;
		uint16_t copies; /* refused requests that look alike; 0 while the entry is free */
	} entries[MAX_REFUSED];
};

void sim_resend_expect(struct engine *engine, const struct work_request *wr);
/* If a work request that has just been fetched is a resend, gives it the history of the one that was refused. */
void sim_resend_recognise(struct engine *engine, struct work_request *wr);

#endif
