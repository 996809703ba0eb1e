#include "core/eq.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

/*
 * Peers can cause errors without end, and many applications never read their EQ. Beyond this many entries, an error
 * that is the same as a recent one is only counted there, and is read that much more often.
 */
#define MAX_PLAIN_ERRORS 1024

struct event {
	struct list link;
	uint32_t kind;
	size_t size;
	uint64_t repeats;
	char data[];
};

static bool is_empty(const struct srd_eq *eq)
{
	return list_empty(&eq->events) && list_empty(&eq->errors);
}

static ssize_t append(struct srd_eq *eq, struct list *list, uint32_t kind, const void *data, size_t size)
{
	struct event *event = malloc(sizeof(*event) + size);

	if (!event)
		return -FI_ENOMEM;
	*event = (struct event){ .kind = kind, .size = size };
	memcpy(event->data, data, size);
	if (is_empty(eq) && eq->ready_fd >= 0)
		eventfd_write(eq->ready_fd, 1);
	list_append(list, &event->link);
	return (ssize_t)size;
}

static void drop_first(struct srd_eq *eq, struct list *list)
{
	eventfd_t count;

	free(list_pop(list, struct event, link));
	if (is_empty(eq) && eq->ready_fd >= 0)
		eventfd_read(eq->ready_fd, &count);
}

static struct event *recent_error_like(const struct srd_eq *eq, const struct fi_eq_err_entry *error)
{
	struct list *link = eq->errors.prev;

	for (size_t i = 0; i < MAX_PLAIN_ERRORS; i++, link = link->prev) {
		struct event *event = container_of(link, struct event, link);
		struct fi_eq_err_entry old;

		memcpy(&old, event->data, sizeof(old));
		if (old.fid == error->fid && old.context == error->context && old.prov_errno == error->prov_errno)
			return event;
	}
	return NULL;
}

void srd_eq_write_error(struct srd_eq *eq, struct fid *about, void *context, int prov_errno)
{
	const struct fi_eq_err_entry error = {
		.fid = about, .context = context, .err = srd_errno_of(prov_errno), .prov_errno = prov_errno
	};
	struct event *same;

	pthread_mutex_lock(&eq->lock);
	if (eq->error_count >= MAX_PLAIN_ERRORS && (same = recent_error_like(eq, &error)))
		same->repeats++;
	else if (append(eq, &eq->errors, 0, &error, sizeof(error)) > 0)
		eq->error_count++;
	pthread_mutex_unlock(&eq->lock);
}

static ssize_t write_event(struct fid_eq *fid, uint32_t kind, const void *data, size_t size, uint64_t flags)
{
	struct srd_eq *eq = srd_to_eq(&fid->fid);
	ssize_t result;

	pthread_mutex_lock(&eq->lock);
	result = data ? append(eq, &eq->events, kind, data, size) : -FI_EINVAL;
	pthread_mutex_unlock(&eq->lock);
	return result;
}

static ssize_t read_locked(struct srd_eq *eq, uint32_t *kind, void *buffer, size_t size, uint64_t flags)
{
	const struct event *event = container_of(eq->events.next, struct event, link);

	if (!list_empty(&eq->errors))
		return -FI_EAVAIL;
	if (list_empty(&eq->events))
		return -FI_EAGAIN;
	if (size < event->size || !buffer)
		return -FI_ETOOSMALL;
	if (kind)
		*kind = event->kind;
	size = event->size;
	memcpy(buffer, event->data, size);
	if (!(flags & FI_PEEK))
		drop_first(eq, &eq->events);
	return (ssize_t)size;
}

static ssize_t read_event(struct fid_eq *fid, uint32_t *kind, void *buffer, size_t size, uint64_t flags)
{
	struct srd_eq *eq = srd_to_eq(&fid->fid);
	ssize_t result;

	pthread_mutex_lock(&eq->lock);
	result = read_locked(eq, kind, buffer, size, flags);
	pthread_mutex_unlock(&eq->lock);
	return result;
}

