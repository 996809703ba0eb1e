#ifndef SIM_UVERBS_ERRNO_NAMES_H
#define SIM_UVERBS_ERRNO_NAMES_H

/* "ENOMEM" and the like. glibc has strerrorname_np() only since 2.32. */
const char *sim_errno_name(int error);

#endif
