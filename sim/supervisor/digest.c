#include <stdio.h>
#include <unistd.h>

#include "supervisor/world.h"

static FILE *log_file;
static bool compares;

void sim_digest_use_log(int fd)
{
	compares = lseek(fd, 0, SEEK_END) > 0;
	lseek(fd, 0, SEEK_SET);
	log_file = fdopen(fd, compares ? "r" : "w");
}

static void log_or_compare(struct thread *thread)
{
	uint64_t earlier;

	if (!compares) {
		fwrite(&sim_world.digest, sizeof(sim_world.digest), 1, log_file);
	} else if (fread(&earlier, sizeof(earlier), 1, log_file) && earlier != sim_world.digest) {
		sim_launcher_warn(thread, "a second run of the seed first differed in a turn that ended here");
		log_file = NULL;
	}
}

static void add_bytes(const void *bytes, size_t size)
{
	for (size_t i = 0; i < size; i++)
		sim_world.digest = mix(sim_world.digest, ((const uint8_t *)bytes)[i]);
}

static void add_record(const struct trace_record *record)
{
	const struct trace_header *header = &record->header;

	sim_world.digest = mix(sim_world.digest, record->time_ns);
	add_bytes(header, sizeof(*header));
	/* Packets hold addresses. The texts of other records may hold process ids. */
	if (header->kind == TRACE_PACKET && sim_world.addresses_repeat)
		add_bytes(record->data, record->data_size);
	sim_world.progress += header->kind == TRACE_PACKET && !header->status;
}

void sim_digest_slice(struct thread *thread, enum ending ending)
{
	static uint64_t position;
	const struct trace *trace = &sim_world.model->trace;

	sim_world.digest = mix(mix(mix(sim_world.digest, thread->number), ending), sim_world_now_ns());
	for (; position < load_relaxed(&trace->count); position++)
		add_record(sim_trace_record_at(sim_world.fabric, trace, position));
	if (log_file)
		log_or_compare(thread);
}
