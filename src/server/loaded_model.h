/* A model as the server holds it. Any thread may read all of it but the engine's running state. */
#pragma once

#include "api/session.h"
#include "server/admin/monitor.h"

#include <time.h>

/* What to load. */
struct load_options {
    char name[256];            /* that clients see */
    char *path, *drafter_path; /* as api_resolve gives them; the second may be NULL */
    char mode[16];             /* if not empty, in place of the engine's */
    sl_engine_options engine;  /* its strings outlive the server */
    enum thinking thinking;    /* for requests that do not say */
    enum effort effort;
    bool is_guest; /* a request named it, and the server's own model waits meanwhile */
};

/* Calls it as the model is called, without the folders: clients see none of the user's. */
void load_options_name(struct load_options *order, const char *model);

void load_options_free(struct load_options *order);

struct loaded_model {
    sl_model *model, *drafter;
    sl_session *session;
    struct engine *engine; /* the session's */
    sl_ceilings *ceilings; /* NULL if they could not be measured */
    uint32_t prompt_limit;
    uint64_t spare_bytes; /* of the host's budget, beyond the smallest that runs */
    uint64_t borrowed;    /* of those, by replies; under the host's lock */
    time_t since;
    char fingerprint[17]; /* of all that a reply depends on, besides its request */
    struct load_options order;
    struct monitor monitor;
};

/* Takes the order over if it succeeds. `host_bytes` of the budget are left to the server. */
struct loaded_model *loaded_model_open(struct load_options *order, const sl_server_options *options,
                                       uint64_t host_bytes, const sl_observer *observer, sl_error *error);

/* Returns its order. */
struct load_options loaded_model_close(struct loaded_model *loaded);
