/* The tap's hooks on the commands for completion counters, which the headers of an older rdma-core lack. */
#include "tap/tap.h"

struct ibv_comp_cntr;
struct ibv_comp_cntr_init_attr;
struct ibv_qp_attach_comp_cntr_attr;
struct efadv_comp_cntr_init_attr;

#define REAL(soname, name) ((__typeof__(&(name)))sim_tap_find_function(soname, #name))

/* In both, arguments is a list in parentheses. */
#define MAKER(soname, name, arguments, ...) \
	EXPORT struct ibv_comp_cntr *name(__VA_ARGS__); \
	struct ibv_comp_cntr *name(__VA_ARGS__) \
	{ \
		return sim_tap_injected_error(VERB_create_comp_cntr) ? NULL : REAL(soname, name) arguments; \
	}
#define COMMAND(verb, name, arguments, ...) \
	EXPORT int name(__VA_ARGS__); \
	int name(__VA_ARGS__) \
	{ \
		return sim_tap_injected_error(VERB_##verb) ?: REAL("libibverbs.so.1", name) arguments; \
	}
#define MODIFIER(name) COMMAND(modify_comp_cntr, name, (cntr, value), struct ibv_comp_cntr *cntr, uint64_t value)

MAKER("libibverbs.so.1", ibv_create_comp_cntr, (context, attributes), struct ibv_context *context,
      struct ibv_comp_cntr_init_attr *attributes)
MAKER("libefa.so.1", efadv_create_comp_cntr, (context, attributes, efa, size), struct ibv_context *context,
      struct ibv_comp_cntr_init_attr *attributes, struct efadv_comp_cntr_init_attr *efa, uint32_t size)
MODIFIER(ibv_set_comp_cntr)
MODIFIER(ibv_set_err_comp_cntr)
MODIFIER(ibv_inc_comp_cntr)
MODIFIER(ibv_inc_err_comp_cntr)
COMMAND(attach_comp_cntr, ibv_qp_attach_comp_cntr, (qp, cntr, attributes), struct ibv_qp *qp,
	struct ibv_comp_cntr *cntr, struct ibv_qp_attach_comp_cntr_attr *attributes)
COMMAND(destroy_comp_cntr, ibv_destroy_comp_cntr, (cntr), struct ibv_comp_cntr *cntr)
