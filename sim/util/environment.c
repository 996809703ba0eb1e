#include "util/environment.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

char **sim_environment_find(char **environment, const char *name, size_t length)
{
	for (; environment && *environment; environment++)
		if (!strncmp(*environment, name, length) && (*environment)[length] == '=')
			return environment;
	return NULL;
}

const char *sim_environment_get(const char *name)
{
	char **entry = sim_environment_find(environ, name, strlen(name));

	return entry ? *entry + strlen(name) + 1 : NULL;
}

void sim_environment_restart(char **argv, char *changes, size_t size)
{
	char program[PATH_MAX] = "", **environment;
	size_t count = 0;

	while (environ[count])
		count++;
	environment = calloc(count + size + 1, sizeof(*environment));
	if (environment && readlink("/proc/self/exe", program, sizeof(program) - 1) > 0) {
		memcpy(environment, environ, count * sizeof(*environment));
		for (char *change = changes; change < changes + size; change += strlen(change) + 1) {
			char **old = sim_environment_find(environment, change, strcspn(change, "="));

			if (old) {
				*old = environment[--count];
				environment[count] = NULL;
			}
			if (strchr(change, '='))
				environment[count++] = change;
		}
		execve(program, argv, environment);
	}
	free(environment);
}
