/* nvidia-smi: the list and the queries by which scripts count accelerators and find their PCI addresses. */
#include <err.h>
#include <getopt.h>

#include "accel/nvml.h"

#define TEXT_SIZE 96
#define MAX_COLUMNS 32

enum { BAD_ARGUMENT = 2, NO_SUCH_DEVICE = 6 };
enum field { INDEX, COUNT, NAME, UUID, BUS_ID, DRIVER, COMPUTE_CAPABILITY, MEMORY_TOTAL, FIELDS };

static const struct {
	const char *name, *alias, *unit;
} fields[FIELDS] = {
	[INDEX] = { .name = "index" },
	[COUNT] = { .name = "count" },
	[NAME] = { .name = "name", .alias = "gpu_name" },
	[UUID] = { .name = "uuid", .alias = "gpu_uuid" },
	[BUS_ID] = { .name = "pci.bus_id", .alias = "gpu_bus_id" },
	[DRIVER] = { .name = "driver_version" },
	[COMPUTE_CAPABILITY] = { .name = "compute_cap" },
	[MEMORY_TOTAL] = { .name = "memory.total", .unit = "MiB" },
};

static struct {
	enum field columns[MAX_COLUMNS];
	size_t column_count; /* 0 for a list */
	bool is_csv, has_header, has_units;
	const char *ids;
} request = { .has_header = true, .has_units = true };

static enum field field_named(const char *name)
{
	for (enum field field = 0; field < FIELDS; field++)
		if (!strcmp(name, fields[field].name) || (fields[field].alias && !strcmp(name, fields[field].alias)))
			return field;
	errx(BAD_ARGUMENT, "srdlab's stand-in has no field \"%s\"", name);
}

static void parse_columns(char *list)
{
	while (list) {
		if (request.column_count == MAX_COLUMNS)
			errx(BAD_ARGUMENT, "more than %d fields", MAX_COLUMNS);
		request.columns[request.column_count++] = field_named(strsep(&list, ","));
	}
}

static void parse_format(char *list)
{
	for (const char *word; (word = strsep(&list, ","));)
		if (!strcmp(word, "csv"))
			request.is_csv = true;
		else if (!strcmp(word, "noheader"))
			request.has_header = false;
		else if (!strcmp(word, "nounits"))
			request.has_units = false;
		else
			errx(BAD_ARGUMENT, "\"%s\" is not a format", word);
}

static void parse(int argc, char **argv)
{
	static const struct option options[] = { { "list-gpus", no_argument, NULL, 'L' },
						 { "id", required_argument, NULL, 'i' },
						 { "query-gpu", required_argument, NULL, 'Q' },
						 { "format", required_argument, NULL, 'F' },
						 { 0 } };
	int option;

	while ((option = getopt_long(argc, argv, "Li:", options, NULL)) != -1 && option != '?')
		if (option == 'i')
			request.ids = optarg;
		else if (option == 'Q')
			parse_columns(optarg);
		else if (option == 'F')
			parse_format(optarg);
	if (option == '?' || optind < argc || request.is_csv != (request.column_count > 0))
		errx(BAD_ARGUMENT, "srdlab's stand-in takes only -L, --id, and --query-gpu with --format=csv");
}

static void describe(unsigned int index, unsigned int count, char values[FIELDS][TEXT_SIZE])
{
	struct nvml_device *device;
	struct nvml_memory memory;
	struct nvml_pci pci;

	if (nvmlDeviceGetHandleByIndex_v2(index, &device) || nvmlDeviceGetName(device, values[NAME], TEXT_SIZE) ||
	    nvmlDeviceGetUUID(device, values[UUID], TEXT_SIZE) || nvmlDeviceGetPciInfo_v3(device, &pci) ||
	    nvmlDeviceGetMemoryInfo(device, &memory) || nvmlSystemGetDriverVersion(values[DRIVER], TEXT_SIZE))
		errx(NO_SUCH_DEVICE, "cannot query accelerator %u", index);
	snprintf(values[INDEX], TEXT_SIZE, "%u", index);
	snprintf(values[COUNT], TEXT_SIZE, "%u", count);
	snprintf(values[BUS_ID], TEXT_SIZE, "%s", pci.bus_id);
	snprintf(values[COMPUTE_CAPABILITY], TEXT_SIZE, "%d.0", COMPUTE_MAJOR);
	snprintf(values[MEMORY_TOTAL], TEXT_SIZE, "%lu", memory.total >> 20);
}

static bool is_selected(char values[FIELDS][TEXT_SIZE])
{
	char *list = strdupa(request.ids ?: values[INDEX]);

	for (const char *id; (id = strsep(&list, ","));)
		if (!strcmp(id, values[INDEX]) || !strcmp(id, values[UUID]) || !strcasecmp(id, values[BUS_ID]))
			return true;
	return false;
}

/* With NULL, prints the header. */
static void print_row(char values[FIELDS][TEXT_SIZE])
{
	for (size_t i = 0; i < request.column_count; i++) {
		const enum field field = request.columns[i];

		printf("%s%s", i ? ", " : "", values ? values[field] : fields[field].name);
		if (fields[field].unit && (!values || request.has_units))
			printf(values ? " %s" : " [%s]", fields[field].unit);
	}
	putchar('\n');
}

int main(int argc, char **argv)
{
	unsigned int count = 0, shown = 0;
	char values[FIELDS][TEXT_SIZE];

	parse(argc, argv);
	if (!nvmlInit_v2())
		nvmlDeviceGetCount_v2(&count);
	for (unsigned int index = 0; index < count; index++) {
		describe(index, count, values);
		if (!is_selected(values))
			continue;
		if (!shown++ && request.is_csv && request.has_header)
			print_row(NULL);
		if (request.is_csv)
			print_row(values);
		else
			printf("GPU %u: %s (UUID: %s)\n", index, values[NAME], values[UUID]);
	}
	if (!shown)
		puts("No devices were found");
	return shown ? 0 : NO_SUCH_DEVICE;
}
