/* Inside libcuda.so.1. One lock covers all of its state. Functions that return int give an enum cuda_result. */
#ifndef SIM_ACCEL_CUDA_DRIVER_H
#define SIM_ACCEL_CUDA_DRIVER_H

#include <sys/queue.h>

#include "accel/cuda_api.h"
#include "srdlab.h"

/* Entry points (cuda_driver.c) */

/* For cuGetProcAddress(). The linker collects these. */
struct entry_point {
	const char *symbol;
	void *function;
	int since; /* the CUDA version that gave the call this signature */
};

/* A call that works before cuInit(), and takes no lock. */
#define EARLY_CALL(since, name, parameters, result) \
	ENTRY(name, parameters, result) \
	__attribute__((used, section("sim_cuda_entry_points"), \
		       aligned(sizeof(void *)))) static struct entry_point name##_entry_point = { #name, name, \
												  since };
#define CALL(since, name, parameters, result) \
	EARLY_CALL(since, name, parameters, sim_cuda_enter() ?: sim_cuda_leave(result))
#define DEVICE_CALL(since, name, parameters, result) \
	CALL(since, name, parameters, device_exists(device) ? (result) : CUDA_INVALID_DEVICE)
/* A call that needs a current context. */
#define CONTEXT_CALL(since, name, parameters, result) \
	CALL(since, name, parameters, sim_cuda_check_context(sim_cuda_current()) ?: (result))

/* Takes the lock, unless the driver is not initialised. */
int sim_cuda_enter(void);
/* Releases the lock, and passes the result on. */
int sim_cuda_leave(int result);

static inline int from_errno(int error)
{
	return error == ENOMEM ? CUDA_OUT_OF_MEMORY : error ? CUDA_INVALID_VALUE : CUDA_OK;
}

/* Contexts (cuda_context.c) */

#define CONTEXT_SYNC_MEMOPS 0x80

/* Never freed, since a destroyed context may stay current to other threads. */
struct cuda_context {
	int device;
	unsigned int flags;
	bool is_active, is_primary;
	uint32_t references; /* to a primary context */
	SLIST_ENTRY(cuda_context) link;
};

/* NULL if the calling thread has none. */
struct cuda_context *sim_cuda_current(void);
int sim_cuda_check_context(const struct cuda_context *context);

/* Allocations (cuda_memory.c) */

enum allocation_kind {
	ALLOCATION_DEVICE,
	ALLOCATION_IMPORTED,   /* by an IPC handle */
	ALLOCATION_MAPPING,    /* by cuMemMap() */
	ALLOCATION_PINNED,     /* host memory that the driver allocated */
	ALLOCATION_REGISTERED, /* host memory that the program allocated */
};

enum { ACCESS_READ = 1, ACCESS_READ_WRITE = 3 };

struct allocation {
	enum allocation_kind kind;
	uint64_t address, size;
	uint64_t backing; /* where the CPU can reach the bytes */
	uint64_t id;
	struct cuda_context *context; /* NULL for a mapping, which outlives contexts */
	int device;
	bool sync_memops;
	struct {
		uint64_t handle, reservation, reservation_size;
		uint32_t handle_types;
		bool is_rdma_capable;
		uint8_t access[SRDLAB_MAX_ACCELS];
	} mapping;
	LIST_ENTRY(allocation) link;
};

/* NULL for pageable host memory. */
struct allocation *sim_cuda_find(uint64_t address);
/* Takes over what the given allocation describes, also on failure. Fills in backing and id. */
int sim_cuda_add(struct allocation allocation);
void sim_cuda_remove(struct allocation *allocation);
void sim_cuda_remove_all_of(const struct cuda_context *context);

static inline bool is_on_device(const struct allocation *allocation)
{
	return allocation && allocation->kind != ALLOCATION_PINNED && allocation->kind != ALLOCATION_REGISTERED;
}

static inline uint8_t access_from(const struct allocation *allocation, int device)
{
	return allocation->kind == ALLOCATION_MAPPING ? allocation->mapping.access[device] : ACCESS_READ_WRITE;
}

/* Transfers in flight (cuda_queue.c) */

struct cuda_stream {
	struct cuda_context *context;
};

/* Part of a copy or a fill, in addresses that the CPU can use. */
struct transfer {
	void *to;
	const void *from; /* NULL for a fill */
	size_t size;
	uint8_t value;
};

/* The context of a stream, which may be a default one; NULL if there is none. */
struct cuda_context *sim_cuda_stream_context(const struct cuda_stream *stream);
/* Leaves a transfer in flight. With must_stage the source may change as soon as this returns. */
void sim_cuda_enqueue(struct transfer transfer, bool must_stage);
/* Lands what is in flight, and then this transfer. */
void sim_cuda_transfer_now(struct transfer transfer);
/* Lands what is in flight. Always CUDA_OK. */
int sim_cuda_synchronize(void);

#endif
