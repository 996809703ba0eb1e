/*
 * The senders' side of an inbox. Its lock gives one sender the next position, and the next receive of any of the
 * owner's QPs. The lock is one word: that position, and a state.
 *
 *     FREE --> HELD --> HELD at the next position, once the sender has committed and moved the tail
 *       ^       | \---> FREE, if it commits nothing
 *       |       v
 *       +---- BROKEN
 *
 * A card does not wait for a sender that is stopped or dead, so anybody may break a lock that has been held too long.
 * The sender may go on at any moment, and so:
 *
 * - The stamp decides. Either the sender has committed its entry, or the breaker puts a jump there, and the sender
 *   starts again.
 * - The inbox leaves the segment, and the sender's hazard pointer keeps all others out of it.
 * - What else the sender writes is harmless when it is late: the QP's cursor by compare-and-swap, and a tail and a
 * limit that lie before the lock's position by then.
 */
#ifndef SIM_DEVICE_INBOX_LOCK_H
#define SIM_DEVICE_INBOX_LOCK_H

#include "device/inbox.h"
#include "device/objects.h"

/* Takes the lock. NULL, with nothing locked, if the inbox is busy or full. */
struct inbox_entry *sim_inbox_reserve(struct engine *engine, struct inbox *inbox, uint32_t payload_length);
/* If not, what the sender has read under the lock may be out of date. */
bool sim_inbox_is_still_locked(const struct engine *engine, const struct inbox *inbox);
/* Commits the entry, moves any cursor, and unlocks. False, with nothing committed, if the lock has been broken. */
bool sim_inbox_commit(struct engine *engine, struct inbox *inbox, struct inbox_entry *entry,
		      const struct rq_step *step);
void sim_inbox_unlock(struct engine *engine, struct inbox *inbox);

/* For the owner: returns once no sender can commit an entry that ignores what the owner has stored before the call. */
void sim_inbox_await_sender(struct model *model, struct inbox *inbox, _Atomic uint64_t *hazard);

/* For a new fabric. */
void sim_inbox_init(struct model *model, struct inbox *inbox);
/* Keeps senders out while a dead owner is reaped, and then drops what was staged for it. Both are safe to repeat. */
void sim_inbox_close(struct model *model, struct inbox *inbox);
void sim_inbox_reopen(struct model *model, struct inbox *inbox);

#endif
