#include "device/misuse.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "device/engine.h"
#include "trace/trace.h"

static uint32_t findings_stored(const struct fabric *fabric)
{
	const uint32_t claimed = load_acquire(&fabric->finding_count);

	return MIN(claimed, MAX_FINDINGS);
}

static bool add_to_earlier(struct fabric *fabric, const struct srdlab_misuse *new)
{
	for (struct finding *old = fabric->findings; old < fabric->findings + findings_stored(fabric); old++) {
		if (load_acquire(&old->count) && old->misuse.pid == new->pid && old->misuse.nic == new->nic &&
		    old->misuse.qpn == new->qpn && !strcmp(old->misuse.kind, new->kind)) {
			add_relaxed(&old->count, 1);
			return true;
		}
	}
	return false;
}

void misuse(struct engine *engine, const struct culprit *culprit, const char *kind, const char *format, ...)
{
	struct fabric *fabric = engine->fabric;
	const uint32_t owner = load_relaxed(&culprit->qp->slot.owner);
	struct srdlab_misuse new = {
		.node = culprit->card->node,
		.nic = culprit->card->nic,
		.pid = owner ? process_by_number(fabric, owner)->pid : 0,
		.qpn = culprit->qp->slot.index,
		.request = culprit->request,
		.receive = culprit->receive,
	};
	va_list arguments;
	uint32_t index;

	snprintf(new.kind, sizeof(new.kind), "%s", kind);
	if (add_to_earlier(fabric, &new) || findings_stored(fabric) == MAX_FINDINGS)
		return;
	va_start(arguments, format);
	vsnprintf(new.detail, sizeof(new.detail), format, arguments);
	va_end(arguments);
	trace_note(engine, TRACE_MISUSE, culprit->card, new.qpn, "%s: %s", kind, new.detail);

	index = add_relaxed(&fabric->finding_count, 1);
	if (index < MAX_FINDINGS) {
		fabric->findings[index].misuse = new;
		store_release(&fabric->findings[index].count, 1);
	}
}

size_t srdlab_list_misuse(const struct srdlab_fabric *fabric, struct srdlab_misuse *entries, size_t capacity)
{
	size_t total = 0;

	for (uint32_t index = 0; index < findings_stored(fabric->shared); index++) {
		const struct finding *finding = &fabric->shared->findings[index];
		const uint64_t times = load_acquire(&finding->count);

		if (times && total++ < capacity) {
			*entries = finding->misuse;
			entries++->count = times;
		}
	}
	return total;
}
