/*
 * The protocols: what they share, and how each is started. Each has a file of its own, under a drawing of its exchange.
 * A step is a function for srd_rdm_op_schedule(), and returns false if it must wait.
 */
#ifndef PROV_RDM_PROTOCOLS_H
#define PROV_RDM_PROTOCOLS_H

#include "rdm/operation.h"

/* The handler of each packet type. It returns false if the packet is malformed. */
#define AS_HANDLER(name, id, handler, ...) bool handler(struct srd_peer *peer, const struct srd_header *header);
SRD_PACKETS(AS_HANDLER) // NOLINT(readability-redundant-declaration): several types share a handler
#undef AS_HANDLER

/* Calls the packet's handler, and counts the packet if it is malformed. */
bool srd_pkt_handle(struct srd_peer *peer, const struct srd_header *header);

/* tx.c */

/* Fills in what all REQ headers share. The two types are those for an untagged message. */
void srd_req_header(struct srd_header *header, struct srd_rdm_op *op, enum srd_pkt_type plain,
		    enum srd_pkt_type delivery_complete);
/* How many of the wanted bytes fit behind the header. If not all do, the result is a multiple of 8. */
size_t srd_segment_size(const struct srd_rdm_op *op, const struct srd_header *header, uint64_t wanted);
/* Posts the bytes from op->position to end in segments, each under that header with its own offset. */
bool srd_rdm_post_segments(struct srd_rdm_op *op, struct srd_header *header, uint64_t end);
/* A message of fewer bytes may be a short send (operation.h). */
size_t srd_short_send_limit(size_t mtu);
int srd_message_send(struct srd_peer *peer, const struct srd_request *request);

/* rx.c */

/* Copies an eager message straight to a posted receive. False if the message needs an operation after all. */
bool srd_message_deliver_at_once(struct srd_peer *peer, const struct srd_header *header);
/* Creates the operation for a message's first packet, and matches it. The caller gets a reference. */
struct srd_rdm_op *srd_message_start(struct srd_peer *peer, const struct srd_header *header, uint64_t size);
/* For a message that needs more packets. when_matched, unless it is NULL, is called once the message has its buffer. */
void srd_message_continue(struct srd_rdm_op *op, void (*when_matched)(struct srd_rdm_op *op));
/* Whether a packet of a medium message or a runt has a payload, and that lies before end. */
bool srd_segment_is_valid(const struct srd_header *header, uint64_t end);
/* False if the segment does not agree with the message's earlier packets. */
bool srd_message_take_segment(struct srd_rdm_op *op, const struct srd_header *header);
/* Copies arrived bytes to the operation's buffer, or keeps them until it has one. */
void srd_rdm_op_copy_in(struct srd_rdm_op *op, uint64_t offset, const void *bytes, size_t length);

/* The first step of each protocol */

bool srd_eager_send(struct srd_rdm_op *op);
bool srd_medium_send(struct srd_rdm_op *op);
bool srd_long_cts_send(struct srd_rdm_op *op);
bool srd_long_read_send(struct srd_rdm_op *op);
/* Not a step: whether the operation fits in one packet. */
bool srd_eager_fits(struct srd_rdm_op *op);
/* The step that chooses among the protocols that need no RDMA. */
bool srd_send_by_packets(struct srd_rdm_op *op);
/* Whether to use long read. If so, the buffer has been registered. */
bool srd_long_read_suits(struct srd_rdm_op *op, size_t min_size);

/* long_cts.c, for the other protocols that end in it */

void srd_long_cts_grant(struct srd_rdm_op *op);
/* The step that sends the granted window. */
bool srd_long_cts_send_data(struct srd_rdm_op *op);
/* Sets the window to the next bytes that are missing. */
void srd_long_cts_open_window(struct srd_rdm_op *op);
/* Takes a packet's data. False if it lies outside the window. */
bool srd_long_cts_take(struct srd_rdm_op *op, const struct srd_header *header);
/* Takes the first data and the sender's id from a long CTS request. */
void srd_long_cts_accept(struct srd_rdm_op *op, const struct srd_header *header);

