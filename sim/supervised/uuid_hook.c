/*
 * UCX makes its random identifiers from the thread's id, which is the machine's own, and puts them in its packets.
 * Here they come from getrandom(), and so from the seed.
 */
#include <sys/random.h>

#include "util/util.h"

EXPORT uint64_t ucs_generate_uuid(uint64_t salt);

uint64_t ucs_generate_uuid(uint64_t salt)
{
	uint64_t random = 0;

	return getrandom(&random, sizeof(random), 0) > 0 ? random : salt;
}
