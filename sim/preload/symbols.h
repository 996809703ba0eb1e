/* Finding the definition that a hook hides, in a library that may have come in with a plug-in. */
#ifndef SIM_PRELOAD_SYMBOLS_H
#define SIM_PRELOAD_SYMBOLS_H

#include <stdbool.h>

/* Looks in the library that holds an address, and in those that it needs. */
void *sim_symbol_near(const void *address, const char *name);
void *sim_next_default(const char *name);
void *sim_hidden_definition(const void *hook, const void *caller, const char *name, const char *soname);
/* Whether the address is in libfabric itself, or in its own efa provider built as a plug-in. */
bool sim_is_in_libfabric(const void *address);

/* As NEXT(), for a function of libc's whose versions differ in what they do. */
#define NEXT_DEFAULT(name) NEXT_BY(sim_next_default(#name), name)

/* For use in the hook itself. NULL if no library has that function. */
#define HIDDEN_DEFINITION(hook, soname) sim_hidden_definition(hook, __builtin_return_address(0), #hook, soname)

#endif
