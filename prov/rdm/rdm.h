/*
 * The rdm path: ordered messages of any size, RMA and atomics, over a card that carries single packets in no order.
 *
 * A transfer is one side of one operation. It makes works, which are the card's requests. Whatever cannot be posted
 * now, for any reason, is a job in its peer's backlog. A transfer ends when it awaits nothing and nothing holds it, so
 * no work can outlive it; packets name it by an id that dies with it.
 */
#ifndef PROV_RDM_RDM_H
#define PROV_RDM_RDM_H

#include "direct/receives.h"
#include "rdm/match.h"
#include "rdm/packets.h"
#include "rdm/wire.h"

// clang-format off
#define RDM_COUNTS(X) \
	X(peers) X(rdma_reads) X(rdma_writes) X(bare_sends) X(rnr_retries) X(device_errors) X(registration_fallbacks) \
	X(early_packets) X(stale_packets) X(malformed_packets) X(probes)
// clang-format on

struct rdm {
	struct endpoint endpoint;
	size_t mtu;
	uint64_t features;

	struct map peers_by_queue; /* queue_key() to the latest with that QP number */
	struct list peers;
	struct list busy_peers; /* those with a backlog */
	struct map dormant_by_key;
	struct list dormant_peers; /* the oldest first */
	uint64_t next_probe_ns;
	bool has_bad_news; /* for some peer, perhaps */

	struct pool transfers, works;
	size_t transfer_count;
	size_t posted_count;
	struct nic_request *first_staged, **staged_end;
	struct packets outgoing, incoming;
	size_t receives_used, refill_threshold;
	bool short_of_memory, closing;
	struct shm *shm;		/* or NULL */
	struct bare_receives zero_copy; /* if it has a second queue */

#define AS_FIELD(name) uint64_t name;
	struct {
		RDM_COUNTS(AS_FIELD)
		uint64_t sent[PACKET_TYPE_LIMIT], received[PACKET_TYPE_LIMIT];
	} counts;
#undef AS_FIELD
	struct matcher matcher;
};

/* Something to post. It holds a reference to its peer. */
struct job {
	struct list link;
	/* False if it must wait, and be run again. */
	bool (*run)(struct job *job);
};

/* A remote endpoint that this one has talked to. */
struct peer {
	struct rdm *rdm;
	struct place place;
	fi_addr_t address;  /* FI_ADDR_NOTAVAIL unless it is in the AV */
	struct peer *older; /* that had its QP number before */
	struct list link, in_busy;
	size_t references;
	bool removed, is_dead;
	union ibv_gid gid; /* of its host, which it lets go of when it is dormant */

	/* handshake.c */
	uint64_t features;
	uint32_t device_version;
	uint32_t bare_qpn, bare_qkey; /* of its second queue */
	bool has_greeted, was_greeted, was_contacted, showed_life;
	bool may_have_forgotten_us;

	/* order.c */
	uint32_t next_msg_id, expected_msg_id;
	struct map early;      /* packets that are ahead of their turn, by msg_id */
	struct map unfinished; /* its messages that more packets may come for, by msg_id */
	bool omits_address, lost_an_early_message, counts_afresh;
	int order_lost; /* the cause, if it will never get past a message of ours */

	/* backlog.c */
	struct list backlog;
	struct list *last_refused; /* in it, during a back-off */
	size_t backlog_size, posted_count;
	uint64_t back_off_ns, resume_ns;

	struct list transfers; /* the unmatched ones first */
	struct list bad_news;  /* failure.c has yet to tell it these */
	size_t runt_bytes;     /* that are on their way */
};

/* What a transfer is waiting for. */
enum wait {
	AWAITS_CTS = 1 << 0,	     /* leave to send more data */
	AWAITS_RECEIPT = 1 << 1,     /* word that the data is in place */
	AWAITS_END_OF_READ = 1 << 2, /* word that the peer has read the data, or cannot */
	AWAITS_SEGMENTS = 1 << 3,    /* the other packets of a medium message or a runt */
	AWAITS_DATA = 1 << 4,	     /* the packets that a CTS or a read request has asked for */
	AWAITS_FALLBACK = 1 << 5,    /* the long CTS request that answers our READ_NACK */
	AWAITS_RESULT = 1 << 6,	     /* the values that an atomic fetched */
	AWAITS_BUFFER = 1 << 7,	     /* a receive to read into, for which the peer must stay alive */
};

