/* Preloaded, makes libefa behave as it does on a driver before 2.1, whose CQs cannot report a source's GID. */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/efadv.h>
#include <stdio.h>
#include <stdlib.h>

struct ibv_cq_ex *efadv_create_cq(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr,
				  struct efadv_cq_init_attr *efa_attr, uint32_t size)
{
	__typeof__(efadv_create_cq) *real = dlsym(dlopen("libefa.so.1", RTLD_NOW | RTLD_NOLOAD), "efadv_create_cq");

	if (!(efa_attr->wc_flags & EFADV_WC_EX_WITH_SGID))
		return real(context, attr, efa_attr, size);
	fclose(fopen(getenv("REFUSAL_FILE"), "w"));
	errno = EOPNOTSUPP;
	return NULL;
}
