#include "peer/imported.h"

/* What an entry's peer_context points to while it waits. */
struct waiting_message {
	struct endpoint *endpoint;
	struct operation *message;
	struct fi_peer_rx_entry *entry;
};

APART void **imported_sift_descriptors(const struct domain *domain, void **given, size_t count, void *own[MAX_PIECES])
{
	for (size_t i = 0; i < MIN(count, MAX_PIECES); i++)
		own[i] = given ? map_get(&domain->descriptors, (uintptr_t)given[i]) : NULL;
	return own;
}

/* A buffer that comes without a descriptor of ours is registered if its protocol needs that. */
static void take_buffer(struct endpoint *endpoint, struct operation *message, const struct rx_entry *entry)
{
	struct pieces given = { entry->pieces, entry->descriptors, MIN(entry->piece_count, MAX_PIECES) };
	void *own[MAX_PIECES];

	imported_sift_descriptors(endpoint->domain, given.descriptors, given.count, own);
	message->context = entry->context;
	message->flags |= (entry->flags & FI_COMPLETION) | endpoint->rx.always;
	message->start = given.count ? given.each->iov_base : NULL;
	for (size_t i = 0; i < given.count; i++)
		buffer_add(&message->buffer, given.each[i].iov_base,
			   MIN(given.each[i].iov_len, message->size - message->buffer.length), own[i]);
}

static void drop(struct operation *message, int cause)
{
	message->flags |= FI_DISCARD;
	message->matched(message, cause);
}

static bool leave_with_owner(struct endpoint *endpoint, struct operation *message, struct fi_peer_rx_entry *exported)
{
	struct imported_receives *imported = endpoint->imported;
	struct waiting_message *waiting = malloc(sizeof(*waiting));
	struct rx_entry *entry = rx_entry_import(exported);

	if (!waiting || !map_put(&imported->waiting, (uintptr_t)exported, waiting)) {
		free(waiting);
		imported->owner->owner_ops->free_entry(exported);
		return false;
	}
	*waiting = (struct waiting_message){ endpoint, message, exported };
	entry->peer_context = waiting;
	entry->flags |= message->flags & FI_REMOTE_CQ_DATA;
	entry->data = message->data;
	(message->flags & FI_TAGGED ? imported->owner->owner_ops->queue_tag :
				      imported->owner->owner_ops->queue_msg)(exported);
	return true;
}

/*
 * A message from an unknown sender stays with us until it is wanted or its sender is inserted. lnx would show its entry
 * to shm, which takes every entry without a source for its own, and crashes.
 */
static void offer(struct matcher *matcher, struct operation *message)
{
	struct endpoint *endpoint = matcher->endpoint;
	struct fid_peer_srx *owner = endpoint->imported->owner;
	struct fi_peer_match_attr wanted = { av_user_id(endpoint->av, *message->source), message->size, message->tag };
	struct fi_peer_rx_entry *entry;
	const int result = (message->flags & FI_TAGGED ? owner->owner_ops->get_tag :
							 owner->owner_ops->get_msg)(owner, &wanted, &entry);

	if (result == -FI_ENOENT && wanted.addr == FI_ADDR_UNSPEC) {
		owner->owner_ops->free_entry(entry);
		return;
	}
	match_withdraw(matcher, message);
	if (!result) {
		take_buffer(endpoint, message, rx_entry_import(entry));
		owner->owner_ops->free_entry(entry);
		message->matched(message, 0);
	} else if (result != -FI_ENOENT || !leave_with_owner(endpoint, message, entry)) {
		endpoint_complain(endpoint, FI_SRD_ERR_OWNER);
		drop(message, FI_SRD_ERR_OWNER);
	}
}

APART void imported_offer_messages(struct matcher *matcher)
{
	list_for_each(struct operation, message, &matcher->unexpected_in_order, in_arrival_order)
		offer(matcher, message);
}

/* The owner frees a discarded entry itself. */
static int resume(struct fi_peer_rx_entry *exported, bool is_wanted)
{
	const struct waiting_message waiting = *(struct waiting_message *)rx_entry_import(exported)->peer_context;
	LOCK(waiting.endpoint->domain);

	free(map_take(&waiting.endpoint->imported->waiting, (uintptr_t)exported));
	if (is_wanted) {
		take_buffer(waiting.endpoint, waiting.message, rx_entry_import(exported));
		waiting.endpoint->imported->owner->owner_ops->free_entry(exported);
		waiting.message->matched(waiting.message, 0);
	} else {
		drop(waiting.message, 0);
	}
	waiting.endpoint->path->flush(waiting.endpoint);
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
void imported_drop_messages(struct endpoint *endpoint)
{
	struct map *all = &endpoint->imported->waiting;

	for (size_t i = 0; i < all->capacity; i++) {
		/* Taking one may move another into its slot. */
		for (struct waiting_message *waiting;
		     (waiting = all->slots[i].value) && waiting->endpoint == endpoint;) {
			drop(waiting->message, FI_SRD_ERR_CANCELED);
			free(map_take(all, (uintptr_t)waiting->entry));
		}
	}
}

static int close_imported(struct fid *fid)
{
	struct imported_receives *imported = container_of(fid, struct imported_receives, fid.fid);
	LOCK(imported->domain);

	if (imported->users)
		return -FI_EBUSY;
	map_clear(&imported->waiting, free);
	imported->domain->children--;
	free(imported);
	return 0;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_imported, no_bind, no_control, no_ops_open, NULL, NULL };
static struct fi_ops_srx_peer peer_ops = { sizeof(peer_ops), start, start, discard, discard };

int imported_open(struct fid_domain *domain, struct fi_rx_attr *attributes, struct fid_ep **fid, void *context)
{
	const struct fi_peer_srx_context *given = context;
	struct imported_receives *imported;
	LOCK(to_domain(domain));

	if (!attributes || !(attributes->op_flags & FI_PEER) || to_domain(domain)->offer.path != PATH_RDM)
		return -FI_ENOSYS;
	if (!given || !given->srx || !given->srx->owner_ops)
		return -FI_EINVAL;
	imported = calloc(1, sizeof(*imported));
	if (!imported)
		return -FI_ENOMEM;
	*imported = (struct imported_receives){ .fid.fid = { FI_CLASS_SRX_CTX, NULL, &fid_ops },
						.domain = to_domain(domain),
						.owner = given->srx };
	imported->owner->peer_ops = &peer_ops;
	imported->domain->children++;
	*fid = &imported->fid;
	return 0;
}