struct transfer {
	struct job job;
	bool (*step)(struct transfer *transfer); /* what its job does */
	struct peer *peer;
	struct list in_peer;
	uint32_t holds; /* its works and jobs, a function that is busy with it, and the matcher */
	uint8_t awaits;
	uint8_t farewell; /* the type of a packet that tells the peer of its success, or 0 */
	int cause;	  /* of its failure */

	uint32_t msg_id, peer_id; /* the latter is what the peer calls its side */
	bool has_msg_id, has_peer_id;
	bool reached_peer, may_have_reached_peer; /* with a request */
	bool asked_peer;			  /* to start a transfer of its own, for an emulated read or write */
	bool unmatched;

	uint64_t position; /* the next byte to post */
	uint64_t missing;  /* bytes that have yet to come in packets */
	uint64_t window;   /* long CTS: bytes that are granted, and have not come or gone yet */
	uint64_t window_start, window_end;
	uint64_t runt_size;
	bool cannot_read;

	size_t far_count;
	struct segment *early_data; /* of an unmatched message */
	size_t held_bytes;	    /* that it has told the matcher of */
	void (*when_matched)(struct transfer *transfer);
	void *own_copy;		/* of injected data that had to wait */
	struct transfer *whole; /* that this is a part of, and holds */
	struct operation operation;
	struct fi_rma_iov far[MAX_PIECES]; /* the peer's memory */
};

static inline struct rdm *to_rdm(const struct endpoint *endpoint)
{
	return container_of(endpoint, struct rdm, endpoint);
}

/* Each returns false for a packet that is malformed. */
#define AS_HANDLER(name, id, handler, ...) bool handler(struct peer *peer, const struct header *header);
PACKETS(AS_HANDLER) // NOLINT(readability-redundant-declaration): several types share a handler
#undef AS_HANDLER

/* peer.c */

struct peer *peer_find(const struct rdm *rdm, const struct place *place);
/* Makes one if there is none. NULL for want of memory. */
struct peer *peer_for(struct rdm *rdm, const struct place *place, fi_addr_t address);
/* Who sent this. NULL if that cannot be told. */
struct peer *peer_of_packet(struct rdm *rdm, const struct nic_completion *arrived, const struct header *header);
/* It lives on until its transfers and works have ended. */
void peer_remove(struct peer *peer, int cause);
void peer_put(struct peer *peer);
/* Once all are dormant. */
void peers_destroy(struct rdm *rdm);

static inline struct peer *peer_hold(struct peer *peer)
{
	peer->references++;
	return peer;
}

/* handshake.c */

uint64_t own_features(const struct rdm *rdm);
/* For every packet that arrives. */
void handshake_answer(struct peer *peer, const struct header *header);
void handshake_send(struct peer *peer);
/* Asks for its handshake, if need be. False until that has come. */
bool peer_is_known(struct peer *peer);
bool peer_shares(const struct peer *peer, enum feature feature);
/* An empty request, which any peer accepts and ignores. */
void peer_poke(struct peer *peer);

/* backlog.c */

/* Runs the job now if it can. An urgent one goes ahead of others, and is kept back only by a back-off. */
void backlog_submit(struct peer *peer, struct job *job, bool urgent);
void backlog_withdraw(struct peer *peer, struct job *job);
/* After RNR. It starts a back-off, after which the refused go first, in the order of their refusal. */
void backlog_retry(struct peer *peer, struct job *job);
void backlog_progress(struct rdm *rdm);
uint64_t backlog_due_ns(const struct rdm *rdm);

static inline bool backlog_is_clear(const struct peer *peer)
{
	return !peer->resume_ns && !peer->backlog_size;
}

