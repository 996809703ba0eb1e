/* What the model's fuzzers share: their input, read as a script, and a small new fabric for each one. */
#ifndef SIM_TEST_FUZZING_H
#define SIM_TEST_FUZZING_H

#include <stdio.h>
#include <stdlib.h>

#include "device/engine.h"

#define NODES 2
#define DEPTH 8
#define MTU 256

/* Like assert(), but never compiled out. */
#define REQUIRE(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), abort()))

extern struct srdlab_fabric *the_fabric;
extern struct engine engines[NODES];

/* Each fuzzer has its own. When it returns, it must have destroyed every object. */
void play_script(void);

bool script_has_more(void);
/* Past its end, the script is all zeroes. */
uint64_t take(size_t size);
/* Changes a word, to a value that is nearly right or at a limit rather than random, since those get further. */
void alter(void *bytes, size_t size);
/* Of any kind but kill. */
void add_some_fault(void);

#endif
