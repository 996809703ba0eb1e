/*
 * A clock that only the test moves, and threads that run only while the test waits for them, from one poll() to the
 * next. The program is linked with --wrap for clock_gettime, poll, pthread_create and pthread_join.
 */
#ifndef PROV_TEST_MOCK_THREADS_H
#define PROV_TEST_MOCK_THREADS_H

#include "util/basics.h"

void mock_clock_advance(uint64_t ms);
/* Gives one turn to each thread whose poll() would return. False if there is none. */
bool mock_threads_run(void);

#endif
