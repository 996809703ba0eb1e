/*
 * Records what an owner hands to libfabric's shm provider. shm's tables of functions are shared by all its objects in
 * the process, so changing them through one domain puts the recorder in front of every owner, unmodified.
 */
#include <rdma/fi_tagged.h>
#include <rdma/providers/fi_peer.h>
#include <stdbool.h>

#define MAX_RECORDED_MRS 4096

enum transfer { TRANSFER_EXPECTED, TRANSFER_UNEXPECTED, TRANSFER_SENT, TRANSFER_COUNT };

static struct descriptor_counts {
	size_t own, foreign, missing;
} shm_descriptors_seen[TRANSFER_COUNT];
static size_t shm_refused_mrs;

static struct {
	struct fi_ops_domain domain;
	struct fi_ops_mr mr;
	struct fi_ops endpoint;
	struct fi_ops_srx_owner owner;
	struct fi_ops_srx_peer peer;
	struct fi_ops_msg msg;
	struct fi_ops_tagged tagged;
} real;
static void *shm_descriptors[MAX_RECORDED_MRS];
static size_t shm_descriptor_count;
static ptrdiff_t entry_shift; /* from our header's layout of an entry to the loaded library's */

static void record(enum transfer transfer_kind, void *const *descriptors, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		const void *descriptor = descriptors ? descriptors[i] : NULL;
		bool is_own = false;

		for (size_t j = 0; j < shm_descriptor_count; j++)
			is_own |= shm_descriptors[j] == descriptor;
		shm_descriptors_seen[transfer_kind].missing += !descriptor;
		shm_descriptors_seen[transfer_kind].own += descriptor && is_own;
		shm_descriptors_seen[transfer_kind].foreign += descriptor && !is_own;
	}
}

static void record_entry(enum transfer transfer_kind, const struct fi_peer_rx_entry *given)
{
	const struct fi_peer_rx_entry *entry = (const void *)((const char *)given + entry_shift);

	record(transfer_kind, entry->desc, entry->count);
}

#define RECORD_KIND(kind) \
	static int recording_get_##kind(struct fid_peer_srx *srx, struct fi_peer_match_attr *message, \
					struct fi_peer_rx_entry **entry) \
	{ \
		const int result = real.owner.get_##kind(srx, message, entry); \
\
		if (!result) \
			record_entry(TRANSFER_EXPECTED, *entry); \
		return result; \
	} \
	static int recording_start_##kind(struct fi_peer_rx_entry *entry) \
	{ \
		record_entry(TRANSFER_UNEXPECTED, entry); \
		return real.peer.start_##kind(entry); \
	}
RECORD_KIND(msg)
RECORD_KIND(tag)

static ssize_t recording_send(struct fid_ep *endpoint, const struct fi_msg *message, uint64_t flags)
{
	record(TRANSFER_SENT, message->desc, message->iov_count);
	return real.msg.sendmsg(endpoint, message, flags);
}

static ssize_t recording_send_tagged(struct fid_ep *endpoint, const struct fi_msg_tagged *message, uint64_t flags)
{
	record(TRANSFER_SENT, message->desc, message->iov_count);
	return real.tagged.sendmsg(endpoint, message, flags);
}

static int recording_register(struct fid *domain, const struct fi_mr_attr *attributes, uint64_t flags,
			      struct fid_mr **mr)
{
	const int error = real.mr.regattr(domain, attributes, flags, mr);

	shm_refused_mrs += error != 0;
	if (!error && shm_descriptor_count < MAX_RECORDED_MRS)
		shm_descriptors[shm_descriptor_count++] = fi_mr_desc(*mr);
	return error;
}

/* shm chooses its tables for sending when it is enabled, and knows by their address that it has an owner. */
static int recording_control(struct fid *fid, int command, void *argument)
{
	struct fid_ep *endpoint = (struct fid_ep *)fid;
	const int error = real.endpoint.control(fid, command, argument);

	if (error || command != FI_ENABLE || endpoint->msg->sendmsg == recording_send)
		return error;
	real.msg = *endpoint->msg;
	real.tagged = *endpoint->tagged;
	endpoint->msg->sendmsg = recording_send;
	endpoint->tagged->sendmsg = recording_send_tagged;
	return 0;
}

static int recording_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **endpoint, void *context)
{
	static struct fi_ops ops;
	const int error = real.domain.endpoint(domain, info, endpoint, context);

	if (error)
		return error;
	ops = real.endpoint = *(*endpoint)->fid.ops;
	ops.control = recording_control;
	(*endpoint)->fid.ops = &ops;
	return 0;
}

static int recording_receives(struct fid_domain *domain, struct fi_rx_attr *attributes, struct fid_ep **receives,
			      void *context)
{
	static struct fi_ops_srx_owner owner;
	static struct fi_ops_srx_peer peer;
	const int error = real.domain.srx_ctx(domain, attributes, receives, context);
	struct fid_peer_srx *shared;

	if (error || !(attributes->op_flags & FI_PEER))
		return error;
	shared = ((struct fi_peer_srx_context *)context)->srx;
	owner = real.owner = *shared->owner_ops;
	peer = real.peer = *shared->peer_ops;
	owner.get_msg = recording_get_msg;
	owner.get_tag = recording_get_tag;
	peer.start_msg = recording_start_msg;
	peer.start_tag = recording_start_tag;
	shared->owner_ops = &owner;
	shared->peer_ops = &peer;
	return 0;
}

/* Once, with any domain of shm, before the owner opens its endpoint. Release 2.3 dropped an entry's list links. */
static void record_shm(struct fid_domain *domain, uint32_t version)
{
	const size_t links = FI_VERSION_LT(version, FI_VERSION(2, 3)) ? 2 * sizeof(void *) : 0;

	entry_shift = (ptrdiff_t)links - (ptrdiff_t)offsetof(struct fi_peer_rx_entry, srx);
	real.domain = *domain->ops;
	real.mr = *domain->mr;
	domain->ops->endpoint = recording_endpoint;
	domain->ops->srx_ctx = recording_receives;
	domain->mr->regattr = recording_register;
}
