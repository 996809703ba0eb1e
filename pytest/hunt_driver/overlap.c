/*
 * Evidence for whether an operation overlaps a disruption. A provider learns of a packet or of a failed work request
 * only when it polls, and may take just a batch of the card's CQ each time, so both are news for several polls.
 */
#include "driver.h"

/* Enough to empty a full CQ of a hunt, at 16 entries a poll. */
#define POLLS_TO_CATCH_UP 32
/* srd's local transport looks for new links about once in a millisecond. */
#define LOCAL_CATCH_UP_NS (2 * NS_PER_MS)

static uint32_t polls_until_errors_end;

void hunt_device_errors_check(void)
{
	static uint64_t seen;
	uint64_t errors = 0;

	for (const uint8_t *status = hunt_shared->fault_statuses; *status; status++)
		errors += srdlab_status_count(hunt_fabric, hunt_self, *status);
	if (errors == seen)
		return;
	if (!polls_until_errors_end)
		hunt_append((struct hunt_event){ .kind = HUNT_EVENT_ERRORS_BEGIN, .step = HUNT_NONE });
	polls_until_errors_end = POLLS_TO_CATCH_UP;
	seen = errors;
}

void hunt_note_empty_poll(void)
{
	/* The events from first to end came before the polls that are being counted. */
	static uint32_t first, end, polls;
	static uint64_t since_ns;

	if (polls_until_errors_end && !--polls_until_errors_end)
		hunt_append((struct hunt_event){ .kind = HUNT_EVENT_ERRORS_END, .step = HUNT_NONE });
	if (first < end && (++polls < POLLS_TO_CATCH_UP ||
			    (hunt_shared->one_node && srdlab_sched_now_ns() - since_ns < LOCAL_CATCH_UP_NS)))
		return;
	while (first < end)
		hunt_shared->events[first++].polled_by[hunt_self] = hunt_shared->event_count;
	end = hunt_shared->event_count;
	polls = 0;
	since_ns = srdlab_sched_now_ns();
}
