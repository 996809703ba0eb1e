#include "core/closing.h"

#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#include "core/eq.h"
#include "core/path.h"
#include "util/thread.h"

/* For work requests that the card has. Injects and busy peers get FI_SRD_LINGER_TIMEOUT. */
#define SHORT_LINGER_NS (500 * NS_PER_MS)
#define SPIN_NS (500 * NS_PER_MS)
#define PAUSE_US 200
#define THREAD_PAUSE_US 1000

/* A closing endpoint is unbound, so that cancelled operations complete nowhere. Its injects still report errors. */
struct srd_closing {
	struct srd_cq *tx_cq;
	struct srd_cntr *cntrs[SRD_CNTR_TYPES];
	size_t dropped_injects;
	struct srd_av empty_av; /* stands in for the application's, once fi_close() has returned */
};

static _Atomic size_t thread_count;

COLD void srd_ep_note_failure(struct srd_ep *ep, uint64_t flags, int prov_errno)
{
	const bool was_dropped = prov_errno == SRD_WC_FLUSHED || prov_errno == FI_SRD_ERR_CANCELED;
	const struct srd_completion completion = { .entry.flags = flags & SRD_REPORTED_FLAGS,
						   .source = FI_ADDR_NOTAVAIL,
						   .prov_errno = was_dropped ? FI_SRD_ERR_INJECT_DROPPED : prov_errno };
	struct srd_closing *closing = ep->closing;

	if (!closing || !srd_is_inject(flags))
		return;
	closing->dropped_injects += was_dropped;
	if (closing->tx_cq)
		srd_cq_write(closing->tx_cq, &completion, NULL);
	else
		srd_ep_report_error(ep, completion.prov_errno);
	if (closing->cntrs[srd_cntr_type_of(flags)])
		srd_cntr_inc(closing->cntrs[srd_cntr_type_of(flags)], true);
}

/*
 * Makes progress for as long as the debt goes on shrinking, and returns what is left. Only destroying the QP would take
 * a buffer back from a silent peer, and that would lose the injects. So then this waits for the card to time out.
 */
static struct srd_debt linger(struct srd_ep *ep)
{
	const uint64_t long_linger_ns = MIN(srd_tunables.linger_timeout, UINT32_MAX) * NS_PER_MS;
	uint64_t since_ns = now_ns(), patience_ns = MIN(SHORT_LINGER_NS, long_linger_ns);
	size_t least = SIZE_MAX;
	bool has_explained = false;
	struct srd_debt debt;

	while ((debt = ep->path->review_debt(ep)).count) {
		const uint64_t time_ns = now_ns();

		if (debt.deserves_patience)
			patience_ns = long_linger_ns;
		if (debt.count < least) {
			least = debt.count;
			since_ns = time_ns;
		} else if (time_ns - since_ns >= patience_ns) {
			if (!debt.has_injects || !debt.holds_buffers)
				break;
			if (!has_explained)
				fputs("libfabric: srd: fi_close waits for the card to finish a transfer with a silent "
				      "peer\n",
				      stderr);
			has_explained = true;
		}
		if (ep->path->progress(ep))
			continue;
		if (time_ns - since_ns > SPIN_NS)
			usleep(PAUSE_US);
		else
			sched_yield();
	}
	return debt;
}

static void disable(struct srd_ep *ep)
{
	ep->path->disable(ep);
	srd_timer_queue_close(&ep->timers);
	/* Few programs read a CQ after closing its endpoint, and libfabric's log is off by default. */
	if (ep->closing->dropped_injects)
		fprintf(stderr, "libfabric: srd: %s (%zu in all)\n",
			srd_strerror(FI_SRD_ERR_INJECT_DROPPED, NULL, NULL, 0), ep->closing->dropped_injects);
}

/* Returns whether any are left. */
static bool send_injects(struct srd_ep *ep)
{
	SRD_LOCK(ep->domain);

	ep->path->progress(ep);
	if (ep->path->review_debt(ep).has_injects)
		return true;
	disable(ep);
	return false;
}

static void *linger_in_thread(void *argument)
{
	struct srd_ep *ep = argument;

	while (send_injects(ep))
		usleep(THREAD_PAUSE_US);
	srd_domain_put(ep->domain);
	free(ep->closing);
	free(ep);
	thread_count--;
	return NULL;
}

void srd_closing_wait_for_all(void)
{
	if (thread_count)
		fputs("libfabric: srd: waiting for a busy peer to take the injects of a closed endpoint\n", stderr);
	while (thread_count)
		usleep(THREAD_PAUSE_US);
}

static void forget_threads(void)
{
	thread_count = 0;
}

static void handle_exit_and_forks(void)
{
	atexit(srd_closing_wait_for_all);
	pthread_atfork(NULL, NULL, forget_threads);
}

/* The thread starts its work once the caller releases the domain's lock. */
static bool hand_over(struct srd_ep *ep)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct srd_closing *closing = calloc(1, sizeof(*closing));
	pthread_t thread;

	srd_domain_share(ep->domain);
	if (!closing || srd_thread_start(&thread, linger_in_thread, ep)) {
		free(closing);
		return false;
	}
	pthread_detach(thread);
	pthread_once(&once, handle_exit_and_forks);
	thread_count++;
	ep->domain->refcount++;
	closing->empty_av.domain = ep->domain;
	ep->av = &closing->empty_av;
	ep->closing = closing;
	ep->outlives_close = true;
	return true;
}

/* False if a thread has taken the endpoint over. */
static bool finish(struct srd_ep *ep)
{
	const struct srd_path_ops *path = ep->path;

	if (path->shut_down)
		path->shut_down(ep);
	if (linger(ep).has_injects && (!path->take_buffers_back || path->take_buffers_back(ep)) && hand_over(ep))
		return false;
	disable(ep);
	return true;
}

/* Operations that are still under way end without a completion, as fi_endpoint(3) allows. */
int srd_ep_close(struct fid *fid)
{
	struct srd_ep *ep = srd_to_ep(fid);
	struct srd_closing closing = { .tx_cq = ep->tx.cq };
	struct srd_wait *waits[SRD_MAX_WAITS];
	bool is_finished;
	SRD_LOCK(ep->domain);

	for (size_t count = srd_ep_waits(ep, waits); count--;)
		srd_wait_detach(waits[count], ep);
	memcpy(closing.cntrs, ep->cntrs, sizeof(ep->cntrs));
	ep->tx.cq = ep->rx.cq = NULL;
	memset(ep->cntrs, 0, sizeof(ep->cntrs));
	ep->closing = &closing;
	is_finished = !ep->enabled || finish(ep);

	srd_ep_hold_cuda_permit(ep, false);
	list_remove(&ep->in_av);
	if (ep->path->unbind_srx)
		ep->path->unbind_srx(ep);
	if (ep->eq)
		ep->eq->users--;
	ep->eq = NULL;
	ep->domain->children--;
	if (is_finished)
		free(ep);
	return 0;
}
