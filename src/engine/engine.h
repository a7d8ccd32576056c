/* An engine owns the budget and all that is paid from it, and runs requests. One thread uses it at a time. */
#pragma once

#include "engine/generation.h"
#include "engine/pressure.h"
#include "engine/scheduler.h"
#include "kv/prefix/prefix_cache.h"
#include "plan/memory_plan.h"
#include "sample/sampler.h"

struct engine {
    const struct tokenizer *tokenizer;
    const sl_observer *observer;
    struct planner planner;
    const char *kernels; /* or the GPU's, since bits differ from one kind to the next */
    struct ledger ledger, gpu_ledger;
    struct pressure pressure;
    struct device *device;
    struct source *disk;
    struct reader_options reading; /* what came to work for the weights, to try on the spill file */
    struct model *model;
    struct sampling defaults; /* which owns its suppressed tokens */
    struct candidate *candidates;
    float *penalized;

    struct scheduler scheduler;
    struct prefix_cache *prefix_cache; /* or NULL */

    struct drafter
        *drafter; /* or NULL; one job at a time borrows it, and the others get its twins if it has any */
    bool drafter_lent, mismatch_told;
    uint64_t drafter_bytes_read;
    struct spec_stats spec_stats;
    uint64_t spec_stats_key;
    double unsaved_seconds; /* of decoding since the lessons were last kept */
};

/* The budget's models, the tokenizer and the options' observer must outlive the engine. */
struct engine *engine_open(const struct planner *planner, const struct tokenizer *tokenizer,
                           const sl_engine_options *options, sl_error *error);

/* No request may be under way. */
void engine_close(struct engine *engine);

/* Takes the memory and starts the threads, unless that is done. It can wait for the first request, so that a
 * budget which is too small is refused with a figure that suits the request. */
bool engine_start(struct engine *engine, const sl_plan *plan, sl_error *error);

/* Gives a started engine a prefix cache. The budget's host_bytes must cover PREFIX_CACHE_BYTES. */
bool engine_open_prefix_cache(struct engine *engine, const sl_plan *plan, struct prefix_options options,
                              sl_error *error);

/* Puts the drafter to sleep if it is awake and no job has it, and says whether it did. */
bool engine_rest_drafter(struct engine *engine);

/* Notes some time spent decoding, and writes the lessons to disk if that makes them worth it. */
void engine_save_spec_stats(struct engine *engine, double seconds);

/* Running totals. */
struct meters {
    double seconds, waited; /* the second is for the disk or the link */
    uint64_t bytes_read;
    struct expert_counts experts;
    struct work_done work;
};

struct meters engine_meters(const struct engine *engine);
