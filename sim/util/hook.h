/* Two ways to get between a program and a function: by its symbol, and by a table of function pointers. */
#ifndef SIM_UTIL_HOOK_H
#define SIM_UTIL_HOOK_H

#include <dlfcn.h>

#include "util/util.h"

/* The definition that a hook hides. It is looked up on first use, since hooks run before any constructor. */
#define NEXT(name) NEXT_BY(dlsym(RTLD_NEXT, #name), name)
#define NEXT_BY(lookup, name) \
	({ \
		static void *_Atomic next_definition; \
		if (!load_relaxed(&next_definition)) \
			store_relaxed(&next_definition, lookup); \
		(__typeof__(&(name)))load_relaxed(&next_definition); \
	})

/*
 * Puts the function called name into a table of verbs, and saves the one that was there in originals. A pointer is left
 * alone if it is NULL, is wrapped already, or belongs to another driver than the first one wrapped.
 */
#define WRAP(originals, table, name) \
	do { \
		if (!(originals).name) \
			(originals).name = (table)->name; \
		if ((originals).name && (table)->name == (originals).name) \
			(table)->name = name; \
	} while (0)

#endif
