/* Continuous batching: which requests run, and how many rows each has in the next pass. They share the pass,
 * and so every read of the disk. None of it changes what any of them gets. */
#pragma once

#include "engine/generation.h"

enum { BATCH_LIMIT = 64 };

struct engine;

struct scheduler {
    /* Set these two before the first request. */
    uint32_t max_batch;
    double pass_seconds; /* to aim for while prompts are read; 0 for as long as the budget allows */

    /* The caller's memory in the ledger. A job that lacks room waits for this, and is not cut short. */
    bool held_for_requests; /* some comes back as jobs end */
    bool held_for_while;    /* some comes back whatever the jobs do */

    struct engine_request *requests;   /* running and waiting, oldest first */
    double row_seconds, sweep_seconds; /* computing a prompt's row, and a pass that the disk held back */
    double owed_seconds;               /* to replies, for the prompts that have slowed them */
    /* After memory ran out, and until a job ends. */
    uint32_t squeezed_rows;
    bool crowded;
    uint64_t passes, prompt_rows;
};

/* Whether the engine would take a request. Any thread may ask. */
bool engine_check(const struct engine *engine, const struct generation *generation, sl_error *error);

/* The most tokens that a prompt may have, within both the context window and the budget. */
uint32_t engine_prompt_limit(const struct engine *engine);

/* Queues a request, which must stay where it is until it is done. */
bool engine_submit(struct engine *engine, struct generation *generation, sl_error *error);

/* Runs one pass. Call it for as long as there are jobs. False if none could run: each is paused, or waits
 * for the caller's memory. */
bool engine_step(struct engine *engine);

/* The jobs that hold a sequence. */
uint32_t engine_running(const struct engine *engine);
