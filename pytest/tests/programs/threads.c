/*
 * threads safe|domain: messages between the endpoints of one srd domain, which share an AV.
 *
 * With "safe", threads share the sending endpoint, sleep in fi_cq_sread() and fi_cntr_wait(), and register memory and
 * insert addresses all the while. With "domain", one thread does the same work. Either way it says how often srd took a
 * lock while the domain was open.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fi_tagged.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>

#include "checked.h"

#define THREADS 4
#define ROUNDS 40
#define TIMEOUT_MS 60000

static struct fi_info *info;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_ep *sender;
static struct fid_cntr *sends;
static _Atomic unsigned long locks_taken, messages;

#ifndef __SANITIZE_THREAD__
int pthread_mutex_lock(pthread_mutex_t *mutex)
{
	Dl_info caller;

	if (dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "libsrd-fi"))
		locks_taken++;
	return ((__typeof__(&pthread_mutex_lock))dlsym(RTLD_NEXT, "pthread_mutex_lock"))(mutex);
}
#endif

static struct fid_ep *open_endpoint(struct fid *bound, uint64_t flags)
{
	struct fid_ep *endpoint;

	CHECK(fi_endpoint(domain, info, &endpoint, NULL));
	CHECK(fi_ep_bind(endpoint, &av->fid, 0));
	CHECK(fi_ep_bind(endpoint, bound, flags));
	CHECK(fi_enable(endpoint));
	return endpoint;
}

static void wait_for_receive(struct fid_cq *cq)
{
	struct fi_cq_entry entry;
	ssize_t result;

	/* Nothing else drives the sender while this thread sleeps, if the others have finished. */
	while ((result = fi_cq_sread(cq, &entry, 1, NULL, 1)) == -FI_EAGAIN)
		fi_cntr_read(sends);
	CHECK(result);
}

static void exchange(struct fid_ep *receiver, struct fid_cq *cq, fi_addr_t address, size_t size, int content)
{
	char *memory = mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct fid_mr *mr;
	ssize_t result;

	memset(memory, content, size);
	CHECK(fi_mr_reg(domain, memory, size, FI_SEND, 0, 0, 0, &mr, NULL));
	CHECK(fi_trecv(receiver, memory + size, size, NULL, FI_ADDR_UNSPEC, content, 0, NULL));
	while ((result = fi_tsend(sender, memory, size, fi_mr_desc(mr), address, content, NULL)) == -FI_EAGAIN)
		fi_cntr_read(sends);
	CHECK(result);
	wait_for_receive(cq);
	CHECK(memcmp(memory, memory + size, size) ? -FI_ECRC : 0);
	messages++;
	CHECK(fi_close(&mr->fid));
	munmap(memory, 2 * size);
}

static void *work(void *unused)
{
	static const size_t sizes[] = { 8, 30000, 200000, 1 << 20 };
	struct fid_ep *receiver;
	struct fid_cq *cq;
	char name[FI_NAME_MAX];
	fi_addr_t address;

	CHECK(fi_cq_open(domain, &(struct fi_cq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &cq, NULL));
	receiver = open_endpoint(&cq->fid, FI_SEND | FI_RECV);
	CHECK(fi_getname(&receiver->fid, name, &(size_t){ sizeof(name) }));
	CHECK(fi_av_insert(av, name, 1, &address, 0, NULL) - 1);
	for (int round = 0; round < ROUNDS; round++)
		exchange(receiver, cq, address, sizes[round % 4], round + 1);
	CHECK(fi_close(&receiver->fid));
	CHECK(fi_close(&cq->fid));
	return NULL;
}

int main(int argc, char **argv)
{
	const bool threaded = argc > 1 && !strcmp(argv[1], "safe");
	struct fi_info *hints = fi_allocinfo();
	pthread_t threads[THREADS];
	struct fid_fabric *fabric;

	hints->caps = FI_TAGGED;
	hints->domain_attr->threading = threaded ? FI_THREAD_SAFE : FI_THREAD_DOMAIN;
	hints->fabric_attr->prov_name = strdup("srd");
	CHECK(fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &info));
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(fi_domain(fabric, info, &domain, NULL));
	locks_taken = 0;
	CHECK(fi_av_open(domain, &(struct fi_av_attr){ 0 }, &av, NULL));
	CHECK(fi_cntr_open(domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_UNSPEC }, &sends, NULL));
	sender = open_endpoint(&sends->fid, FI_SEND);

	for (int i = 0; i < THREADS; i++)
		CHECK(threaded ? -pthread_create(&threads[i], NULL, work, NULL) : work(NULL) != NULL);
	CHECK(fi_cntr_wait(sends, THREADS * ROUNDS, TIMEOUT_MS));
	for (int i = 0; threaded && i < THREADS; i++)
		pthread_join(threads[i], NULL);

	CHECK(fi_close(&sender->fid));
	CHECK(fi_close(&sends->fid));
	CHECK(fi_close(&av->fid));
	printf("%lu messages, %lu locks\n", messages, locks_taken);
	CHECK(fi_close(&domain->fid));
	CHECK(fi_close(&fabric->fid));
	fi_freeinfo(info);
	fi_freeinfo(hints);
	return 0;
}
