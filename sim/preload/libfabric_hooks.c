/* The hook on fi_fabric(), which leads to the hooks of ring_hooks.c. */
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include "preload/driver.h"
#include "preload/ring_hooks.h"
#include "preload/symbols.h"

static bool libefa_offers_rings(void)
{
	void *libefa = dlopen("libefa.so.1", RTLD_LAZY | RTLD_NOLOAD);
	const bool offers = libefa && dlsym(libefa, "efadv_query_cq");

	if (libefa)
		dlclose(libefa);
	return offers;
}

EXPORT int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context)
{
	const __typeof__(&fi_fabric) open_fabric = HIDDEN_DEFINITION(fi_fabric, "libfabric.so.1");
	const int error = open_fabric ? open_fabric(attributes, fabric, context) : -FI_ENOSYS;

	if (error)
		return error;
	if (libefa_offers_rings())
		sim_ring_hooks_install(*fabric);
	return 0;
}
