/*
 * A libfabric.so.1 that is the one at the path REAL, with a bug in fi_compare_atomicmsg(). The macro BUG names the
 * function that has it.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_domain.h>
#include <stdlib.h>

#ifndef REAL /* for the linter */
#define REAL ""
#define BUG crash
#endif

#define REAL_FUNCTION(name) ((__typeof__(&(name)))dlsym(dlopen(REAL, RTLD_LAZY), #name))

static struct fi_ops_fabric *real_fabric_ops;
static struct fi_ops_domain *real_domain_ops;

__attribute__((unused)) static void crash(void)
{
	abort();
}

__attribute__((unused)) static void deadlock(void)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

	pthread_mutex_lock(&lock);
	pthread_mutex_lock(&lock);
}

/* Puts many frames on the stack, for a backtrace to show. */
static void descend(int depth) // NOLINT(misc-no-recursion)
{
	if (depth)
		descend(depth - 1);
	else
		BUG();
}

static ssize_t compare_atomicmsg(struct fid_ep *ep, const struct fi_msg_atomic *message, const struct fi_ioc *compare,
				 void **compare_desc, size_t compare_count, struct fi_ioc *result, void **result_desc,
				 size_t result_count, uint64_t flags)
{
	descend(20);
	return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context)
{
	static struct fi_ops_atomic ops;
	const int error = real_domain_ops->endpoint(domain, info, ep, context);

	if (!error && (*ep)->atomic) {
		ops = *(*ep)->atomic;
		ops.compwritemsg = compare_atomicmsg;
		(*ep)->atomic = &ops;
	}
	return error;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context)
{
	static struct fi_ops_domain ops;
	const int error = real_fabric_ops->domain(fabric, info, domain, context);

	if (!error) {
		real_domain_ops = (*domain)->ops;
		ops = *real_domain_ops;
		ops.endpoint = open_endpoint;
		(*domain)->ops = &ops;
	}
	return error;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
	static struct fi_ops_fabric ops;
	const int error = REAL_FUNCTION(fi_fabric)(attr, fabric, context);

	if (!error) {
		real_fabric_ops = (*fabric)->ops;
		ops = *real_fabric_ops;
		ops.domain = open_domain;
		(*fabric)->ops = &ops;
	}
	return error;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
	       struct fi_info **info)
{
	return REAL_FUNCTION(fi_getinfo)(version, node, service, flags, hints, info);
}

struct fi_info *fi_dupinfo(const struct fi_info *info)
{
	return REAL_FUNCTION(fi_dupinfo)(info);
}

uint32_t fi_version(void)
{
	return REAL_FUNCTION(fi_version)();
}