/* long_read.c */

/* Starts the RDMA reads from op->rma_iov, or answers READ_NACK. */
void srd_long_read_fetch(struct srd_rdm_op *op);
bool srd_long_read_fallback_arrived(struct srd_peer *peer, const struct srd_header *header);

/* one_copy.c */

/* Whether the buffer's bytes go by one copy or in packets, and never by the card's RDMA read. */
bool srd_one_copy_replaces_rdma(const struct srd_rdm_op *op);
/* For such an operation: whether to use one copy. If so, the operation has its grant. */
bool srd_one_copy_suits(struct srd_rdm_op *op, size_t min_size);
bool srd_one_copy_send(struct srd_rdm_op *op);
void srd_one_copy_revoke(struct srd_rdm_op *op);
/* An entry of srd_rdm_path. */
void srd_one_copy_mr_closed(struct srd_domain *domain);
/* Whether the keys in op->rma_iov are a link's. */
bool srd_one_copy_is_offered(const struct srd_rdm_op *op);
/* Fills the buffer from op->rma_iov. False if the data must come in packets. */
bool srd_one_copy_fetch(struct srd_rdm_op *op);

/* zero_copy.c */

/* Whether this endpoint's own limits suggest that its peers are zero-copy receivers. */
bool srd_zero_copy_is_likely(const struct srd_rdm_ep *rdm);
/* Creates the zero-copy QP, if the endpoint qualifies. */
int srd_zero_copy_enable(struct srd_rdm_ep *rdm);
void srd_zero_copy_disable(struct srd_rdm_ep *rdm);
int srd_zero_copy_receive(struct srd_rdm_ep *rdm, const struct srd_request *request);
bool srd_zero_copy_progress(struct srd_rdm_ep *rdm);
bool srd_zero_copy_send(struct srd_rdm_op *op);

/* in_order.c */

/* Whether a write's iovs, local and remote, change only between two blocks of the target's memory. */
bool srd_in_order_iovs_suit(const struct srd_rdm_op *op);
/* Shortens a work request that starts at that address, so that it ends with a block. */
size_t srd_in_order_max_length(uint64_t address, size_t max_length);
/* For a message that has just been matched, and for one that has a bounce buffer and is ending. Both may fail it. */
void srd_in_order_start_receive(struct srd_rdm_op *op);
void srd_in_order_finish_receive(struct srd_rdm_op *op);

/* rdma.c */

/* False if the application has forbidden P2P and the buffer is accelerator memory. */
bool srd_rdma_is_permitted(const struct srd_rdm_op *op);
/* Whether every RMA iov has a real rkey. Accelerator memory without P2P has none. */
bool srd_rdma_has_rkeys(const struct srd_rdm_op *op);
/* Registers the buffer, unless it fits in a packet buffer. False if RDMA cannot be used. */
bool srd_rdma_prepare(struct srd_rdm_op *op, enum srd_opcode opcode);
/* The rest of the RMA iov that holds offset. */
struct fi_rma_iov srd_rdm_op_rma_iov_at(const struct srd_rdm_op *op, uint64_t offset);
bool srd_rdma_read(struct srd_rdm_op *op);
bool srd_rdma_write(struct srd_rdm_op *op);

/* write.c, read.c and atomic.c */

int srd_rma_write_start(struct srd_peer *peer, const struct srd_request *request);
int srd_rma_read_start(struct srd_peer *peer, const struct srd_request *request);
int srd_atomic_start(struct srd_peer *peer, const struct srd_request *request);

/* target.c */

/* The application's memory that a request names. False, with an error on the EQ, unless its keys allow the access. */
bool srd_target_buffer(struct srd_peer *peer, const struct srd_header *header, uint64_t access,
		       struct srd_buffer *buffer);
/* The total length of RMA iovs in a packet, or UINT64_MAX if that overflows. */
uint64_t srd_rma_iov_length(const void *rma_iov, size_t count);

#endif
