/*
 * The back end for endpoints of one node. A local QP stands beside a card's QP, under the same address, and carries
 * packets over links. A link goes one way: it is a ring in shared memory, and a unix socket whose hang-up tells that
 * the other end has gone.
 *
 * A link is only a shortcut. A packet that it cannot deliver, for whatever reason, is handed back for the card's
 * loopback, so the card alone reports RNR and dead QPs. Packets may overtake each other in any case.
 */
#ifndef PROV_NIC_LOCAL_LOCAL_H
#define PROV_NIC_LOCAL_LOCAL_H

#include "nic/nic.h"

struct srd_outbound;

struct srd_local_address {
	union ibv_gid gid;
	uint32_t qpn, qkey;
};

/* The receiving end of a link, as its owner sees it. */
struct srd_local_source {
	struct srd_local_address address;
	void *context; /* the owner's; at first NULL */
};

/* Only srd_local_poll() and srd_local_drain() call these. They may send, connect and disconnect. */
struct srd_local_handlers {
	/* While this is false, packets stay in their rings. */
	bool (*may_receive)(void *owner);
	/* The bytes are in the ring, where a faulty sender can still change them. */
	void (*received)(void *owner, struct srd_local_source *source, const void *pkt, size_t size);
	/* The packet is in the ring of a receiver that was alive after it was written. */
	void (*sent)(struct srd_wr *wr);
	/* The receiver will never see the packet, which is now in the WR's first SGE. */
	void (*returned)(struct srd_wr *wr);
	/* The receiver has closed the link. The handler must call srd_local_disconnect(). */
	void (*hung_up)(void *context);
	/* The source is about to be freed. Called only if it has a context, and also on destroying the QP. */
	void (*source_closed)(struct srd_local_source *source);
	/* About once in a millisecond of polling, and before each sleep. */
	void (*idle_work)(void *owner, uint64_t time_ns);
};

struct srd_local_init_attr {
	struct srd_local_address address;
	uint32_t mtu;
	bool notifies;
	const struct srd_local_handlers *handlers;
	void *owner;
};

/* qp.c. Of its struct srd_nic_ops, a local QP has arm() and destroy_qp(). Disconnect all links before the latter. */

int srd_local_create_qp(const struct srd_local_init_attr *attr, struct srd_qp **qp);
/* Returns whether anything happened. */
bool srd_local_poll(struct srd_qp *qp);
/* Whether packets wait in a ring, as they do while may_receive() is false. */
bool srd_local_has_unread(struct srd_qp *qp);
/* Receives all that this address has sent so far, whatever may_receive() says. Not from a handler. */
void srd_local_drain(struct srd_qp *qp, const struct srd_local_address *from);

/* outbound.c */

enum srd_local_room {
	SRD_LOCAL_READY,
	SRD_LOCAL_FULL,	   /* try again soon; no event tells when */
	SRD_LOCAL_STALLED, /* the receiver takes nothing, so use the card */
};

/* Never blocks, and needs no progress of the receiver's. NULL if no local QP of our user has that address. */
struct srd_outbound *srd_local_connect(struct srd_qp *qp, const struct srd_local_address *to, void *context);
/* Packets that were sent still arrive. WRs that have not completed never will. */
void srd_local_disconnect(struct srd_outbound *link);
/* Finds a place in the ring for a packet of up to that size, which is at most the MTU. It changes nothing. */
enum srd_local_room srd_local_reserve(struct srd_outbound *link, size_t size, char **pkt);
/* Sends the packet that was written there. The WR's first SGE has its length, and a buffer to return it in. */
void srd_local_send(struct srd_outbound *link, struct srd_wr *wr);

/* grant.c: a sender lets its receiver copy from its memory, under a key that it can revoke at any moment. */

/* 0 if the kernel forbids such copies, or too many keys are out. */
uint64_t srd_local_grant(struct srd_outbound *link);
void srd_local_revoke(struct srd_outbound *link, uint64_t key);
/* True if all bytes were copied while the key was valid. Otherwise the destination may hold anything. */
bool srd_local_read(struct srd_local_source *source, uint64_t key, uint64_t address, void *to, size_t length);

/* No MR's key has this bit. */
#define SRD_LOCAL_KEY (1ULL << 63)

#endif
