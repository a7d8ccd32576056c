/* The worker is the one thread that loads models and steps the session. The connections' threads meet it
 * under its lock: they acquire the model, queue request handles, and ask for changes of model. */
#pragma once

#include "base/arith.h"
#include "server/loaded_model.h"
#include "server/log.h"
#include "server/memory.h"

#include <stdatomic.h>

/* Templates may recurse, and a stack costs only what is touched. */
enum { SERVER_STACK_BYTES = 4 * MIB };

#define SHUTTING_DOWN "the server is shutting down; try again when it is back"
#define STILL_LOADING "a model is loading; try again when /health says ready"

struct reply_counts {
    uint64_t replies, prompt_tokens, cached_tokens, generated_tokens;
    double first_token_seconds;
};

/* A request to the worker to swap the model. */
struct model_change {
    struct load_options *load; /* NULL unloads */
    sl_error *error;
    bool ok;
};

struct worker {
    /* Set these before worker_start. */
    const sl_server_options *options;
    struct server_log *log;
    uint64_t budget;           /* while there is no model; 0 for the default */
    uint64_t connection_bytes; /* the part of the budget that is for connections */
    struct request_memory request_memory;

    sl_observer observer;
    pthread_t thread;
    bool checks_headers; /* the thread that began the change has the admin memory; only it uses this */

    /* Read between layers, without the lock. */
    atomic_bool closing, load_cancelled;
    _Atomic double progress_at;

    pthread_mutex_t choosing; /* held by one request at a time while it gets its model; taken before `lock` */

    pthread_mutex_t lock; /* for all that follows */
    pthread_cond_t changed;
    struct loaded_model *model;        /* or NULL */
    struct load_options default_model; /* while an on-demand model is loaded; otherwise its path is empty */
    size_t users;                      /* of `model`, which stays while there are any */
    size_t open_requests;              /* waiting or running */
    struct request_handle *inbox;      /* oldest first */
    struct request_handle *admitted;   /* oldest first, and only for the worker */
    double last_pass_at;
    bool draining;
    bool changing;               /* from the start of a download, during which the old model still serves */
    struct model_change *change; /* until the worker has carried it out */
    sl_progress load_progress;   /* without its item */
    struct reply_counts reply_counts;
    struct engine_counts engine_counts;
    struct admin_memory admin_memory;
};

bool worker_start(struct worker *worker, sl_error *error);

/* Takes no more requests. Returns whether those that it has are answered within `seconds`. */
bool worker_drain(struct worker *worker, double seconds);

/* Cancels all work. Call worker_stop once no other thread can use the worker. */
void worker_cancel(struct worker *worker);
void worker_stop(struct worker *worker);

/* Downloads the models if need be, lets running requests finish, and swaps. If the new model fails to load,
 * the old one comes back. It sets the paths of `load` from the two names. A NULL `load` unloads. */
bool worker_change_model(struct worker *worker, struct load_options *load, const char *model,
                         const char *drafter, struct http_error *failure);

/* Only downloads. It counts as a change, so one runs at a time and it can be cancelled. */
bool worker_pull(struct worker *worker, const char *model, struct http_error *failure);

/* Returns whether a change was under way. */
bool worker_cancel_change(struct worker *worker);

/* Whether a change keeps requests out. Call it with the lock. */
static inline bool worker_is_loading(const struct worker *worker)
{
    return worker->change || (worker->changing && !worker->model);
}

/* The model, if it may take a request, or else NULL. Call it with the lock. To keep the model beyond the
 * lock, add one to `users`, and later call worker_release. */
struct loaded_model *worker_ready_model(const struct worker *worker, struct http_error *failure);

/* `reply_bytes` is what the user's reply took from the weights. */
void worker_release(struct worker *worker, uint64_t reply_bytes);
