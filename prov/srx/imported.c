#include "srx/imported.h"

#include "core/path.h"

/* The peer_context of an entry in the owner's unexpected queue. */
struct waiting_message {
	struct srd_srx *srx;
	struct srd_op *message;
	struct fi_peer_rx_entry *entry;
};

/* A buffer without a descriptor of ours is registered later, if its protocol needs that. */
static void take_buffer(struct srd_ep *ep, struct srd_op *message, const struct srd_rx_entry *entry)
{
	struct srd_iov_list given = { entry->iovs, entry->descs, MIN(entry->iov_count, SRD_IOV_LIMIT) };
	void *own[SRD_IOV_LIMIT];

	srd_mr_table_filter_descs(&ep->domain->mr_table, given.descs, given.count, own);
	message->context = entry->context;
	message->flags |= (entry->flags & FI_COMPLETION) | ep->rx.forced_flags;
	message->start = given.count ? given.iov->iov_base : NULL;
	for (size_t i = 0; i < given.count; i++)
		srd_buffer_add(&message->buffer, given.iov[i].iov_base,
			       MIN(given.iov[i].iov_len, message->size - message->buffer.length), own[i]);
}

static void drop(struct srd_op *message, int prov_errno)
{
	message->flags |= FI_DISCARD;
	message->matched(message, prov_errno);
}

static bool leave_with_owner(struct srd_srx *srx, struct srd_op *message, struct fi_peer_rx_entry *exported)
{
	struct srd_imported_srx *imported = srx->imported;
	struct waiting_message *waiting = malloc(sizeof(*waiting));
	struct srd_rx_entry *entry = srd_rx_entry_import(exported);

	if (!waiting || !srd_map_put(&imported->waiting, (uintptr_t)exported, waiting)) {
		free(waiting);
		imported->owner->owner_ops->free_entry(exported);
		return false;
	}
	*waiting = (struct waiting_message){ srx, message, exported };
	entry->peer_context = waiting;
	entry->flags |= message->flags & FI_REMOTE_CQ_DATA;
	entry->data = message->data;
	(message->flags & FI_TAGGED ? imported->owner->owner_ops->queue_tag :
				      imported->owner->owner_ops->queue_msg)(exported);
	return true;
}

/*
 * A message from an unknown peer stays in our own queue until a receive matches or its sender is inserted. If we queued
 * it with lnx, shm would take the entry for its own, as it does every entry without a source, and crash.
 */
static void forward(struct srd_srx *srx, struct srd_op *message)
{
	struct srd_ep *ep = srx->ep;
	struct fid_peer_srx *owner = srx->imported->owner;
	struct fi_peer_match_attr wanted = { srd_av_user_id(ep->av, *message->source), message->size, message->tag };
	struct fi_peer_rx_entry *entry;
	const int result = (message->flags & FI_TAGGED ? owner->owner_ops->get_tag :
							 owner->owner_ops->get_msg)(owner, &wanted, &entry);

	if (result == -FI_ENOENT && wanted.addr == FI_ADDR_UNSPEC) {
		owner->owner_ops->free_entry(entry);
		return;
	}
	srd_srx_withdraw(srx, message);
	if (!result) {
		take_buffer(ep, message, srd_rx_entry_import(entry));
		owner->owner_ops->free_entry(entry);
		message->matched(message, 0);
	} else if (result != -FI_ENOENT || !leave_with_owner(srx, message, entry)) {
		srd_ep_report_error(ep, FI_SRD_ERR_OWNER);
		drop(message, FI_SRD_ERR_OWNER);
	}
}

NOINLINE void srd_imported_srx_forward(struct srd_srx *srx)
{
	list_for_each(struct srd_op, message, &srx->unexpected_in_order, in_arrival_order)
		forward(srx, message);
}

/* The owner frees a discarded entry itself. */
static int resume(struct fi_peer_rx_entry *exported, bool is_wanted)
{
	const struct waiting_message waiting = *(struct waiting_message *)srd_rx_entry_import(exported)->peer_context;
	struct srd_ep *ep = waiting.srx->ep;
	SRD_LOCK(ep->domain);

	free(srd_map_take(&waiting.srx->imported->waiting, (uintptr_t)exported));
	if (is_wanted) {
		take_buffer(ep, waiting.message, srd_rx_entry_import(exported));
		waiting.srx->imported->owner->owner_ops->free_entry(exported);
		waiting.message->matched(waiting.message, 0);
	} else {
		drop(waiting.message, 0);
	}
	ep->path->flush(ep);
	return 0;
}

static int start(struct fi_peer_rx_entry *exported)
{
	return resume(exported, true);
}

static int discard(struct fi_peer_rx_entry *exported)
{
	return resume(exported, false);
}

/* The entries stay the owner's, which may have freed them by now. */
void srd_imported_srx_drop_messages(struct srd_srx *srx)
{
	struct srd_map *all = &srx->imported->waiting;

	for (size_t i = 0; i < all->capacity; i++) {
		/* Taking an entry from the map may move another into its slot. */
		for (struct waiting_message *waiting; (waiting = all->slots[i].value) && waiting->srx == srx;) {
			drop(waiting->message, FI_SRD_ERR_CANCELED);
			free(srd_map_take(all, (uintptr_t)waiting->entry));
		}
	}
}

int srd_imported_srx_bind(struct fid *fid, struct srd_ep *ep, struct srd_srx *srx)
{
	struct srd_imported_srx *imported = container_of(fid, struct srd_imported_srx, fid.fid);

	if (srx->imported || imported->domain != ep->domain)
		return -FI_EINVAL;
	srx->imported = imported;
	ep->has_foreign_descs = true;
	imported->users++;
	return 0;
}

void srd_imported_srx_unbind(struct srd_srx *srx)
{
	if (srx->imported)
		srx->imported->users--;
	srx->imported = NULL;
}

static int close_imported(struct fid *fid)
{
	struct srd_imported_srx *imported = container_of(fid, struct srd_imported_srx, fid.fid);
	SRD_LOCK(imported->domain);

	if (imported->users)
		return -FI_EBUSY;
	srd_map_clear(&imported->waiting, free);
	imported->domain->children--;
	free(imported);
	return 0;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_imported, SRD_NO_BIND, SRD_NO_CONTROL,
				 SRD_NO_OPS_OPEN, NULL,		  NULL };
static struct fi_ops_srx_peer peer_ops = { sizeof(peer_ops), start, start, discard, discard };

int srd_imported_srx_open(struct fid_domain *domain, struct fi_rx_attr *attr, struct fid_ep **fid, void *context)
{
	const struct fi_peer_srx_context *given = context;
	struct srd_imported_srx *imported;
	SRD_LOCK(srd_to_domain(domain));

	if (!attr || !(attr->op_flags & FI_PEER))
		return -FI_ENOSYS;
	if (!given || !given->srx || !given->srx->owner_ops)
		return -FI_EINVAL;
	imported = calloc(1, sizeof(*imported));
	if (!imported)
		return -FI_ENOMEM;
	*imported = (struct srd_imported_srx){ .fid.fid = { FI_CLASS_SRX_CTX, NULL, &fid_ops },
					       .domain = srd_to_domain(domain),
					       .owner = given->srx };
	imported->owner->peer_ops = &peer_ops;
	imported->domain->children++;
	*fid = &imported->fid;
	return 0;
}
