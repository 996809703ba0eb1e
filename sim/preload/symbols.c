#include "preload/symbols.h"

#include <dlfcn.h>
#include <string.h>

void *sim_symbol_near(const void *address, const char *name)
{
	Dl_info found;
	void *library = dladdr(address, &found) ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
	void *symbol = library ? dlsym(library, name) : NULL;

	if (library)
		dlclose(library);
	return symbol;
}

bool sim_is_in_libfabric(const void *address)
{
	Dl_info found;

	return dladdr(address, &found) &&
	       (strstr(basename(found.dli_fname), "libfabric") || !strcmp(basename(found.dli_fname), "libefa-fi.so"));
}

/* Before glibc 2.36, RTLD_NEXT gives a symbol's oldest version, while a library's handle gives the default one. */
void *sim_next_default(const char *name)
{
	void *any_version = dlsym(RTLD_NEXT, name);

	return any_version ? sim_symbol_near(any_version, name) : NULL;
}

/* RTLD_NEXT misses a library that came in with a plug-in, as MPI's and NCCL's do; a tail call hides the plug-in. */
void *sim_hidden_definition(const void *hook, const void *caller, const char *name, const char *soname)
{
	void *symbol = sim_next_default(name) ?: sim_symbol_near(caller, name), *library;

	if (symbol && symbol != hook)
		return symbol;
	library = dlopen(soname, RTLD_LAZY | RTLD_NOLOAD);
	return library ? dlsym(library, name) : NULL;
}
