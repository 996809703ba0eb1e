#include "core/timer.h"

#include <errno.h>
#include <sys/timerfd.h>
#include <unistd.h>

static struct srd_timer *timer_of(struct list *link)
{
	return container_of(link, struct srd_timer, link);
}

static uint64_t earliest_ns(const struct srd_timer_queue *queue)
{
	return list_empty(&queue->running) ? NEVER : timer_of(queue->running.next)->due_ns;
}

/* Setting a timerfd also makes it unreadable again. A delay of 0 disarms it. */
static void set_alarm(struct srd_timer_queue *queue, uint64_t alarm_ns, uint64_t time_ns)
{
	const uint64_t delay_ns = alarm_ns == NEVER ? 0 : MAX(alarm_ns, time_ns + 1) - time_ns;

	queue->alarm_ns = alarm_ns;
	if (queue->fd >= 0)
		timerfd_settime(queue->fd, 0, &(struct itimerspec){ .it_value = as_timespec(delay_ns) }, NULL);
}

int srd_timer_queue_open(struct srd_timer_queue *queue, bool needs_fd)
{
	list_init(&queue->running);
	queue->alarm_ns = NEVER;
	queue->fd = needs_fd ? timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK) : -1;
	return needs_fd && queue->fd < 0 ? -errno : 0;
}

void srd_timer_queue_close(struct srd_timer_queue *queue)
{
	if (queue->fd >= 0)
		close(queue->fd);
}

NOINLINE void srd_timer_queue_expire(struct srd_timer_queue *queue)
{
	const uint64_t time_ns = now_ns();

	if (time_ns < queue->alarm_ns)
		return;
	while (earliest_ns(queue) <= time_ns) {
		struct srd_timer *timer = timer_of(queue->running.next);

		srd_timer_stop(timer);
		timer->expire(timer);
	}
	set_alarm(queue, earliest_ns(queue), time_ns);
}

NOINLINE void srd_timer_start(struct srd_timer_queue *queue, struct srd_timer *timer, uint64_t delay_ns,
			      void (*expire)(struct srd_timer *timer))
{
	/* With a delay of at least 1, a timer that restarts itself cannot expire twice in one pass. */
	const uint64_t time_ns = now_ns(), due_ns = time_ns + MAX(delay_ns, 1);
	struct list *before;

	if (srd_timer_is_running(timer) && timer->due_ns <= due_ns)
		return;
	srd_timer_stop(timer);
	timer->due_ns = due_ns;
	timer->expire = expire;
	before = queue->running.prev;
	while (before != &queue->running && timer_of(before)->due_ns > due_ns)
		before = before->prev;
	list_prepend(before, &timer->link);
	if (due_ns < queue->alarm_ns)
		set_alarm(queue, due_ns, time_ns);
}

/* The alarm stays set, which costs a sleeper one needless wake and saves a system call. */
void srd_timer_stop(struct srd_timer *timer)
{
	if (srd_timer_is_running(timer))
		list_remove(&timer->link);
	timer->due_ns = 0;
}
