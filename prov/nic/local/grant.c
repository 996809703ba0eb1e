/*
 * One copy, from the sender's memory to the receiver's, by process_vm_readv(). The sender names the bytes, and keeps
 * their key in the ring for as long as they may be read. It never waits for the reader: a reader that finds the key
 * gone after its copy discards what it has read.
 */
#include <sys/uio.h>

#include "nic/local/qp.h"
#include "nic/local/socket.h"
#include "util/log.h"

/* One call moves less than 2 GiB. */
#define MAX_COPY (1UL << 30)

uint64_t srd_local_grant(struct srd_outbound *link)
{
	if (atomic_load_explicit(&link->ring->copies_are_forbidden, memory_order_relaxed))
		return 0;
	for (size_t tries = 0; tries < SRD_GRANTS; tries++) {
		const uint64_t key = ++link->last_key;

		if (atomic_compare_exchange_strong(&link->ring->grants[key % SRD_GRANTS], &(uint64_t){ 0 }, key))
			return key;
	}
	return 0;
}

void srd_local_revoke(struct srd_outbound *link, uint64_t key)
{
	atomic_compare_exchange_strong(&link->ring->grants[key % SRD_GRANTS], &key, 0);
}

/* Unlike a load, a read-modify-write cannot pass the reads of the copy before it. */
static bool is_granted(const struct srd_inbound *link, uint64_t key)
{
	return atomic_fetch_add(&link->ring->grants[key % SRD_GRANTS], 0) == key;
}

/*
 * The same call reads the key after the data, through the sender's own mapping of the ring. That fails if the sender
 * has closed the link or called exec(), or if its PID has gone to another process.
 */
static bool copy(struct srd_inbound *link, uint64_t key, uint64_t address, void *to, size_t length)
{
	const uint64_t key_address = link->ring_address + offsetof(struct srd_ring, grants[key % SRD_GRANTS]);
	uint64_t key_afterwards = 0;
	const struct iovec local[] = { { to, length }, { &key_afterwards, sizeof(key) } };
	const struct iovec remote[] = { { as_pointer(address), length }, { as_pointer(key_address), sizeof(key) } };
	const ssize_t copied = process_vm_readv(link->pid, local, ARRAY_SIZE(local), remote, ARRAY_SIZE(remote), 0);

	if (copied < 0 && (errno == EPERM || errno == EACCES || errno == ENOSYS || !link->pid)) {
		srd_info(FI_LOG_EP_DATA, "cannot read the memory of process %d (%s), so its data comes in packets",
			 link->pid, strerror(errno));
		atomic_store(&link->ring->copies_are_forbidden, true);
	}
	return (size_t)copied == length + sizeof(key) && key_afterwards == key;
}

bool srd_local_read(struct srd_local_source *source, uint64_t key, uint64_t address, void *to, size_t length)
{
	struct srd_inbound *link = container_of(source, struct srd_inbound, source);

	if (link->watch.fd < 0 || srd_socket_has_hung_up(link->watch.fd))
		return false;
	for (size_t done = 0; done < length; done += MAX_COPY)
		if (!is_granted(link, key) ||
		    !copy(link, key, address + done, (char *)to + done, MIN(length - done, MAX_COPY)))
			return false;
	return is_granted(link, key);
}
