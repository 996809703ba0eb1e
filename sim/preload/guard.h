/* The guard: a handler of SIGSEGV and SIGBUS that catches the card's faults, and passes the program's on. */
#ifndef SIM_PRELOAD_GUARD_H
#define SIM_PRELOAD_GUARD_H

/* From here on the guard stays in front of any handler that the program installs through libc. */
void sim_guard_install(void);

#endif
