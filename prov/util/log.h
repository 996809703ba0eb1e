/* Logging through libfabric, under the provider's name. */
#ifndef PROV_UTIL_LOG_H
#define PROV_UTIL_LOG_H

#include <errno.h>
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>
#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>

/* libfabric keys log messages and tunables by this. fi_prov_ini() fills in its entry points and fi_version. */
extern struct fi_provider srd_provider;
/* What libfabric is given under FI_SRD_AS_EFA. */
extern struct fi_provider srd_efa_provider;

#define srd_warn(subsystem, format, ...) FI_WARN(&srd_provider, subsystem, format "\n", ##__VA_ARGS__)
#define srd_info(subsystem, format, ...) FI_INFO(&srd_provider, subsystem, format "\n", ##__VA_ARGS__)

#endif
