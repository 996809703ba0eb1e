/*
 * shared_cq CASE ENDPOINTS: that many srd endpoints on one CQ, and a sender with a CQ of its own. It fails if a message
 * is lost, doubled or given to the wrong endpoint. It prints how many CQs the endpoints have on the card.
 */
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <unistd.h>

#include "checked.h"

#define MAX_ENDPOINTS 64
#define FILLING_MESSAGES 200
#define PAUSE_US 20000
#define TIMEOUT_MS 30000

static struct fixture sender;
static struct fid_cq *cq;
static size_t count, card_cqs;
static struct member {
	struct fid_ep *ep;
	struct fid_cntr *receives;
	fi_addr_t address;
	uint64_t sent, received, inbox[FILLING_MESSAGES];
} members[MAX_ENDPOINTS];

void *efadv_create_cq(void *context, void *attr, void *efa_attr, uint32_t size);
void *efadv_create_cq(void *context, void *attr, void *efa_attr, uint32_t size)
{
	void *libefa = dlopen("libefa.so.1", RTLD_LAZY | RTLD_NOLOAD);
	void *made = ((__typeof__(&efadv_create_cq))dlsym(libefa, "efadv_create_cq"))(context, attr, efa_attr, size);

	card_cqs += made != NULL;
	return made;
}

static void require(bool condition, const char *what)
{
	check(condition ? 0 : -FI_EOTHER, what);
}

static void open_member(struct member *member)
{
	char name[FI_NAME_MAX];

	*member = (struct member){ 0 };
	CHECK(fi_cntr_open(sender.domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_FD }, &member->receives, NULL));
	CHECK(fi_endpoint(sender.domain, sender.info, &member->ep, NULL));
	CHECK(fi_ep_bind(member->ep, &sender.av->fid, 0));
	CHECK(fi_ep_bind(member->ep, &cq->fid, FI_SEND | FI_RECV));
	CHECK(fi_ep_bind(member->ep, &member->receives->fid, FI_RECV));
	CHECK(fi_enable(member->ep));
	CHECK(fi_getname(&member->ep->fid, name, &(size_t){ sizeof(name) }));
	require(fi_av_insert(sender.av, name, 1, &member->address, 0, NULL) == 1, "fi_av_insert");
}

static void close_member(struct member *member)
{
	CHECK(fi_close(&member->ep->fid));
	CHECK(fi_close(&member->receives->fid));
}

static uint64_t content_of(const struct member *member, uint64_t number)
{
	return member->address << 32 | number;
}

static void post_receive(struct member *member, uint64_t number)
{
	CHECK(fi_recv(member->ep, &member->inbox[number % FILLING_MESSAGES], sizeof(uint64_t), NULL, FI_ADDR_UNSPEC,
		      member));
}

/* Returns once the message is with the member, which has not been polled. */
static void transmit(struct member *member)
{
	const uint64_t content = content_of(member, member->sent++);
	struct fi_cq_entry entry;
	ssize_t result;

	CHECK(fi_send(sender.endpoint, &content, sizeof(content), NULL, member->address, NULL));
	while ((result = fi_cq_read(sender.cq, &entry, 1)) == -FI_EAGAIN)
		;
	CHECK(result);
}

static void send_to(struct member *member)
{
	post_receive(member, member->sent);
	transmit(member);
}

static bool read_once(void)
{
	struct fi_cq_entry entry;
	const ssize_t result = fi_cq_read(cq, &entry, 1);
	struct member *member;

	if (result == -FI_EAGAIN)
		return false;
	CHECK(result);
	member = entry.op_context;
	require(member->inbox[member->received % FILLING_MESSAGES] == content_of(member, member->received),
		"a message's content");
	member->received++;
	return true;
}

static void receive_all(void)
{
	for (struct member *member = members; member < members + count; member++)
		while (member->received < member->sent)
			read_once();
}

static void let_all_idle(void)
{
	for (int i = 0; i < 1000; i++)
		require(!read_once(), "a completion too many");
}

/* Nobody polls until every endpoint has had many messages. */
static void fill(void)
{
	for (int round = 0; round < 3; round++) {
		for (size_t i = 0; i < FILLING_MESSAGES * count; i++)
			send_to(&members[i % count]);
		receive_all();
	}
}

/* Each endpoint closes with CQEs on the card, among those of the others, and its successor may get its QP number. */
static void churn(void)
{
	for (size_t turn = 0; turn < 3 * count; turn++) {
		struct member *victim = &members[turn % count];

		for (size_t i = 0; i < 3 * count; i++)
			(&members[i % count] == victim ? transmit : send_to)(&members[i % count]);
		close_member(victim);
		open_member(victim);
		send_to(victim);
		receive_all();
	}
}

/* An idle endpoint's message is found by reads without a pause, and by the first read after one. */
static void idle(void)
{
	for (struct member *member = members; member < members + count; member++) {
		let_all_idle();
		send_to(member);
		receive_all();
		let_all_idle();
		send_to(member);
		usleep(PAUSE_US);
		require(read_once(), "the first read after a pause");
	}
}

static void *wait_for_counter(void *argument)
{
	struct member *member = argument;

	CHECK(fi_cntr_wait(member->receives, 1, TIMEOUT_MS));
	return NULL;
}

/* Each endpoint has a sleeper of its own, who may take the others' completions and events. */
static void counters(void)
{
	pthread_t threads[MAX_ENDPOINTS];

	for (size_t i = 0; i < count; i++)
		pthread_create(&threads[i], NULL, wait_for_counter, &members[i]);
	for (size_t i = count; i--;) {
		usleep(2000);
		send_to(&members[i]);
		pthread_join(threads[i], NULL);
	}
	receive_all();
}

/* The CQ's descriptor serves the endpoints that are left. */
static void descriptor(void)
{
	struct fid *waited = &cq->fid;
	struct pollfd ready = { .events = POLLIN };

	CHECK(fi_control(waited, FI_GETWAIT, &ready.fd));
	for (size_t first = 0; first < count; first++) {
		while (fi_trywait(sender.fabric, &waited, 1))
			require(!read_once(), "a completion too many");
		send_to(&members[count - 1]);
		require(poll(&ready, 1, TIMEOUT_MS) == 1, "the wait descriptor");
		receive_all();
		close_member(&members[first]);
	}
	count = 0;
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} cases[] = { { "fill", fill },
		      { "churn", churn },
		      { "idle", idle },
		      { "counters", counters },
		      { "descriptor", descriptor } };
	size_t chosen = 0;

	require(argc == 3 && (count = strtoul(argv[2], NULL, 10)) <= MAX_ENDPOINTS, "usage");
	while (strcmp(cases[chosen].name, argv[1]) != 0)
		require(++chosen < sizeof(cases) / sizeof(cases[0]), "usage");
	sender = fixture_open(FI_MSG, (struct fi_av_attr){ .type = FI_AV_TABLE }, (struct fi_cq_attr){ 0 });
	CHECK(fi_cq_open(sender.domain, &(struct fi_cq_attr){ .wait_obj = FI_WAIT_FD }, &cq, NULL));
	card_cqs = 0;
	for (size_t i = 0; i < count; i++)
		open_member(&members[i]);
	cases[chosen].run();
	let_all_idle();
	for (size_t i = 0; i < count; i++)
		close_member(&members[i]);
	CHECK(fi_close(&cq->fid));
	printf("%zu CQs\n", card_cqs);
	return 0;
}
