/*
 * Running the engine inline for libfabric's efa provider, which from 2.3 on may write WQEs and read CQEs itself, past
 * every verbs hook. Its CQs and counters are read through public tables of functions, which these hooks reach by way of
 * the objects that lead to them:
 *
 *     fi_fabric() --> fi_domain() --> fi_cq_open(), fi_cntr_open() --> fi_cq_readfrom(), fi_cntr_read()
 *
 * Nothing rests on them but speed. For a program that has fi_fabric() from libfabric's own handle, the ticker serves.
 */
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <string.h>

#include "device/memory.h"
#include "preload/polling.h"

#define FIRST_TO_DRIVE_RINGS FI_VERSION(2, 3)
#define MAX_DIVERSIONS 32

/* A provider has several tables of one type, so what a hook replaced is found by the place that it has taken. */
static struct diversion {
	const void *place;
	void *original;
} diversions[MAX_DIVERSIONS];

static void *original_at(const void *place)
{
	const struct diversion *diversion = diversions;

	while (diversion->place != place)
		diversion++;
	return diversion->original;
}

/* The tables are changed where they are, since the provider tells its kinds of CQ apart by their address. */
static void divert(void **place, void *hook)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	struct diversion *diversion = diversions;

	pthread_mutex_lock(&lock);
	while (diversion < diversions + MAX_DIVERSIONS && diversion->place && diversion->place != place)
		diversion++;
	if (diversion < diversions + MAX_DIVERSIONS && *place && *place != hook) {
		*diversion = (struct diversion){ place, *place };
		atomic_thread_fence(memory_order_release);
		/* A table in read-only memory stays as it is. */
		memory_copy_quickly(place, &hook, sizeof(hook));
	}
	pthread_mutex_unlock(&lock);
}

#define DIVERT(table, name, hook) \
	do { \
		if ((table)->size > offsetof(__typeof__(*(table)), name)) \
			divert((void **)&(table)->name, hook); \
	} while (0)
#define ORIGINAL(table, name) ((__typeof__((table)->name))original_at(&(table)->name))

/* Takes what has been posted, and places what has come. True if there was any. */
static bool serve(void)
{
	bool found;

	if (!load_acquire(&driver.attached) || !driver_lock())
		return false;
	store_relaxed(&driver.polled, true);
	found = engine_sweep(&driver.engine);
	found |= engine_has_work(&driver.engine) && engine_progress(&driver.engine);
	driver.served += found;
	driver_unlock();
	return found;
}

/* A provider that polls through verbs has been counted there. */
static void note_poll(bool fruitful)
{
	if (load_relaxed(&driver.engine.polled_by_verbs))
		return;
	if (fruitful)
		poll_found_something();
	else
		poll_found_nothing();
}

/* fi_cq_read() and fi_cq_sread() come here too. The second serving is for what the provider sends as it progresses. */
static ssize_t cq_readfrom(struct fid_cq *cq, void *entries, size_t count, fi_addr_t *sources)
{
	const bool served = serve();
	const ssize_t result = ORIGINAL(cq->ops, readfrom)(cq, entries, count, sources);

	note_poll(serve() || served || (result && result != -FI_EAGAIN));
	return result;
}

static uint64_t cntr_read(struct fid_cntr *counter)
{
	const bool served = serve();
	const uint64_t value = ORIGINAL(counter->ops, read)(counter);

	note_poll(serve() || served);
	return value;
}

static int cq_open(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **cq, void *context)
{
	const int error = ORIGINAL(domain->ops, cq_open)(domain, attributes, cq, context);

	if (!error)
		DIVERT((*cq)->ops, readfrom, cq_readfrom);
	return error;
}

static int cntr_open(struct fid_domain *domain, struct fi_cntr_attr *attributes, struct fid_cntr **counter,
		     void *context)
{
	const int error = ORIGINAL(domain->ops, cntr_open)(domain, attributes, counter, context);

	if (!error)
		DIVERT((*counter)->ops, read, cntr_read);
	return error;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context)
{
	const int error = ORIGINAL(fabric->ops, domain)(fabric, info, domain, context);

	if (!error) {
		DIVERT((*domain)->ops, cq_open, cq_open);
		DIVERT((*domain)->ops, cntr_open, cntr_open);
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
static void *hidden_definition(const void *caller, const char *name)
{
	void *symbol = dlsym(RTLD_NEXT, name) ?: symbol_near(caller, name), *library;

	if (symbol && symbol != (void *)fi_fabric)
		return symbol;
	library = dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD);
	return library ? dlsym(library, name) : NULL;
}

EXPORT int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context)
{
	const __typeof__(&fi_fabric) open_fabric = hidden_definition(__builtin_return_address(0), __func__);
	const __typeof__(&fi_version) version = symbol_near(open_fabric, "fi_version");
	const int error = open_fabric ? open_fabric(attributes, fabric, context) : -FI_ENOSYS;

	if (!error && version && version() >= FIRST_TO_DRIVE_RINGS && !strcmp(attributes->prov_name, "efa"))
		DIVERT((*fabric)->ops, domain, domain_open);
	return error;
}
