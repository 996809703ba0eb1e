/* The mappings of this process, as /proc lists them. */
#ifndef PROV_MR_MAPPINGS_H
#define PROV_MR_MAPPINGS_H

#include "util/basics.h"

struct srd_mapping {
	uintptr_t start, end;
	char protection[sizeof("rwxp")];
	bool is_anonymous; /* and private, so that only this process's own calls can replace its pages */
};

/* False unless the line, of /proc/self/maps or smaps, starts a mapping. */
bool srd_mapping_parse(const char *line, struct srd_mapping *mapping);
/*
 * The mappings that hold the range, and all that mprotect() could join to them. Returns their number, or 0 unless the
 * whole range is anonymous memory. The caller frees *mappings in either case.
 */
size_t srd_mappings_around(uintptr_t start, uintptr_t end, struct srd_mapping **mappings);

#endif
