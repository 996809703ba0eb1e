/* libcuda.so.1: contexts. Each thread has a stack of them, which starts empty; the top one is current. */
#include "accel/cuda_driver.h"

#define MAX_DEPTH 64
#define ALL_FLAGS 0xff

static struct cuda_context primaries[SRDLAB_MAX_ACCELS];
static SLIST_HEAD(, cuda_context) contexts; /* all that were ever handed out */
static __thread struct cuda_context *stack[MAX_DEPTH];
static __thread size_t depth;

struct cuda_context *sim_cuda_current(void)
{
	return depth ? stack[depth - 1] : NULL;
}

int sim_cuda_check_context(const struct cuda_context *context)
{
	return !context ? CUDA_INVALID_CONTEXT : context->is_active ? CUDA_OK : CUDA_CONTEXT_IS_DESTROYED;
}

/* The handle of a primary context stays valid after a reset. */
static bool is_handle(const struct cuda_context *context)
{
	const struct cuda_context *each;

	SLIST_FOREACH(each, &contexts, link)
	if (each == context)
		return each->is_active || each->is_primary;
	return false;
}

/* For calls in which NULL stands for the current context. */
static int resolve(struct cuda_context **context)
{
	if (*context && !is_handle(*context))
		return CUDA_INVALID_CONTEXT;
	*context = *context ?: sim_cuda_current();
	return sim_cuda_check_context(*context);
}

static int push(struct cuda_context *context)
{
	if (!is_handle(context))
		return context ? CUDA_INVALID_CONTEXT : CUDA_INVALID_VALUE;
	if (depth == MAX_DEPTH)
		return CUDA_OUT_OF_MEMORY;
	stack[depth++] = context;
	return CUDA_OK;
}

static int pop(struct cuda_context **popped)
{
	if (popped)
		*popped = sim_cuda_current();
	if (!depth)
		return CUDA_INVALID_CONTEXT;
	depth--;
	return CUDA_OK;
}

static int set_current(struct cuda_context *context)
{
	if (context && !is_handle(context))
		return CUDA_INVALID_CONTEXT;
	pop(NULL);
	return context ? push(context) : CUDA_OK;
}

static int set_flags(struct cuda_context *context, unsigned int flags)
{
	if (flags & ~ALL_FLAGS)
		return CUDA_INVALID_VALUE;
	context->flags = flags;
	return CUDA_OK;
}

static int create(struct cuda_context **handle, unsigned int flags, int device)
{
	struct cuda_context *context;

	if (!handle || (flags & ~ALL_FLAGS))
		return CUDA_INVALID_VALUE;
	context = depth < MAX_DEPTH ? malloc(sizeof(*context)) : NULL;
	if (!context)
		return CUDA_OUT_OF_MEMORY;
	*context = (struct cuda_context){ .device = device, .flags = flags, .is_active = true };
	SLIST_INSERT_HEAD(&contexts, context, link);
	*handle = context;
	return push(context);
}

static int reset(struct cuda_context *context)
{
	sim_cuda_remove_all_of(context);
	context->is_active = false;
	context->flags = 0;
	return CUDA_OK;
}

static int destroy(struct cuda_context *context)
{
	if (!is_handle(context) || context->is_primary)
		return context ? CUDA_INVALID_CONTEXT : CUDA_INVALID_VALUE;
	if (context == sim_cuda_current())
		pop(NULL);
	return reset(context);
}

static int retain_primary(struct cuda_context **handle, int device)
{
	struct cuda_context *context = &primaries[device];

	if (!handle)
		return CUDA_INVALID_VALUE;
	if (!context->is_primary)
		SLIST_INSERT_HEAD(&contexts, context, link);
	context->device = device;
	context->is_primary = context->is_active = true;
	context->references++;
	return STORE(handle, context);
}

static int release_primary(int device)
{
	struct cuda_context *context = &primaries[device];

	if (!context->references)
		return CUDA_INVALID_CONTEXT;
	return --context->references ? CUDA_OK : reset(context);
}

// clang-format off
DEVICE_CALL(3020, cuCtxCreate_v2, (struct cuda_context **context, unsigned int flags, int device),
	    create(context, flags, device))
DEVICE_CALL(11040, cuCtxCreate_v3, (struct cuda_context **context, void *options, int count, unsigned int flags, int device),
	    create(context, flags, device))
DEVICE_CALL(12050, cuCtxCreate_v4, (struct cuda_context **context, void *options, unsigned int flags, int device),
	    create(context, flags, device))
CALL(4000, cuCtxDestroy_v2, (struct cuda_context *context), destroy(context))

CALL(4000, cuCtxGetCurrent, (struct cuda_context **context), STORE(context, sim_cuda_current()))
CALL(4000, cuCtxSetCurrent, (struct cuda_context *context), set_current(context))
CALL(4000, cuCtxPushCurrent_v2, (struct cuda_context *context), push(context))
CALL(4000, cuCtxPopCurrent_v2, (struct cuda_context **context), pop(context))

CONTEXT_CALL(2000, cuCtxGetDevice, (int *device), STORE(device, sim_cuda_current()->device))
CALL(13000, cuCtxGetDevice_v2, (int *device, struct cuda_context *context), resolve(&context) ?: STORE(device, context->device))
CONTEXT_CALL(7000, cuCtxGetFlags, (unsigned int *flags), STORE(flags, sim_cuda_current()->flags))
CONTEXT_CALL(12010, cuCtxSetFlags, (unsigned int flags), set_flags(sim_cuda_current(), flags))
CONTEXT_CALL(2000, cuCtxSynchronize, (void), sim_cuda_synchronize())
CALL(13000, cuCtxSynchronize_v2, (struct cuda_context *context), resolve(&context) ?: sim_cuda_synchronize())

DEVICE_CALL(7000, cuDevicePrimaryCtxRetain, (struct cuda_context **context, int device), retain_primary(context, device))
DEVICE_CALL(7000, cuDevicePrimaryCtxRelease, (int device), release_primary(device))
DEVICE_CALL(11000, cuDevicePrimaryCtxRelease_v2, (int device), release_primary(device))
DEVICE_CALL(11000, cuDevicePrimaryCtxReset_v2, (int device), reset(&primaries[device]))
DEVICE_CALL(11000, cuDevicePrimaryCtxSetFlags_v2, (int device, unsigned int flags), set_flags(&primaries[device], flags))
DEVICE_CALL(7000, cuDevicePrimaryCtxGetState, (int device, unsigned int *flags, int *is_active),
	    STORE(flags, primaries[device].flags) ?: STORE(is_active, primaries[device].is_active))
// clang-format on
