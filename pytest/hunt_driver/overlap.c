/*
 * Evidence for whether an operation overlaps a disruption. A provider learns of a packet or of a failed work request
 * only when it polls, and may take just a batch of the card's CQ each time, so both are news for several polls.
 */
#include "driver.h"

/* Fewer entries than any provider takes from the card's CQ in one poll. */
#define LEAST_BATCH 8
/* No card shows what a local transport holds. srd's looks for new links after 16 polls and a millisecond. */
#define LOCAL_POLLS 32
#define LOCAL_NS (2 * NS_PER_MS)

static uint64_t unpolled; /* the most entries that the card's CQs can still hold */
static uint64_t polls_until_errors_end;

/* How many more polls it takes the provider to learn of all that its card has reported. */
static uint64_t polls_to_catch_up(void)
{
	static uint64_t seen;
	const uint64_t written = srdlab_sched_cqes_written();

	/* The count starts again with a new endpoint's CQ. */
	unpolled += written < seen ? written : written - seen;
	seen = written;
	return 2 + unpolled / LEAST_BATCH + (hunt_shared->one_node ? LOCAL_POLLS : 0);
}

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
	polls_until_errors_end = polls_to_catch_up();
	seen = errors;
}

void hunt_note_empty_poll(void)
{
	/* The events from first to end came before the polls that are being counted. */
	static uint32_t first, end;
	static uint64_t polls_left, since_ns;

	unpolled -= MIN(unpolled, LEAST_BATCH);
	if (polls_until_errors_end && !--polls_until_errors_end)
		hunt_append((struct hunt_event){ .kind = HUNT_EVENT_ERRORS_END, .step = HUNT_NONE });
	polls_left -= polls_left > 0;
	if (first < end && (polls_left || (hunt_shared->one_node && srdlab_sched_now_ns() - since_ns < LOCAL_NS)))
		return;
	while (first < end)
		hunt_shared->events[first++].polled_by[hunt_self] = hunt_shared->event_count;
	end = hunt_shared->event_count;
	polls_left = polls_to_catch_up();
	since_ns = srdlab_sched_now_ns();
}
