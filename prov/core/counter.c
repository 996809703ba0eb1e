#include "core/counter.h"

static uint64_t read_value(struct counter *counter, const uint64_t *value)
{
	LOCK(counter->driven.domain);

	driven_progress(&counter->driven);
	return *value;
}

static int change_value(struct counter *counter, uint64_t *value, bool adds, uint64_t amount)
{
	LOCK(counter->driven.domain);

	*value = amount + (adds ? *value : 0);
	driven_wake(&counter->driven);
	return 0;
}

#define ACCESSORS(field) \
	static uint64_t read_##field(struct fid_cntr *fid) \
	{ \
		return read_value(to_counter(&fid->fid), &to_counter(&fid->fid)->field); \
	} \
	static int add_##field(struct fid_cntr *fid, uint64_t amount) \
	{ \
		return change_value(to_counter(&fid->fid), &to_counter(&fid->fid)->field, true, amount); \
	} \
	static int set_##field(struct fid_cntr *fid, uint64_t amount) \
	{ \
		return change_value(to_counter(&fid->fid), &to_counter(&fid->fid)->field, false, amount); \
	}

ACCESSORS(successes)
ACCESSORS(errors)

struct goal {
	const struct counter *counter;
	uint64_t successes, errors_before;
};

static bool is_reached(const void *argument)
{
	const struct goal *goal = argument;

	return goal->counter->successes >= goal->successes || goal->counter->errors != goal->errors_before;
}

static int wait_for(struct fid_cntr *fid, uint64_t threshold, int timeout_ms)
{
	struct counter *counter = to_counter(&fid->fid);
	LOCK(counter->driven.domain);

	if (!driven_wait(&counter->driven, timeout_ms, is_reached,
			 &(struct goal){ counter, threshold, counter->errors }))
		return -FI_ETIMEDOUT;
	return counter->successes >= threshold ? 0 : -FI_EAVAIL;
}

int counter_try_wait(struct counter *counter)
{
	LOCK(counter->driven.domain);

	if (counter->driven.wait_object != FI_WAIT_FD)
		return -FI_EINVAL;
	/* It has changed since the last call, and perhaps since the caller read it. */
	if (counter->driven.woken) {
		driven_prepare_to_sleep(&counter->driven);
		return -FI_EAGAIN;
	}
	return driven_prepare_to_sleep(&counter->driven) ? 0 : -FI_EAGAIN;
}

static int control(struct fid *fid, int command, void *argument)
{
	return driven_control(&to_counter(fid)->driven, command, argument);
}

static int close_counter(struct fid *fid)
{
	struct counter *counter = to_counter(fid);
	int error;
	LOCK(counter->driven.domain);

	error = driven_close(&counter->driven);
	if (!error)
		free(counter);
	return error;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_counter, no_bind, control, no_ops_open, NULL, NULL };
static struct fi_ops_cntr counter_ops = {
	.size = sizeof(counter_ops),
	.read = read_successes,
	.readerr = read_errors,
	.add = add_successes,
	.set = set_successes,
	.wait = wait_for,
	.adderr = add_errors,
	.seterr = set_errors,
};
/* Its owner has the counts, and reads this one only to drive it. */
static struct fi_ops_cntr peer_ops = {
	.size = sizeof(peer_ops),
	.read = read_successes,
	.readerr = UNSUPPORTED(struct fi_ops_cntr, readerr),
	.add = UNSUPPORTED(struct fi_ops_cntr, add),
	.set = UNSUPPORTED(struct fi_ops_cntr, set),
	.wait = UNSUPPORTED(struct fi_ops_cntr, wait),
	.adderr = UNSUPPORTED(struct fi_ops_cntr, adderr),
	.seterr = UNSUPPORTED(struct fi_ops_cntr, seterr),
};

int counter_open(struct fid_domain *domain, struct fi_cntr_attr *attributes, struct fid_cntr **fid, void *context)
{
	struct counter *counter;
	int error;
	LOCK(to_domain(domain));

	if (!attributes || attributes->events != FI_CNTR_EVENTS_COMP)
		return -FI_EINVAL;
	if (attributes->flags & ~FI_PEER)
		return -FI_EBADFLAGS;
	if (attributes->flags & FI_PEER && !context)
		return -FI_EINVAL;
	counter = calloc(1, sizeof(*counter));
	error = counter ? driven_open(&counter->driven, to_domain(domain), attributes->wait_obj) : -FI_ENOMEM;
	if (error) {
		free(counter);
		return error;
	}
	counter->fid = (struct fid_cntr){ { FI_CLASS_CNTR, context, &fid_ops },
					  attributes->flags & FI_PEER ? &peer_ops : &counter_ops };
	counter->owner = attributes->flags & FI_PEER ? ((struct fi_peer_cntr_context *)context)->cntr : NULL;
	*fid = &counter->fid;
	return 0;
}
