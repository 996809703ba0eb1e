/* libfabric is opened at run time, so that one build serves every release. Its other calls are inline functions. */
#include <dlfcn.h>
#include <fi_ext_srd.h>
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <string.h>

#define EXPORTS(X) X(fi_version) X(fi_getinfo) X(fi_freeinfo) X(fi_dupinfo) X(fi_fabric) X(fi_strerror)

#define AS_POINTER(name) static __typeof__(&(name)) loaded_##name;
EXPORTS(AS_POINTER)

/* Returns why it failed, or NULL. */
static const char *load_libfabric(void)
{
	void *library = dlopen("libfabric.so.1", RTLD_NOW);

	/* A preloaded library's definition comes first, as for a program that is linked. */
#define AS_LOOKUP(name) &&(loaded_##name = dlsym(RTLD_DEFAULT, #name) ?: dlsym(library, #name))
	return library EXPORTS(AS_LOOKUP) ? NULL : dlerror();
}

static const char *libfabric_path(void)
{
	Dl_info found;

	return dladdr(loaded_fi_version, &found) ? found.dli_fname : "";
}

#define fi_version (*loaded_fi_version)
#define fi_getinfo (*loaded_fi_getinfo)
#define fi_freeinfo (*loaded_fi_freeinfo)
#define fi_dupinfo (*loaded_fi_dupinfo)
#define fi_fabric (*loaded_fi_fabric)
#define fi_strerror (*loaded_fi_strerror)
