/* Learning when an address of this process comes to mean other pages. One watcher serves all domains. */
#ifndef PROV_CORE_WATCHER_H
#define PROV_CORE_WATCHER_H

#include "util/basics.h"

/* False if this memory cannot be watched, as under a seccomp profile that denies userfaultfd. */
bool watcher_watch(uintptr_t start, uintptr_t end);
/* The next change after those that *seen counts. Every call of munmap() and its like that has returned is among them.
 */
bool watcher_next_change(uint64_t *seen, uintptr_t *start, uintptr_t *end);
/* Waits out calls of other threads that have freed this address, and have yet to return. */
void watcher_settle(uintptr_t address);
void watcher_stop(void);

#endif
