/* enable_while_polling PROVIDER: one thread adds endpoints to a CQ that another polls, as FI_THREAD_SAFE allows. */
#include <pthread.h>
#include <stdatomic.h>

#include "endpoint.h"

#define ENDPOINTS 2

static atomic_bool is_over;

static void *poll_cq(void *endpoint)
{
	while (!is_over)
		endpoint_poll_cq(endpoint, "fi_cq_read");
	return NULL;
}

int main(int argc, char **argv)
{
	const struct endpoint_options options = { .provider = argv[argc - 1], .newest_api = FI_VERSION(1, 18) };
	struct endpoint first;
	struct fi_info *info;
	pthread_t poller;

	load_libfabric();
	info = endpoint_getinfo(&options);
	info->domain_attr->threading = FI_THREAD_SAFE;
	first = endpoint_open(info);
	pthread_create(&poller, NULL, poll_cq, &first);
	for (int i = 0; i < ENDPOINTS; i++)
		endpoint_open_sharing_cq(&first);
	is_over = true;
	return pthread_join(poller, NULL);
}
