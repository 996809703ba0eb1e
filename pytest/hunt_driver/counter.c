/* The endpoint's counters. Only they tell that an inject call's operation has ended. */
#include <string.h>

#include "driver.h"

enum { SENDS, RECEIVES, READS, WRITES, COUNTERS };

static const uint64_t FLAGS[COUNTERS] = { FI_SEND, FI_RECV, FI_READ, FI_WRITE };

static struct counter {
	struct fid_cntr *fid;
	uint64_t expected; /* successes and errors */
	bool awaits_injects;
} counters[COUNTERS];

void hunt_counters_open(void)
{
	for (size_t i = 0; i < COUNTERS; i++) {
		MUST(fi_cntr_open, hunt_res.domain, &(struct fi_cntr_attr){ 0 }, &counters[i].fid, NULL);
		MUST(fi_ep_bind, hunt_res.ep, &counters[i].fid->fid, FLAGS[i]);
	}
}

void hunt_counters_close(void)
{
	for (size_t i = 0; i < COUNTERS && counters[i].fid; i++)
		MUST(fi_close, &counters[i].fid->fid);
	memset(counters, 0, sizeof(counters));
}

/* Reading a counter makes progress, so its value lies between the CQ entries read before and those read after. */
void hunt_counters_record(void)
{
	for (size_t i = 0; i < COUNTERS && counters[i].fid; i++) {
		struct hunt_event event = { .kind = HUNT_EVENT_COUNTER,
					    .step = HUNT_NONE,
					    .flags = FLAGS[i],
					    .since = hunt_shared->event_count };

		event.length = CALL(fi_cntr_read, counters[i].fid);
		event.data = CALL(fi_cntr_readerr, counters[i].fid);
		hunt_cq_drain();
		hunt_record(event);
	}
}

/* NULL for a step that cannot be an inject call. */
static struct counter *counter_of(const struct hunt_step *step)
{
	if (step->action == HUNT_ACTION_WRITE || step->action == HUNT_ACTION_ADD)
		return &counters[WRITES];
	return step->action == HUNT_ACTION_SEND ? &counters[SENDS] : NULL;
}

void hunt_counters_expect(uint16_t index)
{
	struct counter *counter = counter_of(&hunt_shared->steps[index]);

	if (counter) {
		counter->expected++;
		counter->awaits_injects |= !hunt_shared->steps[index].completion;
		hunt_ops[index].awaits_counter = !hunt_shared->steps[index].completion;
	}
}

static void end_injects(struct counter *counter)
{
	counter->awaits_injects = false;
	for (uint32_t index = 0; index < hunt_shared->step_count; index++) {
		if (hunt_ops[index].outstanding && hunt_ops[index].awaits_counter &&
		    counter_of(&hunt_shared->steps[index]) == counter) {
			hunt_record((struct hunt_event){ .kind = HUNT_EVENT_COUNTED, .step = index });
			hunt_op_release(index, true);
		}
	}
}

void hunt_injects_poll(void)
{
	for (struct counter *counter = counters; counter < counters + COUNTERS; counter++) {
		uint64_t ended;

		if (!counter->awaits_injects)
			continue;
		ended = CALL(fi_cntr_read, counter->fid);
		ended += CALL(fi_cntr_readerr, counter->fid);
		hunt_cq_drain();
		if (ended >= counter->expected)
			end_injects(counter);
	}
}
