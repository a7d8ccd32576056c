/* The engine owns the memory budget and all that is paid from it, and runs requests by continuous batching.
 * Requests in one pass share every read of the disk, and no request's tokens depend on its neighbours.
 *
 * One thread uses an engine at a time. It submits generations, and calls engine_step until they are done. */
#pragma once

#include "chat/generation.h"
#include "kv/prefix/prefix_cache.h"
#include "plan/memory_plan.h"
#include "sample/sampler.h"
#include "text/tokenizer.h"

enum { BATCH_LIMIT = 64 };

/* What one pass did for all its requests together. Every statistic derives from these records. A pass
 * that failed or was cancelled has no tokens, but did cost time and reads. */
struct pass_record {
    uint64_t prompt_tokens; /* prefilled */
    uint64_t replies;       /* requests that decoded; each got one token plus its accepted drafts */
    uint64_t drafted, accepted;
    double seconds; /* in all: drafting, the forward pass, sampling and committing */
    double draft_seconds, forward_seconds;
    double wait_seconds; /* the part of forward_seconds spent waiting for the disk or the GPU's link */
    uint64_t bytes_read, expert_uses, expert_hits, cpu_experts;
    sl_work work;
};

static inline void work_add(sl_work *sum, sl_work work)
{
    sum->memory_bytes += work.memory_bytes;
    sum->integer_multiply_adds += work.integer_multiply_adds;
    sum->float_multiply_adds += work.float_multiply_adds;
    sum->link_bytes += work.link_bytes;
}

struct scheduler {
    /* Set these two before the first request. */
    uint32_t max_batch;
    double pass_seconds; /* the target length of a prefill pass; 0 for as long as the budget allows */

    /* The caller says here when memory that it has charged to the ledger will come back. A request that lacks
     * room then waits for it, and is not cut short. */
    bool held_for_requests; /* some comes back as requests end */
    bool held_briefly;      /* some comes back whatever the requests do */

    struct engine_request *requests; /* running and waiting, oldest first */
    double row_seconds;              /* to compute one prefill row */
    double disk_bound_seconds;       /* the length of a pass that the disk held back */
    double owed_seconds;             /* of decode-only passes, to make up for long prefills */

    /* These apply after memory ran out, until a request ends. */
    uint32_t prefill_row_limit; /* or 0 */
    bool crowded;               /* start no more requests */
};

/* Memory pressure from other programs. The engine gives caches back, so that the kernel kills nobody. */
struct pressure {
    uint64_t keep_free; /* of the machine's memory, or of the cgroup's */
    /* While the process could hold this much, nobody has taken the memory that its budget counts on. So a
     * budget that fills a cgroup is used in full. */
    uint64_t undisturbed;
    double next_check;
};

struct engine {
    const struct tokenizer *tokenizer;
    const sl_observer *observer;
    struct planner planner;
    const char *kernels; /* the CPU's kernel set or the GPU's; results differ between the two */
    struct ledger ledger, gpu_ledger;
    struct pressure pressure;
    struct device *device, *cpu; /* the same, unless the first is a GPU */
    struct source *disk;
    struct reader_options reading; /* the I/O method that works for the weights, to try on other files */
    struct model *model;           /* NULL until engine_start */
    struct sampling defaults;      /* owns its suppressed tokens */
    struct candidate *candidates;  /* [vocab_size], the sampler's scratch */
    float *penalized;              /* [vocab_size] */

    struct scheduler scheduler;
    struct prefix_cache *prefix_cache; /* or NULL */
    struct pass_record pass;           /* of the last engine_step; zero if that ran no pass */

    /* One request at a time uses the drafter, which may be NULL. Others get clones, if it can be cloned. */
    struct drafter *drafter;
    bool drafter_in_use, mismatch_told;
    uint64_t drafter_bytes_read;
    struct spec_stats spec_stats;
    uint64_t spec_stats_key;
    double unsaved_seconds; /* of decoding since spec_stats was last saved */
};

/* engine.c */

/* The planner's models, the tokenizer and the options' observer must outlive the engine. */
struct engine *engine_open(const struct planner *planner, const struct tokenizer *tokenizer,
                           const sl_engine_options *options, sl_error *error);

/* No request may be under way. */
void engine_close(struct engine *engine);

/* Takes the memory and starts the threads, unless that is done. The first request calls it if the caller has
 * not, so that a budget which is too small is refused with a figure that suits the request. */
bool engine_start(struct engine *engine, const sl_plan *plan, sl_error *error);

/* Gives a started engine a prefix cache. The planner's host_bytes must cover PREFIX_CACHE_BYTES. */
bool engine_open_prefix_cache(struct engine *engine, const sl_plan *plan, struct prefix_options options,
                              sl_error *error);

/* Puts the drafter to sleep, which frees its weights, unless a request uses it. Returns whether it did. */
bool engine_rest_drafter(struct engine *engine);

/* Counts `seconds` of decoding, and saves the speculation statistics once they cover enough new time. */
void engine_save_spec_stats(struct engine *engine, double seconds);

/* A `keep_free` of zero chooses the default. Any other amount is kept free even of the budget itself. */
void engine_keep_free(struct engine *engine, uint64_t keep_free);

/* Checks free memory and disk space if that is due, and shrinks or restores the caches. The engine must have
 * started. Call it between layers or passes. */
void engine_relieve_pressure(struct engine *engine);
double engine_seconds_to_pressure_check(const struct engine *engine);

/* request.c */

/* Whether the engine would accept a generation. Any thread may ask. */
bool engine_check(const struct engine *engine, const struct generation *generation, sl_error *error);

/* The most tokens that a prompt may have, within both the context window and the budget. */
uint32_t engine_prompt_limit(const struct engine *engine);

/* scheduler.c */

/* Queues a generation. One that is refused has the error, and its on_done is not called. */
bool engine_submit(struct engine *engine, struct generation *generation);

/* Runs one pass. Returns false if no request could run, since each is paused or waits for the caller's
 * memory. */
bool engine_step(struct engine *engine);

/* The number of requests that hold a sequence. */
uint32_t engine_running(const struct engine *engine);
