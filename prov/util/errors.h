/* A prov_errno is an enum srd_wc_status or an FI_SRD_ERR_*. This gives its FI_E* number and its text. */
#ifndef PROV_UTIL_ERRORS_H
#define PROV_UTIL_ERRORS_H

#include <errno.h>
#include <fi_ext_srd.h>
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include "util/basics.h"

/* The status of a work completion. Every back end reports the numbers that an EFA card uses. */
enum srd_wc_status {
	SRD_WC_SUCCESS = 0,
	SRD_WC_FLUSHED = 1,
	SRD_WC_QP_ERROR = 2,
	SRD_WC_UNSUPPORTED_OP = 3,
	SRD_WC_BAD_AH = 4,
	SRD_WC_BAD_LKEY = 5,
	SRD_WC_BAD_LENGTH = 6,
	SRD_WC_BAD_RKEY = 7,
	SRD_WC_RESET = 8,
	SRD_WC_BAD_DEST_QPN = 9,
	SRD_WC_RNR = 10,
	SRD_WC_RECV_TOO_SHORT = 11,
	SRD_WC_BAD_RESPONSE = 12,
	SRD_WC_UNRESPONSIVE = 13,
	SRD_WC_UNKNOWN_TO_PEER = 14,
	SRD_WC_UNREACHABLE = 15,
	SRD_WC_FEATURE_MISMATCH = 18,
};

/* The positive FI_E* number. */
int srd_errno_of(int prov_errno);
/* For fi_cq_strerror() and fi_eq_strerror(). detail is an entry's err_data; its text replaces the usual one. */
const char *srd_strerror(int prov_errno, const void *detail, char *buffer, size_t size);

/* An entry for one of libfabric's tables that returns -FI_ENOSYS. Linux's C ABIs let a callee ignore its arguments. */
#define SRD_UNSUPPORTED(table, entry) ((__typeof__(((table *)0)->entry))(void (*)(void))srd_unsupported)
#define SRD_NO_BIND SRD_UNSUPPORTED(struct fi_ops, bind)
#define SRD_NO_CONTROL SRD_UNSUPPORTED(struct fi_ops, control)
#define SRD_NO_OPS_OPEN SRD_UNSUPPORTED(struct fi_ops, ops_open)

ssize_t srd_unsupported(void);

#endif
