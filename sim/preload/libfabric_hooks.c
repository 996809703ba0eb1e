/*
 * Running the engine inline for libfabric's efa provider, which from 2.3 on may write WQEs and read CQEs itself, past
 * every verbs hook. Its CQs and counters are read through public tables of functions, which these hooks reach by way of
 * the objects that lead to them:
 *
 *     fi_fabric() --> fi_domain() --> fi_cq_open(), fi_cntr_open() --> fi_cq_readfrom(), fi_cntr_read()
 *
 * The hooks only add speed. If a program bypasses them, by looking fi_fabric() up in libfabric's own handle, the
 * progress thread does their work.
 */
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <string.h>

#include "device/dma.h"
#include "preload/polling.h"
#include "preload/run.h"
#include "preload/symbols.h"

#define FIRST_TO_DRIVE_RINGS FI_VERSION(2, 3)
#define MAX_PATCHES 32

/* A provider has several tables of one type, so what a hook replaced is found by the address of its slot. */
static struct patch {
	const void *slot;
	void *original;
} patches[MAX_PATCHES];

static void *original_at(const void *slot)
{
	const struct patch *patch = patches;

	while (patch->slot != slot)
		patch++;
	return patch->original;
}

/* The tables are patched in place, since the provider tells its kinds of CQ apart by their address. */
static void patch_slot(void **slot, void *hook)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	struct patch *patch = patches;

	pthread_mutex_lock(&lock);
	while (patch < patches + MAX_PATCHES && patch->slot && patch->slot != slot)
		patch++;
	if (patch < patches + MAX_PATCHES && *slot && *slot != hook) {
		*patch = (struct patch){ slot, *slot };
		atomic_thread_fence(memory_order_release);
		/* A table in read-only memory stays as it is. */
		sim_dma_copy_guarded(slot, &hook, sizeof(hook));
	}
	pthread_mutex_unlock(&lock);
}

#define PATCH(table, name, hook) \
	do { \
		if ((table)->size > offsetof(__typeof__(*(table)), name)) \
			patch_slot((void **)&(table)->name, hook); \
	} while (0)
#define ORIGINAL(table, name) ((__typeof__((table)->name))original_at(&(table)->name))

/* If the provider polls through verbs, the verbs hooks have counted this poll already. */
static void note_poll(bool found_work)
{
	if (!sim_ring_is_direct(&sim_driver.polling.access))
		return;
	if (found_work)
		sim_poll_found_something();
	else
		sim_poll_found_nothing();
}

/* fi_cq_read() and fi_cq_sread() come here too. The second run is for what the provider posts as it progresses. */
static ssize_t cq_readfrom(struct fid_cq *cq, void *entries, size_t count, fi_addr_t *sources)
{
	const bool found = sim_poll_run_engine();
	const ssize_t result = ORIGINAL(cq->ops, readfrom)(cq, entries, count, sources);

	note_poll(sim_poll_run_engine() || found || (result && result != -FI_EAGAIN));
	return result;
}

static uint64_t cntr_read(struct fid_cntr *counter)
{
	const bool found = sim_poll_run_engine();
	const uint64_t value = ORIGINAL(counter->ops, read)(counter);

	note_poll(sim_poll_run_engine() || found);
	return value;
}

static int cq_open(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **cq, void *context)
{
	const int error = ORIGINAL(domain->ops, cq_open)(domain, attributes, cq, context);

	if (!error)
		PATCH((*cq)->ops, readfrom, cq_readfrom);
	return error;
}

static int cntr_open(struct fid_domain *domain, struct fi_cntr_attr *attributes, struct fid_cntr **counter,
		     void *context)
{
	const int error = ORIGINAL(domain->ops, cntr_open)(domain, attributes, counter, context);

	if (!error)
		PATCH((*counter)->ops, read, cntr_read);
	return error;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context)
{
	const int error = ORIGINAL(fabric->ops, domain)(fabric, info, domain, context);

	if (!error) {
		PATCH((*domain)->ops, cq_open, cq_open);
		PATCH((*domain)->ops, cntr_open, cntr_open);
	}
	return error;
}

/* A plug-in may register under the name efa too. libfabric's own provider is in that library, or in libefa-fi.so. */
static bool is_libfabrics_efa(const struct fi_fabric_attr *attributes, const struct fid_fabric *fabric)
{
	Dl_info found;

	if (strcmp(attributes->prov_name, "efa") != 0 || !dladdr(fabric->ops, &found))
		return false;
	return strstr(basename(found.dli_fname), "libfabric") || !strcmp(basename(found.dli_fname), "libefa-fi.so");
}

EXPORT int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context)
{
	const __typeof__(&fi_fabric) open_fabric = HIDDEN_DEFINITION(fi_fabric, "libfabric.so.1");
	const __typeof__(&fi_version) version = sim_symbol_near(open_fabric, "fi_version");
	const int error = open_fabric ? open_fabric(attributes, fabric, context) : -FI_ENOSYS;

	if (error || !is_libfabrics_efa(attributes, *fabric))
		return error;
	if (sim_run_model())
		store_relaxed(&sim_run_model()->nodes[sim_run_get()->node].uses_efa_provider, true);
	if (version && version() >= FIRST_TO_DRIVE_RINGS)
		PATCH((*fabric)->ops, domain, domain_open);
	return 0;
}