/* work.c. These return false if they must wait; they may also fail the transfer, and then return true. */

void works_init(struct rdm *rdm);
/* Adds what says who we are, which the size of a header depends on. */
void header_sign(const struct peer *peer, struct header *header);
/* With header->payload. transfer may be NULL. */
bool post_packet(struct peer *peer, struct transfer *transfer, const struct header *header);
/* With so many of the transfer's bytes, from its position on, which it then advances. No header makes it bare. */
bool post_data(struct transfer *transfer, const struct header *header, size_t length);
/* The same, to or from that remote piece. Unregistered memory goes through a packet, so at most an MTU of it. */
bool post_rdma(struct transfer *transfer, enum nic_op op, const struct fi_rma_iov *far, size_t length);
void works_flush(struct rdm *rdm);
void work_completed(struct nic_request *request, int status);
/* After the queue is closed. */
void works_abandon(struct rdm *rdm);

/* notice.c */

/* Sends one packet, now or later; all that the header points to is copied. transfer may be NULL. */
void tell(struct peer *peer, struct transfer *transfer, const struct header *header);

/* transfer.c */

/* The caller holds it, and lets go with transfer_put(). NULL for want of memory. */
struct transfer *transfer_new(struct peer *peer, uint64_t flags);
/* For the application's request. */
struct transfer *transfer_for(struct peer *peer, const struct request *request);
/* The one with that id and peer, if it awaits that; held. Otherwise the packet is counted as stale. */
struct transfer *transfer_awaiting(struct peer *peer, uint32_t id, enum wait wait);
void transfer_put(struct transfer *transfer);
/* Runs step until it returns true. */
void transfer_schedule(struct transfer *transfer, bool (*step)(struct transfer *transfer));
/* The caller must hold it. The first cause counts. */
void transfer_fail(struct transfer *transfer, int cause);
/* The same, unless it needs nothing more of its peer, and can end as it would have. */
void transfer_abandon(struct transfer *transfer, int cause);
/* Makes the header's sources its far pieces. */
void transfer_take_sources(struct transfer *transfer, const struct header *header);

static inline struct transfer *transfer_hold(struct transfer *transfer)
{
	if (transfer)
		transfer->holds++;
	return transfer;
}

static inline void transfer_name_peer_side(struct transfer *transfer, uint32_t id)
{
	transfer->peer_id = id;
	transfer->has_peer_id = true;
}

static inline uint64_t transfer_left(const struct transfer *transfer)
{
	return transfer->operation.size - transfer->position;
}

/* outgoing.c */

/* The signed header of its request, by the type for an untagged message. The caller adds the protocol's own fields. */
void request_header(struct header *header, struct transfer *transfer, enum packet_type plain,
		    enum packet_type delivery_complete);
/* Bytes that fit behind the header; fewer than all are cut to a multiple of 8. */
size_t segment_size(const struct transfer *transfer, const struct header *header, uint64_t wanted);
/* Posts segments under that header, each with its offset, until end. */
bool post_segments(struct transfer *transfer, struct header *header, uint64_t end);
int message_send(struct peer *peer, const struct request *request);

/* incoming.c */

/* Gives a message of one packet to a receive that is waiting. False if it needs a transfer after all. */
bool message_deliver_at_once(struct peer *peer, const struct header *header);
/* Makes the transfer for a message whose first packet this is, and offers it to the receives. The caller holds it. */
struct transfer *message_start(struct peer *peer, const struct header *header, uint64_t size);
/* It takes more than one packet. when_matched, which may be NULL, is called as soon as it has its buffer. */
void message_continue(struct transfer *transfer, void (*when_matched)(struct transfer *transfer));
/* For a packet of a medium message or a runt, whose segments end at that byte. */
bool segment_is_sound(const struct header *header, uint64_t end);
/* False if it does not belong with the earlier ones. */
bool message_take_segment(struct transfer *transfer, const struct header *header);
/* Data for the buffer of any transfer. */
void transfer_place(struct transfer *transfer, uint64_t offset, const void *bytes, size_t length);

/* order.c */

