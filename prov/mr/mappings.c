#include "mr/mappings.h"

#include <stdio.h>

static bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

/* Even a private mapping of a file loses its pages when any process truncates the file. */
static bool names_anonymous_memory(const char *name)
{
	return !*name || starts_with(name, "[heap]") || starts_with(name, "[stack]") || starts_with(name, "[anon:") ||
	       starts_with(name, "/anon_hugepage (deleted)");
}

bool srd_mapping_parse(const char *line, struct srd_mapping *mapping)
{
	int name_offset = 0;
	char *rest;

	mapping->start = strtoull(line, &rest, 16);
	if (*rest != '-')
		return false;
	mapping->end = strtoull(rest + 1, &rest, 16);
	if (sscanf(rest, "%4s %*s %*s %*s %n", mapping->protection, &name_offset) != 1 || !name_offset)
		return false;
	mapping->is_anonymous = mapping->protection[3] == 'p' && names_anonymous_memory(rest + name_offset);
	return true;
}

/* Adjacent mappings with the same protection are apart for some reason that mprotect() does not change. */
static bool belong_together(const struct srd_mapping *low, const struct srd_mapping *high, uintptr_t start,
			    uintptr_t end)
{
	return high->is_anonymous && low->end == high->start &&
	       ((start < high->start && high->start < end) || strcmp(low->protection, high->protection) != 0);
}

size_t srd_mappings_around(uintptr_t start, uintptr_t end, struct srd_mapping **mappings)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	struct srd_mapping *run = NULL, *longer, next;
	size_t count = 0, size = 0;
	char *line = NULL;

	while (maps && getline(&line, &size, maps) > 0 && srd_mapping_parse(line, &next)) {
		if (count && !belong_together(&run[count - 1], &next, start, end)) {
			if (run[count - 1].end > start)
				break;
			count = 0;
		}
		if (!next.is_anonymous)
			continue;
		longer = reallocarray(run, count + 1, sizeof(*run));
		if (!longer)
			break;
		run = longer;
		run[count++] = next;
	}
	free(line);
	if (maps)
		fclose(maps);
	*mappings = run;
	return count && run[0].start <= start && end <= run[count - 1].end ? count : 0;
}
