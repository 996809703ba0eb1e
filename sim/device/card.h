/* One card: its profile, its addresses, and where its objects are in the fabric. */
#ifndef SIM_DEVICE_CARD_H
#define SIM_DEVICE_CARD_H

#include <assert.h>

#include "device/counters.h"
#include "fabric/fabric.h"
#include "fault/rule.h"

/* Cards and accelerators sit in a PCI domain of their own, clear of the host's devices, one to a bus. */
#define PCI_DOMAIN_TEXT "0efa"
static_assert(SRDLAB_PCI_DOMAIN == 0x0efa, "PCI_DOMAIN_TEXT spells it");
#define FIRST_NIC_BUS 0x4f
#define FIRST_ACCEL_BUS 0x80

enum object_kind {
	OBJECT_CONTEXT,
	OBJECT_PD,
	OBJECT_AH,
	OBJECT_MR,
	OBJECT_CQ,
	OBJECT_COMP_CNTR,
	OBJECT_QP,
	OBJECT_KINDS
};

struct object_table {
	struct array slots;
	uint32_t capacity;
	_Atomic uint32_t high_water; /* no slot from here on has been used */
	_Atomic uint32_t cursor;     /* the MR table's search for a free slot starts here */
};

struct card {
	struct srdlab_profile profile;
	uint32_t index, node, nic;
	uint32_t key_index_bits; /* how many of an MR key's low bits are the MR's index */
	uint8_t gid[16], pci_bus;
	struct object_table tables[OBJECT_KINDS];
	struct array qp_memory, cq_memory, qp_counters;
	struct array received;		/* a struct traffic for each process, of the sends that it has delivered here */
	uint64_t rq_offset, wrs_offset; /* within a QP's memory */
	_Atomic bool answered_by[SRDLAB_MAX_CARDS]; /* tells an unresponsive card from an unreachable one */
	_Atomic uint32_t last_lost_file_id; /* a reset or removal has ended the contexts up to this one (reset.h) */
	_Atomic uint32_t removed_by;	    /* the id of the last rule that removed the card, or 0 */
	alignas(CACHE_LINE) _Atomic uint64_t tx_free_ns, rx_free_ns; /* when its link is next free (link.h) */
	alignas(CACHE_LINE) _Atomic uint64_t counters[COUNTER_COUNT];
	alignas(CACHE_LINE) _Atomic uint64_t statuses[256]; /* error completions, by status */
};

static inline struct card_id sim_card_id_of(const struct card *card)
{
	return (struct card_id){ card->node, card->nic };
}

/* As on EC2, the high half tells nodes apart and the low half is the PCI address. */
static inline uint64_t sim_card_guid(const struct card *card)
{
	return (uint64_t)(card->node + 1) << 32 | SRDLAB_PCI_DOMAIN << 16 | card->pci_bus << 8;
}

#endif
