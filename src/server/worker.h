/* The one thread that runs the engine, and the lock behind which the connections' threads meet it. */
#pragma once

#include "server/admin/memory.h"
#include "server/http/error.h"
#include "server/loaded_model.h"
#include "server/log.h"
#include "server/request_memory.h"

#include <stdatomic.h>

/* Templates may recurse, and a stack costs only what is touched. */
enum { SERVER_STACK_BYTES = 4 * MIB };

#define SHUTTING_DOWN "the server is shutting down; try again when it is back"
#define STILL_LOADING "a model is loading; try again when /health says ready"

struct host_counts {
    uint64_t generations, prompt_tokens, cached_tokens, generated_tokens, passes, bytes_read;
    double first_token_seconds;
    uint64_t running, kv_bytes, withheld_bytes;
};

/* A request to swap the model. */
struct change {
    struct load_options *order; /* NULL unloads */
    sl_error *error;
    bool done, ok;
};

/* The server's own model, while a guest is loaded in its place. */
struct absentee {
    struct load_options order; /* its path is NULL if there is none */
    uint32_t prompt_limit;
    time_t since;
};

struct worker {
    const sl_server_options *options;
    struct server_log *log;
    uint64_t budget;           /* while there is no model; 0 for the default */
    uint64_t connection_bytes; /* these two are the server's own parts of the budget */
    struct request_memory share;
    sl_observer observer;
    pthread_t thread;

    /* Read between layers, without the lock. */
    atomic_bool closing, load_cancelled;
    _Atomic double progress_at;

    pthread_mutex_t choosing; /* held by one request at a time while it gets its model, and before `lock` */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct loaded_model *loaded;
    struct absentee absent;
    size_t users;                    /* of `loaded`; it stays while there are any */
    size_t tickets;                  /* that are waiting or running */
    struct ticket *inbox, *admitted; /* oldest first; the second is for the engine's thread alone */
    double moved_at;                 /* when the last pass ran */
    bool draining;
    bool changing; /* from the start of a download, during which the old model still serves */
    struct change *change;
    sl_progress load; /* without its item */
    struct host_counts counts;
    struct loan loan;
};

/* Fill in the first five members. */
bool host_start(struct worker *host, sl_error *error);

/* Takes no more requests. Whether those that it has are answered within `seconds`. */
bool host_drain(struct worker *host, double seconds);

/* Cancels all work. Once no other thread can call the host, stop it. */
void host_cancel(struct worker *host);
void host_stop(struct worker *host);

/* Downloads the models if need be, lets running requests finish, and swaps. If the new model fails to load,
 * the old one comes back. A NULL order unloads. */
bool host_change(struct worker *host, struct load_options *order, const char *model, const char *drafter,
                 struct http_error *fault);

/* The download alone. It counts as a change. */
bool host_pull(struct worker *host, const char *model, struct http_error *fault);

/* Whether a change was under way. */
bool host_cancel_change(struct worker *host);

/* Whether a change keeps requests out. The lock is held. */
static inline bool host_is_loading(const struct worker *host)
{
    return host->change || (host->changing && !host->loaded);
}

/* The model stays until it is released. The second is for a caller that holds the lock. */
struct loaded_model *host_acquire(struct worker *host, struct http_error *fault);
struct loaded_model *host_acquire_locked(struct worker *host, struct http_error *fault);
void host_release(struct worker *host);
