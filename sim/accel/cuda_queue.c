/*
 * libcuda.so.1: transfers in flight, streams and events. All streams of a process share one queue. Whatever waits for a
 * stream or an event, or asks about one, lands the whole queue; otherwise a thread lands a transfer after a while.
 */
#include <pthread.h>
#include <signal.h>
#include <time.h>

#include "accel/cuda_driver.h"

/* A transfer lands at the second tick after its call: long enough for the card to get there first on a busy machine. */
#define TICK_NS 50000000
#define LAST_DEFAULT_STREAM 2 /* NULL, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD */

struct in_flight {
	struct transfer transfer;
	uint64_t tick;
	STAILQ_ENTRY(in_flight) link;
	char staged[];
};

struct cuda_event {
	bool is_recorded;
};

static STAILQ_HEAD(, in_flight) queue = STAILQ_HEAD_INITIALIZER(queue);
static uint64_t ticks;
static bool has_thread;

static void land(const struct transfer *transfer)
{
	if (transfer->from)
		memmove(transfer->to, transfer->from, transfer->size);
	else
		memset(transfer->to, transfer->value, transfer->size);
}

static void land_before(uint64_t tick)
{
	struct in_flight *first;

	while ((first = STAILQ_FIRST(&queue)) && first->tick < tick) {
		STAILQ_REMOVE_HEAD(&queue, link);
		land(&first->transfer);
		free(first);
	}
}

int sim_cuda_synchronize(void)
{
	land_before(UINT64_MAX);
	return CUDA_OK;
}

void sim_cuda_transfer_now(struct transfer transfer)
{
	sim_cuda_synchronize();
	land(&transfer);
}

static void *land_in_time(void *unused)
{
	for (bool has_more = true; has_more; sim_cuda_leave(CUDA_OK)) {
		clock_nanosleep(CLOCK_MONOTONIC, 0, &(struct timespec){ .tv_nsec = TICK_NS }, NULL);
		sim_cuda_enter();
		land_before(ticks++);
		has_more = has_thread = !STAILQ_EMPTY(&queue);
	}
	return NULL;
}

static bool start_thread(void)
{
	sigset_t all, before;
	pthread_t thread;
	int error;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	error = pthread_create(&thread, NULL, land_in_time, NULL);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (!error)
		pthread_detach(thread);
	return !error;
}

void sim_cuda_enqueue(struct transfer transfer, bool must_stage)
{
	struct in_flight *entry;

	has_thread = has_thread || start_thread();
	entry = has_thread ? malloc(sizeof(*entry) + (must_stage ? transfer.size : 0)) : NULL;
	if (!entry) {
		sim_cuda_transfer_now(transfer);
		return;
	}
	if (must_stage)
		transfer.from = memcpy(entry->staged, transfer.from, transfer.size);
	entry->transfer = transfer;
	entry->tick = ticks;
	STAILQ_INSERT_TAIL(&queue, entry, link);
}

static bool is_default(const struct cuda_stream *stream)
{
	return (uintptr_t)stream <= LAST_DEFAULT_STREAM;
}

struct cuda_context *sim_cuda_stream_context(const struct cuda_stream *stream)
{
	return is_default(stream) ? sim_cuda_current() : stream->context;
}

static int create_stream(struct cuda_stream **stream)
{
	if (!stream)
		return CUDA_INVALID_VALUE;
	*stream = malloc(sizeof(**stream));
	if (!*stream)
		return CUDA_OUT_OF_MEMORY;
	(*stream)->context = sim_cuda_current();
	return CUDA_OK;
}

static int create_event(struct cuda_event **event)
{
	if (!event)
		return CUDA_INVALID_VALUE;
	*event = calloc(1, sizeof(**event));
	return *event ? CUDA_OK : CUDA_OUT_OF_MEMORY;
}

static int record(struct cuda_event *event)
{
	if (!event)
		return CUDA_INVALID_HANDLE;
	event->is_recorded = true;
	return CUDA_OK;
}

/* An event that was never recorded is complete, and says nothing of any copy. */
static int wait_for(const struct cuda_event *event)
{
	return !event ? CUDA_INVALID_HANDLE : event->is_recorded ? sim_cuda_synchronize() : CUDA_OK;
}

static int destroy(void *object)
{
	if (!object)
		return CUDA_INVALID_HANDLE;
	free(object);
	return CUDA_OK;
}

/* Nothing is ever captured, but callers put back the mode that they were told. */
static int exchange_capture_mode(int *mode)
{
	static __thread int current;
	const int previous = current;

	if (mode)
		current = *mode;
	return STORE(mode, previous);
}

#define STREAM_CALL(since, name, parameters, result) \
	CALL(since, name, parameters, sim_cuda_check_context(sim_cuda_stream_context(stream)) ?: (result))

// clang-format off
CONTEXT_CALL(2000, cuStreamCreate, (struct cuda_stream **stream, unsigned int flags), create_stream(stream))
STREAM_CALL(2000, cuStreamQuery, (struct cuda_stream *stream), sim_cuda_synchronize())
STREAM_CALL(2000, cuStreamSynchronize, (struct cuda_stream *stream), sim_cuda_synchronize())
STREAM_CALL(3020, cuStreamWaitEvent, (struct cuda_stream *stream, struct cuda_event *event, unsigned int flags),
	    event ? CUDA_OK : CUDA_INVALID_HANDLE)
CALL(4000, cuStreamDestroy_v2, (struct cuda_stream *stream), destroy(is_default(stream) ? NULL : stream))

CONTEXT_CALL(2000, cuEventCreate, (struct cuda_event **event, unsigned int flags), create_event(event))
STREAM_CALL(2000, cuEventRecord, (struct cuda_event *event, struct cuda_stream *stream), record(event))
CALL(2000, cuEventQuery, (struct cuda_event *event), wait_for(event))
CALL(2000, cuEventSynchronize, (struct cuda_event *event), wait_for(event))
CALL(4000, cuEventDestroy_v2, (struct cuda_event *event), destroy(event))

CONTEXT_CALL(11030, cuFlushGPUDirectRDMAWrites, (int target, int scope), CUDA_OK)
CALL(10010, cuThreadExchangeStreamCaptureMode, (int *mode), exchange_capture_mode(mode))
// clang-format on
