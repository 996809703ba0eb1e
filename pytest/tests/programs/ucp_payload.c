/* Preloaded into ucx_perftest's tag_lat, in which a side has one send and one receive under way at most. */
#include <dlfcn.h>

#include "payload.h"

#define NEXT(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

void *ucp_tag_send_nbx(void *ep, const void *buffer, size_t size, uint64_t tag, const void *parameters);
void *ucp_tag_recv_nbx(void *worker, void *buffer, size_t size, uint64_t tag, uint64_t mask, const void *parameters);
int ucp_mem_unmap(void *context, void *memory);

static const void *last_buffer;
static size_t last_size;
static uint64_t sent, received;

static uint64_t own_node(void)
{
	return strtoul(getenv("SRDLAB_NODE") ?: "0", NULL, 10);
}

static void check_last_receive(void)
{
	if (last_buffer)
		payload_check(last_buffer, last_size, received++, !own_node());
	last_buffer = NULL;
}

void *ucp_tag_send_nbx(void *ep, const void *buffer, size_t size, uint64_t tag, const void *parameters)
{
	payload_fill(buffer, size, sent++, own_node());
	return NEXT(ucp_tag_send_nbx)(ep, buffer, size, tag, parameters);
}

void *ucp_tag_recv_nbx(void *worker, void *buffer, size_t size, uint64_t tag, uint64_t mask, const void *parameters)
{
	check_last_receive();
	last_buffer = buffer;
	last_size = size;
	return NEXT(ucp_tag_recv_nbx)(worker, buffer, size, tag, mask, parameters);
}

/* The test is over when its buffers are freed. */
int ucp_mem_unmap(void *context, void *memory)
{
	if (last_buffer) {
		check_last_receive();
		payload_report();
	}
	return NEXT(ucp_mem_unmap)(context, memory);
}
