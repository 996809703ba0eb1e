/* manual TOPIC: what libfabric's man pages promise, through calls that the harness does not make. */
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

#include "checked.h"

#define EXPECT(condition) check((condition) ? 0 : -FI_EOTHER, #condition)
#define CAPS (FI_MSG | FI_RMA | FI_ATOMIC | FI_SOURCE | FI_AV_USER_ID)
#define SELF 0
#define SLEEPERS 3
#define NAP_US 1000

static struct fixture own;
static struct fi_cq_entry entries[8];
static atomic_int awake, sleepers;

static void open_own(uint64_t av_flags)
{
	own = fixture_open(CAPS, (struct fi_av_attr){ .flags = av_flags },
			   (struct fi_cq_attr){ .wait_obj = FI_WAIT_FD, .wait_cond = FI_CQ_COND_THRESHOLD });
	CHECK(fi_av_insert(own.av, own.name, 1, NULL, 0, NULL));
}

static void send_to_self(void)
{
	ssize_t result;

	while ((result = fi_inject(own.endpoint, "", 0, SELF)) == -FI_EAGAIN)
		fi_cq_read(own.cq, NULL, 0);
	CHECK(result);
}

static fi_addr_t source_of_a_message(void)
{
	fi_addr_t source;

	CHECK(fi_recv(own.endpoint, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	send_to_self();
	CHECK(fi_cq_sreadfrom(own.cq, entries, 1, &source, NULL, -1));
	return source;
}

static void threshold(void)
{
	open_own(0);
	for (int i = 0; i < 3; i++) {
		CHECK(fi_recv(own.endpoint, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
		send_to_self();
	}
	EXPECT(fi_cq_sread(own.cq, entries, 8, (void *)3, -1) == 3);
}

static void *sleep_on_cq(void *unused)
{
	EXPECT(fi_cq_sread(own.cq, &(struct fi_cq_entry){ 0 }, 1, NULL, -1) == -FI_EAGAIN);
	awake++;
	return NULL;
}

static void *sleep_on_eq(void *eq)
{
	EXPECT(fi_eq_sread(eq, &(uint32_t){ 0 }, entries, sizeof(entries), -1, 0) == -FI_EAGAIN);
	awake++;
	return NULL;
}

/* srd sleeps here, so this tells when every thread is inside its call. */
int ppoll(struct pollfd *descriptors, nfds_t count, const struct timespec *timeout, const sigset_t *mask)
{
	static _Thread_local bool has_slept;
	Dl_info caller;

	if (!has_slept && dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "libsrd-fi")) {
		has_slept = true;
		sleepers++;
	}
	return ((__typeof__(&ppoll))dlsym(RTLD_NEXT, "ppoll"))(descriptors, count, timeout, mask);
}

static void signal_wakes_all(void)
{
	pthread_t threads[SLEEPERS];

	open_own(0);
	for (int i = 0; i < SLEEPERS; i++)
		pthread_create(&threads[i], NULL, sleep_on_cq, NULL);
	while (sleepers < SLEEPERS)
		usleep(NAP_US);
	CHECK(fi_cq_signal(own.cq));
	for (int i = 0; i < SLEEPERS; i++)
		pthread_join(threads[i], NULL);
}

static void ignore(int number)
{
}

static void interrupt(void *(*sleep_on)(void *), void *queue)
{
	pthread_t thread;

	awake = 0;
	pthread_create(&thread, NULL, sleep_on, queue);
	for (; !awake; usleep(NAP_US))
		pthread_kill(thread, SIGUSR1);
	pthread_join(thread, NULL);
}

static void interrupts(void)
{
	struct fid_eq *eq;

	open_own(0);
	signal(SIGUSR1, ignore);
	CHECK(fi_eq_open(own.fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_FD }, &eq, NULL));
	interrupt(sleep_on_cq, NULL);
	interrupt(sleep_on_eq, eq);
	EXPECT(fi_eq_readerr(eq, NULL, 0) == -FI_EINVAL);
	EXPECT(fi_control(&eq->fid, FI_GETWAIT, NULL) == -FI_EINVAL);
	EXPECT(fi_control(&own.cq->fid, FI_GETWAIT, NULL) == -FI_EINVAL);
}

static void user_ids(void)
{
	open_own(FI_AV_USER_ID);
	EXPECT(source_of_a_message() == FI_ADDR_NOTAVAIL);
	CHECK(fi_av_set_user_id(own.av, SELF, 77, 0));
	EXPECT(source_of_a_message() == 77);
	EXPECT(fi_av_set_user_id(own.av, SELF + 1, 77, 0) == -FI_EINVAL);
	EXPECT(fi_av_insert(own.av, own.name, 1, &(fi_addr_t){ 78 }, FI_AV_USER_ID, NULL) == -FI_EINVAL);
}

static void raw_keys(void)
{
	static uint64_t word;
	uint64_t base, key;
	uint8_t raw[16];
	struct fid_mr *mr;
	size_t size = 1;

	open_own(0);
	CHECK(fi_mr_reg(own.domain, &word, sizeof(word), FI_REMOTE_WRITE, 0, 0, 0, &mr, NULL));
	EXPECT(fi_mr_raw_attr(mr, &base, raw, &size, 0) == -FI_ETOOSMALL);
	EXPECT(size == own.info->domain_attr->mr_key_size);
	CHECK(fi_mr_raw_attr(mr, &base, raw, &size, 0));
	CHECK(fi_mr_map_raw(own.domain, base, raw, size, &key, 0));
	EXPECT(key == fi_mr_key(mr) && base == (uintptr_t)&word);
	CHECK(fi_mr_unmap_key(own.domain, key));
}

static void cancel_needs_a_context(void)
{
	open_own(0);
	CHECK(fi_recv(own.endpoint, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	CHECK(fi_cancel(&own.endpoint->fid, NULL));
	EXPECT(fi_cq_read(own.cq, entries, 1) == -FI_EAGAIN);
}

static void refusals(void)
{
	static uint64_t word;
	struct fi_mr_attr region = { .mr_iov = &(struct iovec){ &word, sizeof(word) }, .iov_count = 1 };
	const struct fi_msg_atomic atomic = { .msg_iov = &(struct fi_ioc){ &word, 1 },
					      .iov_count = 1,
					      .rma_iov = &(struct fi_rma_ioc){ (uintptr_t)&word, 1, 0 },
					      .rma_iov_count = 1,
					      .datatype = FI_UINT64,
					      .op = FI_SUM };
	struct fid_domain *domain;
	struct fid_ep *endpoint;
	struct fid_mr *mr;
	struct fid_eq *eq;

	open_own(0);
	EXPECT(fi_atomicmsg(own.endpoint, &atomic, FI_TAGGED) == -FI_EOPNOTSUPP);
	EXPECT(fi_domain2(own.fabric, own.info, &domain, FI_PEER, NULL) == -FI_EINVAL);
	EXPECT(fi_eq_open(own.fabric, &(struct fi_eq_attr){ .flags = FI_PEER }, &eq, NULL) == -FI_EINVAL);
	EXPECT(fi_mr_regattr(own.domain, &region, FI_MR_SINGLE_USE, &mr) == -FI_EBADFLAGS);
	CHECK(fi_mr_regattr(own.domain, &region, 0, &mr));
	region.base_mr = mr;
	EXPECT(fi_mr_regattr(own.domain, &region, 0, &mr) == -FI_ENOSYS);
	region.base_mr = NULL;
	region.auth_key_size = own.info->ep_attr->auth_key_size = 1;
	EXPECT(fi_mr_regattr(own.domain, &region, 0, &mr) == -FI_EINVAL);
	EXPECT(fi_endpoint(own.domain, own.info, &endpoint, NULL) == -FI_EINVAL);
}

/* The list, or NULL, with one more hint. */
#define FIND(hint) \
	({ \
		struct fi_info *hints = hints_for(FI_MSG), *list = NULL; \
\
		hints->mode = FI_MSG_PREFIX; \
		hints->domain_attr->mr_mode |= FI_MR_LOCAL; \
		hint; \
		fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &list); \
		list; \
	})

static void hints(void)
{
	EXPECT(FIND(hints->ep_attr->protocol_version = 4) && !FIND(hints->ep_attr->protocol_version = 5));
	EXPECT(FIND(hints->domain_attr->mr_key_size = 8)->domain_attr->mr_key_size == 8);
	EXPECT(!FIND(hints->domain_attr->mr_key_size = 9));
	EXPECT(!FIND(hints->domain_attr->max_err_data = 1 << 20));
	EXPECT(!FIND(hints->domain_attr->tx_ctx_cnt = 1 << 30));
	EXPECT(!FIND(hints->domain_attr->max_group_id = 1));
	EXPECT(!FIND(hints->domain_attr->max_ep_auth_key = 1));
	EXPECT(FIND(hints->ep_attr->type = FI_EP_DGRAM));
	EXPECT(!FIND(hints->ep_attr->type = FI_EP_DGRAM; hints->tx_attr->mode = FI_CONTEXT));
}

static void open_domains(void)
{
	struct fid_domain *second;

	EXPECT(!FIND()->domain_attr->domain);
	open_own(0);
	CHECK(fi_domain(own.fabric, own.info, &second, NULL));
	EXPECT(FIND()->domain_attr->domain == own.domain && !FIND()->next->domain_attr->domain);
	EXPECT(FIND(hints->domain_attr->domain = second)->domain_attr->domain == second);
	EXPECT(!FIND(hints->domain_attr->domain = second)->next);
}

int main(int argc, char **argv)
{
#define TOPIC(name) \
	{ \
#name, name \
	}
	static const struct {
		const char *name;
		void (*run)(void);
	} topics[] = { TOPIC(threshold),   TOPIC(signal_wakes_all),	  TOPIC(interrupts), TOPIC(user_ids),
		       TOPIC(raw_keys),	   TOPIC(cancel_needs_a_context), TOPIC(refusals),   TOPIC(hints),
		       TOPIC(open_domains) };

	for (size_t i = 0; i < sizeof(topics) / sizeof(topics[0]); i++) {
		if (!strcmp(argv[1], topics[i].name)) {
			topics[i].run();
			printf("%s holds\n", argv[1]);
		}
	}
	if (own.endpoint)
		CHECK(fi_close(&own.endpoint->fid));
	return 0;
}
