/*
 * What two processes share. Each change is one atomic instruction, and neither side ever waits for the other, so either
 * may be stopped or killed anywhere. Each side keeps its own position in private, and checks the other's.
 */
#ifndef PROV_NIC_LOCAL_SHARED_H
#define PROV_NIC_LOCAL_SHARED_H

#include <stdatomic.h>

#include "nic/local/local.h"

/* Part of a socket's name, so that QPs with different layouts do not find each other. */
#define SRD_LOCAL_VERSION 1

#define SRD_RING_SIZE (128 * 1024UL)
#define SRD_RING_MAX_MTU (16 * 1024UL)
#define SRD_RECORD_ALIGNMENT 64UL
#define SRD_GRANTS 512
#define SRD_DOORBELL_BITS 64
/* Processors fetch cache lines in pairs. */
#define SRD_OWN_LINE __attribute__((aligned(128)))

/* The receiver's flags share a word with the head, so the instruction that publishes a packet also reads them. */
enum srd_ring_flag {
	SRD_RING_IDLE = 1,   /* the receiver polls the ring again only after its doorbell rings */
	SRD_RING_SEALED = 2, /* the receiver takes the packets from before this flag, and no later one */
};

struct srd_record {
	_Atomic uint64_t size;
	char pkt[];
};

/* The sender creates it. head and tail count bytes, and never wrap. */
struct srd_ring {
	SRD_OWN_LINE _Atomic uint64_t head;
	SRD_OWN_LINE _Atomic uint64_t tail;
	SRD_OWN_LINE _Atomic uint32_t copies_are_forbidden;
	/* A record that starts near the end runs on into the spare room, so that it is never in two parts. */
	SRD_OWN_LINE char records[SRD_RING_SIZE + SRD_RING_MAX_MTU];
	_Atomic uint64_t grants[SRD_GRANTS]; /* the valid keys, each at its remainder; or 0 */
};

/* One for each QP, which all its senders map. */
struct srd_doorbell {
	_Atomic uint64_t rung;	   /* several links may have the same bit */
	_Atomic uint32_t is_armed; /* whoever rings must also send a byte on the link's socket */
};

/* The sender's first message on the socket, with the ring's descriptor. */
struct srd_link_request {
	struct srd_local_address source;
	uint64_t ring_address; /* in the sender's process */
};

/* The receiver's only message, with the doorbell's descriptor. */
struct srd_link_reply {
	uint64_t doorbell_bit;
};

static inline uint64_t srd_ring_position(uint64_t word)
{
	return align_down(word, SRD_RECORD_ALIGNMENT);
}

static inline struct srd_record *srd_ring_record(struct srd_ring *ring, uint64_t position)
{
	return (struct srd_record *)&ring->records[position % SRD_RING_SIZE];
}

static inline size_t srd_record_size(size_t pkt_size)
{
	return align_down(sizeof(struct srd_record) + pkt_size + SRD_RECORD_ALIGNMENT - 1, SRD_RECORD_ALIGNMENT);
}

#endif
