#include "peer/imported.h"

/* What an entry's peer_context points to while it waits. */
struct waiting_message {
	struct endpoint *endpoint;
	struct operation *message;
	struct fi_peer_rx_entry *entry;
};

/* The owner's search for unknown senders gives its callback no context, and shows it the entries of all its peers. */
static __thread const struct imported_receives *searching;

static fi_addr_t source_of(const struct endpoint *endpoint, const struct operation *message)
{
	return av_user_id(endpoint->av, *message->source);
}

void imported_sift_descriptors(const struct domain *domain, struct pieces *pieces, void *own[MAX_PIECES])
{
	for (size_t i = 0; i < MIN(pieces->count, MAX_PIECES); i++)
		own[i] = map_get(&domain->descriptors, (uintptr_t)pieces_region(pieces, i));
	pieces->descriptors = own;
}

/* A buffer that comes without a descriptor of ours is registered if its protocol needs that. */
static void take_buffer(struct endpoint *endpoint, struct operation *message, const struct rx_entry *entry)
{
	struct pieces given = { entry->pieces, entry->descriptors, MIN(entry->piece_count, MAX_PIECES) };
	void *own[MAX_PIECES];

	imported_sift_descriptors(endpoint->domain, &given, own);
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

void imported_match(struct endpoint *endpoint, struct operation *message)
{
	struct fid_peer_srx *owner = endpoint->imported->owner;
	struct fi_peer_match_attr wanted = { source_of(endpoint, message), message->size, message->tag };
	struct fi_peer_rx_entry *entry;
	const int result = (message->flags & FI_TAGGED ? owner->owner_ops->get_tag :
							 owner->owner_ops->get_msg)(owner, &wanted, &entry);

	if (!result) {
		take_buffer(endpoint, message, rx_entry_import(entry));
		owner->owner_ops->free_entry(entry);
		message->matched(message, 0);
	} else if (result != -FI_ENOENT || !leave_with_owner(endpoint, message, entry)) {
		endpoint_complain(endpoint, FI_SRD_ERR_OWNER);
		drop(message, FI_SRD_ERR_OWNER);
	}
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

static fi_addr_t source_of_entry(struct fi_peer_rx_entry *exported)
{
	const struct waiting_message *waiting = map_get(&searching->waiting, (uintptr_t)exported);

	return waiting ? source_of(waiting->endpoint, waiting->message) : FI_ADDR_UNSPEC;
}

void imported_address_inserted(struct imported_receives *imported)
{
	searching = imported;
	if (imported->waiting.count && imported->owner->owner_ops->foreach_unspec_addr)
		imported->owner->owner_ops->foreach_unspec_addr(imported->owner, source_of_entry);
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
