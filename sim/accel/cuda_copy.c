/* libcuda.so.1: copies and fills. Each lands as late as CUDA's "API synchronization behavior" allows. */
#include "accel/cuda_driver.h"

/* Whether an address must be one that CUDA knows. The host's side of a copy may be anything. */
enum { FROM_DEVICE = 1, TO_DEVICE = 2 };

struct copy {
	uint64_t to, from, size;
	int sides;
	bool is_async, is_fill;
	uint8_t value;
	const struct cuda_stream *stream;
};

/* A range lies in one allocation, or in adjacent mappings that the device may access. */
static bool is_reachable(uint64_t address, uint64_t size, bool must_be_known, int device, uint8_t access)
{
	const struct allocation *each = sim_cuda_find(address);

	if (!each)
		return address && !must_be_known;
	while (each && (access_from(each, device) & access) == access) {
		if (size <= each->address + each->size - address)
			return true;
		if (each->kind != ALLOCATION_MAPPING)
			break;
		each = sim_cuda_find(each->address + each->size);
	}
	return false;
}

static bool lands_late(const struct copy *copy, const struct cuda_context *context)
{
	const struct allocation *to = sim_cuda_find(copy->to), *from = sim_cuda_find(copy->from);

	if (copy->is_async)
		return is_on_device(to) || (to && (copy->is_fill || is_on_device(from)));
	if (!is_on_device(to) || (from && !is_on_device(from)))
		return false;
	return !(context->flags & CONTEXT_SYNC_MEMOPS) && !to->sync_memops && !(from && from->sync_memops);
}

/* Where the CPU reaches an address. Cuts size down to what is contiguous there. */
static void *backing_of(uint64_t address, size_t *size)
{
	const struct allocation *allocation = sim_cuda_find(address);

	if (!allocation)
		return as_pointer(address);
	*size = MIN(*size, allocation->address + allocation->size - address);
	return as_pointer(allocation->backing + address - allocation->address);
}

static int start(struct copy copy)
{
	const struct cuda_context *context = sim_cuda_stream_context(copy.stream);
	const bool is_pageable = !copy.is_fill && !sim_cuda_find(copy.from);
	const int result = sim_cuda_check_context(context);
	bool is_late;

	if (result || !copy.size)
		return result;
	if (!is_reachable(copy.to, copy.size, copy.sides & TO_DEVICE, context->device, ACCESS_READ_WRITE) ||
	    (!copy.is_fill &&
	     !is_reachable(copy.from, copy.size, copy.sides & FROM_DEVICE, context->device, ACCESS_READ)))
		return CUDA_INVALID_VALUE;
	is_late = lands_late(&copy, context);
	/* The driver waits for the stream before it stages pageable memory. */
	if (is_pageable)
		sim_cuda_synchronize();
	for (uint64_t done = 0; done < copy.size;) {
		struct transfer transfer = { .size = copy.size - done, .value = copy.value };

		transfer.to = backing_of(copy.to + done, &transfer.size);
		transfer.from = copy.is_fill ? NULL : backing_of(copy.from + done, &transfer.size);
		if (is_late)
			sim_cuda_enqueue(transfer, is_pageable);
		else
			sim_cuda_transfer_now(transfer);
		done += transfer.size;
	}
	return CUDA_OK;
}

#define COPY(since, name, which_sides) \
	CALL(since, name, (uint64_t to, uint64_t from, size_t size), \
	     start((struct copy){ .to = to, .from = from, .size = size, .sides = (which_sides) }))
#define ASYNC_COPY(since, name, which_sides) \
	CALL(since, name, (uint64_t to, uint64_t from, size_t size, struct cuda_stream * stream), \
	     start((struct copy){ .to = to, \
				  .from = from, \
				  .size = size, \
				  .sides = (which_sides), \
				  .is_async = true, \
				  .stream = stream }))

static int fill(uint64_t address, uint8_t value, size_t size, bool is_async, const struct cuda_stream *stream)
{
	return start((struct copy){ .to = address,
				    .size = size,
				    .sides = TO_DEVICE,
				    .is_async = is_async,
				    .is_fill = true,
				    .value = value,
				    .stream = stream });
}

// clang-format off
COPY(4000, cuMemcpy, 0)
COPY(3020, cuMemcpyHtoD_v2, TO_DEVICE)
COPY(3020, cuMemcpyDtoH_v2, FROM_DEVICE)
COPY(3020, cuMemcpyDtoD_v2, FROM_DEVICE | TO_DEVICE)
ASYNC_COPY(4000, cuMemcpyAsync, 0)
ASYNC_COPY(3020, cuMemcpyHtoDAsync_v2, TO_DEVICE)
ASYNC_COPY(3020, cuMemcpyDtoHAsync_v2, FROM_DEVICE)
ASYNC_COPY(3020, cuMemcpyDtoDAsync_v2, FROM_DEVICE | TO_DEVICE)
CALL(3020, cuMemsetD8_v2, (uint64_t address, uint8_t value, size_t size), fill(address, value, size, false, NULL))
CALL(3020, cuMemsetD8Async, (uint64_t address, uint8_t value, size_t size, struct cuda_stream *stream),
     fill(address, value, size, true, stream))
// clang-format on
