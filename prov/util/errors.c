#include "util/errors.h"

#include <stdio.h>

static const struct meaning {
	int prov_errno, error;
	const char *text;
} meanings[] = {
	{ SRD_WC_FLUSHED, FI_ECANCELED, "the card flushed the request" },
	{ SRD_WC_QP_ERROR, FI_EINVAL, "the card reports an internal error of the queue pair" },
	{ SRD_WC_UNSUPPORTED_OP, FI_EINVAL, "the card does not support the operation" },
	{ SRD_WC_BAD_AH, FI_EINVAL, "the address handle is not valid" },
	{ SRD_WC_BAD_LKEY, FI_EINVAL,
	  "the local buffer is not within its descriptor's region, or that lacks the access" },
	{ SRD_WC_BAD_LENGTH, FI_EMSGSIZE, "the message is longer than the MTU, or than its receive buffer" },
	{ SRD_WC_BAD_RKEY, FI_EINVAL, "the remote key is wrong, or does not allow this access to that address" },
	{ SRD_WC_RESET, FI_ECONNABORTED, "the peer reset the connection" },
	{ SRD_WC_BAD_DEST_QPN, FI_ENOTCONN, "the peer's queue pair is gone; its process has probably ended" },
	{ SRD_WC_RNR, FI_ENORX, "Destination resource not ready: the peer has no receive posted (RNR)" },
	{ SRD_WC_RECV_TOO_SHORT, FI_EMSGSIZE, "the peer's receive buffer is too short" },
	{ SRD_WC_BAD_RESPONSE, FI_EREMOTEIO, "the peer's card answered with an unexpected status" },
	{ SRD_WC_UNRESPONSIVE, FI_ECONNABORTED, "the peer's card has stopped answering" },
	{ SRD_WC_UNKNOWN_TO_PEER, FI_ENOTCONN, "RDMA needs our address in the peer's address vector" },
	{ SRD_WC_UNREACHABLE, FI_EHOSTUNREACH,
	  "the peer's card has never answered; check that the security group allows all traffic to and from itself" },
	{ SRD_WC_FEATURE_MISMATCH, FI_EINVAL, "the peer's card lacks a feature that the request needs" },
	{ FI_SRD_ERR_ABORTED, FI_ECANCELED, "the initiator aborted the transfer, as by closing its memory region" },
	{ FI_SRD_ERR_NO_MEMORY, FI_ENOMEM, "out of memory" },
	{ FI_SRD_ERR_POST, FI_EIO, "the verbs driver refused a work request" },
	{ FI_SRD_ERR_TRUNCATED, FI_ETRUNC, "the message is longer than the receive buffer" },
	{ FI_SRD_ERR_NO_MESSAGE, FI_ENOMSG, "no such message has arrived" },
	{ FI_SRD_ERR_CANCELED, FI_ECANCELED, "the receive was cancelled" },
	{ FI_SRD_ERR_ADDRESS_REMOVED, FI_ECANCELED, "the peer's address was removed with the operation under way" },
	{ FI_SRD_ERR_MR_CLOSED, FI_ECANCELED, "a memory region was closed with the operation under way" },
	{ FI_SRD_ERR_BAD_KEY, FI_EACCES,
	  "an emulated request has a wrong key, or one that does not allow that access" },
	{ FI_SRD_ERR_PEER_GAVE_UP, FI_EREMOTEIO, "the peer gave up its side of the operation" },
	{ FI_SRD_ERR_ORDER_LOST, FI_ECONNABORTED,
	  "an earlier message was lost, and the peer would wait for it for ever" },
	{ FI_SRD_ERR_NO_REGISTRATION, FI_ENOMR, "the buffer cannot be registered, and the peer knows no other way" },
	{ FI_SRD_ERR_NO_AH, FI_ENOSPC,
	  "a sender that is not in the address vector gets no answer: the card's table of address handles is full, or "
	  "the card refuses that sender's GID" },
	{ FI_SRD_ERR_CARD_LOST, FI_ENODEV, "the card has been reset or removed; close the domain and open a new one" },
	{ FI_SRD_ERR_SHM, FI_EIO, "the shm provider failed it; FI_LOG_LEVEL=info tells why" },
	{ FI_SRD_ERR_OWNER, FI_EIO, "the provider that owns the receive queue refused a message" },
	{ FI_SRD_ERR_FLOODED, FI_ENOBUFS,
	  "no message can arrive: unexpected messages have reached their limit (FI_SRD_MAX_UNEXPECTED_SIZE, by default "
	  "the memory that is left), and none is being received" },
	{ FI_SRD_ERR_INJECT_DROPPED, FI_ECANCELED,
	  "an inject has failed: its endpoint was closed, and the card or the process could not go on sending it" },
	{ FI_SRD_ERR_ACCELERATOR, FI_EIO, "a copy to or from the accelerator failed" },
	{ FI_SRD_ERR_NOT_IN_ORDER, FI_EOPNOTSUPP,
	  "the data cannot be placed in order: a write needs both cards' RDMA and iovs that split no 128-byte block" },
	{ FI_SRD_ERR_NOT_BARE, FI_EOPNOTSUPP,
	  "a zero-copy receiver takes only untagged messages of one packet, with no header" },
};

static const struct meaning *meaning_of(int prov_errno)
{
	static const struct meaning unknown = { 0, FI_EOTHER, "unknown error" };

	for (size_t i = 0; i < ARRAY_SIZE(meanings); i++)
		if (meanings[i].prov_errno == prov_errno)
			return &meanings[i];
	return &unknown;
}

int srd_errno_of(int prov_errno)
{
	return meaning_of(prov_errno)->error;
}

COLD const char *srd_strerror(int prov_errno, const void *detail, char *buffer, size_t size)
{
	const char *text = detail && *(const char *)detail ? detail : meaning_of(prov_errno)->text;

	if (!buffer || !size)
		return text;
	if (buffer != text)
		snprintf(buffer, size, "%s", text);
	return buffer;
}

ssize_t srd_unsupported(void)
{
	return -FI_ENOSYS;
}
