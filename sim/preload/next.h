#ifndef SIM_PRELOAD_NEXT_H
#define SIM_PRELOAD_NEXT_H

#include <dlfcn.h>

#include "fabric/util.h"

/* The definition that a hook hides. It is looked up on first use, since hooks run before any constructor. */
#define NEXT(name) \
	({ \
		static void *_Atomic next_definition; \
		if (!load_relaxed(&next_definition)) \
			store_relaxed(&next_definition, dlsym(RTLD_NEXT, #name)); \
		(__typeof__(&(name)))load_relaxed(&next_definition); \
	})

#endif
