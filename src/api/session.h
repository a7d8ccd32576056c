/* What stands behind sl_session and sl_engine: the one way into the engine, for the library and the server.
 *
 * A request is a task (task.h), which is prepared, admitted, and done after some steps. The library's calls
 * queue their tasks as turns (turn.h). One thread uses a session at a time, except where noted. */
#pragma once

#include "api/task.h"
#include "sluice_chat.h"

#include <pthread.h>

enum { SESSION_BATCH_LIMIT = 64 };

/* Only api/ touches these members. */
struct sl_session {
    const sl_model *model, *drafter;
    sl_observer observer;
    struct engine *engine;
    uint32_t kv_bits;
    uint64_t spare_bytes; /* see session_info */

    uint64_t held;      /* bytes outside the engine: the tasks' and the caller's */
    uint64_t allowance; /* so many of them are set aside from the start; the weights make room for the rest */
    bool pressure_told;

    /* A library's caller may stay away for hours, so a thread watches for memory pressure meanwhile. The lock
     * keeps it out of the engine while the caller is in it. */
    pthread_mutex_t lock;
    pthread_cond_t closed;
    pthread_t watcher;
    bool watched, closing;

    struct turn *turns;    /* queued, and not returned yet; oldest first */
    struct turn *returned; /* the turn whose reply the caller has */
    uint64_t reserved;     /* the part of `held` that is for sl_session_reserve */
};

/* Opening and closing */

/* What a prefix cache that may use the disk needs of session_create's `host_bytes`. */
uint64_t session_prefix_cache_bytes(void);

/* Leaves `host_bytes` of the budget to the caller. The session takes its memory at session_start, or else
 * with its first task. The options may be NULL. */
sl_session *session_create(const sl_model *model, const sl_engine_options *options, uint64_t host_bytes,
                           sl_error *error);

struct session_settings {
    uint32_t max_batch;
    double pass_seconds; /* the target length of a prefill pass; 0 for as long as the budget allows */
    uint64_t keep_free;  /* as in sl_server_options */
    bool prefix_cache;
    const char *cache_dir; /* where its pages outlive the process, or NULL */
    uint64_t disk_limit;   /* for its pages; zero keeps nothing on disk */
};

/* Takes the memory for a short conversation. */
bool session_start(sl_session *session, struct session_settings settings, sl_error *error);

/* Starts the watcher, for a caller that does not step while it is idle. */
bool session_watch(sl_session *session, sl_error *error);

/* No task may be under way. */
void session_free(sl_session *session);

/* Facts. Any thread may ask. */

struct session_info {
    const struct tokenizer *tokenizer;
    uint32_t context_window;
    uint32_t prompt_limit; /* the longest prompt that fits both the context window and the budget */
    uint64_t budget;
    uint64_t spare_bytes; /* of the host's budget, beyond the smallest that runs */
};

/* The session must have started. */
struct session_info session_info(const sl_session *session);

/* A hash of all that a reply depends on, besides its request. */
bool session_fingerprint(const sl_session *session, uint64_t *fingerprint, sl_error *error);

/* Whether the files of the model or the drafter have been written to, after which weights cannot be read. */
bool session_files_changed(const sl_session *session);

/* Whether the engine would admit a prepared task. */
bool session_check(const sl_session *session, const struct task *task, sl_error *error);

/* Running */

/* Queues a prepared task, which must not move until it is done. After a failure, its generation has the
 * error. */
bool session_admit(sl_session *session, struct task *task);

/* Runs one pass, and returns whether there was one to run. `memory_returns` promises that some of what the
 * caller holds will come back by itself, so that a task which lacks room waits and is not cut short. */
bool session_step(sl_session *session, bool memory_returns);

/* How long a caller with no watcher may stay idle before it must step, to notice memory pressure. */
double session_idle_seconds(const sl_session *session);

/* Memory outside the engine, which comes out of the caches */

/* Fails if there is no room now. */
bool session_try_hold(sl_session *session, uint64_t bytes, sl_error *error);

/* Runs passes until there is room, since tasks release memory as they end. So what fits does not depend on
 * the other tasks. */
bool session_hold(sl_session *session, uint64_t bytes, sl_error *error);

void session_release(sl_session *session, uint64_t bytes);

/* Returns `had` bytes that an earlier call gave, and takes up to `wanted` from cached weights, never from
 * cached prefixes. Returns how many it took. */
uint64_t session_take_from_weights(sl_session *session, uint64_t had, uint64_t wanted);
