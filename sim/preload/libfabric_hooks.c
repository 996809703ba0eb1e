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

/* Fetches new WQEs, and places what the inbox holds. True if there was any work. */
static bool run_engine(void)
{
	bool found;

	if (!load_acquire(&sim_driver.attached) || !sim_driver_lock())
		return false;
	store_relaxed(&sim_driver.polling.recent, true);
	found = sim_engine_scan_sqs(&sim_driver.engine);
	found |= sim_engine_has_work(&sim_driver.engine) && sim_engine_progress(&sim_driver.engine);
	sim_driver.polling.hits += found;
	sim_driver_unlock();
	return found;
}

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
	const bool found = run_engine();
	const ssize_t result = ORIGINAL(cq->ops, readfrom)(cq, entries, count, sources);

	note_poll(run_engine() || found || (result && result != -FI_EAGAIN));
	return result;
}

static uint64_t cntr_read(struct fid_cntr *counter)
{
	const bool found = run_engine();
	const uint64_t value = ORIGINAL(counter->ops, read)(counter);

	note_poll(run_engine() || found);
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

/* Looks in the library that holds an address, and in those that it needs. */
static void *symbol_near(const void *address, const char *name)
{
	Dl_info found;
	void *library = dladdr(address, &found) ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
	void *symbol = library ? dlsym(library, name) : NULL;

	if (library)
		dlclose(library);
	return symbol;
}

/* RTLD_NEXT misses a libfabric that came in with a plug-in, as MPI's and NCCL's do; a tail call hides the plug-in. */
static void *next_definition(const void *caller, const char *name)
{
	void *symbol = dlsym(RTLD_NEXT, name) ?: symbol_near(caller, name), *library;

	if (symbol && symbol != (void *)fi_fabric)
		return symbol;
	library = dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD);
	return library ? dlsym(library, name) : NULL;
}

EXPORT int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context)
{
	const __typeof__(&fi_fabric) open_fabric = next_definition(__builtin_return_address(0), __func__);
	const __typeof__(&fi_version) version = symbol_near(open_fabric, "fi_version");
	const int error = open_fabric ? open_fabric(attributes, fabric, context) : -FI_ENOSYS;

	if (!error && version && version() >= FIRST_TO_DRIVE_RINGS && !strcmp(attributes->prov_name, "efa"))
		PATCH((*fabric)->ops, domain, domain_open);
	return error;
}