void order_arrived(struct peer *peer, const struct header *header);
/* That message will never come, or never be whole. */
void order_skip(struct peer *peer, uint32_t msg_id);
void order_lose_message(struct peer *peer);
void order_address_removed(struct peer *peer);
void order_forget(struct peer *peer);

/* receive.c */

void packet_arrived(struct rdm *rdm, const struct nic_completion *arrived);
/* Hands it to its type's handler. False if it is malformed. */
bool packet_handle(struct peer *peer, const struct header *header);
void receives_refill(struct rdm *rdm);

/* flood.c */

/* Whether receive buffers may go back to the card. */
bool flood_admits_packets(const struct rdm *rdm);

/* failure.c */

void peer_fail_transfers(struct peer *peer, int cause);
/* A packet that belongs to no transfer has failed. */
void peer_unreached(struct peer *peer, const void *packet, size_t size, int status);
/* Lets the peer know, if it can, that this transfer has failed here. */
void failure_report(struct transfer *transfer);
/* The same for a request that we refuse outright; id is the peer's. */
void failure_refuse(struct peer *peer, uint32_t id, int cause);
void failure_send_news(struct peer *peer);
void failure_forget(struct peer *peer);
void failure_probe_silent_peers(struct rdm *rdm);

/* The protocols' ways to start. Each is a step. */

bool eager_fits(struct transfer *transfer);
bool eager_send(struct transfer *transfer);
bool medium_send(struct transfer *transfer);
bool long_cts_send(struct transfer *transfer);
bool long_read_send(struct transfer *transfer);
/* Any protocol that needs no RDMA. */
bool send_by_packets(struct transfer *transfer);
/* Whether the peer is to read it. It registers the buffer. */
bool long_read_suits(struct transfer *transfer, size_t min_size);

/* long_cts.c, for the other protocols that end in it */

void long_cts_grant(struct transfer *transfer);
/* The step that sends what is granted. */
bool long_cts_send_data(struct transfer *transfer);
/* Over the next bytes that are missing. */
void long_cts_open_window(struct transfer *transfer);
/* Data that counts against the window. False if it does not fit there. */
bool long_cts_take(struct transfer *transfer, const struct header *header);
/* For a request that has arrived: takes its data, and its sender's id. */
void long_cts_accept(struct transfer *transfer, const struct header *header);

/* long_read.c */

/* Starts to read the transfer's far pieces, or says that it cannot. */
void long_read_fetch(struct transfer *transfer);
bool long_read_fallback_arrived(struct peer *peer, const struct header *header);

/* zero_copy.c */

/* Whether its peers may well be zero-copy receivers. */
bool sends_only_bare_messages(const struct rdm *rdm);
/* Opens the second queue, if the endpoint is suited to it. */
int zero_copy_enable(struct rdm *rdm);
void zero_copy_disable(struct rdm *rdm);
bool zero_copy_progress(struct rdm *rdm);
bool zero_copy_send(struct transfer *transfer);

/* rdma.c */

/* False if the application has forbidden P2P for this memory. */
bool card_may_touch(const struct transfer *transfer);
/* Whether the peer's card knows the far pieces, which it does not if they are accelerator memory without P2P. */
bool card_knows_far_pieces(const struct transfer *transfer);
/* Whether the card can move its data: it is registered now, or small enough to be copied. */
bool rdma_prepare(struct transfer *transfer, enum nic_op op);
bool rdma_read(struct transfer *transfer);
bool rdma_write(struct transfer *transfer);

/* write.c, read.c and atomic.c */

int write_start(struct peer *peer, const struct request *request);
int read_start(struct peer *peer, const struct request *request);
int atomic_start(struct peer *peer, const struct request *request);

/* target.c */

/* The application's memory that a request names, if it allows that access. Otherwise the EQ is told. */
bool target_buffer(struct peer *peer, const struct header *header, uint64_t access, struct buffer *buffer);
/* The sum of the pieces' lengths, or UINT64_MAX if that overflows. */
uint64_t pieces_length(const void *pieces, size_t count);

#endif
