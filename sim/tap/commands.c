/* The tap's hooks on libibverbs' control commands. One that a rule fails never reaches the driver. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "tap/tap.h"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

/* Not RTLD_NEXT, which misses a libibverbs that came in with a library opened by dlopen(). */
#define REAL(name) ((__typeof__(&(name)))sim_tap_find_function("libibverbs.so.1", #name))

static struct srdlab_tap *tap;

__attribute__((noreturn)) static void die(const char *what, const char *why)
{
	fprintf(stderr, "srdlab: the tap cannot find %s: %s\n", what, why);
	_exit(125);
}

void *sim_tap_find_function(const char *soname, const char *name)
{
	void *library = dlopen(soname, RTLD_LAZY | RTLD_NOLOAD);
	void *function = library ? dlsym(library, name) : NULL;

	if (!function)
		die(name, "no rdma-core with it is loaded");
	dlclose(library);
	return function;
}

static void open_tap(void)
{
	const char *path = getenv("SRDLAB_TAP");
	const int error = path ? -sim_tap_open(path, &tap) : 0;

	if (error)
		die(path, strerror(error));
}

struct srdlab_tap *sim_tap_get(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, open_tap);
	return tap;
}

bool sim_tap_read_memory(void *to, uint64_t address, size_t length)
{
	const struct iovec local = { to, length }, remote = { as_pointer(address), length };
	const int errno_before = errno;
	const ssize_t copied = process_vm_readv(getpid(), &local, 1, &remote, 1, 0);
	const bool denied = copied < 0 && errno != EFAULT;

	errno = errno_before;
	/* A seccomp profile may deny the call. A write to a pipe checks its source as well. */
	if (denied) {
		int ends[2];
		bool readable;

		if (pipe(ends))
			return false;
		readable = write(ends[1], remote.iov_base, length) == (ssize_t)length &&
			   read(ends[0], to, length) == (ssize_t)length;
		close(ends[0]);
		close(ends[1]);
		return readable;
	}
	return copied == (ssize_t)length;
}

/* Returns the error, which is also left in errno, or 0. */
static int injected_error_for(struct command_info info)
{
	struct decision decision;
	int error;

	if (!sim_tap_get())
		return 0;
	info.card.node = tap->node;
	error = sim_rule_table_fail_command(&tap->rules, tap->seed, &info, &decision);
	if (error)
		errno = error;
	return error;
}

int sim_tap_injected_error(enum verb verb)
{
	return injected_error_for((struct command_info){ .verb = verb });
}

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
				       unsigned int access)
{
	uint8_t byte;
	/* What the CPU cannot read, the kernel cannot pin; only a peer-memory provider can register it. */
	const bool accelerator = length && !sim_tap_read_memory(&byte, (uintptr_t)address, 1);

	if (injected_error_for((struct command_info){ VERB_reg_mr, length, .accelerator = accelerator }))
		return NULL;
	return REAL(ibv_reg_mr_iova2)(pd, address, length, iova, access);
}

EXPORT struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, int access)
{
	return ibv_reg_mr_iova2(pd, address, length, iova, access);
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, access);
}

EXPORT struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd,
					int access)
{
	if (injected_error_for((struct command_info){ VERB_reg_dmabuf_mr, length, .accelerator = true }))
		return NULL;
	return REAL(ibv_reg_dmabuf_mr)(pd, offset, length, iova, fd, access);
}

static int injected_ah_error(const union ibv_gid *gid)
{
	struct command_info info = { .verb = VERB_create_ah };
	const uint32_t count = sim_tap_get() ? load_acquire(&tap->card_count) : 0;

	for (uint32_t i = 0; i < count && !info.has_target; i++) {
		info.has_target = !memcmp(tap->cards[i].gid, gid->raw, sizeof(gid->raw));
		info.target_node = tap->cards[i].node;
	}
	return injected_error_for(info);
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attributes)
{
	struct ibv_ah *ah = injected_ah_error(&attributes->grh.dgid) ? NULL : REAL(ibv_create_ah)(pd, attributes);

	if (ah && tap)
		sim_tap_set_peer(ah, &attributes->grh.dgid, 0);
	return ah;
}

/* Every QP is modified before it is used, however it was made. */
EXPORT int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
	const int error = sim_tap_injected_error(VERB_modify_qp) ?: REAL(ibv_modify_qp)(qp, attributes, mask);

	if (error || !tap)
		return error;
	if (mask & IBV_QP_PORT)
		sim_tap_set_cq_ignored(qp->send_cq,
				       qp->qp_type == IBV_QPT_UD && attributes->qkey && !REAL(ibv_qp_to_qp_ex)(qp));
	if (mask & IBV_QP_QKEY)
		sim_tap_set_qkey(qp, attributes->qkey);
	if (mask & IBV_QP_AV)
		sim_tap_set_peer(qp, &attributes->ah_attr.grh.dgid, attributes->dest_qp_num);
	sim_tap_hook_qp(qp, REAL(ibv_qp_to_qp_ex)(qp));
	return 0;
}

#define MAKER(made, verb, from) \
	EXPORT struct made *ibv_##verb(struct from *owner) \
	{ \
		return sim_tap_injected_error(VERB_##verb) ? NULL : REAL(ibv_##verb)(owner); \
	}
#define DESTROYER(verb, type) \
	EXPORT int ibv_##verb(struct type *object) \
	{ \
		return sim_tap_injected_error(VERB_##verb) ?: REAL(ibv_##verb)(object); \
	}

MAKER(ibv_context, open_device, ibv_device)
MAKER(ibv_pd, alloc_pd, ibv_context)
MAKER(ibv_comp_channel, create_comp_channel, ibv_context)
DESTROYER(dealloc_pd, ibv_pd)
DESTROYER(dereg_mr, ibv_mr)
DESTROYER(destroy_cq, ibv_cq)
DESTROYER(destroy_qp, ibv_qp)
DESTROYER(destroy_ah, ibv_ah)