static ssize_t read_error(struct fid_eq *fid, struct fi_eq_err_entry *error, uint64_t flags)
{
	struct srd_eq *eq = srd_to_eq(&fid->fid);
	ssize_t result = -FI_EAGAIN;

	if (!error)
		return -FI_EINVAL;
	pthread_mutex_lock(&eq->lock);
	if (!list_empty(&eq->errors)) {
		struct event *event = container_of(eq->errors.next, struct event, link);

		memcpy(error, event->data, sizeof(*error));
		result = sizeof(*error);
		if (!(flags & FI_PEEK) && !event->repeats--) {
			drop_first(eq, &eq->errors);
			eq->error_count--;
		}
	}
	pthread_mutex_unlock(&eq->lock);
	return result;
}

static ssize_t wait_and_read(struct fid_eq *fid, uint32_t *kind, void *buffer, size_t size, int timeout_ms,
			     uint64_t flags)
{
	const uint64_t start_ns = now_ns();
	struct pollfd ready = { srd_to_eq(&fid->fid)->ready_fd, POLLIN, 0 };
	ssize_t result;

	if (ready.fd < 0)
		return -FI_ENOSYS;
	while ((result = read_event(fid, kind, buffer, size, flags)) == -FI_EAGAIN) {
		const int64_t left_ms = timeout_ms - (int64_t)((now_ns() - start_ns) / NS_PER_MS);

		if (timeout_ms >= 0 && left_ms <= 0)
			break;
		if (poll(&ready, 1, timeout_ms < 0 ? -1 : (int)left_ms) < 0 && errno == EINTR)
			break;
	}
	return result;
}

int srd_eq_try_wait(struct srd_eq *eq)
{
	if (eq->ready_fd < 0)
		return -FI_EINVAL;
	return poll(&(struct pollfd){ eq->ready_fd, POLLIN, 0 }, 1, 0) ? -FI_EAGAIN : 0;
}

static const char *explain(struct fid_eq *fid, int prov_errno, const void *detail, char *buffer, size_t size)
{
	return srd_strerror(prov_errno, detail, buffer, size);
}

static int control(struct fid *fid, int command, void *argument)
{
	const int fd = srd_to_eq(fid)->ready_fd;

	if (!argument && (command == FI_GETWAITOBJ || command == FI_GETWAIT))
		return -FI_EINVAL;
	if (command == FI_GETWAITOBJ)
		*(enum fi_wait_obj *)argument = fd < 0 ? FI_WAIT_NONE : FI_WAIT_FD;
	else if (command == FI_GETWAIT && fd >= 0)
		*(int *)argument = fd;
	else
		return command == FI_GETWAIT ? -FI_ENODATA : -FI_ENOSYS;
	return 0;
}

static int close_eq(struct fid *fid)
{
	struct srd_eq *eq = srd_to_eq(fid);

	if (eq->users)
		return -FI_EBUSY;
	while (!is_empty(eq))
		drop_first(eq, list_empty(&eq->events) ? &eq->errors : &eq->events);
	if (eq->ready_fd >= 0)
		close(eq->ready_fd);
	pthread_mutex_destroy(&eq->lock);
	eq->fabric->children--;
	free(eq);
	return 0;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_eq, SRD_NO_BIND, control, SRD_NO_OPS_OPEN, NULL, NULL };
static struct fi_ops_eq eq_ops = { sizeof(eq_ops), read_event, read_error, write_event, wait_and_read, explain };

int srd_eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **fid, void *context)
{
	struct srd_eq *eq;

	if (!attr || attr->flags & FI_PEER)
		return -FI_EINVAL;
	if (attr->flags & ~(FI_WRITE | FI_AFFINITY))
		return -FI_EBADFLAGS;
	if (attr->wait_obj != FI_WAIT_NONE && attr->wait_obj != FI_WAIT_UNSPEC && attr->wait_obj != FI_WAIT_FD &&
	    attr->wait_obj != FI_WAIT_YIELD)
		return -FI_ENOSYS;
	eq = calloc(1, sizeof(*eq));
	if (!eq)
		return -FI_ENOMEM;
	eq->ready_fd = attr->wait_obj == FI_WAIT_NONE ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (eq->ready_fd < 0 && attr->wait_obj != FI_WAIT_NONE) {
		free(eq);
		return -FI_EMFILE;
	}
	eq->fid = (struct fid_eq){ { FI_CLASS_EQ, context, &fid_ops }, &eq_ops };
	eq->fabric = container_of(fabric, struct srd_fabric, fid);
	eq->fabric->children++;
	pthread_mutex_init(&eq->lock, NULL);
	list_init(&eq->events);
	list_init(&eq->errors);
	*fid = &eq->fid;
	return 0;
}
