#include "nic/lines.h"

#include <errno.h>
#include <search.h>

#include "core/provider.h"

#define REQUESTS_PER_POST 16

struct chain {
	struct nic_request *first, *last;
};

struct line {
	struct connection connection; /* it has a QP from the call until that has failed and is drained */
	struct list in_all, in_busy;
	struct chain waiting, flushed, doomed;
	size_t posted;
	uint8_t failure;    /* the status that broke the QP */
	uint8_t doom;	    /* the status of the doomed */
	bool stopped_there; /* nothing behind the request that failed can have been carried out */
};

static void append(struct chain *chain, struct nic_request *request)
{
	request->next = NULL;
	*(chain->first ? &chain->last->next : &chain->first) = request;
	chain->last = request;
}

/* Moves all of front ahead of the chain's own. */
static void prepend_all(struct chain *chain, struct chain *front)
{
	if (!front->first)
		return;
	front->last->next = chain->first;
	*chain = (struct chain){ front->first, chain->first ? chain->last : front->last };
	front->first = NULL;
}

/* A line starts with its contact, so either can be the key. */
static int compare_contacts(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(struct contact));
}

static void mark_busy(struct lines *lines, struct line *line)
{
	if (list_empty(&line->in_busy))
		list_append(&lines->busy, &line->in_busy);
}

static struct line *line_for(struct lines *lines, const struct nic_request *request)
{
	const struct contact far = { request->route->gid, request->qpn, request->qkey };
	struct line **found = tfind(&far, &lines->by_contact, compare_contacts), *line;

	if (found)
		return *found;
	line = calloc(1, sizeof(*line));
	if (!line)
		return NULL;
	line->connection.far = far;
	if (!tsearch(line, &lines->by_contact, compare_contacts)) {
		free(line);
		return NULL;
	}
	list_append(&lines->all, &line->in_all);
	list_append(&lines->busy, &line->in_busy);
	return line;
}

static void hang_up(struct lines *lines, struct line *line)
{
	if (!line->connection.qp)
		return;
	map_take(&lines->by_number, line->connection.qp->qp_num);
	switchboard_hang_up(lines->board, &line->connection);
	line->failure = NIC_OK;
}

static void destroy(struct lines *lines, struct line *line)
{
	hang_up(lines, line);
	tdelete(line, &lines->by_contact, compare_contacts);
	list_remove(&line->in_all);
	list_remove(&line->in_busy);
	free(line);
}

static void doom_waiting(struct line *line, enum nic_status status)
{
	prepend_all(&line->waiting, &line->doomed);
	prepend_all(&line->doomed, &line->waiting);
	line->doom = status;
}

static void call(struct lines *lines, struct line *line)
{
	int error = switchboard_call(lines->board, &line->connection);

	if (!error && !map_put(&lines->by_number, line->connection.qp->qp_num, line))
		error = -ENOMEM;
	if (error) {
		log_warning(FI_LOG_EP_DATA, "cannot create a QP for a peer: %s", strerror(-error));
		hang_up(lines, line);
		doom_waiting(line, NIC_QUEUE_ERROR);
	}
}

static void post_waiting(struct line *line)
{
	while (line->waiting.first && line->posted < CONNECTION_DEPTH) {
		struct ibv_send_wr requests[REQUESTS_PER_POST], *refused = NULL;
		struct ibv_sge spans[REQUESTS_PER_POST][NIC_MAX_SEND_SPANS];
		const size_t room = MIN(CONNECTION_DEPTH - line->posted, REQUESTS_PER_POST);
		size_t count = 0;

		for (struct nic_request *request = line->waiting.first; request && count < room; count++) {
			requests[count] = work_request_of(request, spans[count]);
			request = request->next;
			requests[count].next = request && count + 1 < room ? &requests[count + 1] : NULL;
		}
		if (ibv_post_send(line->connection.qp, requests, &refused))
			count = refused ? refused - requests : 0;
		else
			refused = NULL;
		for (line->posted += count; count && line->waiting.first; count--)
			line->waiting.first = line->waiting.first->next;
		if (refused)
			doom_waiting(line, NIC_QUEUE_ERROR);
	}
}

