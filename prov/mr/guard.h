/* Guard regions: from Linux 6.13 on, madvise(MADV_GUARD_INSTALL) discards pages, and tells no userfaultfd. */
#ifndef PROV_MR_GUARD_H
#define PROV_MR_GUARD_H

#include "mr/mr.h"

/* Call once the MR's pages are pinned. */
void srd_guard_start_watching(struct srd_mr *mr);
/* Whether it is certain that no guard region has replaced a page in this part of the MR. */
bool srd_guard_has_spared(struct srd_mr *mr, uintptr_t start, uintptr_t end);

#endif
