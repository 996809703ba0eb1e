/*
 * The memory monitor: it learns when an address of this process stops meaning the same pages. One serves all domains.
 */
#ifndef PROV_MR_MONITOR_H
#define PROV_MR_MONITOR_H

#include "util/basics.h"

/* False if this memory cannot be monitored, as under a seccomp profile that denies userfaultfd. May add to the log. */
bool srd_monitor_subscribe(uintptr_t start, uintptr_t end);
/* The next changed range after position *seen. The log has every munmap(), and the like, that has returned. */
bool srd_monitor_next_change(uint64_t *seen, uintptr_t *start, uintptr_t *end);
/* Whether a range is still subscribed to. Also waits until any other thread's munmap() of it is in the log. */
bool srd_monitor_is_watching(uintptr_t start, uintptr_t end);
void srd_monitor_stop(void);

#endif
