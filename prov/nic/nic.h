/*
 * What the provider asks of a network card: reliable, unordered packets and RDMA between numbered queues. Nothing above
 * this header knows which driver is behind it. Calls that return int give 0 or a negative errno.
 */
#ifndef PROV_NIC_NIC_H
#define PROV_NIC_NIC_H

#include <infiniband/verbs.h>

#include "util/basics.h"

#define NIC_MAX_SEND_SPANS 2
#define NIC_MAX_RECEIVE_SPANS 3
#define NIC_MAX_INLINE 32
#define NIC_DATAGRAM_PREFIX 40
#define NIC_RETRY_FOREVER 7

/* How a request ended, by the numbers that an EFA card uses. */
enum nic_status {
	NIC_OK = 0,
	NIC_FLUSHED = 1,
	NIC_QUEUE_ERROR = 2,
	NIC_UNSUPPORTED = 3,
	NIC_BAD_ROUTE = 4,
	NIC_BAD_LOCAL_KEY = 5,
	NIC_TOO_LONG = 6,
	NIC_BAD_REMOTE_KEY = 7,
	NIC_RESET = 8,
	NIC_NO_SUCH_QUEUE = 9,
	NIC_NOT_READY = 10,
	NIC_RECEIVE_TOO_SHORT = 11,
	NIC_BAD_RESPONSE = 12,
	NIC_UNRESPONSIVE = 13,
	NIC_UNKNOWN_TO_PEER = 14,
	NIC_UNREACHABLE = 15,
	NIC_FEATURE_MISMATCH = 18,
};

struct card {
	struct card *next;
	const struct nic_driver *driver;
	struct ibv_device *device;
	struct ibv_device_attr verbs;
	struct ibv_port_attr port;
	union ibv_gid gid;
	uint8_t gid_index;
	uint16_t prefix_end; /* of an InfiniBand GID, in whose place gid has the LID */
	uint32_t mtu, max_datagram, max_rdma_size, max_inline;
	uint32_t max_sends, max_receives; /* the latter of one span each */
	uint32_t usual_receives;	  /* for packets */
	uint32_t max_send_spans, max_receive_spans;
	bool reads, writes;
	bool writes_without_receive; /* a write with immediate takes no receive at its target */
	bool limits_retries;
	bool is_stand_in; /* not what srd is made for, so it must not displace a card that is */
};

/* An open card, with one protection domain. */
struct nic {
	const struct card *card;
	struct ibv_context *context;
	struct ibv_pd *pd;
};

/* The way to another card, or to this one. While it is open, that card can also reach our memory. */
struct route {
	struct ibv_ah *ah;
	uint32_t number; /* by which completions name it */
	union ibv_gid gid;
};

struct queue_wishes {
	uint32_t sends, receives, receive_spans;
	uint32_t spare_completions; /* for writes that take no receive */
	uint32_t qkey;
	uint8_t rnr_retries;
	bool hides_senders; /* nobody will look at the source of a completion */
	bool datagram, rdma, writes_without_receive, notifies, low_latency;
};

struct queue {
	const struct nic_driver *driver;
	uint32_t number;
	int event_fd; /* readable after a completion, once armed; -1 if it cannot notify */
};

enum nic_op { NIC_SEND, NIC_READ, NIC_WRITE, NIC_RECEIVE, NIC_WRITTEN };

struct nic_request {
	struct nic_request *next;
	const struct route *route;
	uint32_t qpn;
	uint8_t op, span_count;
	bool has_immediate, is_inline;
	uint32_t qkey, immediate, remote_key;
	uint64_t remote_address;
	struct ibv_sge spans[NIC_MAX_SEND_SPANS];
};

struct nic_completion {
	void *request; /* the nic_request, or a receive's wr_id; NULL for NIC_WRITTEN if that took no receive */
	uint8_t op, status;
	bool has_immediate, has_route, has_gid; /* a source that has no route may show its GID */
	uint32_t route_number, qpn;
	uint32_t length, immediate;
	union ibv_gid gid;
};

struct nic_driver {
	/* Fills in the card's limits. False if the device is not this driver's. */
	bool (*describe)(struct ibv_context *context, struct card *card);
	int (*open_route)(struct nic *nic, const union ibv_gid *gid, struct route *route);
	void (*close_route)(struct route *route);
	int (*open_queue)(struct nic *nic, const struct queue_wishes *wishes, struct queue **queue);
	void (*close_queue)(struct queue *queue);
	/* A chain of requests, under one doorbell: all or none. They must stay in place until they complete. */
	int (*post)(struct queue *queue, struct nic_request *first);
	int (*post_receives)(struct queue *queue, struct ibv_recv_wr *first, struct ibv_recv_wr **refused);
	size_t (*poll)(struct queue *queue, struct nic_completion *completions, size_t capacity);
	void (*arm)(struct queue *queue);
};

extern const struct nic_driver efa_driver, verbs_driver;

/* The data path calls the usual driver by name, so that the two can be compiled together. */
int efa_post(struct queue *queue, struct nic_request *first);
int efa_post_receives(struct queue *queue, struct ibv_recv_wr *first, struct ibv_recv_wr **refused);
size_t efa_poll(struct queue *queue, struct nic_completion *completions, size_t capacity);
/* The same poll, one completion at a time. If there is a first, nothing may be posted until the end. */
bool efa_poll_first(struct queue *queue);
void efa_poll_read(struct queue *queue, struct nic_completion *completion);
bool efa_poll_next(struct queue *queue);
void efa_poll_end(struct queue *queue);

#define queue_call(queue, function, ...) \
	(likely((queue)->driver == &efa_driver) ? efa_##function(queue, __VA_ARGS__) : \
						  (queue)->driver->function(queue, __VA_ARGS__))

/* In the order of their names, with the stand-ins last; found on the first call. */
const struct card *cards(void);
/* Whether fi_getinfo() is to show it. first is that of cards(). */
bool card_is_listed(const struct card *card, const struct card *first, bool is_asked_for_by_name);
void cards_forget(void);
int nic_open(struct nic *nic, const struct card *card);
void nic_close(struct nic *nic);

#endif
