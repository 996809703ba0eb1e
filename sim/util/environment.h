/* The process's variables, for constructors: shells replace getenv() with their own, which is not ready so early. */
#ifndef SIM_UTIL_ENVIRONMENT_H
#define SIM_UTIL_ENVIRONMENT_H

#include <stddef.h>

/* The entry whose name is the first length bytes of name, or NULL. */
char **sim_environment_find(char **environment, const char *name, size_t length);
const char *sim_environment_get(const char *name);
/*
 * Executes the program anew, which alone makes the dynamic loader see a changed variable. changes has NAME=VALUE to set
 * or NAME to unset, each ended by a NUL. Returns only on failure, with errno set.
 */
void sim_environment_restart(char **argv, char *changes, size_t size);

#endif
