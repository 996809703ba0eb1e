/*
 * libefa itself refuses a QP of a type that the card lacks, or beyond the card's limits, so the model's driver never
 * hears of it. These hooks record such a refusal as a failed command. They also see whose QP it is.
 */
#include <errno.h>
#include <infiniband/efadv.h>
#include <stdio.h>

#include "device/failures.h"
#include "preload/driver.h"
#include "preload/run.h"
#include "preload/symbols.h"
#include "util/hook.h"

/* Not RTLD_NEXT, which misses a library that came in with one that dlopen() opened. */
#define REAL(library, name) ((__typeof__(&(name)))find_in(library ".so.1", #name))

static struct {
	struct ibv_qp *(*create_qp_ex)(struct ibv_context *context, struct ibv_qp_init_attr_ex *attributes);
} libefa;

static void *find_in(const char *soname, const char *name)
{
	void *library = dlopen(soname, RTLD_LAZY | RTLD_NOLOAD), *function = dlsym(library, name);

	if (library)
		dlclose(library);
	return function;
}

static void record_type(const struct card *card, enum ibv_qp_type type, int error)
{
	static const char *const names[] = {
		[IBV_QPT_RC] = "type RC",
		[IBV_QPT_UC] = "type UC",
		[IBV_QPT_RAW_PACKET] = "type RAW_PACKET",
		[IBV_QPT_XRC_SEND] = "type XRC_SEND",
		[IBV_QPT_XRC_RECV] = "type XRC_RECV",
	};

	sim_refusal_explain("an EFA card has only UD and SRD QPs");
	sim_failure_record(sim_run_model(), card, VERB_create_qp, error,
			   type < ARRAY_SIZE(names) && names[type] ? names[type] : "an unknown type");
}

static void record_size(const struct card *card, const struct ibv_qp_cap *cap, int error)
{
	const struct srdlab_profile *profile = &card->profile;
	const struct {
		uint64_t asked, limit;
		const char *unit, *key;
	} sizes[] = {
		{ cap->max_send_wr, profile->max_sq_wr, "send WRs", "max_sq_wr" },
		{ cap->max_recv_wr, profile->max_rq_wr, "receive WRs", "max_rq_wr" },
		{ cap->max_send_sge, profile->max_sq_sge, "send SGEs", "max_sq_sge" },
		{ cap->max_recv_sge, profile->max_rq_sge, "receive SGEs", "max_rq_sge" },
		{ cap->max_inline_data, profile->inline_size_ex ?: profile->inline_size, "inline bytes",
		  profile->inline_size_ex ? "inline_size_ex" : "inline_size" },
	};
	char request[64];

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		if (sizes[i].asked <= sizes[i].limit)
			continue;
		snprintf(request, sizeof(request), "%lu %s", sizes[i].asked, sizes[i].unit);
		sim_refusal_explain("the card's %s is %lu", sizes[i].key, sizes[i].limit);
		sim_failure_record(sim_run_model(), card, VERB_create_qp, error, request);
		return;
	}
}

static struct ibv_qp *note_refusal(struct ibv_qp *qp, const struct ibv_context *context, enum ibv_qp_type type,
				   const struct ibv_qp_cap *cap)
{
	const int error = errno;
	const struct uverbs_file *file = qp ? NULL : sim_uverbs_file_find(context->cmd_fd);

	if (!file || !file->card)
		return qp;
	if (type == IBV_QPT_UD || type == IBV_QPT_DRIVER)
		record_size(file->card, cap, error);
	else
		record_type(file->card, type, error);
	errno = error;
	return NULL;
}

/* A hook on fi_fabric() would miss Intel MPI, which looks that function up in libfabric's own handle. */
static void note_provider(const void *caller)
{
	if (sim_run_model() && sim_is_in_libfabric(caller))
		store_relaxed(&sim_run_model()->nodes[sim_run_get()->node].uses_efa_provider, true);
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attributes)
{
	note_provider(__builtin_return_address(0));
	return note_refusal(libefa.create_qp_ex(context, attributes), context, attributes->qp_type, &attributes->cap);
}

/* ibv_create_qp_ex() is inline, and calls through the context. No QP can be made before a PD. */
EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct verbs_context *table = verbs_get_ctx_op(context, create_qp_ex);

	if (table && sim_uverbs_file_find(context->cmd_fd))
		WRAP(libefa, table, create_qp_ex);
	return REAL("libibverbs", ibv_alloc_pd)(context);
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attributes)
{
	return note_refusal(REAL("libibverbs", ibv_create_qp)(pd, attributes), pd->context, attributes->qp_type,
			    &attributes->cap);
}

EXPORT struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attributes,
					 struct efadv_qp_init_attr *efa_attributes, uint32_t size)
{
	note_provider(__builtin_return_address(0));
	return note_refusal(REAL("libefa", efadv_create_qp_ex)(context, attributes, efa_attributes, size), context,
			    attributes->qp_type, &attributes->cap);
}
