#include "device/misuse.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "device/engine.h"
#include "device/tracepoints.h"

/* Each stale MR may have another cause, and so is named, up to this many on a QP. */
#define MAX_STALE_MRS_APART 16

const char *srdlab_misuse_name(uint32_t kind)
{
	static const char *const names[] = {
		[MISUSE_CQ_OVERFLOW] = "cq-overflow",
		[MISUSE_MR_DESTROYED] = "mr-destroyed",
		[MISUSE_AH_DESTROYED] = "ah-destroyed",
		[MISUSE_BUFFER_CHANGED] = "buffer-changed",
		[MISUSE_BUFFER_UNMAPPED] = "buffer-unmapped",
		[MISUSE_OVERSIZED_BATCH] = "oversized-batch",
		[MISUSE_BAD_KEY] = "bad-key",
		[MISUSE_STALE_MR] = "stale-mr",
		[MISUSE_BAD_WQE] = "bad-wqe",
	};

	return kind < ARRAY_SIZE(names) ? names[kind] : NULL;
}

/* Counts a finding as a repeat if its QP has had one with the same detail, or that many others of its kind. */
static bool add_to_earlier(struct model *model, const struct srdlab_misuse *new, uint32_t max_apart)
{
	for (struct misuse_record *old = model->misuses; old < model->misuses + sim_misuses_stored(model); old++) {
		if (load_acquire(&old->count) && old->misuse.pid == new->pid && old->misuse.nic == new->nic &&
		    old->misuse.qpn == new->qpn && !strcmp(old->misuse.kind, new->kind) &&
		    (!--max_apart || !strcmp(old->misuse.detail, new->detail))) {
			add_relaxed(&old->count, 1);
			return true;
		}
	}
	return false;
}

void sim_report_misuse(struct engine *engine, const struct misuse_site *site, enum misuse_kind kind, const char *format,
		       ...)
{
	struct model *model = engine->model;
	const uint32_t owner = load_relaxed(&site->qp->obj.owner);
	struct srdlab_misuse new = {
		.node = site->card->node,
		.nic = site->card->nic,
		.pid = owner ? sim_process_by_number(&model->fabric, owner)->pid : 0,
		.qpn = site->qp->obj.index,
		.request = site->sequence,
		.receive = site->receive,
	};
	va_list arguments;
	uint32_t index;

	snprintf(new.kind, sizeof(new.kind), "%s", srdlab_misuse_name(kind));
	va_start(arguments, format);
	vsnprintf(new.detail, sizeof(new.detail), format, arguments);
	va_end(arguments);
	if (add_to_earlier(model, &new, kind == MISUSE_STALE_MR ? MAX_STALE_MRS_APART : 1) ||
	    sim_misuses_stored(model) == MAX_MISUSES)
		return;
	sim_trace_note(engine, TRACE_MISUSE, site->card, new.qpn, "%s: %s", new.kind, new.detail);

	index = add_relaxed(&model->misuse_count, 1);
	if (index < MAX_MISUSES) {
		model->misuses[index].misuse = new;
		store_release(&model->misuses[index].count, 1);
	}
}
