/* Keeps a pool's threads on different physical cores. Each thread holds one share of the cores, as topology.h
 * deals them, and each worker is pinned to its share.
 *
 * Thread 0, the pool's caller, belongs to the host program and is never pinned. It holds whichever share the
 * scheduler has put it in, and the worker that held that one moves to the share that the caller left.
 *
 * A pinned worker cannot get out of another program's way. So one that is kept waiting for its core unpins
 * itself, and tries again some seconds later. Pinning only affects speed, so its failures are ignored. */
#pragma once

#include "sluice.h"

struct pinning;

/* Shares out the CPUs that the calling thread may use. `root` is as in topology.h. */
struct pinning *pinning_create(const char *root, unsigned threads, sl_error *error);
void pinning_destroy(struct pinning *pinning);

/* The caller reports its CPU before each loop. No worker that has joined may have exited. */
void pinning_follow_caller(struct pinning *pinning, int cpu);

/* A worker joins once, and reviews after each wait. `now` is from os_seconds, and `slept` is how many seconds
 * of that wait it spent asleep. */
void pinning_join(struct pinning *pinning, unsigned thread, double now);
void pinning_review(struct pinning *pinning, unsigned thread, double now, double slept);
