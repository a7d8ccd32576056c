/* A model as the server holds it: its files, its session, and what was measured when it loaded. */
#pragma once

#include "api/monitor.h"
#include "api/resolve.h"
#include "api/session.h"

#include <limits.h>
#include <time.h>

/* What to load. It owns no memory, so it may be copied. */
struct load_options {
    char name[SHORT_NAME_BYTES]; /* that clients see */
    char path[PATH_MAX];         /* as api_resolve gives it; empty for no model */
    char drafter_path[PATH_MAX]; /* likewise */
    char mode[16];               /* if not empty, in place of the engine's */
    sl_engine_options engine;    /* its strings outlive the server */
    enum thinking thinking;      /* for requests that do not say */
    enum reasoning_effort effort;
    bool on_demand; /* a request named it, and the default model is unloaded meanwhile */

    /* Loading sets these, which /v1/models shows even while the model is unloaded. */
    time_t loaded_at;
    uint32_t prompt_limit;
};

struct loaded_model {
    struct load_options load;
    sl_model *files, *drafter;
    sl_session *session;
    struct session_info info;
    sl_ceilings *ceilings; /* NULL if they could not be measured */
    char fingerprint[17];  /* tells a client that keeps replies when they have gone stale */

    /* Under the worker's lock. */
    struct monitor *monitor;
    uint64_t reply_bytes;   /* that replies have taken from the weights */
    uint64_t session_bytes; /* that the session holds for them; only the worker can release any */
    bool replies_leaving;   /* some of those bytes are for replies that have ended */
};

/* `server_bytes` of the budget are left to the server. */
struct loaded_model *loaded_model_open(const struct load_options *load, const sl_server_options *options,
                                       uint64_t server_bytes, const sl_observer *observer, sl_error *error);
void loaded_model_close(struct loaded_model *model);