static void advance(struct lines *lines, struct line *line)
{
	if (line->failure && !line->posted) {
		prepend_all(&line->waiting, &line->flushed);
		if (line->failure == NIC_UNRESPONSIVE)
			doom_waiting(line, NIC_UNRESPONSIVE);
		hang_up(lines, line);
	}
	if (line->connection.qp && line->connection.state >= PUT_OFF) {
		doom_waiting(line, line->connection.state == PUT_OFF ? NIC_NOT_READY : NIC_UNREACHABLE);
		hang_up(lines, line);
	}
	if (!line->connection.qp && line->waiting.first)
		call(lines, line);
	if (line->connection.qp && line->connection.state == CONNECTED && !line->failure)
		post_waiting(line);
}

int lines_post(struct lines *lines, struct nic_request *first)
{
	struct nic_request *next;

	for (const struct nic_request *request = first; request; request = request->next)
		if (!line_for(lines, request))
			return -ENOMEM;
	for (struct nic_request *request = first; request; request = next) {
		struct line *line = line_for(lines, request);

		next = request->next;
		append(&line->waiting, request);
		mark_busy(lines, line);
	}
	lines_progress(lines, NULL, NULL);
	return 0;
}

static void give(struct nic_completion **next, struct nic_request *request, enum nic_status status)
{
	*(*next)++ = (struct nic_completion){ .request = request, .op = NIC_SEND, .status = status };
}

/* A read fails at our end only when its data comes back, and the peer has gone on meanwhile. */
static bool stops_the_line(const struct nic_request *request, enum nic_status status)
{
	return status == NIC_NOT_READY || status == NIC_BAD_REMOTE_KEY || status == NIC_RECEIVE_TOO_SHORT ||
	       (request->op != NIC_READ && (status == NIC_BAD_LOCAL_KEY || status == NIC_TOO_LONG));
}

bool lines_complete(struct lines *lines, const struct ibv_wc *done, struct nic_completion **next)
{
	struct line *line = map_get(&lines->by_number, done->qp_num);
	struct nic_request *request = as_pointer(done->wr_id);

	if (!line)
		return false;
	line->posted--;
	if (!done->status) {
		give(next, request, NIC_OK);
		return true;
	}
	mark_busy(lines, line);
	if (!line->failure) {
		line->failure = status_of(done->status);
		line->stopped_there = stops_the_line(request, line->failure);
		give(next, request, line->failure);
	} else if (line->failure == NIC_NOT_READY && request->op == NIC_SEND) {
		give(next, request, NIC_NOT_READY); /* or each would cost a connection to find out */
	} else if (line->stopped_there) {
		append(&line->flushed, request);
	} else {
		give(next, request, line->failure == NIC_UNRESPONSIVE ? NIC_UNRESPONSIVE : status_of(done->status));
	}
	return true;
}

void lines_progress(struct lines *lines, struct nic_completion **next, const struct nic_completion *end)
{
	list_for_each(struct line, line, &lines->busy, in_busy) {
		advance(lines, line);
		while (line->doomed.first && next && *next < end) {
			struct nic_request *request = line->doomed.first;

			line->doomed.first = request->next;
			give(next, request, line->doom);
		}
		if (line->doomed.first || line->waiting.first || line->failure)
			continue;
		if (line->connection.qp)
			list_remove(&line->in_busy);
		else
			destroy(lines, line);
	}
}

void lines_init(struct lines *lines, struct switchboard *board)
{
	*lines = (struct lines){ .board = board };
	list_init(&lines->all);
	list_init(&lines->busy);
}

void lines_destroy(struct lines *lines)
{
	list_for_each(struct line, line, &lines->all, in_all)
		destroy(lines, line);
	map_clear(&lines->by_number, NULL);
}
