/* The control API: the names that faults, reports and traces use. Python and the dissector take theirs from here. */
#include "proto/status.h"
#include "srdlab.h"
#include "util/util.h"

const char *srdlab_op_name(uint32_t op)
{
	static const char *const names[] = {
		[SRDLAB_OP_SEND] = "send",
		[SRDLAB_OP_READ] = "read",
		[SRDLAB_OP_WRITE] = "write",
		[SRDLAB_OP_WRITE_IMM] = "write-imm",
	};

	return op < ARRAY_SIZE(names) ? names[op] : NULL;
}

const char *srdlab_wait_name(uint32_t wait)
{
	static const char *const names[] = {
		[SRDLAB_WAIT_NONE] = "none",	 [SRDLAB_WAIT_ROOM] = "room",
		[SRDLAB_WAIT_COPY] = "copy",	 [SRDLAB_WAIT_RNR] = "rnr",
		[SRDLAB_WAIT_HELD] = "held",	 [SRDLAB_WAIT_SHUFFLE] = "shuffled",
		[SRDLAB_WAIT_STALL] = "stalled", [SRDLAB_WAIT_TIMEOUT] = "partitioned",
		[SRDLAB_WAIT_WIRE] = "wire",
	};

	return wait < ARRAY_SIZE(names) ? names[wait] : NULL;
}

const char *srdlab_status_name(uint8_t status)
{
	static const char *const names[] = {
		[STATUS_OK] = "ok",
		[STATUS_FLUSHED] = "flushed",
		[STATUS_QP_INTERNAL_ERROR] = "qp-error",
		[STATUS_UNSUPPORTED_OP] = "unsupported-op",
		[STATUS_INVALID_AH] = "invalid-ah",
		[STATUS_INVALID_LKEY] = "invalid-lkey",
		[STATUS_TOO_LONG] = "too-long",
		[STATUS_BAD_ADDRESS] = "bad-address",
		[STATUS_REMOTE_ABORT] = "remote-abort",
		[STATUS_BAD_DEST_QP] = "bad-dest-qp",
		[STATUS_RNR] = "rnr",
		[STATUS_SHORT_RECEIVE] = "short-receive",
		[STATUS_BAD_RESPONSE] = "bad-response",
		[STATUS_UNRESPONSIVE] = "unresponsive",
		[STATUS_UNKNOWN_PEER] = "unknown-peer",
		[STATUS_UNREACHABLE] = "unreachable",
		[STATUS_FEATURE_MISMATCH] = "feature-mismatch",
	};

	return status < ARRAY_SIZE(names) ? names[status] : NULL;
}
