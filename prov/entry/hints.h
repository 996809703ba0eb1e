/* What a caller of fi_getinfo() asks for, and whether a path on a card can give it. */
#ifndef PROV_ENTRY_HINTS_H
#define PROV_ENTRY_HINTS_H

#include "core/domain.h"

/* These come from API 1.0. The headers still define them, but with a warning on each use. */
#define SRD_MR_BASIC 1		  /* an mr_mode that stands for SRD_MR_KEY_MODES */
#define SRD_MR_SCALABLE 2	  /* an mr_mode that accepts none of them */
#define SRD_LOCAL_MR (1ULL << 55) /* a mode that stands for FI_MR_LOCAL */

#define SRD_REFUSAL_SIZE 200

/* The hints, with an empty struct for each that the caller left out. info still has the caller's own pointers. */
struct srd_hints {
	uint32_t version;
	bool are_given;
	struct fi_info info;
	struct fi_tx_attr tx;
	struct fi_rx_attr rx;
	struct fi_ep_attr ep;
	struct fi_domain_attr domain;
	struct fi_fabric_attr fabric;
	bool has_source, has_destination;
	struct srd_address source, destination;
};

/* False if an address is not one of ours. */
bool srd_hints_read(struct srd_hints *hints, uint32_t version, const char *node, const char *service, uint64_t flags,
		    const struct fi_info *given);
/* If not, refusal names the first hint that stands in the way. */
bool srd_hints_are_met(const struct srd_hints *hints, const struct srd_prov_info *prov_info,
		       char refusal[SRD_REFUSAL_SIZE]);
/* The mr_mode bits that the caller can work with, in whichever API's terms it said so. */
int srd_hints_mr_modes(const struct srd_hints *hints);

/* Before API 1.5, mr_mode is an enumeration and not a set of bits. */
static inline bool srd_hints_use_basic_mr(const struct srd_hints *hints)
{
	return FI_VERSION_LT(hints->version, FI_VERSION(1, 5)) || hints->domain.mr_mode & SRD_MR_BASIC;
}

static inline bool srd_is_rma_target(uint64_t caps)
{
	return caps & (FI_RMA | FI_ATOMIC) && srd_caps_implied(caps) & SRD_REMOTE_CAPS;
}

/* lnx reports its peer's protocol version as its own, and then accepts none but 1. */
static inline uint32_t srd_protocol_version(const struct srd_prov_info *prov_info, uint64_t caps)
{
	return prov_info->has_protocol && !(caps & FI_PEER) ? 4 : 1;
}

#endif
