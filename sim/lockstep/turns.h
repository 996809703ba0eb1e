#ifndef SIM_LOCKSTEP_TURNS_H
#define SIM_LOCKSTEP_TURNS_H

#include "lockstep/lockstep.h"
#include "preload/driver.h"

/* Whether this is the thread that has joined. A provider's own threads keep the real clocks. */
extern __thread bool takes_turns;

#endif
