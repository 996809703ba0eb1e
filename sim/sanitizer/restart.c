/*
 * A sanitizer checks the heap only if its run-time comes before libc, and so supplies malloc(). A run-time that a
 * library brings along comes after libc, where it crashes or silently checks nothing. So the process starts again, with
 * the run-time preloaded.
 *
 * This is a library of its own because it is initialised before libc, when little else would be safe.
 */
#include <dlfcn.h>
#include <fnmatch.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/personality.h>
#include <unistd.h>

#include "util/environment.h"
#include "util/util.h"

#define RUNTIME_PATTERN "*/lib@([at]san|clang_rt.[at]san*).so*"
/* The launcher sets this to the run-time of the node's libfabric, which any program may dlopen(). */
#define RUNTIME_VARIABLE "SRDLAB_SANITIZER"
#define RESTARTED "SRDLAB_SANITIZER_ADDED=1"
#define RESTORED "SRDLAB_SANITIZER_ADDED="

/* Not NULL if the process has started with a run-time, which may be linked into the program. */
EXPORT __attribute__((weak)) int __sanitizer_get_ownership(const void *block);
EXPORT const char *__asan_default_options(void);

struct load_order {
	bool libc_seen;
	const char *late_runtime;
};

static int note_library(struct dl_phdr_info *library, size_t size, void *argument)
{
	struct load_order *order = argument;

	if (strstr(library->dlpi_name, "/libc.so."))
		order->libc_seen = true;
	else if (order->libc_seen && !fnmatch(RUNTIME_PATTERN, library->dlpi_name, FNM_EXTMATCH))
		order->late_runtime = library->dlpi_name;
	return 0;
}

/* The path of a run-time that was loaded after libc, or NULL. */
static const char *late_runtime(void)
{
	struct load_order order = { 0 };

	dl_iterate_phdr(note_library, &order);
	return order.late_runtime;
}

static const char *runtime_to_preload(void)
{
	const char *named = sim_environment_get(RUNTIME_VARIABLE);

	return late_runtime() ?: named && !__sanitizer_get_ownership ? named : NULL;
}

/* The two variables that a restart changes are lists, separated by colons. Both are set in every run. */
static bool prepend(const char *name, const char *item)
{
	char **entry = sim_environment_find(environ, name, strlen(name));

	return entry && asprintf(entry, "%s=%s:%s", name, item, *entry + strlen(name) + 1) > 0;
}

static void drop_first(const char *name)
{
	char **entry = sim_environment_find(environ, name, strlen(name)), *shorter;
	const char *colon = entry ? strchr(*entry, ':') : NULL;

	if (colon && asprintf(&shorter, "%s=%s", name, colon + 1) > 0)
		*entry = shorter;
}

__attribute__((noreturn)) static void restart_under(const char *runtime, char **argv)
{
	char restarted[] = RESTARTED;

	/* Shells and interpreters leak by design. The user's own ASAN_OPTIONS come later, and win. */
	if (prepend("LD_PRELOAD", runtime) && prepend("ASAN_OPTIONS", "detect_leaks=0")) {
		/* Older run-times cannot start with the address randomisation of newer kernels. */
		personality(personality(0xffffffff) | ADDR_NO_RANDOMIZE);
		sim_environment_restart(argv, restarted, sizeof(restarted));
	}
	fprintf(stderr, "srdlab: cannot start %s with %s preloaded\n", argv[0], runtime);
	_exit(125);
}

/* The library is linked with -z initfirst, since a late run-time crashes in its own constructor. */
__attribute__((constructor)) static void put_runtime_first(int argc, char **argv, char **environment)
{
	static char restored[] = RESTORED;
	char **mark = sim_environment_find(environment, RESTORED, strlen(RESTORED) - 1);
	const char *runtime;

	/* Not even libc's constructor has run, which sets this. */
	environ = environ ?: environment;
	runtime = runtime_to_preload();
	if (mark && !strcmp(*mark, RESTARTED)) {
		/* A child decides for itself, since it may have a run-time linked in, and want its leaks checked. */
		drop_first("LD_PRELOAD");
		drop_first("ASAN_OPTIONS");
		*mark = restored;
	} else if (runtime && argc) {
		restart_under(runtime, argv);
	}
}

/* ASan calls this as it starts. If the process began without a run-time, dlopen() has brought this one. */
const char *__asan_default_options(void)
{
	Dl_info runtime;

	if (__sanitizer_get_ownership || !dladdr(__builtin_return_address(0), &runtime))
		return "";
	dprintf(STDERR_FILENO,
		"srdlab: dlopen() brought AddressSanitizer in too late to check the heap; give the folder of a "
		"sanitized "
		"libfabric to --libfabric, or else use --env LD_PRELOAD=%s\n",
		runtime.dli_fname);
	_exit(125);
}
