/* An owner that is not lnx: it lends srd a CQ, a counter and a receive queue, and prints what srd does with them. */
#include <rdma/providers/fi_peer.h>
#include <stdbool.h>

#include "checked.h"

#define OWN_NAME 77

static char inbox[8];
static struct iovec piece = { inbox, sizeof(inbox) };
static void *foreign_descriptor = &piece;
static struct fi_peer_rx_entry entry;
static bool has_receive;
static int events;

static void give_buffer(void)
{
	entry.iov = &piece;
	entry.desc = &foreign_descriptor;
	entry.count = 1;
	entry.flags |= FI_COMPLETION;
}

static int get(struct fid_peer_srx *srx, struct fi_peer_match_attr *message, struct fi_peer_rx_entry **result)
{
	printf("get %zu bytes from %d\n", message->msg_size, (int)message->addr);
	entry = (struct fi_peer_rx_entry){ .srx = srx, .addr = message->addr };
	*result = &entry;
	if (has_receive)
		give_buffer();
	return has_receive ? 0 : -FI_ENOENT;
}

static int queue(struct fi_peer_rx_entry *queued)
{
	events++;
	return puts("queue") < 0;
}

static void free_entry(struct fi_peer_rx_entry *freed)
{
	puts("free");
}

static ssize_t completed(struct fid_peer_cq *cq, void *context, uint64_t flags, size_t length, void *start,
			 uint64_t data, uint64_t tag, fi_addr_t source)
{
	printf("received %.*s from %d\n", (int)length, inbox, (int)source);
	return 0;
}

static ssize_t failed(struct fid_peer_cq *cq, const struct fi_cq_err_entry *error)
{
	printf("%s by %zu\n", fi_strerror(error->err), error->olen);
	return 0;
}

static void count(struct fid_peer_cntr *counter)
{
	events++;
	puts("count");
}

static void count_error(struct fid_peer_cntr *counter)
{
	events++;
	puts("count error");
}

static struct fi_ops_srx_owner receive_ops = { sizeof(receive_ops), get, get, queue, queue, NULL, free_entry };
static struct fi_ops_cq_owner cq_ops = { sizeof(cq_ops), completed, failed };
static struct fi_ops_cntr_owner counter_ops = { sizeof(counter_ops), count, count_error };
static struct fid_peer_srx own_receives = { .owner_ops = &receive_ops };
static struct fid_peer_cq own_cq = { .owner_ops = &cq_ops };
static struct fid_peer_cntr own_counter = { .owner_ops = &counter_ops };

static void send_to_self(struct fid_ep *endpoint, struct fid_cq *cq, const char *text, bool is_expected)
{
	const int before = events;

	has_receive = is_expected;
	CHECK(fi_inject(endpoint, text, strlen(text), 0));
	while (events == before)
		fi_cq_read(cq, NULL, 0);
}

int main(void)
{
	struct fi_info *hints = hints_for(FI_MSG | FI_PEER | FI_AV_USER_ID), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_ep *endpoint, *receives;
	struct fid_cntr *counter;
	struct fid_av *av;
	struct fid_cq *cq;
	char name[FI_NAME_MAX];
	size_t size = sizeof(name);
	fi_addr_t self = OWN_NAME;

	CHECK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &info));
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(fi_domain(fabric, info, &domain, NULL));
	CHECK(fi_av_open(domain, &(struct fi_av_attr){ 0 }, &av, NULL));
	CHECK(fi_cq_open(domain, &(struct fi_cq_attr){ .flags = FI_PEER }, &cq,
			 &(struct fi_peer_cq_context){ sizeof(struct fi_peer_cq_context), &own_cq }));
	CHECK(fi_cntr_open(domain, &(struct fi_cntr_attr){ .flags = FI_PEER }, &counter,
			   &(struct fi_peer_cntr_context){ sizeof(struct fi_peer_cntr_context), &own_counter }));
	CHECK(fi_srx_context(domain, &(struct fi_rx_attr){ .op_flags = FI_PEER }, &receives,
			     &(struct fi_peer_srx_context){ sizeof(struct fi_peer_srx_context), &own_receives }));
	CHECK(own_receives.peer_ops ? 0 : -FI_ENOSYS);
	CHECK(fi_cq_readerr(cq, &(struct fi_cq_err_entry){ 0 }, 0) == -FI_ENOSYS ? 0 : -FI_EOTHER);
	CHECK(fi_cntr_set(counter, 1) == -FI_ENOSYS ? 0 : -FI_EOTHER);
	CHECK(fi_endpoint(domain, info, &endpoint, NULL));
	CHECK(fi_ep_bind(endpoint, &av->fid, 0));
	CHECK(fi_ep_bind(endpoint, &cq->fid, FI_SEND | FI_RECV));
	CHECK(fi_ep_bind(endpoint, &counter->fid, FI_RECV));
	CHECK(fi_ep_bind(endpoint, &receives->fid, 0));
	CHECK(fi_enable(endpoint));
	CHECK(fi_getname(&endpoint->fid, name, &size));
	CHECK(fi_av_insert(av, name, 1, &self, FI_AV_USER_ID, NULL));

	send_to_self(endpoint, cq, "first", true);
	send_to_self(endpoint, cq, "second", false);
	give_buffer();
	CHECK(own_receives.peer_ops->start_msg(&entry));
	send_to_self(endpoint, cq, "unwanted", false);
	CHECK(own_receives.peer_ops->discard_msg(&entry));
	send_to_self(endpoint, cq, "far too long", true);
	send_to_self(endpoint, cq, "left", false);

	CHECK(fi_close(&endpoint->fid) ?: fi_close(&receives->fid) ?: fi_close(&counter->fid) ?: fi_close(&cq->fid));
	CHECK(fi_close(&av->fid) ?: fi_close(&domain->fid) ?: fi_close(&fabric->fid));
	fi_freeinfo(hints);
	fi_freeinfo(info);
	return 0;
}
