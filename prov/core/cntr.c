#include "core/cntr.h"

static uint64_t read_value(struct srd_cntr *cntr, const uint64_t *value)
{
	SRD_LOCK(cntr->wait.domain);

	srd_wait_progress(&cntr->wait);
	return *value;
}

static int change_value(struct srd_cntr *cntr, uint64_t *value, bool adds, uint64_t amount)
{
	SRD_LOCK(cntr->wait.domain);

	*value = amount + (adds ? *value : 0);
	srd_wait_wake(&cntr->wait);
	return 0;
}

#define ACCESSORS(field) \
	static uint64_t read_##field(struct fid_cntr *fid) \
	{ \
		return read_value(srd_to_cntr(&fid->fid), &srd_to_cntr(&fid->fid)->field); \
	} \
	static int add_##field(struct fid_cntr *fid, uint64_t amount) \
	{ \
		return change_value(srd_to_cntr(&fid->fid), &srd_to_cntr(&fid->fid)->field, true, amount); \
	} \
	static int set_##field(struct fid_cntr *fid, uint64_t amount) \
	{ \
		return change_value(srd_to_cntr(&fid->fid), &srd_to_cntr(&fid->fid)->field, false, amount); \
	}

ACCESSORS(successes)
ACCESSORS(errors)

struct goal {
	const struct srd_cntr *cntr;
	uint64_t successes, errors_before;
};

static bool is_reached(const void *argument)
{
	const struct goal *goal = argument;

	return goal->cntr->successes >= goal->successes || goal->cntr->errors != goal->errors_before;
}

static int wait_for(struct fid_cntr *fid, uint64_t threshold, int timeout_ms)
{
	struct srd_cntr *cntr = srd_to_cntr(&fid->fid);
	SRD_LOCK(cntr->wait.domain);

	if (!srd_wait_until(&cntr->wait, timeout_ms, is_reached, &(struct goal){ cntr, threshold, cntr->errors }))
		return -FI_ETIMEDOUT;
	return cntr->successes >= threshold ? 0 : -FI_EAVAIL;
}

int srd_cntr_try_wait(struct srd_cntr *cntr)
{
	SRD_LOCK(cntr->wait.domain);

	if (cntr->wait.wait_obj != FI_WAIT_FD)
		return -FI_EINVAL;
	/* The counter has changed since the last fi_trywait(), and perhaps since the caller read it. */
	if (cntr->wait.woken) {
		srd_wait_prepare_to_sleep(&cntr->wait);
		return -FI_EAGAIN;
	}
	return srd_wait_prepare_to_sleep(&cntr->wait) ? 0 : -FI_EAGAIN;
}

static int control(struct fid *fid, int command, void *argument)
{
	return srd_wait_control(&srd_to_cntr(fid)->wait, command, argument);
}

static int close_cntr(struct fid *fid)
{
	struct srd_cntr *cntr = srd_to_cntr(fid);
	int error;
	SRD_LOCK(cntr->wait.domain);

	error = srd_wait_close(&cntr->wait);
	if (!error)
		free(cntr);
	return error;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_cntr, SRD_NO_BIND, control, SRD_NO_OPS_OPEN, NULL, NULL };
static struct fi_ops_cntr cntr_ops = {
	.size = sizeof(cntr_ops),
	.read = read_successes,
	.readerr = read_errors,
	.add = add_successes,
	.set = set_successes,
	.wait = wait_for,
	.adderr = add_errors,
	.seterr = set_errors,
};
/* With FI_PEER the owner keeps the counts, and reads our counter only to make progress. */
static struct fi_ops_cntr peer_ops = {
	.size = sizeof(peer_ops),
	.read = read_successes,
	.readerr = SRD_UNSUPPORTED(struct fi_ops_cntr, readerr),
	.add = SRD_UNSUPPORTED(struct fi_ops_cntr, add),
	.set = SRD_UNSUPPORTED(struct fi_ops_cntr, set),
	.wait = SRD_UNSUPPORTED(struct fi_ops_cntr, wait),
	.adderr = SRD_UNSUPPORTED(struct fi_ops_cntr, adderr),
	.seterr = SRD_UNSUPPORTED(struct fi_ops_cntr, seterr),
};

int srd_cntr_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **fid, void *context)
{
	struct srd_cntr *cntr;
	int error;
	SRD_LOCK(srd_to_domain(domain));

	if (!attr || attr->events != FI_CNTR_EVENTS_COMP)
		return -FI_EINVAL;
	if (attr->flags & ~FI_PEER)
		return -FI_EBADFLAGS;
	if (attr->flags & FI_PEER && !context)
		return -FI_EINVAL;
	cntr = calloc(1, sizeof(*cntr));
	error = cntr ? srd_wait_open(&cntr->wait, srd_to_domain(domain), attr->wait_obj) : -FI_ENOMEM;
	if (error) {
		free(cntr);
		return error;
	}
	cntr->fid = (struct fid_cntr){ { FI_CLASS_CNTR, context, &fid_ops },
				       attr->flags & FI_PEER ? &peer_ops : &cntr_ops };
	cntr->owner = attr->flags & FI_PEER ? ((struct fi_peer_cntr_context *)context)->cntr : NULL;
	*fid = &cntr->fid;
	return 0;
}
